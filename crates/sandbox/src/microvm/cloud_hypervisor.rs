//! Cloud Hypervisor, through its HTTP API. It has never been run: the calls follow the OpenAPI description
//! and `docs/snapshot_restore.md` of its version 54 sources.
//!
//! It copies memory in at a restore, so clones share no pages.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use hibernal_vm::{OVER_VSOCK, VSOCK_PORT};
use serde_json::{Value, json};

use super::assets::{INITRD, KERNEL};
use super::monitor::{IMAGE, MOST_STATE_BYTES, Protocol, Shape, kernel_arguments};
use super::scratch::{INSIDE, Scratch};
use crate::network::{OUTER_LINK, actor_mac};

const MEMORY: &str = "memory-ranges";
/// The first that a guest may have. It means nothing outside the machine.
const GUEST_CID: u32 = 3;
const MOST_SAID: u64 = 1 << 20;

pub struct CloudHypervisor;

impl Protocol for CloudHypervisor {
    /// Its seccomp filters are on by default.
    fn arguments(&self, _: &Shape, _: bool) -> Vec<String> {
        vec!["--api-socket".into(), format!("{INSIDE}/api")]
    }

    fn image_files(&self) -> &'static [&'static str] {
        &["config.json", "state.json", MEMORY]
    }

    fn boot(&self, scratch: &Scratch, shape: &Shape) -> Result<UnixStream> {
        let config = json!({
            "payload": {
                "kernel": format!("/{KERNEL}"),
                "initramfs": format!("/{INITRD}"),
                "cmdline": kernel_arguments(OVER_VSOCK),
            },
            "cpus": {"boot_vcpus": shape.cpus, "max_vcpus": shape.cpus, "nested": false},
            "memory": {"size": shape.memory_bytes},
            "net": [{"tap": OUTER_LINK, "mac": actor_mac()}],
            "vsock": {"cid": GUEST_CID, "socket": format!("{INSIDE}/link")},
            "serial": {"mode": "Tty"},
            "console": {"mode": "Off"},
        });
        put(scratch, "vm.create", Some(config))?;
        put(scratch, "vm.boot", None)?;
        dial(scratch)
    }

    fn restore(&self, scratch: &Scratch) -> Result<UnixStream> {
        put(scratch, "vm.restore", Some(json!({"source_url": format!("file://{IMAGE}")})))?;
        put(scratch, "vm.resume", None)?;
        dial(scratch)
    }

    fn pause(&self, scratch: &Scratch) -> Result<()> {
        if is_paused(scratch)? { Ok(()) } else { put(scratch, "vm.pause", None) }
    }

    fn save(&self, scratch: &Scratch, image: &Path, memory_bytes: u64) -> Result<()> {
        let take = |name: &&str| {
            scratch.take(name, if *name == MEMORY { memory_bytes } else { MOST_STATE_BYTES }, image)
        };
        let saved = put(scratch, "vm.snapshot", Some(json!({"destination_url": format!("file://{INSIDE}")})))
            .and_then(|()| self.image_files().iter().try_for_each(take));
        // It writes over no file.
        saved.inspect_err(|_| self.image_files().iter().for_each(|name| scratch.discard(name)))
    }

    fn resume(&self, scratch: &Scratch) -> Result<()> {
        if is_paused(scratch)? { put(scratch, "vm.resume", None) } else { Ok(()) }
    }
}

/// The monitor hangs up while nothing in the guest listens.
fn dial(scratch: &Scratch) -> Result<UnixStream> {
    scratch.keep_trying(|| {
        let mut link = scratch.connect("link")?;
        // The init says nothing until it is spoken to, so no more than this line is read.
        let mut answer = String::new();
        let _ = (link.write_all(format!("CONNECT {VSOCK_PORT}\n").as_bytes()))
            .and_then(|()| BufReader::new((&link).take(64)).read_line(&mut answer));
        Ok(answer.starts_with("OK ").then_some(link))
    })
}

fn is_paused(scratch: &Scratch) -> Result<bool> {
    let info: Value = serde_json::from_slice(&call(scratch, "GET", "vm.info", None)?)?;
    Ok(info["state"] == "Paused")
}

fn put(scratch: &Scratch, endpoint: &str, body: Option<Value>) -> Result<()> {
    call(scratch, "PUT", endpoint, body).map(drop)
}

fn call(scratch: &Scratch, method: &str, endpoint: &str, body: Option<Value>) -> Result<Vec<u8>> {
    let exchange = || {
        let mut stream = scratch.connect("api")?;
        let rest = body.map(|it| it.to_string()).map_or("\r\n".into(), |body| {
            format!("Content-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}", body.len())
        });
        stream.write_all(
            format!("{method} /api/v1/{endpoint} HTTP/1.1\r\nHost: localhost\r\n{rest}").as_bytes(),
        )?;
        let (first, body) = read_message(&mut BufReader::new(stream.take(MOST_SAID)))?;
        let status = first.split(' ').nth(1).unwrap_or_default();
        ensure!(status.starts_with('2'), "{status:.3} {:.500}", String::from_utf8_lossy(&body));
        Ok(body)
    };
    exchange().with_context(|| format!("Cloud Hypervisor's {endpoint} failed"))
}

/// Its first line and its body. The connection stays open, so only the length tells the end.
fn read_message(input: &mut impl BufRead) -> Result<(String, Vec<u8>)> {
    let head = input.by_ref().lines().take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
    let head = head.collect::<std::io::Result<Vec<_>>>()?;
    let length =
        head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length:")?.trim().parse().ok());
    let mut body = Vec::new();
    input.take(length.unwrap_or(0)).read_to_end(&mut body)?;
    Ok((head.into_iter().next().context("it hung up")?, body))
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;
    use std::sync::mpsc;
    use std::{fs, thread};

    use tempfile::TempDir;

    use super::*;

    const SHAPE: Shape = Shape { cpus: 2, memory_bytes: 128 << 20, is_emulated: false };

    /// A stand-in for Cloud Hypervisor. It runs nothing, and refuses the calls that the API's description
    /// says are refused in each state.
    struct StandIn {
        dir: TempDir,
        scratch: Scratch,
        calls: mpsc::Receiver<(String, Value)>,
    }

    impl StandIn {
        fn start() -> Self {
            let (dir, (heard, calls)) = (tempfile::tempdir().unwrap(), mpsc::channel());
            let scratch = Scratch::of(dir.path());
            let run = scratch.create(rustix::process::geteuid().as_raw()).unwrap();
            let [api, vsock] = ["api", "link"].map(|name| UnixListener::bind(run.join(name)).unwrap());
            thread::spawn(move || {
                let (mut state, mut kept_open) = ("", Vec::new());
                for mut stream in api.incoming().flatten() {
                    let (line, body) = read_message(&mut BufReader::new(&stream)).unwrap();
                    let call = line.trim_end_matches(" HTTP/1.1").replace("/api/v1/", "");
                    let answer = Self::answer(&call, &mut state, &run);
                    heard.send((call, serde_json::from_slice(&body).unwrap_or_default())).unwrap();
                    stream.write_all(answer.as_bytes()).unwrap();
                    kept_open.push(stream);
                }
            });
            // Every other time, the guest does not listen yet.
            thread::spawn(move || {
                for (mut stream, listens) in vsock.incoming().flatten().zip([false, true].into_iter().cycle())
                {
                    let line = BufReader::new(&stream).lines().next().unwrap().unwrap();
                    if listens && line == "CONNECT 1024" {
                        stream.write_all(b"OK 1073741824\n").unwrap();
                    }
                }
            });
            Self { dir, scratch, calls }
        }

        fn answer(call: &str, state: &mut &str, run: &Path) -> String {
            let with = |status, body: String| {
                format!("HTTP/1.1 {status} \r\nContent-Length: {}\r\n\r\n{body}", body.len())
            };
            *state = match (call, *state) {
                ("PUT vm.create", "") => "Created",
                ("PUT vm.boot", "Created") | ("PUT vm.resume", "Paused") => "Running",
                ("PUT vm.restore", "") | ("PUT vm.pause", "Running") => "Paused",
                ("PUT vm.snapshot", "Paused") => {
                    let files = ["config.json", "memory-ranges", "state.json"];
                    files.iter().for_each(|name| fs::write(run.join(name), name).unwrap());
                    "Paused"
                }
                ("GET vm.info", state) if !state.is_empty() => {
                    return with(200, json!({"state": state}).to_string());
                }
                _ => return with(405, format!("not in state {state:?}")),
            };
            "HTTP/1.1 204 \r\nConnection: keep-alive\r\n\r\n".into()
        }

        fn changes(&self) -> (Vec<String>, Vec<Value>) {
            self.calls.try_iter().filter(|(call, _)| call.starts_with("PUT")).unzip()
        }
    }

    #[test]
    fn a_machine_boots_pauses_is_saved_and_goes_on() {
        let it = StandIn::start();
        CloudHypervisor.boot(&it.scratch, &SHAPE).unwrap();
        let (calls, bodies) = it.changes();
        assert_eq!(calls, ["PUT vm.create", "PUT vm.boot"]);
        assert_eq!(bodies[0]["memory"], json!({"size": 128 << 20}));
        assert_eq!(bodies[0]["net"], json!([{"tap": "actor", "mac": "02:00:a9:fe:11:02"}]));
        assert_eq!(bodies[0]["vsock"], json!({"cid": 3, "socket": "/run/link"}));

        (0..2).for_each(|_| CloudHypervisor.pause(&it.scratch).unwrap());
        CloudHypervisor.save(&it.scratch, it.dir.path(), SHAPE.memory_bytes).unwrap();
        (0..2).for_each(|_| CloudHypervisor.resume(&it.scratch).unwrap());
        let (calls, bodies) = it.changes();
        assert_eq!(calls, ["PUT vm.pause", "PUT vm.snapshot", "PUT vm.resume"]);
        assert_eq!(bodies[1], json!({"destination_url": "file:///run"}));
        for name in CloudHypervisor.image_files() {
            assert_eq!(fs::read_to_string(it.dir.path().join(name)).unwrap(), *name);
        }
    }

    #[test]
    fn a_restore_creates_no_machine_first_and_is_followed_by_a_resume() {
        let it = StandIn::start();
        CloudHypervisor.restore(&it.scratch).unwrap();
        let (calls, bodies) = it.changes();
        assert_eq!(calls, ["PUT vm.restore", "PUT vm.resume"]);
        assert_eq!(bodies[0], json!({"source_url": "file:///image"}));
    }

    #[test]
    fn a_refusal_is_told_with_its_call_and_its_words() {
        let it = StandIn::start();
        CloudHypervisor.boot(&it.scratch, &SHAPE).unwrap();
        let refusal = CloudHypervisor.save(&it.scratch, it.dir.path(), SHAPE.memory_bytes).unwrap_err();
        assert_eq!(
            format!("{refusal:#}"),
            "Cloud Hypervisor's vm.snapshot failed: 405 not in state \"Running\""
        );
    }
}
