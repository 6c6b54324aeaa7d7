use futures::{FutureExt, stream};
use hibernal_fuzz::mishap;
use proptest::prelude::*;
use proptest::sample::select;
use tokio_util::io::StreamReader;

use super::*;

/// Records of each kind, an empty one, and a second name.
const WORDS: &[&[u8]] = &[
    b"\x16\x03\x01\0\0",
    b"\x15\x03\x03\0\x02\x01\0",
    b"\x14\x03\x03\0\x01\x01",
    b"\x17\x03\x03",
    b"\0\0\x01b",
    b".",
    b"\n",
];
const NAMES: &[&str] = &["a", "api.example.com", "x_y.example", "xn--caf-dma.example"];

fn sized(length_bytes: usize, body: &[u8]) -> Vec<u8> {
    [&body.len().to_be_bytes()[size_of::<usize>() - length_bytes..], body].concat()
}

/// A ClientHello, from RFC 8446, in records of at most `record_bytes`.
fn hello(name: &str, padding: usize, record_bytes: usize) -> Vec<u8> {
    let extension = |kind: u16, body: &[u8]| [&kind.to_be_bytes()[..], &sized(2, body)].concat();
    let extensions = [
        extension(21, &vec![0; padding]),
        extension(0, &sized(2, &[&[0], &sized(2, name.as_bytes())[..]].concat())),
        extension(13, &sized(2, &[4, 3])),
        extension(16, &sized(2, &sized(1, b"h2"))),
        extension(43, &sized(1, &[3, 4])),
    ];
    let (version, random, session, suites, compression) = ([3, 3], [7; 32], [0], [0, 2, 0x13, 1], [1, 0]);
    let body =
        [&version[..], &random, &session, &suites, &compression, &sized(2, &extensions.concat())].concat();
    let message = [&[1], &sized(3, &body)[..]].concat();
    // Each record adds five bytes, and they all count towards the limit.
    let records = message.chunks(record_bytes.max(message.len() / 1000));
    records.flat_map(|record| [&[TLS_HANDSHAKE, 3, 1], &sized(2, record)[..]].concat()).collect()
}

/// The name that the gateway would go by.
fn inspect(wire: &[u8], piece_bytes: usize) -> Option<String> {
    let mut client = StreamReader::new(stream::iter(wire.chunks(piece_bytes).map(io::Result::Ok)));
    let mut read = Vec::with_capacity(READ_SIZE);
    let hello = read_hello(&mut client, &mut read).now_or_never().unwrap();
    // A passthrough sends on what was read, and then the rest.
    client.read_to_end(&mut read).now_or_never().unwrap().unwrap();
    assert!(read == wire);
    hello.ok()?.client_hello().server_name().map(String::from)
}

#[test]
fn a_hello_has_one_name_however_it_is_damaged_and_split() {
    // Its first record is full, and a read runs past the end of that.
    assert_eq!(inspect(&hello("a", 18_343, 1 << 14), usize::MAX).as_deref(), Some("a"));
    let padding = prop_oneof![8 => 0..20usize, 1 => 0..55_000usize];
    let inputs = (select(NAMES), padding, prop_oneof![1..200usize, Just(1 << 14)], mishap(WORDS));
    hibernal_fuzz::run(3000, inputs, |(name, padding, record_bytes, mishap)| {
        let sound = hello(name, padding, record_bytes);
        let wire = mishap.damage(&sound);
        let whole = inspect(&wire, usize::MAX);
        assert!(wire != sound || whole.as_deref() == Some(name), "{whole:?}");
        assert_eq!(inspect(&wire, mishap.piece_bytes(&wire)), whole);
    });
}
