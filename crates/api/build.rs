//! Generates the messages, clients and servers, and the descriptor set, without `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;
use prost_build::{Service, ServiceGenerator};

/// Generates clients and servers separately, because only servers refuse unknown fields.
struct Services([Box<dyn ServiceGenerator>; 2]);

impl ServiceGenerator for Services {
    fn generate(&mut self, service: Service, code: &mut String) {
        for generator in &mut self.0 {
            generator.generate(service.clone(), code);
        }
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = [
        "hibernal/v1/hibernal.proto",
        "hibernal/v1/workspace.proto",
        "ateapi/ateapi.proto",
        "substrate/credprovider/v1/credprovider.proto",
    ];
    let descriptors = protox::compile(files, ["proto"])?;

    let mut embedded = descriptors.clone();
    for file in &mut embedded.file {
        file.source_code_info = None;
    }
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin"), embedded.encode_to_vec())?;

    let clients = tonic_prost_build::configure().build_server(false);
    let servers = tonic_prost_build::configure()
        .build_client(false)
        .generate_default_stubs(true)
        .codec_path("crate::codec::StrictCodec");
    prost_build::Config::new()
        .service_generator(Box::new(Services([clients.service_generator(), servers.service_generator()])))
        .include_file("packages.rs")
        .enable_type_names()
        .btree_map(["."])
        .bytes([".hibernal.v1.ImportImageRequest.chunk", "data"])
        .skip_debug([
            ".substrate.ateapi.v1.EnvVar",
            ".substrate.credprovider.v1.FetchSecretResponse",
            ".hibernal.v1.CreateJoinTokenResponse",
            ".hibernal.v1.CreateSecretRequest",
            ".hibernal.v1.UpdateSecretRequest",
        ])
        .compile_fds(descriptors)?;
    Ok(())
}
