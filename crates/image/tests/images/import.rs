//! Archive formats, names and the store's directory.

use std::{fs, process::Command};

use hibernal_image::{ImageStore, Options, RunConfig};
use serde_json::json;

use crate::{
    fixture::{ARCH, Layout, Store, Tar, assert_fails, gzip, noise, plain, run, sha256, zstd},
    listing::{assert_matches_umoci, contents},
    servers::Proxy,
};

fn layers() -> Vec<Vec<u8>> {
    let repeated = Tar::default().file("a", "first").file("noise", noise(300_000)).end();
    vec![repeated.clone(), Tar::default().file("a", "second").file("b", "").end(), repeated]
}

#[test]
fn any_compression_and_any_order_give_one_image() {
    let layout = Layout::of(&layers());
    let index_first = run(Command::new("tar").args(["-c", "index.json", "blobs"]).current_dir(layout.path()));
    for archive in [layout.archive(), gzip(&layout.archive()), zstd(&index_first)] {
        let store = Store::new();
        let images = store.images.import(&archive[..], None).unwrap();
        assert_eq!(images[0].reference, format!("localhost/imported@{}", layout.digest()));
        assert_matches_umoci(&images[0], &layout);
        let config = RunConfig {
            entrypoint: vec![],
            cmd: vec!["serve".into(), "now".into()],
            env: vec!["A=b".into()],
            user: "0:0".into(),
            working_dir: "/srv".into(),
            exposed_ports: vec![80, 8080],
        };
        assert_eq!(images[0].config, config);
        for blob in fs::read_dir(layout.path().join("blobs/sha256")).unwrap().map(Result::unwrap) {
            let kept = store.directory.path().join("blobs").join(blob.file_name());
            assert!(fs::read(kept).unwrap() == fs::read(blob.path()).unwrap());
        }
    }
}

#[test]
fn a_layer_is_stored_once_however_it_is_compressed() {
    let store = Store::new();
    let images = [plain, gzip, zstd].map(|compress| {
        let layout = Layout::empty();
        layout.blob("layer.v1.tar", &Tar::default().file("unused", "").end());
        layout.blob("layer.v1.tar", &gzip(b"unused, and no tar archive"));
        layout.list(&[("latest", layout.image(&layers(), compress, ARCH))]);
        store.import(&layout).unwrap()
    });
    assert!(images.iter().all(|image| image.layers == images[0].layers));
    assert_eq!(store.items("layers").len(), 3);
}

#[tokio::test]
async fn docker_save_in_both_formats() {
    let (layout, registry) = (Layout::of(&layers()), Proxy::not_found());
    let name = format!("{}/app", registry.address);
    let saved = layout.path().join("saved.tar");
    let (from, to) =
        (format!("oci:{}", layout.path().display()), format!("docker-archive:{}", saved.display()));
    run(Command::new("skopeo").args(["--insecure-policy", "copy", &from, &format!("{to}:{name}:v1")]));

    // Docker's own old format, where a repeated layer is a link, and its new one.
    let ([first, second, _], ids) = (<[_; 3]>::try_from(layers()).unwrap(), layers());
    let ids: Vec<_> = ids.iter().map(|layer| format!("sha256:{}", sha256(layer))).collect();
    let list = json!([{
        "Config": "c.json", "RepoTags": [format!("{name}:v1")], "Layers": ["1/layer.tar", "2/layer.tar", "3/layer.tar"],
    }]);
    let old = Tar::default()
        .symlink("3/layer.tar", "../1/layer.tar")
        .file("1/layer.tar", first)
        .file("2/layer.tar", second)
        .file("c.json", json!({ "rootfs": { "diff_ids": ids } }).to_string())
        .file("manifest.json", list.to_string());
    let new = Layout::empty();
    let mut entry = new.image(&layers(), plain, ARCH);
    entry["annotations"] = json!({ "io.containerd.image.name": format!("{name}:v1"), "org.opencontainers.image.ref.name": "v1" });
    fs::write(new.path().join("index.json"), json!({ "manifests": [entry] }).to_string()).unwrap();
    fs::write(new.path().join("manifest.json"), "[]").unwrap();

    for archive in [fs::read(saved).unwrap(), old.end(), new.archive()] {
        let store = Store::new();
        let image = store.images.import(&archive[..], None).unwrap().remove(0);
        assert_matches_umoci(&image, &layout);
        assert_eq!(store.pull(&format!("{name}:v1")).await.unwrap(), image);
    }
    assert_eq!(registry.requests(), [] as [String; 0]);
}

#[tokio::test]
async fn imported_images_are_found_offline_and_after_a_restart() {
    let registry = Proxy::not_found();
    let (name, other) = (format!("{}/app", registry.address), format!("{}/other", registry.address));
    let (store, first, second) = (Store::new(), Layout::of(&layers()[..1]), Layout::of(&layers()[1..2]));
    store.images.import(&first.archive()[..], Some(&name)).unwrap();
    let image = store.images.import(&second.archive()[..], Some(&name)).unwrap().remove(0);
    assert_eq!(image.reference, format!("{name}@{}", second.digest()));

    fs::create_dir_all(store.directory.path().join("tmp/crashed/layers")).unwrap();
    let store =
        Store { images: ImageStore::open(store.directory.path(), Options::default()).unwrap(), ..store };
    assert!(store.items("tmp").is_empty());
    assert_eq!(store.pull(&name).await.unwrap(), image);
    let by_digest = store.pull(&format!("{other}:v9@{}", first.digest())).await.unwrap();
    assert_eq!(by_digest.reference, format!("{other}@{}", first.digest()));
    assert_eq!(contents(&by_digest, "a"), "first");
    assert_eq!(registry.requests(), [] as [String; 0]);

    store.items("images").iter().for_each(|record| fs::write(record, "sha256:0\n{}").unwrap());
    assert!(store.pull(&name).await.unwrap_err().to_string().contains("checksum is wrong"));
    fs::write(store.directory.path().join("version"), "hibernal-images 2\n").unwrap();
    assert_fails!(
        ImageStore::open(store.directory.path(), Options::default()).map(drop),
        Invalid,
        "another version"
    );
}

#[test]
fn several_images_and_platforms() {
    let (layout, store) = (Layout::empty(), Store::new());
    layout.list(&[("one", layout.index(&["s390x", "riscv64"]))]);
    assert_fails!(store.import(&layout), NotFound, "its platforms are: linux/riscv64, linux/s390x");
    layout.list(&[("one", layout.image(&layers(), gzip, "s390x"))]);
    assert_fails!(store.import(&layout), NotFound, "linux/s390x");
    store.assert_no_image();

    layout.list(&[("one", layout.index(&["s390x", ARCH])), ("two", layout.image(&layers(), gzip, ARCH))]);
    assert_fails!(store.images.import(&layout.archive()[..], Some("app:v1")), Invalid, "several images");
    let images = store.images.import(&layout.archive()[..], Some("app")).unwrap();
    assert_eq!(images[0].reference, format!("app@{}", layout.digest()));
    assert_eq!((contents(&images[0], "arch"), contents(&images[1], "a")), (ARCH.into(), "first".into()));
}

#[test]
fn a_broken_archive_leaves_nothing() {
    let (layout, store) = (Layout::of(&layers()), Store::new());
    let whole = layout.archive();
    let blob = layout.blob_path(&layout.blob("layer.v1.tar+gzip", &gzip(&layers()[1])));
    fs::write(&blob, gzip(&layers()[0])).unwrap();
    let corrupt = layout.archive();
    fs::remove_file(blob).unwrap();
    for (archive, text) in [
        (corrupt, "is corrupt"),
        (layout.archive(), "is missing"),
        (whole[..whole.len() / 2].into(), "ends in the middle of a file"),
        (b"FROM debian\n".into(), "not a tar archive"),
        (Vec::new(), "docker save"),
        (layers().remove(0), "docker save"),
    ] {
        assert_fails!(store.images.import(&archive[..], None), Invalid, text);
        store.assert_no_image();
    }
}
