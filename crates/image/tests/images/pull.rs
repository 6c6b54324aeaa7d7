//! Pulls from Debian's docker-registry.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    process::Command,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use hibernal_image::{ImageStore, Options, Progress, download};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    fixture::{ARCH, Layout, Store, Tar, assert_fails, gzip, noise, plain, run, sha256, zstd},
    listing::{assert_matches_umoci, contents},
    servers::{LOGIN, Proxy, Registry, forward, header, reply},
};

fn large_layer() -> Vec<u8> {
    Tar::default().dir("tmp", 0o1777, 0).file("noise", noise(600_000)).end()
}

/// The hash of the large layer's blob.
fn large_blob() -> String {
    sha256(&gzip(&large_layer()))
}

fn app(text: &str) -> Layout {
    Layout::of(&[large_layer(), Tar::default().file("tmp/app", text).end()])
}

fn with_app(registry: Registry) -> Registry {
    registry.push(&app("one"), "team/app:v1", &[]);
    registry
}

/// The directory must outlive the store's pulls.
fn logged_in(config: Value) -> (Store, TempDir) {
    let directory = TempDir::new().unwrap();
    fs::write(directory.path().join("config.json"), config.to_string()).unwrap();
    (Store::with(Options { docker_config: Some(directory.path().into()), ..Options::default() }), directory)
}

#[tokio::test]
async fn pulls_by_tag_then_finds_the_digest_offline() {
    let (registry, store, layout) = (with_app(Registry::open()), Store::new(), app("one"));
    let name = format!("{}/team/app", registry.address);
    let seen = Mutex::new(Vec::new());
    let image =
        store.images.pull(&format!("{name}:v1"), |progress| seen.lock().push(progress)).await.unwrap();
    assert_eq!(image.reference, format!("{name}@{}", layout.digest()));
    assert_matches_umoci(&image, &layout);
    let Progress { done_bytes, total_bytes } = *seen.lock().last().unwrap();
    assert!(done_bytes == total_bytes && total_bytes > 600_000);
    assert!(seen.lock().is_sorted_by_key(|progress| progress.done_bytes));
    assert!(store.items("partial").is_empty() && store.items("tmp").is_empty());

    registry.push(&app("two"), "team/app:v1", &["--format", "v2s2"]);
    let moved = store.pull(&format!("{name}:v1")).await.unwrap();
    assert_eq!((contents(&moved, "tmp/app"), moved.layers.last()), ("two".into(), image.layers.last()));
    assert_fails!(store.pull(&format!("{name}:v2")).await, NotFound, "check the name and tag");

    drop(registry);
    assert_eq!(store.pull(&image.reference).await.unwrap(), image);
}

#[tokio::test]
async fn indexes_and_compressions() {
    let (registry, store, layout) = (Registry::open(), Store::new(), Layout::empty());
    let pull = async |name: &str, image| {
        layout.list(&[("latest", image)]);
        registry.push(&layout, name, &[]);
        store.pull(&format!("{}/{name}@{}", registry.address, layout.digest())).await
    };
    assert_fails!(
        pull("foreign", layout.index(&["s390x", "riscv64"])).await,
        NotFound,
        "linux/riscv64, linux/s390x"
    );
    store.assert_no_image();
    let image = pull("multi", layout.index(&["s390x", ARCH, "riscv64"])).await.unwrap();
    assert_eq!(contents(&image, "arch"), ARCH);
    assert!(image.reference.ends_with(&layout.digest()));
    for (name, compress) in [("zstd", zstd as fn(&[u8]) -> _), ("plain", plain)] {
        let layer = Tar::default().file("kind", name).end();
        let image = pull(name, layout.image(&[layer.clone(), layer], compress, ARCH)).await.unwrap();
        assert_eq!(contents(&image, "kind"), name);
    }
}

#[tokio::test]
async fn passwords_from_the_file() {
    let registry = with_app(Registry::private());
    let (host, name) = (&registry.address, format!("{}/team/app:v1", registry.address));
    assert_fails!(Store::new().pull(&name).await, Denied, &format!("docker login {host}"));
    let (store, _config) =
        logged_in(json!({ "auths": { host: { "auth": STANDARD.encode("agent:wrong") } } }));
    assert_fails!(store.pull(&name).await, Denied, "your login");
    let (store, _config) = logged_in(json!({ "credsStore": "hibernal-absent" }));
    assert_fails!(store.pull(&name).await, Denied, "docker-credential-hibernal-absent");
    let (store, _config) =
        logged_in(json!({ "auths": { format!("https://{host}/v2/"): { "auth": STANDARD.encode(LOGIN) } } }));
    assert_eq!(contents(&store.pull(&name).await.unwrap(), "tmp/app"), "one");
}

/// Helpers are found on PATH, so the test runs itself again with its own there.
#[tokio::test]
async fn passwords_from_helpers() {
    if std::env::var_os("HELPERS_ON_PATH").is_none() {
        let bin = TempDir::new().unwrap();
        let good = r#"[ "$1" = get ] && case $(cat) in 127.0.0.1:*) echo '{"Username":"agent","Secret":"pass:word"}'; esac"#;
        for (name, script) in
            [("good", good), ("empty", "echo credentials not found in native keychain; exit 1")]
        {
            let path = bin.path().join(format!("docker-credential-{name}"));
            fs::write(&path, format!("#!/bin/sh\n{script}\n")).unwrap();
            fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
        }
        let path = format!("{}:{}", bin.path().display(), std::env::var("PATH").unwrap());
        let mut again = Command::new(std::env::current_exe().unwrap());
        again.args(["--exact", "pull::passwords_from_helpers", "--nocapture"]);
        let output = run(again.env("PATH", path).env("HELPERS_ON_PATH", "1"));
        return assert!(String::from_utf8_lossy(&output).contains("1 passed"));
    }
    let registry = with_app(Registry::private());
    let host = &registry.address;
    for config in [
        json!({ "credsStore": "good", "auths": { host: {} } }),
        json!({ "credsStore": "empty", "credHelpers": { host: "good" } }),
        json!({ "credsStore": "empty", "auths": { host: { "username": "agent", "password": "pass:word" } } }),
    ] {
        let (store, _config) = logged_in(config);
        store.pull(&format!("{host}/team/app:v1")).await.unwrap();
    }
}

/// The token service is a stand-in, and so is the storage that blobs are redirected to.
#[tokio::test]
async fn bearer_tokens_and_redirects() {
    let registry = with_app(Registry::open());
    let (upstream, behind_storage) = (registry.address.clone(), registry.address.clone());
    let storage = Proxy::start(move |request| forward(request, &behind_storage));
    let tokens = Proxy::start(|request| {
        let scoped =
            request.contains("scope=repository%3Ateam%2Fapp%3Apull") && request.contains("service=test");
        if scoped && request.contains(&STANDARD.encode(LOGIN)) {
            reply("200 OK", r#"{"token":"ticket"}"#)
        } else if scoped && request.starts_with("POST") && request.contains("refresh_token=identity") {
            reply("200 OK", r#"{"access_token":"ticket"}"#)
        } else {
            reply("200 OK", r#"{"token":"anonymous"}"#)
        }
    });
    let (realm, elsewhere) = (tokens.address.clone(), storage.address.clone());
    let front = Proxy::start(move |request| match request.split(' ').nth(1).unwrap() {
        _ if header(request, "authorization") != Some("Bearer ticket") => reply(
            &format!("401 No\r\nwww-authenticate: Bearer realm=\"http://{realm}/\",service=\"test\""),
            "",
        ),
        path if path.contains("/blobs/") => {
            reply(&format!("307 There\r\nlocation: http://{elsewhere}{path}"), "")
        }
        _ => forward(request, &upstream),
    });
    let (host, name) = (&front.address, format!("{}/team/app:v1", front.address));
    assert_fails!(Store::new().pull(&name).await, Denied, "docker login");
    for login in [
        json!({ "auth": STANDARD.encode(LOGIN) }),
        json!({ "auth": STANDARD.encode("agent:"), "identitytoken": "identity" }),
        json!({ "registrytoken": "ticket" }),
    ] {
        let (store, _config) = logged_in(json!({ "auths": { host: login } }));
        store.pull(&name).await.unwrap();
    }
    assert_eq!(tokens.requests().len(), 3);
    assert_eq!((storage.requests().len(), storage.requests_for("authorization").len()), (9, 0));
}

#[tokio::test]
async fn a_cut_pull_resumes_after_a_restart() {
    let (registry, store) = (with_app(Registry::open()), Store::new());
    let broken = Arc::new(AtomicBool::new(true));
    let (upstream, is_broken) = (registry.address.clone(), broken.clone());
    let proxy = Proxy::start(move |request| {
        let mut response = forward(request, &upstream);
        if is_broken.load(SeqCst) {
            response.truncate(100_000);
        }
        response
    });
    let name = format!("{}/team/app:v1", proxy.address);
    assert_fails!(store.pull(&name).await, Unavailable, &large_blob());
    store.assert_no_image();
    let held = store.items("partial").iter().map(|path| path.metadata().unwrap().len()).max().unwrap();
    assert!((300_000..400_000).contains(&held), "each of four attempts adds to the last: {held}");

    broken.store(false, SeqCst);
    let before = proxy.requests_for("/blobs/").len();
    let store =
        Store { images: ImageStore::open(store.directory.path(), Options::default()).unwrap(), ..store };
    assert_matches_umoci(&store.pull(&name).await.unwrap(), &app("one"));
    let [request] = &proxy.requests_for("/blobs/")[before..] else { panic!("finished blobs came again") };
    assert_eq!(header(request, "range"), Some(&*format!("bytes={held}-")));
}

#[tokio::test]
async fn a_bad_partial_or_a_server_without_ranges_starts_over() {
    let registry = with_app(Registry::open());
    let upstream = registry.address.clone();
    let no_ranges = Proxy::start(move |request| forward(&request.replace("range:", "x-range:"), &upstream));
    for host in [&registry.address, &no_ranges.address] {
        let store = Store::new();
        let partial = format!("partial/{}-{}", large_blob(), gzip(&large_layer()).len());
        fs::write(store.directory.path().join(partial), "garbage").unwrap();
        store.pull(&format!("{host}/team/app:v1")).await.unwrap();
        assert!(store.items("partial").is_empty());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pull_outlives_its_caller_and_is_shared() {
    let (registry, store) = (with_app(Registry::open()), Store::new());
    registry.push(&app("two"), "team/app:v2", &[]);
    let gate = Arc::new(OnceLock::new());
    let (upstream, proxy_gate, blob) = (registry.address.clone(), gate.clone(), large_blob());
    let proxy = Proxy::start(move |request| {
        if request.contains(&blob) {
            proxy_gate.wait();
        }
        forward(request, &upstream)
    });
    let [first, second] = ["v1", "v2"].map(|tag| format!("{}/team/app:{tag}", proxy.address));
    let impatient = async |name| tokio::time::timeout(Duration::from_millis(50), store.pull(name)).await;

    for name in [&first, &first, &second] {
        assert!(impatient(name).await.is_err());
    }
    gate.set(()).unwrap();
    let finished = async {
        while store.items("images").len() < 2 {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(120), finished).await.expect("both end with nobody waiting");
    assert_eq!(proxy.requests_for("/manifests/v1").len(), 1);
    assert_eq!(proxy.requests_for(&large_blob()).len(), 1);
    assert_eq!(contents(&store.pull(&second).await.unwrap(), "tmp/app"), "two");
}

#[tokio::test]
async fn corrupt_blobs_and_manifests_are_refused() {
    let (registry, store) = (with_app(Registry::open()), Store::new());
    let mut blob = gzip(&large_layer());
    blob[1000] ^= 1;
    fs::write(registry.blob_file(&large_blob()), blob).unwrap();
    assert_fails!(store.pull(&format!("{}/team/app:v1", registry.address)).await, Invalid, "is corrupt");

    let liar = Proxy::start(|request| match request.contains("/huge/") {
        true => reply("200 OK", &" ".repeat(5 << 20)),
        false => reply("200 OK", "{}"),
    });
    let pinned = format!("{}/app@{}", liar.address, app("one").digest());
    assert_fails!(store.pull(&pinned).await, Invalid, "the manifest is corrupt");
    assert_fails!(store.pull(&format!("{}/huge", liar.address)).await, Invalid, "over the limit");
    store.assert_no_image();
    assert!(store.items("partial").is_empty());
}

/// The clock is paused, so timeouts pass at once.
#[tokio::test(start_paused = true)]
async fn a_silent_server_is_given_up_on() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    assert_fails!(
        Store::new().pull(&format!("{}/app", silent.local_addr().unwrap())).await,
        Unavailable,
        "no answer"
    );
}

#[tokio::test]
async fn a_download_appears_only_if_verified() {
    let (server, directory) = (Proxy::start(|_| reply("200 OK", "program")), TempDir::new().unwrap());
    let (url, to) = (format!("http://{}/file", server.address), directory.path().join("file"));
    assert_fails!(download(&url, &sha256(b"another"), &to).await, Invalid, "is corrupt");
    let untrusted = Registry::private();
    let tls_url = format!("https://{}/", untrusted.address);
    assert_fails!(download(&tls_url, &sha256(b""), &to).await, Unavailable, "certificate");
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
    download(&url, &sha256(b"program"), &to).await.unwrap();
    assert_eq!(fs::read_to_string(to).unwrap(), "program");
}
