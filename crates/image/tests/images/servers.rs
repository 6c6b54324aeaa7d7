//! A real registry on loopback, and a proxy to put faults and a stand-in token service in front of it.

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    process::{Child, Command, Stdio},
    sync::Arc,
    thread,
};

use parking_lot::Mutex;
use serde_json::json;
use tempfile::TempDir;

use crate::fixture::{Layout, run};

pub const LOGIN: &str = "agent:pass:word";

pub struct Registry {
    pub address: String,
    pub directory: TempDir,
    process: Child,
}

impl Registry {
    pub fn open() -> Self {
        Self::start(false)
    }

    /// With a password, and TLS under a certificate that nobody trusts.
    pub fn private() -> Self {
        Self::start(true)
    }

    fn start(private: bool) -> Self {
        let directory = TempDir::new().unwrap();
        let write = |name: &str, contents: &[u8]| {
            let path = directory.path().join(name);
            fs::write(&path, contents).map(|()| path).unwrap()
        };
        let mut config = json!({
            "version": 0.1,
            "log": { "accesslog": { "disabled": true } },
            "storage": { "filesystem": { "rootdirectory": directory.path() } },
            "http": { "addr": "127.0.0.1:0" },
        });
        if private {
            let (user, password) = LOGIN.split_once(':').unwrap();
            let users = write("users", &run(Command::new("htpasswd").args(["-Bbn", user, password])));
            config["auth"] = json!({ "htpasswd": { "realm": "test", "path": users } });
            let identity = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
            config["http"]["tls"] = json!({
                "certificate": write("cert.pem", identity.cert.pem().as_bytes()),
                "key": write("key.pem", identity.signing_key.serialize_pem().as_bytes()),
            });
        }
        let mut command = Command::new("docker-registry");
        command.arg("serve").arg(write("config.yml", config.to_string().as_bytes()));
        let process = command.stderr(Stdio::piped()).spawn().expect("docker-registry is installed");
        let mut registry = Self { address: String::new(), directory, process };
        let mut log = BufReader::new(registry.process.stderr.take().unwrap()).lines().map_while(Result::ok);
        let address =
            |line: String| Some(line.split_once("listening on ")?.1.split(['"', ',']).next()?.into());
        registry.address = log.find_map(address).expect("the registry starts");
        thread::spawn(|| log.count());
        registry
    }

    pub fn push(&self, layout: &Layout, name: &str, options: &[&str]) {
        let (from, to) =
            (format!("oci:{}", layout.path().display()), format!("docker://{}/{name}", self.address));
        let copy = ["--insecure-policy", "copy", "--all", "--dest-tls-verify=false", "--dest-creds", LOGIN];
        let options = if options.is_empty() { &["--preserve-digests"] } else { options };
        run(Command::new("skopeo").args(copy).args(options).args([from, to]));
    }

    pub fn blob_file(&self, hex: &str) -> std::path::PathBuf {
        self.directory.path().join(format!("docker/registry/v2/blobs/sha256/{}/{hex}/data", &hex[..2]))
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Answers each plain HTTP request, whole and as text, with what a function returns.
pub struct Proxy {
    pub address: String,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Proxy {
    pub fn start(answer: impl Fn(&str) -> Vec<u8> + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { address: listener.local_addr().unwrap().to_string(), requests: Arc::default() };
        let (requests, answer) = (proxy.requests.clone(), Arc::new(answer));
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let (requests, answer) = (requests.clone(), answer.clone());
                thread::spawn(move || {
                    let request = read_request(&stream)?;
                    requests.lock().push(request.clone());
                    stream.write_all(&answer(&request)).ok()
                });
            }
        });
        proxy
    }

    pub fn not_found() -> Self {
        Self::start(|_| reply("404 Not Found", ""))
    }

    pub fn requests(&self) -> Vec<String> {
        self.requests.lock().clone()
    }

    pub fn requests_for(&self, text: &str) -> Vec<String> {
        self.requests().into_iter().filter(|request| request.contains(text)).collect()
    }
}

/// Gives nothing for a TLS handshake.
fn read_request(stream: &TcpStream) -> Option<String> {
    let mut input = BufReader::new(stream);
    input.fill_buf().ok()?.first().filter(|byte| byte.is_ascii_uppercase())?;
    let mut request = String::new();
    while input.read_line(&mut request).ok()? > 2 {}
    let length = header(&request, "content-length").map_or(0, |length| length.parse().unwrap());
    input.take(length).read_to_string(&mut request).ok()?;
    Some(request)
}

pub fn header<'a>(request: &'a str, name: &str) -> Option<&'a str> {
    request.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
}

/// `head` is a status, then any headers.
pub fn reply(head: &str, body: &str) -> Vec<u8> {
    format!("HTTP/1.1 {head}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len()).into()
}

pub fn forward(request: &str, to: &str) -> Vec<u8> {
    let mut stream = TcpStream::connect(to).unwrap();
    stream.write_all(request.replacen("\r\n", "\r\nconnection: close\r\n", 1).as_bytes()).unwrap();
    let mut response = Vec::new();
    stream.read_to_end(&mut response).unwrap();
    response
}
