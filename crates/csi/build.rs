//! Generates the messages and clients, without `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["csi.proto"], ["proto"])?;
    let clients = tonic_prost_build::configure().build_server(false).btree_map(".");
    Ok(clients.extern_path(".csi.v1.Topology", "hibernal_api::volumes::Topology").compile_fds(descriptors)?)
}
