//! The `static` image's nginx, run on the host's kernel: as the baseline proxy, and as a fast server.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::Result;
use tokio::process::Child;

use crate::bench::workload::umoci_unpack;
use crate::bench::{Bench, machine, processes};

/// For every `listen`.
pub const LISTEN_OPTIONS: &str = "reuseport backlog=4096";
/// The part of a `server` that serves what the image does.
pub const CONTENT: &str = r#"sendfile on;
    location = / { return 200 "ok\n"; }
    location = /bulk { root /srv; }"#;

pub struct Nginx {
    root: PathBuf,
}

impl Nginx {
    pub async fn unpack(bench: &Bench, layout: &Path) -> Result<Self> {
        umoci_unpack(layout, &bench.scratch.baseline_dir()).await?;
        Ok(Self { root: bench.scratch.baseline_dir().join("rootfs") })
    }

    /// A configuration names the file by `name` alone. Returns its path on the host.
    pub fn write(&self, name: &str, text: &str) -> Result<PathBuf> {
        let path = self.root.join("etc/nginx").join(name);
        fs::write(&path, text)?;
        Ok(path)
    }

    /// Passes the requests of one `server` to one upstream, over connections that it keeps.
    pub fn start_proxy(
        &self,
        server: &str,
        scheme: &str,
        to: SocketAddr,
        network: Option<&File>,
    ) -> Result<Child> {
        let http = format!(
            r#"upstream next {{
                server {to};
                keepalive 256;
                keepalive_requests 1000000000;
            }}
            server {{
                {server}
                proxy_http_version 1.1;
                proxy_set_header Connection "";
                location / {{ proxy_pass {scheme}://next; }}
                location = /bulk {{
                    proxy_pass {scheme}://next;
                    proxy_buffering off;
                    proxy_buffer_size 256k;
                    proxy_buffers 8 256k;
                }}
            }}"#
        );
        self.start_http("proxy", &http, network)
    }

    pub fn start_http(&self, name: &str, http: &str, network: Option<&File>) -> Result<Child> {
        let http = format!(
            "http {{
                access_log off;
                server_tokens off;
                keepalive_requests 1000000000;
                {http}
            }}"
        );
        self.start(name, &http, network)
    }

    pub fn start_stream(&self, stream: &str) -> Result<Child> {
        let module = "load_module /usr/lib/nginx/modules/ngx_stream_module.so;";
        self.start("stream", &format!("{module} stream {{ {stream} }}"), None)
    }

    fn start(&self, name: &str, service: &str, network: Option<&File>) -> Result<Child> {
        let workers = machine::cores();
        let config = format!(
            "{service}
            daemon off;
            user root;
            pid /run/{name}.pid;
            error_log stderr crit;
            worker_processes {workers};
            events {{ worker_connections 1024; }}"
        );
        self.write(&format!("{name}.conf"), &config)?;
        let mut nginx = processes::command("chroot");
        nginx.arg(&self.root).args(["/usr/sbin/nginx", "-e", "stderr", "-c"]);
        processes::spawn(nginx.arg(format!("/etc/nginx/{name}.conf")), network)
    }
}
