//! Finding what microVMs are made from.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hibernal_sandbox::doctor::{check_kvm, check_runs_machines};
use hibernal_sandbox::{Assets, Monitor};

use super::asset::{self, Asset};
use super::options::{HostOptions, SandboxClass};

const CLOUD_HYPERVISOR: &str = "cloud-hypervisor";
const QEMU: &str = "qemu-system-x86_64";

#[derive(clap::Args)]
pub struct MicroVmOptions {
    /// For microVMs: cloud-hypervisor or qemu-system-x86_64 [default: the first of those on the PATH]
    #[arg(long, value_name = "PATH")]
    monitor: Option<PathBuf>,
    /// For microVMs: what `scripts/guest-kernel` has built [default: guest-kernel in the data directory]
    #[arg(long, value_name = "DIR")]
    guest_kernel: Option<PathBuf>,
    /// Run microVMs under QEMU's software emulation, which is slow and is NOT a security boundary
    #[arg(long)]
    insecure_emulation: bool,
}

/// A SandboxConfig's, each of which stands in for a file on this machine.
#[derive(clap::Args, Default)]
pub struct MicroVmAssets {
    /// For microVMs: a monitor to download in place of --monitor
    #[arg(long, value_name = "ARCH,SHA256,URL")]
    cloud_hypervisor: Vec<Asset>,
    /// For microVMs: a kernel to download in place of that of --guest-kernel
    #[arg(long, value_name = "ARCH,SHA256,URL")]
    kata_kernel: Vec<Asset>,
    /// For microVMs: that kernel's modules.cpio
    #[arg(long, value_name = "ARCH,SHA256,URL")]
    kata_image: Vec<Asset>,
}

impl MicroVmOptions {
    /// A flag that would be ignored might leave somebody trusting in isolation that they do not have.
    pub fn check_class(&self, class: SandboxClass) -> Result<()> {
        let is_used = self.monitor.is_some() || self.guest_kernel.is_some() || self.insecure_emulation;
        ensure!(
            class == SandboxClass::Microvm || !is_used,
            "--monitor, --guest-kernel and --insecure-emulation need --sandbox-class microvm"
        );
        Ok(())
    }

    pub fn check_virtualization(&self) -> Result<&'static str> {
        check_runs_machines()?;
        if self.insecure_emulation {
            return Ok("software emulation, which is not a security boundary");
        }
        let for_trials = "To try microVMs out without their isolation, pass --insecure-emulation";
        check_kvm().map(|()| "KVM").map_err(|error| anyhow::anyhow!("{error}. {for_trials}"))
    }

    pub fn find_monitor(&self) -> Result<Monitor> {
        let names = if self.insecure_emulation { &[QEMU][..] } else { &[CLOUD_HYPERVISOR, QEMU] };
        let path = env::var_os("PATH").unwrap_or_default();
        let on_path = |name| {
            env::split_paths(&path).map(|dir| dir.join(name)).find(|it| it.is_absolute() && it.is_file())
        };
        let program = self.monitor.clone().or_else(|| names.iter().find_map(on_path)).with_context(|| {
            format!("there is no {} on the PATH; install it, or pass --monitor PATH", names.join(" or "))
        })?;
        Monitor::identify(&program, self.insecure_emulation)
    }

    /// The kernel and its modules.
    pub fn kernel_files(&self, data_dir: &Path) -> [PathBuf; 2] {
        let dir = self.guest_kernel.clone().unwrap_or_else(|| data_dir.join("guest-kernel"));
        ["vmlinuz", "modules.cpio"].map(|name| dir.join(name))
    }
}

pub async fn obtain(options: &HostOptions, listed: &MicroVmAssets, data_dir: &Path) -> Result<Assets> {
    let options = &options.microvm;
    let monitor = match asset::fetch(&listed.cloud_hypervisor, CLOUD_HYPERVISOR, data_dir).await? {
        Some(program) => Monitor::identify(&program, options.insecure_emulation)?,
        None => options.find_monitor()?,
    };
    if monitor.is_emulated {
        tracing::warn!("microVMs are emulated, which is not a security boundary: run no untrusted code");
    }
    let [kernel, modules] = options.kernel_files(data_dir);
    Ok(Assets {
        monitor,
        kernel: asset::fetch(&listed.kata_kernel, "kata-kernel", data_dir).await?.unwrap_or(kernel),
        modules: asset::fetch(&listed.kata_image, "kata-image", data_dir).await?.unwrap_or(modules),
    })
}
