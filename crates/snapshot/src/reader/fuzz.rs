use std::fs;
use std::os::unix::fs::FileExt;

use hibernal_fuzz::mishap;
use proptest::collection::vec;

use super::*;

const WORDS: &[&[u8]] = &[b"\xff\xff\xff\xff\xff\xff\xff\x7f", b"\0\x01\0\0", b"\x01\x01"];

#[test]
fn runs_are_refused_or_give_a_file_of_the_stated_size() {
    let (dir, plain) = (tempfile::tempdir().unwrap(), Vec::from_iter(0..=u8::MAX));
    let (vault, path) = (Vault::new(dir.path(), u64::MAX).unwrap(), dir.path().join("pack"));
    fs::write(&path, &plain).unwrap();
    let pins = HashMap::from([(0, vault.plain.insert("pack", &path).unwrap())]);

    let pieces = vec((0..9usize, 0..200u32, 1..56u32), 0..6);
    hibernal_fuzz::run(3000, (pieces, 0..9usize, mishap(WORDS)), |(pieces, last_hole, mishap)| {
        let (mut sound, mut expected) = (Vec::new(), Vec::new());
        for (hole, pack_offset, length) in pieces {
            expected.resize(expected.len() + hole, 0);
            Run { length, file_offset: expected.len() as u64, pack: 0, pack_offset }
                .write(&mut sound)
                .unwrap();
            expected.extend(&plain[pack_offset as usize..][..length as usize]);
        }
        Run::write_end(&mut sound).unwrap();
        expected.resize(expected.len() + last_hole, 0);

        let (runs, file) = (mishap.damage(&sound), tempfile::tempfile_in(&dir).unwrap());
        let (mut packs, size) = (Packs { pins: &pins, open: HashMap::new() }, expected.len() as u64);
        if packs.copy_runs(&mut &runs[..], &file, size, None).is_err() {
            return assert_ne!(runs, sound);
        }
        assert_eq!(file.metadata().unwrap().len(), size);
        let mut bytes = vec![0; expected.len()];
        file.read_exact_at(&mut bytes, 0).unwrap();
        assert!(runs != sound || bytes == expected);
    });
}
