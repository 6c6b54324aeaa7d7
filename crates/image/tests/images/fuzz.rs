//! Generated stacks of layers, sound and damaged. `unpack` compares sound ones with umoci.

use std::{
    fs,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::Path,
};

use hibernal_fuzz::{Mishap, mishap};
use hibernal_image::{Error, ImageStore, Options};
use proptest::{collection::vec, prelude::*, sample::select};
use tar::{EntryType, Header};
use tempfile::TempDir;

use crate::fixture::{ARCH, Layout, Store, Tar, gzip, plain, zstd};

const WORDS: &[&[u8]] =
    &[b"../", b".wh.", b"77777777777", b"99999999999999999999", b"-1", b"\n", b"=", b",", b"S", b"x", b"L"];
/// `@` stands for the absolute path of the directory outside.
const PATHS: &[&str] = &[
    "a",
    "b",
    "a",
    "b",
    "a/b",
    "b/a",
    "a/b/a",
    "a/secret",
    "b/secret",
    ".wh.a",
    "a/.wh.b",
    "a/.wh.secret",
    "b/.wh..wh..opq",
    "a/.wh.b/a",
    "./",
    "../../../../../outside/secret",
    "@/secret",
];
const TARGETS: &[&str] =
    &["a", "b", "a/b", "b/secret", "/", "..", "", "@", "@/secret", "../../../../../outside"];
const KINDS: &[u8] = b"0005552221136S";
const RECORDS: &[&[(&str, &[u8])]] = &[
    &[("mtime", b"-1.5")],
    &[("mtime", b"9223372036854775807.999999999")],
    &[("size", b"2"), ("uid", b"4294967294")],
    &[("SCHILY.xattr.user.a", b"\0\n")],
    &[("SCHILY.xattr.user.", b"nameless")],
    &[(
        "SCHILY.xattr.system.posix_acl_default",
        b"\x02\0\0\0\x01\0\x07\0\0\0\0\0\x04\0\x05\0\0\0\0\0\x20\0\0\0\0\0\0\0",
    )],
    &[("SCHILY.xattr.security.capability", b"short")],
    &[("SCHILY.xattr.trusted.overlay.redirect", b"/b")],
    &[("GNU.sparse.size", b"9000000000"), ("GNU.sparse.map", b"1,1,8000000000,1")],
    &[("GNU.sparse.major", b"1"), ("GNU.sparse.realsize", b"9")],
];
/// A map of holes in PAX's format 1.0.
const INLINE_MAP: &[u8] = b"1\n3\n2\n";

type Item = (u8, &'static str, &'static str, &'static [(&'static str, &'static [u8])]);

fn layer(items: &[Item], outside: &Path) -> Vec<u8> {
    let spell = |path: &str| path.replace('@', outside.to_str().unwrap());
    let add = |tar: Tar, &(kind, path, target, records): &Item| {
        let tar = if records.is_empty() { tar } else { tar.pax(records) };
        let has_map = records.iter().any(|(key, _)| *key == "GNU.sparse.major");
        let map = if has_map { Tar::default().body(INLINE_MAP).0 } else { Vec::new() };
        match kind {
            b'0' => tar.file_as(&spell(path), 0o4755, 5, [&map[..], b"ab"].concat()),
            _ => tar.header(EntryType::new(kind), &spell(path), &spell(target), (0o777, 5), 0),
        }
    };
    items.iter().fold(Tar::default(), add).0
}

/// Most of a block is padding, so this edits the part of one that is in use, and mends its checksum.
fn damage(layer: &mut [u8], block: prop::sample::Index, mishap: &Mishap) {
    let block = block.get_mut(layer.as_chunks_mut::<512>().0);
    let is_header = block[257..].starts_with(b"ustar");
    let used =
        if is_header { 96..170 } else { 0..block.iter().rposition(|byte| *byte != 0).map_or(1, |at| at + 1) };
    let damaged = mishap.damage(&block[used.clone()]);
    block[used].iter_mut().zip(damaged).for_each(|(slot, byte)| *slot = byte);
    if is_header {
        let mut header = Header::from_byte_slice(block).clone();
        header.set_cksum();
        *block = *header.as_bytes();
    }
}

/// Returns the bytes that it takes on disk.
fn assert_harmless(path: &Path) -> u64 {
    let metadata = path.symlink_metadata().unwrap();
    assert!(!metadata.file_type().is_block_device() && metadata.rdev() == 0, "{path:?}");
    assert!(rustix::fs::lgetxattr(path, "trusted.overlay.redirect", &mut [0; 64]).is_err(), "{path:?}");
    let children = metadata.is_dir().then(|| fs::read_dir(path).unwrap()).into_iter().flatten();
    metadata.blocks() * 512 + children.map(|child| assert_harmless(&child.unwrap().path())).sum::<u64>()
}

#[test]
fn an_image_is_refused_as_invalid_or_unpacked_small_and_within_the_store() {
    let records = prop_oneof![3 => Just(&[][..]), 1 => select(RECORDS)];
    let layers = vec(vec((select(KINDS), select(PATHS), select(TARGETS), records), 1..4), 1..4);
    let compress = select(vec![plain as fn(&[u8]) -> Vec<u8>, gzip, zstd]);
    let inputs = (layers, compress, any::<prop::sample::Index>(), mishap(WORDS));
    hibernal_fuzz::run(100, inputs, |(layers, compress, block, mishap)| {
        // In memory, since an import syncs its disk.
        let scene = TempDir::new_in("/dev/shm").unwrap();
        let (outside, directory) = (scene.path().join("outside"), TempDir::new_in(&scene).unwrap());
        let secret = outside.join("secret");
        fs::create_dir(&outside).unwrap();
        fs::write(&secret, "secret").unwrap();
        let state = || {
            let stat = |path: &Path| {
                path.metadata().map(|it| (it.mode(), it.uid(), it.nlink(), it.mtime())).unwrap()
            };
            (
                stat(&outside),
                stat(&secret),
                fs::read(&secret).unwrap(),
                fs::read_dir(&outside).unwrap().count(),
            )
        };
        let before = state();

        let mut layers = Vec::from_iter(layers.iter().map(|items| layer(items, &outside)));
        damage(layers.last_mut().unwrap(), block, &mishap);
        let layout = Layout::empty();
        layout.list(&[("latest", layout.image(&layers, compress, ARCH))]);
        let store =
            Store { images: ImageStore::open(directory.path(), Options::default()).unwrap(), directory };
        // Layers are unpacked on other threads. An archive is read on this one, where memory is counted.
        let misread = store.images.import(&mishap.damage(&compress(layers.last().unwrap()))[..], None);
        assert!(matches!(misread, Err(Error::Invalid(_))), "{misread:?}");
        match store.import(&layout) {
            Ok(_) => assert!(assert_harmless(store.directory.path()) < 1 << 20),
            Err(Error::Invalid(_)) => store.assert_no_image(),
            Err(other) => panic!("{other:?}"),
        }
        assert_eq!(state(), before);
        assert_eq!(fs::read_dir(&scene).unwrap().count(), 2);
    });
}
