//! QEMU's `microvm` machine, through its command line and QMP.
//!
//! An image holds the devices' state and, apart from it, memory as a flat file. A restore maps that file
//! privately, so clones share every page that they have not written.

use std::io::{BufRead, BufReader, Read, Take, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use hibernal_kernel::clock::cycles;
use serde_json::{Value, json};

use super::assets::{INITRD, KERNEL};
use super::memory;
use super::monitor::{IMAGE, MOST_STATE_BYTES, Protocol, Shape, kernel_arguments};
use super::scratch::{INSIDE, Scratch, image_file};
use crate::network::{OUTER_LINK, actor_mac};

const DEVICES: &str = "devices";
const MEMORY: &str = "memory";
const MOST_SAID: u64 = 16 << 20;

pub struct Qemu;

impl Protocol for Qemu {
    fn arguments(&self, shape: &Shape, restores: bool) -> Vec<String> {
        let (Shape { cpus, memory_bytes, is_emulated }, mac) = (*shape, actor_mac());
        let processor = match is_emulated {
            true => "-accel tcg,tb-size=48 -cpu Nehalem-v1,+rdrand",
            false => "-accel kvm -cpu host,-vmx,-svm",
        };
        let (memory, start) = match restores {
            true => (
                format!("file,mem-path={IMAGE}/{MEMORY},share=off,readonly=on,rom=off"),
                "-incoming defer".into(),
            ),
            false => ("memfd".into(), format!("-kernel /{KERNEL} -initrd /{INITRD}")),
        };
        // The saved state has no sections that describe it, so the loader must not look for them.
        let words = format!(
            "-machine microvm,acpi=on,rtc=on,memory-backend=ram,suppress-vmdesc=on {processor} -smp {cpus} \
             -m {memory_bytes}B -object memory-backend-{memory},id=ram,size={memory_bytes} {start} -S \
             -global migration.send-configuration=off -global virtio-mmio.force-legacy=false \
             -nodefaults -no-user-config -display none -no-reboot -serial stdio \
             -sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny \
             -chardev socket,id=link,path={INSIDE}/link,server=on,wait=off \
             -device virtio-serial-device,max_ports=2 -device virtserialport,chardev=link,nr=1 \
             -netdev tap,id=net,ifname={OUTER_LINK},script=no,downscript=no \
             -device virtio-net-device,netdev=net,mac={mac} -qmp unix:{INSIDE}/api,server=on,wait=off"
        );
        let mut arguments = Vec::from_iter(words.split_whitespace().map(String::from));
        if !restores {
            arguments.extend(["-append".into(), kernel_arguments(if is_emulated { &EMULATED } else { "" })]);
        }
        arguments
    }

    fn image_files(&self) -> &'static [&'static str] {
        &[DEVICES, MEMORY]
    }

    fn boot(&self, scratch: &Scratch, _: &Shape) -> Result<UnixStream> {
        let link = scratch.connect("link")?;
        self.resume(scratch).map(|()| link)
    }

    fn restore(&self, scratch: &Scratch) -> Result<UnixStream> {
        // First, so that the guest never sees its port closed.
        let link = scratch.connect("link")?;
        let mut qmp = Qmp::open(scratch)?;
        qmp.ask("migrate-incoming", json!({"uri": format!("file:{IMAGE}/{DEVICES}")}))?;
        scratch.keep_trying(|| {
            Ok((qmp.ask("query-status", json!({}))?["status"] != "inmigrate").then_some(()))
        })?;
        qmp.ask("cont", json!({})).map(|_| link)
    }

    fn pause(&self, scratch: &Scratch) -> Result<()> {
        Qmp::open(scratch)?.ask("stop", json!({})).map(drop)
    }

    fn save(&self, scratch: &Scratch, image: &Path, memory_bytes: u64) -> Result<()> {
        let mut qmp = Qmp::open(scratch)?;
        // It needs no Xen. A migration would put privately mapped memory into the same stream.
        qmp.ask("xen-save-devices-state", json!({"filename": format!("{INSIDE}/{DEVICES}"), "live": false}))?;
        scratch.take(DEVICES, MOST_STATE_BYTES, image)?;
        let monitor = rustix::net::sockopt::socket_peercred(qmp.0.get_ref().get_ref())?.pid;
        let backings = [&*format!("{IMAGE}/{MEMORY}"), "/memfd:memory-backend-memfd"];
        memory::copy(monitor, &backings, &image_file(image, MEMORY, memory_bytes)?).context("copying memory")
    }

    fn resume(&self, scratch: &Scratch) -> Result<()> {
        Qmp::open(scratch)?.ask("cont", json!({})).map(drop)
    }
}

/// An emulated guest reads the host's cycle counter, and on a busy host would fail to calibrate it.
static EMULATED: LazyLock<String> = LazyLock::new(|| {
    let reading = || {
        let bracketed = |_| (cycles(), Instant::now(), cycles());
        (0..16).map(bracketed).min_by_key(|(before, _, after)| after.wrapping_sub(*before)).expect("it read")
    };
    let (first, began, _) = reading();
    std::thread::sleep(Duration::from_millis(10));
    let (last, ended, _) = reading();
    let khz = last.wrapping_sub(first) as f64 / (ended - began).as_secs_f64() / 1000.0;
    format!("tsc=reliable tsc_early_khz={khz:.0} no_timer_check mitigations=off")
});

struct Qmp(BufReader<Take<UnixStream>>);

impl Qmp {
    fn open(scratch: &Scratch) -> Result<Self> {
        let mut qmp = Self(BufReader::new(scratch.connect("api")?.take(MOST_SAID)));
        qmp.ask("qmp_capabilities", json!({})).map(|_| qmp)
    }

    fn ask(&mut self, command: &str, arguments: Value) -> Result<Value> {
        // The answer to a client that gave up may come first.
        let id = fastrand::u32(..);
        let request = json!({"execute": command, "arguments": arguments, "id": id}).to_string() + "\n";
        let mut exchange = || {
            self.0.get_mut().get_mut().write_all(request.as_bytes())?;
            loop {
                let mut line = String::new();
                ensure!(self.0.read_line(&mut line)? > 0, "it hung up");
                let mut said: Value = serde_json::from_str(&line)?;
                match (said["id"] == id, said["error"]["desc"].as_str()) {
                    (false, _) => {}
                    (true, Some(why)) => bail!("{why:.500}"),
                    (true, None) => return Ok(said["return"].take()),
                }
            }
        };
        exchange().with_context(|| format!("QEMU's {command} failed"))
    }
}
