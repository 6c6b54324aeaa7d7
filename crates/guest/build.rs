//! Generates the messages of the public `Workspace` service, which the node passes on as they are.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let protos = "../api/proto";
    println!("cargo::rerun-if-changed={protos}/hibernal/v1/workspace.proto");
    prost_build::Config::new()
        .extern_path(".substrate.ateapi.v1", "crate::proto::unread")
        .btree_map(["."])
        .bytes(["data"])
        .compile_fds(protox::compile(["hibernal/v1/workspace.proto"], [protos])?)?;
    Ok(())
}
