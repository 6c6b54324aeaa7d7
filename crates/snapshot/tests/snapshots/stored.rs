//! A snapshot's directory opens only while it is as it was committed.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hibernal_snapshot::tree::Target;
use hibernal_snapshot::{Error, FORMAT_VERSION, Provenance, Snapshots, Writer};
use tempfile::TempDir;

use crate::listing::assert_same;
use crate::{scratch, unpack};

const OBJECTS: [&str; 2] = ["memory/pages.img", "volume.data.tree"];
/// Longer than the tick of the clock that stamps files.
const TICK: Duration = Duration::from_millis(20);

struct Stored {
    _storage: TempDir,
    tree: TempDir,
    dir: PathBuf,
    snapshots: Snapshots,
}

fn provenance() -> Provenance {
    Provenance {
        runsc_digest: "r".into(),
        images: vec!["app@sha256:00".into()],
        processes: 8,
        ..Default::default()
    }
}

fn write(dir: &Path, tree: &Path) -> Writer {
    let mut writer = Writer::create(dir, provenance()).unwrap();
    writer.add_tree("volume.data", File::open(tree).unwrap().as_fd()).unwrap();
    writer
}

fn stored() -> Stored {
    let (storage, tree, snapshots) = (scratch(), scratch(), Snapshots::default());
    fs::write(tree.path().join("notes"), "kept").unwrap();
    let dir = storage.path().join("actors/a/snapshots/1");
    let writer = write(&dir, tree.path());
    fs::create_dir(writer.memory_dir()).unwrap();
    fs::write(writer.memory_dir().join("pages.img"), [7; 5000]).unwrap();
    snapshots.commit(writer).unwrap();
    Stored { _storage: storage, tree, dir, snapshots }
}

impl Stored {
    fn edit(&self, name: &str, change: impl FnOnce(&mut Vec<u8>)) {
        let mut bytes = fs::read(self.dir.join(name)).unwrap();
        change(&mut bytes);
        fs::write(self.dir.join(name), bytes).unwrap();
    }

    /// From the process that committed it, and the same from a new one.
    fn refusal(&self) -> Error {
        let [first, second] = [&self.snapshots, &Snapshots::default()]
            .map(|snapshots| snapshots.open(&self.dir).err().expect("it opened"));
        assert_eq!(first.to_string(), second.to_string());
        first
    }
}

#[test]
fn a_committed_snapshot_opens_in_a_new_process() {
    let stored = stored();
    let snapshot = Snapshots::default().open(&stored.dir).unwrap();
    assert_eq!(snapshot.manifest().provenance, provenance());
    assert_eq!(snapshot.memory(), Some((stored.dir.join("memory"), 5000)));
    let summary = snapshot.manifest().trees["volume.data"];
    assert_eq!((summary.entries, summary.bytes), (2, 4));
    assert_eq!(fs::metadata(&stored.dir).unwrap().mode() & 0o777, 0o700);

    let copy = scratch();
    snapshot.unpack("volume.data", File::open(copy.path()).unwrap().as_fd(), Target::Empty).unwrap();
    assert_same(stored.tree.path(), copy.path());
}

#[test]
fn only_a_commit_makes_a_snapshot() {
    let (storage, tree, snapshots) = (scratch(), scratch(), Snapshots::default());
    let dir = storage.path().join("1");
    let writer = write(&dir, tree.path());
    assert!(matches!(snapshots.open(&dir), Err(Error::Io { .. })));
    snapshots.commit(writer).unwrap();
    assert_eq!(snapshots.open(&dir).unwrap().memory(), None);

    snapshots.remove(&dir).and_then(|()| snapshots.remove(&dir)).unwrap();
    assert!(!dir.exists() && snapshots.open(&dir).is_err());
}

#[test]
fn a_changed_cut_or_missing_object_is_named() {
    let damages: [fn(&Stored, &str); 4] = [
        |stored, name| stored.edit(name, |bytes| bytes[9] ^= 1),
        |stored, name| stored.edit(name, |bytes| bytes.truncate(9)),
        |stored, name| stored.edit(name, |bytes| bytes.push(0)),
        |stored, name| fs::remove_file(stored.dir.join(name)).unwrap(),
    ];
    for name in OBJECTS {
        for damage in damages {
            let stored = stored();
            std::thread::sleep(TICK);
            damage(&stored, name);
            let message = stored.refusal().to_string();
            assert!(message.contains(name), "{message}");
        }
    }
}

#[test]
fn any_damage_to_the_manifest_is_refused() {
    let stored = stored();
    let whole = fs::read(stored.dir.join("manifest")).unwrap();
    for at in 0..whole.len() {
        let mut flipped = whole.clone();
        flipped[at] ^= 1;
        for damaged in [flipped, whole[..at].to_vec()] {
            stored.edit("manifest", |bytes| *bytes = damaged);
            assert!(matches!(stored.refusal(), Error::Damaged { .. }), "at {at}");
        }
    }
}

#[test]
fn a_newer_format_asks_for_an_upgrade() {
    let stored = stored();
    stored.edit("manifest", |bytes| {
        bytes.truncate(bytes.len() - blake3::OUT_LEN);
        bytes[8..12].copy_from_slice(&(FORMAT_VERSION + 1).to_le_bytes());
        bytes.extend(blake3::hash(bytes).as_bytes());
    });
    let error = stored.refusal();
    assert!(matches!(error, Error::TooNew { version, .. } if version == FORMAT_VERSION + 1));
    assert!(error.to_string().contains("upgrade"), "{error}");
}

/// Spelled out from `docs/snapshot-format.md`, so that a change to the format cannot pass unnoticed.
#[test]
fn format_version_1_stays_readable() {
    let tree = [
        &b"\x07\0\0\0\x0a\x01.\x10\xed\x83\x01"[..],
        b"\x0b\0\0\0\x0a\x03./f\x10\xa4\x83\x02\x38\x05",
        b"\x02\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0hi\0\0\0\0\0\0\0\0",
        b"\0\0\0\0",
    ]
    .concat();
    let mut manifest = [
        &b"HIBERNAL\x01\0\0\0\x0a\x03\x0a\x01r"[..],
        b"\x12\x2e\x0a\x06t.tree\x12\x24\x08",
        &[tree.len() as u8],
        b"\x12\x20",
        blake3::hash(&tree).as_bytes(),
        b"\x1a\x09\x0a\x01t\x12\x04\x08\x02\x10\x02",
    ]
    .concat();
    manifest.extend(blake3::hash(&manifest).as_bytes());
    let (dir, copy) = (scratch(), scratch());
    fs::write(dir.path().join("t.tree"), &tree).unwrap();
    fs::write(dir.path().join("manifest"), manifest).unwrap();

    let snapshot = Snapshots::default().open(dir.path()).unwrap();
    assert_eq!(snapshot.manifest().provenance.runsc_digest, "r");
    assert_eq!(snapshot.manifest().trees["t"].entries, 2);
    unpack(&tree, copy.path(), Target::Empty).unwrap();
    assert_eq!(fs::read(copy.path().join("f")).unwrap(), b"\0hi\0\0");
    assert_eq!(fs::metadata(copy.path().join("f")).unwrap().mode(), 0o100_644);
}
