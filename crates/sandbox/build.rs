//! Builds the guest, its Node addon and a microVM's init, to be embedded so that `cargo install` needs
//! nothing else.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../guest");
    println!("cargo::rerun-if-changed=../archive");
    println!("cargo::rerun-if-changed=../kernel");
    println!("cargo::rerun-if-changed=../vm");
    println!("cargo::rerun-if-changed=../api/proto/hibernal/v1/workspace.proto");
    let target = env::var("TARGET")?;
    // OUT_DIR is <profile>/build/<package>/out. One guest build serves checks, tests and binaries.
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    let target_dir = out_dir.join("../../../guest");
    let built = Command::new(env::var("CARGO")?)
        .args(["build", "--package=hibernal-guest", "--bin=hibernal-guest", "--profile=guest"])
        .args(["--package=hibernal-vm", "--bin=hibernal-vm"])
        .args(["--target", &target, "--target-dir"])
        .arg(&target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !built.success() {
        return Err("the guest did not build".into());
    }
    let guest = target_dir.join(&target).join("guest/hibernal-guest");
    println!("cargo::rustc-env=HIBERNAL_GUEST={}", guest.display());
    println!("cargo::rustc-env=HIBERNAL_VM={}", guest.with_file_name("hibernal-vm").display());

    let built = Command::new(env::var("RUSTC")?)
        .args(["../guest/preload/openssl.rs", "--edition=2024", "--crate-type=cdylib", "--target", &target])
        .args(["-Copt-level=s", "-Clto", "-Cpanic=abort", "-Cstrip=symbols", "-Ctarget-feature=-crt-static"])
        // OpenSSL keeps pointers into it, so it is never unloaded.
        .arg("-Clink-args=-nostdlib -Wl,-z,now,-z,nodelete")
        .args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")))
        .arg("-o")
        .arg(out_dir.join("openssl.node"))
        .status()?;
    if !built.success() {
        return Err("the guest's Node addon did not build".into());
    }
    Ok(())
}
