use std::sync::mpsc;

use futures::FutureExt;
use hibernal_fuzz::mishap;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::*;

/// Pointers to the question and to the header, and lengths of labels.
const WORDS: &[&[u8]] =
    &[b"\xc0\x0c", b"\xc0\x00", b"\xc0\x0e", b"\x3f", b"\x40", b"\x01.", b"\x01\n", b"\x01\\", b"\0\x02"];
const LABELS: &[&[u8]] =
    &[b"a", b"Example", b"x_y", b"1", b"a.b", b"\n\x1b[0m", b"\xff\0", b"*", &[b'l'; 61]];
/// An EDNS record that has a cookie.
const OPT: &[u8] = b"\0\0\x29\x04\xd0\0\0\0\0\0\x0c\0\x0a\0\x08abcdefgh";
const HEADER_BYTES: usize = 12;

fn query(id: u16, labels: &[&[u8]], kind: u16, has_opt: bool) -> Vec<u8> {
    let mut query = [id, 0x100, 1, 0, 0, has_opt.into()].map(u16::to_be_bytes).concat();
    labels.iter().for_each(|label| query.extend([&[label.len() as u8], *label].concat()));
    query.extend([&[0][..], &kind.to_be_bytes(), &[0, 1], if has_opt { OPT } else { &[] }].concat());
    query
}

#[test]
fn any_query_gets_silence_or_a_small_sound_reply_and_one_clean_audit_line() {
    let inputs = (
        any::<u16>(),
        vec(select(LABELS), 0..5),
        select(&[1, 28, 16, 255][..]),
        any::<bool>(),
        mishap(WORDS),
    );
    hibernal_fuzz::run(5000, inputs, |(id, labels, kind, has_opt, mishap)| {
        let sound = query(id, &labels, kind, has_opt);
        let (wire, (log, logged)) = (mishap.damage(&sound), mpsc::channel());
        let audit = Audit::new(move |lines| log.send(lines.to_owned()).unwrap());
        let mut looked_up = None;
        let look_up = async |name: &str| {
            looked_up = Some(host_name(name)?);
            Ok(vec![Ipv4Addr::LOCALHOST; MOST_ANSWERS])
        };
        let reply = reply_to(&wire, &audit, look_up).now_or_never().unwrap();
        drop(audit);
        let log = String::from_iter(logged);
        assert!(!log.trim_end_matches('\n').contains(char::is_control), "{log:?}");

        let Some(reply) = reply else { return assert_ne!(wire, sound) };
        let parsed = Message::from_vec(&reply).unwrap();
        assert!(reply.len() <= 512 && reply[..2] == wire[..2]);
        assert_eq!(parsed.metadata.message_type, MessageType::Response);
        if let Some(name) = &looked_up {
            // The policy is asked about the very name that the actor is answered for.
            let labels = Vec::from_iter(parsed.queries[0].name.iter().map(<[u8]>::to_ascii_lowercase));
            assert_eq!(Vec::from_iter(name.split('.').map(str::as_bytes)), labels);
        }
        if wire == sound {
            let question = HEADER_BYTES..sound.len() - if has_opt { OPT.len() } else { 0 };
            assert_eq!(reply[question.clone()], sound[question]);
            assert_eq!(parsed.answers.len(), if looked_up.is_some() && kind == 1 { MOST_ANSWERS } else { 0 });
            assert!(log.starts_with(if looked_up.is_some() { "allow dns " } else { "deny dns " }), "{log}");
        }
    });
}
