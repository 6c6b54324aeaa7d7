//! Forged listings. `round_trip` and `overlay` generate the sound ones.

use std::os::unix::fs::{FileTypeExt, MetadataExt};

use hibernal_fuzz::mishap;
use hibernal_snapshot::tree::Target;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::hostile::{DIRECTORY, FIFO, FILE, Forged, SYMLINK, Scene, WHITEOUT, entry, scene, stream};
use crate::inline::unpack;
use crate::listing::{listing, walk};

/// With the fields for a size, a time and an attribute.
const WORDS: &[&[u8]] =
    &[b"../", b"\x38\xff\xff\x7f", b"\x30\xff\xff\xff\xff\x0f", b"\x52\x08\x0a\x06user.a", b"\xff\xff\x0f\0"];
/// `@` stands for the absolute path of the directory outside.
const PATHS: &[&str] = &[
    "./a",
    "./b",
    "./a",
    "./b",
    "./a/b",
    "./a/secret",
    "./b/secret",
    "./a/..",
    ".",
    "../outside/secret",
    "@/secret",
];
const TARGETS: &[&str] = &["../outside", "../outside/secret", "@", "@/secret", "a", ".."];
const MODES: &[u32] = &[FILE, DIRECTORY, DIRECTORY, SYMLINK, SYMLINK, FIFO, WHITEOUT, 0o060_666];

#[test]
fn no_listing_reaches_outside_its_root_or_makes_a_device() {
    let hard_link = prop_oneof![4 => Just(""), 1 => select(PATHS)];
    let entries = vec((select(PATHS), select(MODES), select(TARGETS), hard_link), 1..8);
    let inputs = (entries, select(&[Target::Empty, Target::Merged][..]), mishap(WORDS));
    hibernal_fuzz::run(300, inputs, |(entries, target, mishap)| {
        let Scene { _parent, root, outside } = scene();
        let before = listing(&outside);
        let forge_all = |outside: &str| {
            let spell = |path: &str| path.replace('@', outside).into_bytes();
            let forge = |&(path, mode, target, link)| Forged {
                symlink_target: spell(target),
                hard_link_to: spell(link),
                ..entry(spell(path), mode)
            };
            Vec::from_iter(entries.iter().map(forge))
        };
        // Damage could cut an absolute path down to one of the machine's own directories.
        let _ = unpack(&mishap.damage(&stream(&forge_all("../outside"))), &root, target);
        // A refusal ends a listing, so each entry also gets a try on what the others have left.
        for entry in forge_all(outside.to_str().unwrap()).chunks(1) {
            let _ = unpack(&stream(entry), &root, target);
        }

        assert_eq!(listing(&outside), before);
        assert_eq!(outside.join("secret").metadata().unwrap().nlink(), 1);
        for (path, metadata) in walk(_parent.path()).into_iter().skip(1) {
            assert!(path.starts_with(&root) || path.starts_with(&outside), "{path:?}");
            assert!(!metadata.file_type().is_block_device() && metadata.rdev() == 0);
        }
    });
}
