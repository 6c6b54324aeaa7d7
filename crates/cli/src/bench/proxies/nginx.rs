//! The `static` image's nginx, run on the host's kernel: as the baseline proxy, and as a fast backend.

use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;

use anyhow::Result;
use hibernal_sandbox::network::ACTOR_ADDRESS;
use tokio::process::Child;

use crate::bench::workload::PORT;
use crate::bench::{machine, processes};

pub const PROXY_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 8080);

/// It checks no token and has one fixed upstream, so it does less than the gateway.
pub fn start_proxy(root: &Path, network: &File) -> Result<Child> {
    let http = format!(
        r#"upstream actor {{
            server {ACTOR_ADDRESS}:{PORT};
            keepalive 256;
            keepalive_requests 1000000000;
        }}
        server {{
            listen {PROXY_ADDRESS} reuseport backlog=4096;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_set_header hibernal-token "";
            proxy_set_header ate-target-actor "";
            location / {{ proxy_pass http://actor; }}
            location = /bulk {{
                proxy_pass http://actor;
                proxy_buffering off;
                proxy_buffer_size 256k;
                proxy_buffers 8 256k;
            }}
        }}"#
    );
    start("proxy", &http, root, network)
}

/// Serves what the image does.
pub fn start_backend(root: &Path, network: &File) -> Result<Child> {
    let http = format!(
        r#"server {{
            listen {ACTOR_ADDRESS}:{PORT} reuseport backlog=4096;
            sendfile on;
            location = / {{ return 200 "ok\n"; }}
            location = /bulk {{ root /srv; }}
        }}"#
    );
    start("backend", &http, root, network)
}

fn start(name: &str, http: &str, root: &Path, network: &File) -> Result<Child> {
    let workers = machine::cores();
    let config = format!(
        "daemon off;
        user root;
        pid /run/{name}.pid;
        error_log stderr crit;
        worker_processes {workers};
        events {{ worker_connections 1024; }}
        http {{
            access_log off;
            server_tokens off;
            keepalive_requests 1000000000;
            {http}
        }}"
    );
    let path = format!("etc/nginx/{name}.conf");
    fs::write(root.join(&path), config)?;
    let mut nginx = processes::command("chroot");
    nginx.arg(root).args(["/usr/sbin/nginx", "-e", "stderr", "-c", &format!("/{path}")]);
    processes::spawn(&mut nginx, Some(network))
}
