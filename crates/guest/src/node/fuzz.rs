use hibernal_fuzz::mishap;
use hibernal_guest::frame::{LARGEST_PAYLOAD, padding};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::*;

const WORDS: &[&[u8]] =
    &[b"\n", b"\x01\x02", b"\0\0\x04\0", b"\x01\0\x04\0", b"{", b"[[[[", b"\"", b"\"report\"\n"];

fn line(request: &Request) -> Vec<u8> {
    (serde_json::to_string(request).unwrap() + "\n").into()
}

fn frame(header: Header, payload: &[u8]) -> Vec<u8> {
    [&header.encode(), payload, &[TRAILER]].concat()
}

/// What a node says, a message at a time.
fn messages() -> impl Strategy<Value = Vec<Vec<u8>>> {
    let kind = select(&[Kind::Open, Kind::Data, Kind::End, Kind::Credit, Kind::Cancel][..]);
    let payload = prop_oneof![
        30 => vec(select(WORDS), 0..6).prop_map(|words| words.concat()),
        1 => Just(vec![TRAILER; LARGEST_PAYLOAD]),
    ];
    let message = prop_oneof![
        3 => (kind, any::<u32>(), payload)
            .prop_map(|(kind, call, payload)| frame(Header { kind, call, length: payload.len() }, &payload)),
        1 => any::<u64>().prop_map(|token| line(&Request::Hush { token })),
        1 => Just(line(&Request::Start(Default::default()))),
    ];
    vec(message, 1..6)
}

/// What the guest makes of it, encoded anew.
fn understood(wire: &[u8], piece_bytes: usize) -> Vec<Vec<u8>> {
    let mut input = BufReader::with_capacity(piece_bytes, wire);
    let heard = std::iter::from_fn(|| hear(&mut input).ok()).filter_map(|heard| match heard {
        Heard::Request(request) => Some(line(&request)),
        Heard::Frame(header, payload) => Some(frame(header, &payload)),
        Heard::Nonsense => None,
    });
    heard.collect()
}

#[test]
fn a_new_node_is_understood_wherever_the_last_was_killed_and_whatever_it_said() {
    let (greeting, padding) = (line(&Request::Greet { token: 7, incarnation: None }), padding());
    hibernal_fuzz::run(500, (messages(), any::<Index>(), mishap(WORDS)), |(sent, cut, mishap)| {
        let sound = sent.concat();
        let after = |last: &[u8]| {
            let wire = [last, padding.as_bytes(), &greeting].concat();
            let mut heard = understood(&wire, mishap.piece_bytes(&wire));
            assert!(heard.pop().as_ref() == Some(&greeting));
            heard
        };
        assert!(understood(&sound, mishap.piece_bytes(&sound)) == sent);
        assert!(sent.starts_with(&after(&sound[..cut.index(sound.len())])));
        after(&mishap.damage(&sound));
    });
}
