//! Generates the members' services. The public packages' messages are `hibernal-api`'s.

use std::{error::Error, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    println!("cargo::rerun-if-changed=../api/proto");
    let mut files = Vec::new();
    for entry in fs::read_dir("proto/hibernal/cluster/v1")? {
        files.push(entry?.path());
    }
    files.retain(|file| file.extension().is_some_and(|extension| extension == "proto"));
    files.sort();
    tonic_prost_build::configure()
        .extern_path(".hibernal.v1", "::hibernal_api::hibernal")
        .extern_path(".substrate.ateapi.v1", "::hibernal_api::ate")
        .extern_path(".hibernal.cluster.v1.Load", "::hibernal_api::node::Load")
        .extern_path(".hibernal.cluster.v1.Registration", "::hibernal_api::cluster::Registration")
        .extern_path(".hibernal.cluster.v1.VolumeHost", "::hibernal_api::volumes::VolumeHost")
        .extern_path(".hibernal.cluster.v1.Attachment", "::hibernal_api::volumes::Attachment")
        .btree_map(".")
        .bytes("data")
        .skip_debug([".hibernal.cluster.v1.JoinRequest", ".hibernal.cluster.v1.Secret"])
        .skip_debug(
            ["ShownProof", "Ruling", "GatewaySettings"].map(|name| format!(".hibernal.cluster.v1.{name}")),
        )
        .compile_fds(protox::compile(files, ["proto", "../api/proto"])?)?;
    Ok(())
}
