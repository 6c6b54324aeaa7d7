//! Objects in storage tell nothing, and are used only while they are as they were written.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use hibernal_api::node::{Secret, SnapshotRef};
use hibernal_snapshot::{Error, FORMAT_VERSION};
use proptest::prelude::*;
use proptest::sample::Index;
use tempfile::TempDir;

use crate::listing::assert_same;
use crate::node::{
    HASH_KEY, Node, PAGE, Parents, ROOMY, TREE, Taken, files_under, noise, path_of, provenance,
};
use crate::{scratch, seeded};

/// Two generations. The newer has packs of its own, and shares the older one's.
struct Stored {
    node: Node,
    tree: TempDir,
    memory: Vec<u8>,
    older: Taken,
    newer: Taken,
}

fn stored(contents: fn(u64) -> Vec<u8>) -> Stored {
    let (node, tree) = (Node::new(ROOMY), scratch());
    fs::write(tree.path().join("old"), contents(1)).unwrap();
    let older = node.store(tree.path(), Some(&contents(2)), Parents::default());
    fs::write(tree.path().join("new"), contents(3)).unwrap();
    let memory = [contents(2), contents(4)].concat();
    let newer = node.store(tree.path(), Some(&memory), older.as_previous());
    assert_eq!(newer.written.objects.len(), 5);
    Stored { node, tree, memory, older, newer }
}

/// A pack of it has several frames.
fn large(seed: u64) -> Vec<u8> {
    noise(seed, 300 * PAGE)
}

fn small(seed: u64) -> Vec<u8> {
    vec![seed as u8; PAGE]
}

impl Stored {
    #[track_caller]
    fn assert_refused(&self, node: &Node, uri: &str) -> Error {
        let error = node.restore(&self.newer.reference).err().expect("it was restored");
        let is_lasting =
            matches!(error, Error::Damaged { .. } | Error::Missing { .. } | Error::TooNew { .. });
        assert!(is_lasting && error.to_string().starts_with(&format!("{uri} ")), "{uri}: {error}");
        error
    }

    #[track_caller]
    fn assert_restores(&self, node: &Node) {
        let restored = node.restore(&self.newer.reference).unwrap();
        assert_same(self.tree.path(), restored.tree.path());
        assert!(restored.pages() == self.memory);
    }
}

#[test]
fn a_snapshot_tells_what_it_needs_and_holds() {
    let stored = stored(small);
    let snapshot = stored.node.cold().open(&stored.newer);
    let manifest = snapshot.manifest();
    assert!(manifest.provenance == provenance());
    assert_eq!(manifest.memory_bytes(), Some(2 * PAGE as u64));
    assert_eq!(manifest.tree(TREE).map(|tree| (tree.entries, tree.bytes)), Some((3, 2 * PAGE as u64)));
    for private in ["outbox", "cache"] {
        assert_eq!(fs::metadata(stored.node.at(private)).unwrap().mode() & 0o777, 0o700);
    }
    let bare = stored.node.store(stored.tree.path(), None, Parents::default());
    assert!(stored.node.restore(&bare.reference).unwrap().memory.is_none());
}

#[derive(Clone, Debug)]
enum Damage {
    Flip(Index, u8),
    Cut(Index),
    Extend,
    Remove,
    /// With any other object, the older snapshot's too.
    Replace(Index),
    SwapFrames,
}

#[test]
fn a_damaged_object_is_named_before_use_and_harms_no_other_snapshot() {
    let stored = stored(large);
    let damage = prop_oneof![
        4 => (any::<Index>(), 0..8u8).prop_map(|(at, bit)| Damage::Flip(at, bit)),
        2 => any::<Index>().prop_map(Damage::Cut),
        1 => Just(Damage::Extend),
        1 => Just(Damage::Remove),
        2 => any::<Index>().prop_map(Damage::Replace),
        1 => Just(Damage::SwapFrames),
    ];
    let property = |(object, damage): (Index, Damage)| {
        let uri = object.get(&stored.newer.written.objects);
        let (path, whole) = (path_of(uri), fs::read(path_of(uri)).unwrap());
        let others =
            Vec::from_iter(files_under(stored.node.storage.path()).into_iter().filter(|it| *it != path));
        let mut bytes = whole.clone();
        match damage {
            Damage::Flip(at, bit) => *at.get_mut(&mut bytes) ^= 1 << bit,
            Damage::Cut(at) => bytes.truncate(at.index(whole.len())),
            Damage::Extend => bytes.push(0),
            Damage::Remove => {}
            Damage::Replace(other) => bytes = fs::read(other.get(&others)).unwrap(),
            Damage::SwapFrames => {
                prop_assume!(uri.contains("/pack-"));
                let frame_at =
                    |at: usize| 4 + u32::from_le_bytes(*whole[at..].first_chunk().unwrap()) as usize;
                let (first, second) = (frame_at(12), frame_at(12 + frame_at(12)));
                bytes[12..][..first + second].rotate_left(first);
            }
        }
        if bytes == whole { fs::remove_file(&path) } else { fs::write(&path, bytes) }.unwrap();

        let cold = stored.node.cold();
        stored.assert_refused(&cold, uri);
        if !stored.older.written.objects.contains(uri) {
            assert!(cold.restore(&stored.older.reference).unwrap().pages() == large(2));
        }
        // Nothing of the damage is remembered.
        fs::write(&path, whole).unwrap();
        stored.assert_restores(&cold);
        Ok(())
    };
    seeded(80).run(&(any::<Index>(), damage), property).unwrap();
}

#[test]
fn every_byte_of_every_object_is_covered() {
    let stored = stored(small);
    for uri in &stored.newer.written.objects {
        let (cold, whole) = (stored.node.cold(), fs::read(path_of(uri)).unwrap());
        for at in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[at] ^= 1;
            for damaged in [&flipped, &whole[..at]] {
                fs::write(path_of(uri), damaged).unwrap();
                stored.assert_refused(&cold, uri);
            }
        }
        fs::write(path_of(uri), whole).unwrap();
    }
}

#[test]
fn what_a_lost_pack_held_is_stored_anew() {
    let mut stored = stored(large);
    let [lost, cut] = [0, 1].map(|pack| path_of(&format!("{}/pack-{pack}", stored.older.reference.uri)));
    fs::remove_file(lost).and_then(|()| fs::write(cut, "")).unwrap();
    let parents = Parents { stamps: stored.newer.written.stamps.take(), ..stored.newer.as_previous() };
    stored.newer = stored.node.cold().store(stored.tree.path(), Some(&stored.memory), parents);
    stored.assert_restores(&stored.node.cold());
}

#[test]
fn a_pack_that_failed_a_restore_is_not_shared_again() {
    let mut stored = stored(large);
    let uri = format!("{}/pack-1", stored.older.reference.uri);
    let mut bytes = fs::read(path_of(&uri)).unwrap();
    bytes[100] ^= 1;
    fs::write(path_of(&uri), bytes).unwrap();
    let cold = stored.node.cold();
    stored.assert_refused(&cold, &uri);
    stored.newer = cold.store(stored.tree.path(), Some(&stored.memory), stored.newer.as_previous());
    stored.assert_restores(&stored.node.cold());
}

#[test]
fn another_key_opens_nothing() {
    let mut stored = stored(small);
    stored.newer.reference.key = stored.older.reference.key;
    stored.assert_refused(&stored.node, &format!("{}/manifest", stored.newer.reference.uri));
}

#[test]
fn no_plaintext_leaves_the_node() {
    // It does not compress, so compression alone would leave it as it is.
    let (node, tree, secret) = (Node::new(ROOMY), scratch(), noise(1, PAGE));
    fs::write(tree.path().join("a-telling-name"), &secret).unwrap();
    symlink("a-telling-target", tree.path().join("link")).unwrap();
    let pages = noise(2, 4 * PAGE);
    let [first, again] = [(); 2].map(|()| node.store(tree.path(), Some(&pages), Parents::default()));
    node.write(tree.path(), Some(&pages), Parents::default());

    let hash = blake3::keyed_hash(&HASH_KEY.0, &secret);
    let telltales: [&[u8]; 7] = [
        &secret[..16],
        &pages[..16],
        b"telling",
        b"app@sha256",
        TREE.as_bytes(),
        &hash.as_bytes()[..16],
        &first.reference.key.0,
    ];
    for place in [node.storage.path(), &node.at("outbox"), &node.at("cache/sealed")] {
        let objects: Vec<_> = files_under(place).iter().flat_map(|file| fs::read(file).unwrap()).collect();
        assert!(objects.len() > pages.len());
        for telltale in telltales {
            assert!(
                !objects.windows(telltale.len()).any(|window| window == telltale),
                "{place:?}: {telltale:?}"
            );
        }
    }
    let [first, again] =
        [first, again].map(|it| fs::read(path_of(&it.reference.uri).join("pack-1")).unwrap());
    assert_ne!(first[16..48], again[16..48], "equal contents are sealed alike");
}

#[test]
fn a_newer_format_asks_for_an_upgrade() {
    let stored = stored(small);
    let uri = format!("{}/manifest", stored.newer.reference.uri);
    let mut bytes = fs::read(path_of(&uri)).unwrap();
    bytes[8..12].copy_from_slice(&(FORMAT_VERSION + 1).to_le_bytes());
    fs::write(path_of(&uri), bytes).unwrap();
    let error = stored.assert_refused(&stored.node.cold(), &uri);
    assert!(matches!(error, Error::TooNew { version, .. } if version == FORMAT_VERSION + 1));
    assert!(error.to_string().contains("upgrade"), "{error}");
}

/// Spelled out from `docs/snapshot-format.md`, so that a change to the format cannot pass unnoticed.
#[test]
fn format_version_1_stays_readable() {
    let seal = |header: &[u8], key: u8, part: u32, mut bytes: Vec<u8>| {
        let nonce = Nonce::try_assume_unique_for_key(&[&part.to_le_bytes()[..], &[0; 8]].concat()).unwrap();
        let key = LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &[key; 32]).unwrap());
        key.seal_in_place_append_tag(nonce, Aad::from(header), &mut bytes).map(|()| bytes).unwrap()
    };
    let bytes_field = |tag: u32, value: &[u8]| {
        let mut field = Vec::new();
        prost::encoding::bytes::encode(tag, &value.to_vec(), &mut field);
        field
    };
    let number_field = |tag: u32, value: usize| {
        let mut field = Vec::new();
        prost::encoding::uint64::encode(tag, &(value as u64), &mut field);
        field
    };
    let only_run = |length: usize, file_offset: u64, pack_offset: u32| {
        [
            &(length as u32).to_le_bytes()[..],
            &file_offset.to_le_bytes(),
            &[0; 4],
            &pack_offset.to_le_bytes(),
            &[0; 4],
        ]
        .concat()
    };
    let listing = [
        &b"\x07\0\0\0\x0a\x01.\x10\xed\x83\x01"[..],
        b"\x0c\0\0\0\x0a\x03./f\x10\xa4\x83\x02\x38\x82\x20",
        &only_run(2, 4096, 0),
        b"\0\0\0\0",
    ]
    .concat();

    let node = Node::new(ROOMY);
    let uri = format!("file://{}/snapshots/one", node.storage.path().display());
    let (header, blocks) = (b"HIBERPAK\x01\0\0\0", [&b"hi"[..], &listing]);
    let frame = seal(header, 2, 0, zstd::bulk::compress(&blocks.concat(), 1).unwrap());
    let row = |block: &[u8]| {
        [&blake3::keyed_hash(&HASH_KEY.0, block).as_bytes()[..16], &(block.len() as u16).to_le_bytes()]
            .concat()
    };
    let table = seal(header, 2, u32::MAX, blocks.map(row).concat());
    let pack = [&header[..], &(frame.len() as u32).to_le_bytes(), &frame, &table].concat();

    let pack_ref = [
        bytes_field(1, format!("{uri}/pack-0").as_bytes()),
        bytes_field(2, &[2; 32]),
        number_field(3, pack.len()),
        bytes_field(4, blake3::hash(&pack).as_bytes()),
        number_field(5, pack.len() - table.len()),
        number_field(6, 2 + listing.len()),
        number_field(7, 2 + listing.len()),
    ];
    let tree = [
        bytes_field(1, &[number_field(1, 2), number_field(2, 2)].concat()),
        number_field(2, listing.len()),
        bytes_field(3, &only_run(listing.len(), 0, 2)),
        bytes_field(4, &[0]),
    ];
    let manifest = [
        bytes_field(1, &bytes_field(1, b"r")),
        bytes_field(2, &pack_ref.concat()),
        bytes_field(3, &[bytes_field(1, TREE.as_bytes()), bytes_field(2, &tree.concat())].concat()),
    ];
    let header = b"HIBERNAL\x01\0\0\0";
    fs::create_dir_all(path_of(&uri)).unwrap();
    fs::write(path_of(&uri).join("pack-0"), pack).unwrap();
    fs::write(path_of(&uri).join("manifest"), [&header[..], &seal(header, 1, 0, manifest.concat())].concat())
        .unwrap();

    let reference = SnapshotRef { uri: uri.clone(), key: Secret([1; 32]) };
    let restored = node.restore(&reference).unwrap();
    assert_eq!(restored.snapshot.manifest().provenance.runsc_digest, "r");
    let file = restored.tree.path().join("f");
    assert_eq!(fs::read(&file).unwrap(), [&[0; 4096][..], b"hi"].concat());
    assert_eq!(fs::metadata(file).unwrap().mode(), 0o100_644);

    // The table is read only by a snapshot that shares the pack.
    let next =
        node.write(restored.tree.path(), None, Parents { previous: Some(&reference), ..Parents::default() });
    assert!(next.written.objects.contains(&format!("{uri}/pack-0")));
}
