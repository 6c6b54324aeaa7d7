//! Images that try to leave their directory or exhaust the machine. Every target is the test's own.

use std::{
    fs,
    os::unix::fs::{FileExt, MetadataExt},
    path::Path,
};

use tar::EntryType;

use crate::{
    fixture::{ARCH, Layout, Store, Tar, assert_fails, gzip, noise, sha256, zstd},
    listing::mounted,
};

fn tar() -> Tar {
    Tar::default()
}

#[track_caller]
fn assert_refused(layout: &Layout, text: &str) {
    let store = Store::new();
    assert_fails!(store.import(layout), Invalid, text);
    store.assert_no_image();
}

#[test]
fn nothing_outside_the_layer_is_touched_or_read() {
    let outside = tempfile::tempdir().unwrap();
    let secret = outside.path().join("secret");
    fs::write(&secret, "secret").unwrap();
    let state = || {
        let changed = |path: &Path| path.metadata().map(|stat| (stat.ctime(), stat.ctime_nsec())).unwrap();
        (changed(outside.path()), changed(&secret), fs::read(&secret).unwrap())
    };
    let before = state();

    let absolute = outside.path().to_str().unwrap();
    for way_out in [absolute.into(), format!("{}{absolute}", "../".repeat(12))] {
        let to_secret = format!("{way_out}/secret");
        let doors = || tar().symlink("door", &way_out).symlink("peephole", &to_secret);
        let attempts: [&dyn Fn(Tar) -> Tar; 9] = [
            &|tar| tar.file(&to_secret, "overwritten"),
            &|tar| tar.file("door/secret", "overwritten").file("door/new/file", ""),
            &|tar| tar.file("peephole", "overwritten"),
            &|tar| tar.dir("door", 0o777, 5).dir("peephole", 0o777, 5),
            &|tar| tar.dir("d", 0o777, 5).dir("d/secret", 0o777, 5).symlink("d", &way_out),
            &|tar| tar.file("door/.wh.secret", "").file("door/.wh..wh..opq", ""),
            &|tar| tar.link("stolen", "peephole"),
            &|tar| tar.link("stolen", "door/secret"),
            &|tar| tar.link("stolen", &to_secret),
        ];
        for (number, attempt) in attempts.into_iter().enumerate() {
            for layers in [vec![attempt(doors()).end()], vec![doors().end(), attempt(tar()).end()]] {
                let store = Store::new();
                let outcome = store.import(&Layout::of(&layers));
                if number < 7 {
                    assert!(mounted(&outcome.unwrap()).values().all(|item| item.contents != "secret"));
                } else {
                    assert_fails!(outcome, Invalid, "not a file of the image");
                }
                assert_eq!(state(), before, "attempt {number}");
            }
        }
    }
}

#[test]
fn overlay_attributes_and_devices_are_dropped() {
    let lower = tar().file("etc/kept", "").file("hidden/file", "").file("disk", "replaced").end();
    let upper = tar()
        .pax(&[("SCHILY.xattr.trusted.overlay.opaque", b"y"), ("SCHILY.xattr.trusted.other", b"y")])
        .dir("etc", 0o755, 0)
        .pax(&[("SCHILY.xattr.trusted.overlay.redirect", b"/hidden")])
        .dir("moved", 0o755, 0)
        .header(EntryType::Block, "disk", "", (0o666, 0), 0)
        .header(EntryType::Char, "moved/null", "", (0o666, 0), 0)
        .link("disk2", "disk")
        .end();
    let store = Store::new();
    let listing = mounted(&store.import(&Layout::of(&[lower, upper])).unwrap());
    let paths: Vec<_> = listing.keys().map(|path| path.to_str().unwrap()).collect();
    assert_eq!(paths, ["", "etc", "etc/kept", "hidden", "hidden/file", "moved"]);
    assert!(listing.values().all(|item| item.xattrs.is_empty()));
    assert_eq!(store.directory.path().metadata().unwrap().mode() & 0o777, 0o700);
}

#[test]
fn malformed_and_oversized_layers_are_refused() {
    let sparse = |size: &[u8], map: &[u8]| tar().pax(&[("GNU.sparse.size", size), ("GNU.sparse.map", map)]);
    for (layer, text) in [
        (tar().symlink(".", "elsewhere"), "the root must be a directory"),
        (tar().file("a/.wh...", ""), "names no file"),
        (tar().symlink("a", "b").symlink("b", "a").file("a/c", ""), "loop"),
        (tar().symlink("a", &"b/../".repeat(200)).file("a/c", ""), "limit of 256 parts"),
        (tar().symlink("a", ""), "has no target"),
        (
            tar().pax(&[(&format!("SCHILY.xattr.user.{}", "a".repeat(300)), b"b")]).file("a", ""),
            "the attribute",
        ),
        (tar().file("a", "").file("a/b", ""), "Not a directory"),
        (tar().dir("a", 0o755, 0).link("b", "a"), "not a file of the image"),
        (tar().file(&"a/".repeat(300), ""), "256 levels"),
        (tar().file(&"a".repeat(300), ""), "File name too long"),
        (tar().pax(&[("uid", b"4294967295")]).file("a", ""), "uid is out of range"),
        (tar().header(EntryType::XHeader, "pax", "", (0, 0), 1 << 30), "header is over the limit"),
        (tar().header(EntryType::GNULongName, "name", "", (0, 0), 1 << 30), "header is over the limit"),
        ((0..3000).fold(tar(), |tar, _| tar.pax(&[])), "header is over the limit"),
        (tar().header(EntryType::Regular, "bomb", "", (0, 0), 4 << 30), "over this layer's limit"),
        (tar().header(EntryType::Regular, "cut", "", (0, 0), 1 << 20), "ends in the middle of a file"),
        (sparse(b"9000000000000", b"0,0").file("holes", ""), "unpacked bytes"),
        (sparse(b"10", b"18446744073709551615,2").file("holes", "ab"), "map does not match"),
        (Tar(noise(2000)), "not a tar archive"),
    ] {
        assert_refused(&Layout::of(&[tar().file("good", "").end(), layer.end()]), text);
    }
}

#[test]
fn endless_padding_is_refused() {
    let layout = Layout::empty();
    let blob = zstd(&vec![0; 16 << 20]).repeat(1024);
    layout.list(&[("latest", layout.image_of_blobs(&[blob], vec![sha256(b"")], ARCH))]);
    assert_refused(&layout, "grow past their limit");
}

#[test]
fn oversized_documents_are_refused() {
    assert_refused(&Layout::of(&vec![tar().end(); 129]), "129 layers; the limit is 128");

    let layout = Layout::empty();
    layout.list(&[("latest", layout.blob("manifest.v1+json", &vec![b' '; 5 << 20]))]);
    assert_refused(&layout, "over the limit");

    let nest = |inner, _| layout.blob("index.v1+json", format!(r#"{{"manifests":[{inner}]}}"#).as_bytes());
    layout.list(&[("latest", (0..5).fold(layout.image(&[], gzip, ARCH), nest))]);
    assert_refused(&layout, "nest deeper");
}

#[test]
fn a_known_diff_id_does_not_stand_in_for_its_content() {
    let (private, other) = (tar().file("private", "").end(), tar().file("other", "").end());
    let store = Store::new();
    store.import(&Layout::of(std::slice::from_ref(&private))).unwrap();
    let layout = Layout::empty();
    layout.list(&[("latest", layout.image_of_blobs(&[gzip(&other)], vec![sha256(&private)], ARCH))]);
    assert_fails!(store.import(&layout), Invalid, "is corrupt");
}

#[test]
fn a_hard_link_to_a_lower_file_keeps_its_holes() {
    let map = [("GNU.sparse.size", &b"100000000"[..]), ("GNU.sparse.map", b"1,2,50000000,2")];
    let layers = [tar().pax(&map).file("holes", "abcd").end(), tar().link("twin", "holes").end()];
    let store = Store::new();
    store.import(&Layout::of(&layers)).unwrap();
    let twin =
        store.items("layers").iter().find_map(|layer| fs::File::open(layer.join("fs/twin")).ok()).unwrap();
    let metadata = twin.metadata().unwrap();
    assert!(metadata.len() == 100_000_000 && metadata.blocks() < 10_000, "{metadata:?}");
    for (offset, expected) in [(0, b"\0ab\0"), (49_999_999, b"\0cd\0")] {
        let mut found = [1; 4];
        twin.read_exact_at(&mut found, offset).unwrap();
        assert_eq!(&found, expected);
    }
}
