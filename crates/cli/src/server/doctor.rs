//! `doctor`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use hibernal_sandbox::Assets;
use hibernal_sandbox::doctor::CHECKS;
use rustix::fs::StatVfsMountFlags;
use serde::Serialize;

use super::options::{HostOptions, SandboxClass};
use super::runsc::{self, RELEASE, Search};
use crate::client::Output;
use crate::client::output::emit;

const LEAST_FREE_BYTES: u64 = 1 << 30;

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    ok: bool,
    detail: String,
}

pub fn run(options: &HostOptions, output: Output) -> Result<()> {
    options.microvm.check_class(options.sandbox_class)?;
    let runtime = match options.sandbox_class {
        SandboxClass::Gvisor => vec![("runsc", check_runsc(options))],
        SandboxClass::Microvm => check_microvm(options).into(),
    };
    let findings: Vec<_> = (CHECKS.into_iter())
        .map(|(name, check)| (name, check().map(|()| String::new())))
        .chain([("data directory", check_data_dir(&options.data_dir))])
        .chain(runtime)
        .map(|(check, outcome)| Finding {
            check,
            ok: outcome.is_ok(),
            detail: outcome.unwrap_or_else(|error| format!("{error:#}")),
        })
        .collect();
    let line =
        |it: &Finding| format!("{:4}  {:14}  {}", if it.ok { "ok" } else { "FAIL" }, it.check, it.detail);
    emit(match output {
        Output::Table => findings.iter().map(|finding| line(finding).trim_end().to_owned() + "\n").collect(),
        Output::Json => serde_json::to_string_pretty(&findings)? + "\n",
        Output::Yaml => serde_saphyr::to_string(&findings)?,
    })?;
    ensure!(findings.iter().all(|finding| finding.ok), "this machine is not ready to run actors");
    Ok(())
}

/// The checks without which nothing would work.
pub fn require_fit_host() -> Result<()> {
    CHECKS
        .into_iter()
        .try_for_each(|(name, check)| check().with_context(|| format!("cannot run actors here: {name}")))
}

fn check_data_dir(dir: &Path) -> Result<String> {
    let absolute = std::path::absolute(dir)?;
    let nearest = absolute.ancestors().find(|it| it.exists()).unwrap_or(&absolute);
    let shown = nearest.display();
    ensure!(nearest.is_dir(), "{shown} is not a directory; choose another --data-dir");
    let system = rustix::fs::statvfs(nearest)?;
    let forbidding = StatVfsMountFlags::RDONLY | StatVfsMountFlags::NOEXEC;
    ensure!(
        !system.f_flag.intersects(forbidding),
        "{shown} is mounted ro or noexec; choose another --data-dir"
    );
    hibernal_sandbox::doctor::check_holds_layers(nearest)?;
    let free = system.f_bavail * system.f_frsize;
    ensure!(
        free >= LEAST_FREE_BYTES,
        "{shown} has under 1 GiB free; make room, or choose another --data-dir"
    );
    Ok(format!("{}, {} GiB free", absolute.display(), free >> 30))
}

fn check_runsc(options: &HostOptions) -> Result<String> {
    Ok(match runsc::search(options)? {
        Search::Found(path) => path.display().to_string(),
        Search::NoneFit(unfit) => {
            let seen: String = unfit.iter().map(|why| format!("{why:#}; ")).collect();
            format!("{seen}`hibernal up` will download gVisor {RELEASE}")
        }
    })
}

fn check_microvm(HostOptions { microvm, data_dir, .. }: &HostOptions) -> [(&'static str, Result<String>); 3] {
    let [kernel, modules] = microvm.kernel_files(data_dir);
    [
        ("virtualization", microvm.check_virtualization().map(String::from)),
        ("monitor", microvm.find_monitor().map(|it| format!("{}, {it}", it.program.display()))),
        ("guest kernel", Assets::read_kernel(&kernel, &modules).map(|_| kernel.display().to_string())),
    ]
}
