//! What a tree holds, for a mounted image and for `umoci unpack`.

use std::{
    collections::{BTreeMap, HashMap},
    fs,
    io::Read,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::{SystemTime, UNIX_EPOCH},
};

use hibernal_image::Image;
use tempfile::TempDir;

use crate::fixture::{Layout, run, sha256};

#[derive(Debug, PartialEq)]
pub struct Item {
    pub mode: String,
    pub owner: (u32, u32),
    pub mtime: (i64, i64),
    pub xattrs: BTreeMap<String, Vec<u8>>,
    /// A link's target, a short file's text or a long one's hash.
    pub contents: String,
    /// The first name of the same inode.
    pub same_as: PathBuf,
}

pub type Listing = BTreeMap<PathBuf, Item>;

fn list(root: &Path, path: &Path, inodes: &mut HashMap<(u64, u64), PathBuf>, listing: &mut Listing) {
    let full = root.join(path);
    let stat = fs::symlink_metadata(&full).unwrap_or_else(|error| panic!("{path:?}: {error}"));
    let contents = match stat.file_type() {
        kind if kind.is_symlink() => fs::read_link(&full).unwrap().display().to_string(),
        kind if kind.is_file() && stat.len() < 64 => fs::read_to_string(&full).unwrap(),
        kind if kind.is_file() => sha256(&fs::read(&full).unwrap()),
        _ => String::new(),
    };
    let (mut names, mut value) = ([0; 1024], [0; 1024]);
    let length = rustix::fs::llistxattr(&full, &mut names).unwrap();
    let xattrs = str::from_utf8(&names[..length]).unwrap().split_terminator('\0').map(|name| {
        let length = rustix::fs::lgetxattr(&full, name, &mut value).unwrap();
        (name.into(), value[..length].into())
    });
    let item = Item {
        mode: format!("{:o}", stat.mode()),
        owner: (stat.uid(), stat.gid()),
        mtime: (stat.mtime(), stat.mtime_nsec()),
        xattrs: xattrs.collect(),
        contents,
        same_as: inodes.entry((stat.dev(), stat.ino())).or_insert(path.into()).clone(),
    };
    listing.insert(path.into(), item);
    if stat.is_dir() {
        let mut names: Vec<_> =
            fs::read_dir(&full).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        names.sort();
        names.iter().for_each(|name| list(root, &path.join(name), inodes, listing));
    }
}

fn listing_of(root: &Path) -> Listing {
    let mut listing = Listing::new();
    list(root, Path::new(""), &mut HashMap::new(), &mut listing);
    listing
}

/// Mounts the image in a child's own namespace, which ends when its input closes.
pub fn mounted(image: &Image) -> Listing {
    let point = TempDir::new().unwrap();
    let lower = std::env::join_paths(&image.layers).unwrap();
    let script = r#"mount -t overlay image -o "lowerdir=$1,redirect_dir=on,metacopy=off,index=off" "$2" && echo && cat"#;
    let mut command = Command::new("unshare");
    command.args(["-m", "sh", "-c", script, "sh"]).arg(lower).arg(point.path());
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let is_mounted = child.stdout.as_mut().unwrap().read_exact(&mut [0]).is_ok();
    let root = format!("/proc/{}/root{}", child.id(), point.path().display());
    let listing = is_mounted.then(|| listing_of(Path::new(&root)));
    child.wait().unwrap();
    listing.expect("the overlay mounts")
}

pub fn contents(image: &Image, path: &str) -> String {
    mounted(image)[Path::new(path)].contents.clone()
}

#[track_caller]
pub fn assert_matches_umoci(image: &Image, layout: &Layout) {
    let started = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() as i64 - 1;
    let bundle = TempDir::new().unwrap();
    let script = r#"umask 022 && umoci unpack --image "$1:latest" "$2/bundle""#;
    run(Command::new("sh").args(["-c", script, "sh"]).arg(layout.path()).arg(bundle.path()));
    let (ours, theirs) = (mounted(image), listing_of(&bundle.path().join("bundle/rootfs")));
    assert_eq!(Vec::from_iter(ours.keys()), Vec::from_iter(theirs.keys()));
    for ((path, ours), mut theirs) in ours.into_iter().zip(theirs.into_values()) {
        // Where umoci makes a directory that has no entry, it leaves the present time on it and its parent.
        if theirs.mode.starts_with('4') && theirs.mtime.0 >= started {
            theirs.mtime = ours.mtime;
        }
        assert_eq!(ours, theirs, "{path:?}");
    }
}
