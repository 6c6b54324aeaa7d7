//! Builds the guest as a static binary, to be embedded so that `cargo install` needs nothing else.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../guest");
    println!("cargo::rerun-if-changed=../kernel");
    let target = env::var("TARGET")?;
    // OUT_DIR is <profile>/build/<package>/out. One guest build serves checks, tests and binaries.
    let target_dir = PathBuf::from(env::var("OUT_DIR")?).join("../../../guest");
    let built = Command::new(env::var("CARGO")?)
        .args(["build", "--package=hibernal-guest", "--bin=hibernal-guest", "--profile=guest"])
        .args(["--target", &target, "--target-dir"])
        .arg(&target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !built.success() {
        return Err("the guest did not build".into());
    }
    let guest = target_dir.join(target).join("guest/hibernal-guest");
    println!("cargo::rustc-env=HIBERNAL_GUEST={}", guest.display());
    Ok(())
}
