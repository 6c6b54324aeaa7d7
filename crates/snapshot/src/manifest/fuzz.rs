//! Damage behind the seal, as a faulty writer that has the key would do it.

use std::fs::{self, File};
use std::io::{Read, Seek};

use hibernal_fuzz::mishap;
use proptest::prelude::*;

use super::*;
use crate::pack::PackWriter;

/// Varints, and the fields that hold sizes and places.
const WORDS: &[&[u8]] =
    &[b"\xff\xff\xff\xff\x0f", b"\x80\x80", b"\x18\0", b"\x28\x01", b"\x20\x07", b"\x12\0", b"\x0b"];

/// A run of empty protobuf messages grows 160 times as it is decoded.
const MOST_HEAP_BYTES: u64 = 64 << 20;

#[test]
fn a_manifest_or_a_pack_is_refused_or_gives_the_bytes_that_were_stored() {
    let (dir, key, block) = (tempfile::tempdir().unwrap(), Secret([1; 32]), b"a block".repeat(20));
    let mut writer = PackWriter::create("pack".into(), dir.path()).unwrap();
    writer.add(1, &block).unwrap();
    let (pack, path) = writer.finish().unwrap();
    let (object, sealed) = (fs::read(&path).unwrap(), File::open(&path).unwrap());
    let plain = tempfile::tempfile_in(&dir).unwrap();
    let expand = |pack: &PackRef, object: Vec<u8>| {
        plain.set_len(0).unwrap();
        pack.expand(object, &plain).ok()?;
        let mut bytes = Vec::new();
        (&plain).rewind().and_then(|()| (&plain).read_to_end(&mut bytes)).unwrap();
        Some(bytes)
    };

    let inputs = (0..3u32, any::<u64>(), mishap(WORDS));
    hibernal_fuzz::run_within(MOST_HEAP_BYTES, 5000, inputs, |(unused, disk_bytes, mishap)| {
        let mut packs = vec![PackRef::default(); unused as usize];
        packs.push(pack.clone());
        let trees = [("memory".into(), Tree { packs: vec![unused], ..Default::default() })].into();
        let sound = Manifest { provenance: Provenance { disk_bytes, ..Default::default() }, packs, trees };
        let (encoded, cipher) = (mishap.damage(&sound.encode_to_vec()), Cipher::new(MAGIC, &key));
        let is_sound = encoded == sound.encode_to_vec();
        match Manifest::unseal([cipher.header(), &cipher.seal(0, encoded)].concat(), &key, "manifest") {
            Ok(manifest) => {
                assert!(!is_sound || manifest == sound);
                for place in manifest.trees.values().flat_map(|tree| &tree.packs) {
                    let pack = &manifest.packs[*place as usize];
                    assert!(expand(pack, object.clone()).map_or(!is_sound, |bytes| bytes == block));
                    assert!(pack.read_table(&sealed, |_, _| Ok(())).is_ok() || !is_sound);
                }
            }
            Err(error) => assert!(!is_sound && matches!(error, Error::Damaged { .. }), "{error}"),
        }

        let whole = sound.seal(&key);
        let damaged = mishap.damage(&whole);
        assert_eq!(damaged == whole, Manifest::unseal(damaged, &key, "manifest").is_ok());
        let damaged = mishap.damage(&object);
        assert_eq!((damaged == object).then_some(&block), expand(&pack, damaged).as_ref());
    });
}
