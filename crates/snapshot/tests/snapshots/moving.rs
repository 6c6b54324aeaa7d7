//! Snapshots that another node, or another installation, is to restore.

use std::fs::{self, File};
use std::os::fd::AsFd;

use hibernal_api::node::{Secret, SnapshotRef};
use hibernal_snapshot::tree::Target;
use hibernal_snapshot::{Error, Provenance, Transplant, Writer};

use crate::node::{
    HASH_KEY, Node, PAGE, Parents, ROOMY, TREE, Taken, files_under, noise, path_of, provenance, wait,
};
use crate::scratch;

/// Unsent, and lying over a stored golden snapshot of which only what it needs is left.
fn over_a_golden(node: &Node) -> Taken {
    let [lower, upper] = [1, 2].map(|seed| {
        let tree = scratch();
        fs::write(tree.path().join("file"), noise(seed, 3 * PAGE)).unwrap();
        tree
    });
    let golden = node.store(lower.path(), Some(&noise(3, 8 * PAGE)), Parents::default());
    let provenance = Provenance { base: Some(node.open(&golden).as_base(&[TREE.into()])), ..provenance() };
    let reference = SnapshotRef { uri: format!("{}-over", golden.reference.uri), key: Secret::random() };
    let writer = Writer::create(&node.vault, reference.clone(), provenance, HASH_KEY, None, None, None);
    let mut writer = wait(writer).unwrap();
    writer.add_tree(TREE, File::open(&upper).unwrap().as_fd()).unwrap();
    let taken = Taken { reference, written: writer.finish().unwrap() };
    node.release(&golden, &[&taken]);
    taken
}

#[test]
fn an_upload_fails_while_storage_lacks_the_golden_snapshot_beneath() {
    let mut node = Node::new(ROOMY);
    let taken = over_a_golden(&node);
    let is_new = |uri: &&String| taken.written.new_objects.iter().any(|(new, _)| new == *uri);
    let lost = taken.written.objects.iter().find(|uri| !is_new(uri)).unwrap();
    fs::remove_file(path_of(lost)).unwrap();
    node.restart(0);
    assert!(matches!(node.upload(&taken), Err(Error::Missing { uri }) if uri == *lost));
}

#[test]
fn a_transplanted_snapshot_needs_nothing_of_its_source_and_no_old_key_opens_it() {
    let (old, new) = (Node::new(ROOMY), Node::new(ROOMY));
    let taken = over_a_golden(&old);
    let [from, to] = [&old, &new].map(|node| node.storage.path().display().to_string());
    let moved = |uri: &str| uri.replace(&from, &to);
    let transplant = Transplant::new(old.dir.path(), &moved);
    wait(transplant.copy(&taken.reference)).unwrap();
    drop(old);

    let expected = taken.written.objects.iter().map(|uri| path_of(&moved(uri))).collect();
    assert_eq!(files_under(new.storage.path()), expected);
    let copy = SnapshotRef { uri: moved(&taken.reference.uri), key: taken.reference.key };
    assert!(matches!(new.restore(&copy), Err(Error::Damaged { .. })));
    let upper = new.restore(&SnapshotRef { key: transplant.new_key(&copy.key), ..copy }).unwrap();
    let (base, lower) = (upper.snapshot.manifest().provenance.base.as_ref().unwrap().snapshot(), scratch());
    let staged = wait(wait(new.vault.open(&base)).unwrap().stage(TREE)).unwrap().unwrap();
    staged.unpack(File::open(&lower).unwrap().as_fd(), Target::Empty, None).unwrap();
    for (tree, seed) in [(&lower, 1), (&upper.tree, 2)] {
        assert!(fs::read(tree.path().join("file")).unwrap() == noise(seed, 3 * PAGE));
    }
}
