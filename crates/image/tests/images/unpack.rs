//! The mounted layers equal the tree from `umoci unpack`.

use std::{
    fs::File,
    os::unix::fs::{FileExt, MetadataExt},
    path::Path,
    process::Command,
    sync::Arc,
};

use hibernal_image::Image;
use tar::EntryType;

use crate::{
    fixture::{Layout, Store, Tar, noise, run},
    listing::{assert_matches_umoci, mounted},
};

fn tar() -> Tar {
    Tar::default()
}

#[track_caller]
fn check(store: &Store, layers: &[Vec<u8>]) -> Arc<Image> {
    let layout = Layout::of(layers);
    let image = store.import(&layout).unwrap();
    assert_matches_umoci(&image, &layout);
    image
}

fn base() -> Vec<u8> {
    tar()
        .dir("./", 0o751, 3)
        .dir("tmp", 0o1777, 0)
        .dir("home", 0o755, 0)
        .pax(&[("SCHILY.xattr.user.note", b"mine")])
        .dir("home/agent", 0o700, 1000)
        .file("home/agent/old", "old")
        .dir("home/agent/sub", 0o750, 1000)
        .file("home/agent/sub/deep", "deep")
        .dir("usr", 0o755, 0)
        .dir("usr/lib", 0o755, 5)
        .pax(&[("SCHILY.xattr.user.tool", b"yes")])
        .file_as("usr/lib/tool", 0o4755, 9, "tool")
        .link("usr/alias", "usr/lib/tool")
        .file("usr/lib/other", "other")
        .symlink("lib", "usr/lib")
        .symlink("absolute", "/usr/../usr/lib")
        .symlink("dangling", "made/later")
        .end()
}

#[test]
fn every_kind_of_entry() {
    // Version 2, with a newline among its bytes: CAP_DAC_OVERRIDE and CAP_FOWNER.
    let capability = [[1, 0, 0, 2], [b'\n', 0, 0, 0], [0; 4], [0; 4], [0; 4]].concat();
    let layer = tar()
        .dir("/", 0o750, 4)
        .dir("shared", 0o2775, 50)
        .file("shared/roots", "root's")
        .file_as("./setuid", 0o6755, 1000, "setuid")
        .file_as("open", 0o666, 0, "")
        .file_as("closed", 0, 0, "secret")
        .file("large", noise(700_001))
        .pax(&[("SCHILY.xattr.security.capability", &capability), ("SCHILY.xattr.user.lines", b"a\nb=c\0")])
        .file_as("capable", 0o755, 12, "capable")
        .pax(&[("mtime", b"1234567890.0123456789"), ("uid", b"4000000000")])
        .file("precise", "")
        .pax(&[("mtime", b"-1.25")])
        .file("ancient", "")
        .file(&format!("{}/é {}", "d".repeat(200), "f".repeat(200)), "long")
        .symlink("far", &"t/".repeat(300))
        .link("hard", "./setuid")
        .link("hard-symlink", "far")
        .header(EntryType::Fifo, "pipe", "", (0o660, 8), 0)
        .file("late/child", "")
        .dir("late", 0o500, 6)
        .end();
    check(&Store::new(), &[layer]);
}

#[test]
fn a_later_entry_replaces_an_earlier_one() {
    let layer = tar()
        .file("twice", "first")
        .link("kept", "twice")
        .file("twice", "second")
        .file("was-dir/a/b", "")
        .file("was-dir0/stays", "")
        .file("was-dir", "file")
        .file("home", "hides the lower directory")
        .dir("home", 0o711, 0)
        .dir("lib", 0o700, 0)
        .file("lib/own", "")
        .symlink("tmp", "usr")
        .file("tmp/through", "")
        .end();
    check(&Store::new(), &[base(), layer]);
}

#[test]
fn deleted_files_stay_deleted() {
    let store = Store::new();
    for layer in [
        tar().file("usr/lib/.wh.other", "").file(".wh.home", "").file("home/.wh.agent", ""),
        tar().file("home/.wh.agent", "").file(".wh.home", ""),
        tar().file("home/agent/before", "").file("home/agent/.wh..wh..opq", "").file("home/agent/after", ""),
        tar().file("home/.wh..wh..opq", "").file("home/agent/new", ""),
        tar().file(".wh.home", "").dir("home", 0o700, 1).file("home/new", ""),
        tar().file(".wh.home", "").file("home/agent/new", ""),
        tar().dir("home", 0o700, 1).file("home/new", "").file(".wh.home", "").file("home/.wh.new", ""),
        tar().file("home", "a file now").file("home/.wh.agent", ""),
        tar().dir("new", 0o755, 0).file("new/.wh.nothing", "").file("nowhere/.wh.nothing", ""),
        tar().file("lib/.wh.other", ""),
        tar().file(".wh..wh..opq", "").file("alone", ""),
    ] {
        check(&store, &[base(), layer.end(), tar().file("top", "").end()]);
    }
}

#[test]
fn a_directory_with_no_entry_keeps_what_is_below() {
    let upper = tar().file("tmp/a", "").file("home/agent/sub/b", "").file("fresh/c", "").end();
    let store = Store::new();
    let image = check(&store, &[base(), upper.clone(), tar().file("tmp/d", "").end()]);
    assert_eq!(mounted(&image)[Path::new("tmp")].mode, "41777");
    let other = check(&store, &[tar().dir("tmp", 0o700, 2).end(), upper]);
    assert_eq!(image.layers[2], other.layers[1], "one copy serves both images");
}

#[test]
fn an_entry_follows_a_symlink_from_below() {
    let upper = tar().file("lib/a", "").file("absolute/sub/b", "").file("dangling/c", "").end();
    let store = Store::new();
    let image = check(&store, &[base(), upper.clone(), tar().link("a", "lib/a").end()]);
    assert_eq!(mounted(&image)[Path::new("lib")].contents, "usr/lib");
    check(&store, &[upper]);
}

#[test]
fn a_hard_link_reaches_a_file_below() {
    let store = Store::new();
    let alone = check(&store, &[base()]);
    check(&store, &[base(), tar().link("a", "lib/tool").link("b", "usr/alias").link("c", "lib").end()]);
    assert_eq!(
        alone.layers[1].join("usr/lib/tool").metadata().unwrap().nlink(),
        2,
        "the shared layer is as it was"
    );
}

#[test]
fn a_layer_may_come_twice_or_not_at_all() {
    let store = Store::new();
    let repeated = tar().file("tmp/a", "again").file("usr/lib/.wh.other", "").end();
    let between = tar().dir("tmp", 0o700, 4).file("tmp/a", "between").file("usr/lib/other", "").end();
    let empty = tar().end();
    let image = check(&store, &[base(), repeated.clone(), empty.clone(), between, empty, repeated]);
    assert_eq!(image.layers.len(), 5);
    check(&store, &[]);
}

#[test]
fn sparse_files_keep_their_holes() {
    let source = tempfile::tempdir().unwrap();
    let name = "s".repeat(120);
    let file = File::create(source.path().join(&name)).unwrap();
    file.set_len(8 << 20).unwrap();
    for island in 1..30 {
        file.write_all_at(b"island", island << 18).unwrap();
    }
    let pax = ["0.0", "0.1", "1.0"].map(|version| format!("--format=posix --sparse-version={version}"));
    for format in pax.into_iter().chain(["--format=gnu".into()]) {
        let layer = run(Command::new("tar").arg("-cS").args(format.split(' ')).arg(".").current_dir(&source));
        let store = Store::new();
        let image = store.import(&Layout::of(std::slice::from_ref(&layer))).unwrap();
        let unpacked = image.layers[1].join(&name);
        assert!(
            std::fs::read(&unpacked).unwrap() == std::fs::read(source.path().join(&name)).unwrap(),
            "{format}"
        );
        assert!(unpacked.metadata().unwrap().blocks() * 512 < 1 << 20, "{format}");
        // umoci refuses GNU's own format.
        if format != "--format=gnu" {
            check(&store, &[layer]);
        }
    }
}

/// Seeded stacks of layers over a few names, so that entries, links and whiteouts keep meeting.
#[test]
fn random_stacks() {
    let store = Store::new();
    for seed in 0..20 {
        let mut dice = noise(1000 + seed).into_iter().map(usize::from);
        let mut roll = |sides| dice.next().unwrap() % sides;
        let mut layers = vec![tar().dir("a", 0o750, 1).dir("b", 0o1777, 2).symlink("l", "a/b").end()];
        for _ in 0..4 {
            let mut layer = tar();
            for _ in 0..roll(3) {
                layer = layer.file(
                    ["a/.wh.a", "a/.wh.b", ".wh.b", "b/.wh..wh..opq", "l/.wh.f", "b/.wh.f"][roll(6)],
                    "",
                );
            }
            for _ in 0..4 {
                let directory = ["a", "b", "a/a", "a/b", "b/a", "l/a", "a/b/a"][roll(7)];
                layer = match roll(3) {
                    0 => layer.dir(directory, 0o700 + roll(64) as u32, roll(9) as u64),
                    1 => layer.symlink(&format!("{directory}/f"), "g"),
                    _ => layer.file(&format!("{directory}/f"), roll(100).to_string()),
                };
            }
            layers.push(layer.end());
        }
        println!("seed {seed}");
        check(&store, &layers);
    }
}
