//! Generates the messages and servers, and makes every build of the program a static one.

use std::path::PathBuf;
use std::{env, fs};

/// Each shared library that Rust links with, and the archives that stand for it.
const ARCHIVES: [(&str, &str); 7] = [
    ("c", "-l:libc.a -l:libgcc_eh.a -l:libgcc.a"),
    ("dl", "-l:libdl.a"),
    ("gcc_s", "-l:libgcc_eh.a"),
    ("m", "-l:libm.a"),
    ("pthread", "-l:libpthread.a"),
    ("rt", "-l:librt.a"),
    ("util", "-l:libutil.a"),
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["process.proto", "watcher.proto"], ["proto"])?;
    tonic_prost_build::configure().build_client(false).bytes(".").compile_fds(descriptors)?;

    // `+crt-static` can only be given to a whole build, which would compile every dependency again. So the
    // linker is shown scripts in place of the shared libraries.
    if env::var("CARGO_CFG_TARGET_ENV")? == "gnu" {
        let scripts = PathBuf::from(env::var("OUT_DIR")?);
        for (library, archives) in ARCHIVES {
            fs::write(scripts.join(format!("lib{library}.so")), format!("GROUP({archives})\n"))?;
        }
        println!("cargo::rustc-link-arg-bins=-L{}", scripts.display());
        println!("cargo::rustc-link-arg-bins=-static-pie");
    }
    Ok(())
}
