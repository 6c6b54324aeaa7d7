use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use tar::EntryType::{Block, Char, Directory, Fifo, GNULongName, Link, Regular, Symlink, XHeader};
use tempfile::TempDir;

use super::{EntryType, OsStr, Path, PathBuf, Place, Read, Result, io, unpack};

/// A kind, a name, and the contents or the link's target. `@` stands for the scratch directory.
type Crafted<'a> = (EntryType, &'a str, &'a str);

/// `into/copy` is the destination. `into/sibling` and `outside` must never change.
struct Scratch(TempDir);

impl Scratch {
    fn new() -> Self {
        let scratch = Self(tempfile::tempdir().unwrap());
        fs::create_dir(scratch.path("into")).unwrap();
        fs::create_dir(scratch.path("outside")).unwrap();
        fs::write(scratch.path("into/sibling"), "mine").unwrap();
        fs::write(scratch.path("outside/secret"), "mine").unwrap();
        scratch
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn archive(&self, entries: &[Crafted]) -> Vec<u8> {
        let mut archive = tar::Builder::new(Vec::new());
        for &(kind, name, text) in entries {
            let [name, text] = [name, text].map(|it| it.replace('@', self.0.path().to_str().unwrap()));
            let (target, data) = if matches!(kind, Link | Symlink) { (&*text, "") } else { ("", &*text) };
            archive.append(&header(kind, &name, target, data.len() as u64), data.as_bytes()).unwrap();
        }
        archive.into_inner().unwrap()
    }

    /// Checks that nothing changes outside the destination.
    fn unpack_from(&self, archive: impl Read, asked: Option<&str>) -> Result<()> {
        let before = self.surroundings();
        let place = match asked {
            Some(_) => Place { directory: self.path("into"), name: Some("copy".into()) },
            None => Place { directory: self.path("into/copy"), name: None },
        };
        let result = unpack(archive, asked.map(OsStr::new), &place);
        assert_eq!(self.surroundings(), before);
        result
    }

    fn unpack(&self, entries: &[Crafted]) -> Result<()> {
        self.unpack_from(&self.archive(entries)[..], Some("d"))
    }

    fn surroundings(&self) -> BTreeMap<PathBuf, (u32, Option<Vec<u8>>)> {
        let entries =
            ["", "into", "outside"].into_iter().flat_map(|dir| fs::read_dir(self.path(dir)).unwrap());
        let paths = entries.map(|entry| entry.unwrap().path()).filter(|path| !path.ends_with("into/copy"));
        paths.map(|path| (path.clone(), (mode(&path), fs::read(path).ok()))).collect()
    }
}

fn header(kind: EntryType, name: &str, target: &str, size: u64) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_link_name_literal(target).unwrap();
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(0o7755);
    header.set_uid(4242);
    header.set_mtime(1_000_000);
    header.set_cksum();
    header
}

fn mode(path: &Path) -> u32 {
    path.symlink_metadata().unwrap().mode() & 0o7777
}

#[test]
fn a_tree_takes_its_new_name_and_no_privileges() {
    let scratch = Scratch::new();
    let devices = [(Char, "d/char", ""), (Block, "d/block", ""), (Fifo, "d/fifo", "")];
    let tree = [
        (Directory, "d/", ""),
        (Directory, "./d/sub", ""),
        (Regular, "d/sub/file", "text"),
        (Link, "d/hard", "d/sub/file"),
        (Symlink, "d/soft", "/nowhere//"),
    ];
    for _again in 0..2 {
        scratch.unpack(&[&tree[..], &devices].concat()).unwrap();
        assert_eq!(fs::read_dir(scratch.path("into/copy")).unwrap().count(), 3);
        assert_eq!(scratch.read("into/copy/hard"), "text");
        assert_eq!(fs::read_link(scratch.path("into/copy/soft")).unwrap().as_os_str(), "/nowhere//");
        let file = scratch.path("into/copy/sub/file").metadata().unwrap();
        assert_eq!((file.mode() & 0o7700, file.nlink(), file.mtime()), (0o700, 2, 1_000_000));
        assert_eq!(file.uid(), scratch.path("into").metadata().unwrap().uid());
        assert_eq!(mode(&scratch.path("into/copy/sub")) & 0o7000, 0);
    }
}

#[test]
fn ways_out_are_refused() {
    let ways: [&[Crafted]; 14] = [
        &[(Regular, "d/../sibling", "theirs")],
        &[(Regular, "d/../../outside/new", "theirs")],
        &[(Regular, "../outside/secret", "theirs")],
        &[(Regular, "@/outside/secret", "theirs")],
        &[(GNULongName, "long", "d/../sibling"), (Regular, "d/harmless", "theirs")],
        &[(XHeader, "pax", "21 path=d/../sibling\n"), (Regular, "d/harmless", "theirs")],
        &[(Symlink, "d/link", "@/outside"), (Regular, "d/link/secret", "theirs")],
        &[(Symlink, "d/link", ".."), (Directory, "d/link", ""), (Regular, "d/link/sibling", "theirs")],
        &[(Symlink, "d/link", "@/outside"), (Directory, "d/link/new", "")],
        &[(Symlink, "d/link", "@/outside"), (Link, "d/hard", "d/link/secret")],
        &[(Link, "d/hard", "@/outside/secret")],
        &[(Link, "d/hard", "d/../../outside/secret")],
        &[(Link, "d/hard", "sibling")],
        &[(Directory, "d/sub", ""), (Symlink, "d/sub", "@/outside"), (Regular, "d/sub/secret", "theirs")],
    ];
    for way in ways {
        for asked in [Some("d"), None] {
            let scratch = Scratch::new();
            fs::create_dir(scratch.path("into/copy")).unwrap();
            let archive = scratch.archive(&[&[(Directory, "d", "")], way].concat());
            assert!(scratch.unpack_from(&archive[..], asked).is_err(), "{way:?}");
            assert_eq!(scratch.path("outside/secret").metadata().unwrap().nlink(), 1);
        }
    }
}

#[test]
fn only_the_asked_name_is_taken() {
    for name in ["sibling", "dd", "copy", ".", "/d"] {
        let error = Scratch::new().unpack(&[(Regular, "d", "asked"), (Regular, name, "theirs")]).unwrap_err();
        assert!(format!("{error:#}").contains("it is not under \"d\""), "{name}: {error:#}");
    }
    assert!(Scratch::new().unpack(&[(Symlink, "d", "."), (Regular, "d/sibling", "theirs")]).is_err());
    assert!(Scratch::new().unpack(&[]).is_err());
}

#[test]
fn links_that_were_there_are_replaced_or_refused_but_never_followed() {
    let scratch = Scratch::new();
    fs::create_dir(scratch.path("into/copy")).unwrap();
    symlink(scratch.path("outside"), scratch.path("into/copy/dir")).unwrap();
    symlink(scratch.path("outside/secret"), scratch.path("into/copy/soft")).unwrap();
    symlink(scratch.path("outside/new"), scratch.path("into/copy/dangling")).unwrap();
    fs::hard_link(scratch.path("outside/secret"), scratch.path("into/copy/hard")).unwrap();
    assert!(scratch.unpack(&[(Regular, "d/dir/secret", "theirs")]).is_err());
    assert!(scratch.unpack(&[(Directory, "d/dir", "")]).is_err());
    for name in ["soft", "dangling", "hard"] {
        scratch.unpack(&[(Regular, &format!("d/{name}"), "theirs")]).unwrap();
        assert_eq!(scratch.read(&format!("into/copy/{name}")), "theirs");
    }
}

#[test]
fn a_directory_that_was_there_keeps_its_mode() {
    let scratch = Scratch::new();
    fs::create_dir(scratch.path("into/copy")).unwrap();
    fs::set_permissions(scratch.path("into/copy"), fs::Permissions::from_mode(0o700)).unwrap();
    scratch.unpack(&[(Directory, "d", "")]).unwrap();
    scratch.unpack_from(&scratch.archive(&[(Directory, "./", "")])[..], None).unwrap();
    assert_eq!(mode(&scratch.path("into/copy")), 0o700);
}

#[test]
fn a_cut_archive_fails_and_leaves_no_part_of_a_file() {
    let scratch = Scratch::new();
    let archive = scratch.archive(&[(Regular, "d", &"new ".repeat(256))]);
    assert!(scratch.unpack_from(&archive[..1000], Some("d")).is_err());
    assert!(!scratch.path("into/copy").exists());
    fs::write(scratch.path("into/copy"), "old").unwrap();
    for length in [0, 100, 512, 1535] {
        assert!(scratch.unpack_from(&archive[..length], Some("d")).is_err());
        assert_eq!(scratch.read("into/copy"), "old");
    }
    assert!(scratch.unpack_from(&archive[..1536], Some("d")).is_err());
}

#[test]
fn a_header_without_end_is_not_kept() {
    for kind in [GNULongName, XHeader] {
        let start = header(kind, "long", "", 1 << 40);
        let error =
            Scratch::new().unpack_from(start.as_bytes().chain(io::repeat(b'a')), Some("d")).unwrap_err();
        assert!(format!("{error:#}").contains("too long"), "{error:#}");
    }
}
