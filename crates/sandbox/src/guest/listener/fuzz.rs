use futures::FutureExt;
use hibernal_fuzz::mishap;
use hibernal_guest::frame::{Kind, LARGEST_PAYLOAD, TRAILER, WINDOW};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use tokio::io::AsyncWriteExt;

use super::super::CallFailure;
use super::super::speaker::Speaker;
use super::*;

const WORDS: &[&[u8]] = &[
    b"\n",
    b"\x01\x02",
    b"\x01\x04",
    b"\0\0\x04\0",
    b"\x01\0\x04\0",
    b"{",
    b"[[[[",
    b"\x1b[0m",
    b"\"running\"\n",
];
/// They are numbered from 1.
const OPEN_CALLS: u32 = 2;
const TOKEN: u64 = 7;

#[derive(Clone, Debug)]
enum Said {
    Report(u64),
    Noise,
    Frame(Kind, u32, Vec<u8>),
}

impl Said {
    fn encode(&self) -> Vec<u8> {
        match *self {
            Self::Report(token) => {
                (serde_json::to_string(&Report { token, ..Default::default() }).unwrap() + "\n").into()
            }
            Self::Noise => "runsc: a warning\n".into(),
            Self::Frame(kind, call, ref payload) => {
                [&Header { kind, call, length: payload.len() }.encode(), &payload[..], &[TRAILER]].concat()
            }
        }
    }
}

fn speech() -> impl Strategy<Value = Vec<Said>> {
    let kind = select(&[Kind::Data, Kind::Data, Kind::Data, Kind::Credit, Kind::End, Kind::Open][..]);
    let payload = vec(select(WORDS), 0..6).prop_map(|words| words.concat());
    let said = prop_oneof![
        1 => any::<u64>().prop_map(Said::Report),
        1 => Just(Said::Noise),
        6 => (kind, 1..=OPEN_CALLS + 1, payload).prop_map(|(kind, call, payload)| Said::Frame(kind, call, payload)),
    ];
    vec(said, 1..12)
}

/// The last report's token, and each call's replies.
type Outcome = (u64, Vec<Vec<Vec<u8>>>);

fn meaning(speech: &[Said]) -> Outcome {
    let replies = |number| {
        let frames = speech.iter().filter_map(|said| match said {
            Said::Frame(kind, call, payload) if *call == number && *kind != Kind::Credit => {
                Some((kind, payload))
            }
            _ => None,
        });
        frames.map_while(|(kind, payload)| (*kind == Kind::Data).then(|| payload.clone())).collect()
    };
    let token =
        speech.iter().rev().find_map(|said| if let Said::Report(token) = said { Some(*token) } else { None });
    (token.unwrap_or(TOKEN), (1..=OPEN_CALLS).map(replies).collect())
}

/// As after an adoption: what the last node left unread, the answer to a greeting, and then `wire`.
async fn outcome(left_over: &[u8], wire: &[u8], piece_bytes: usize) -> Outcome {
    let ((mut guest, statuses), (requests, _unread)) = (pipe::pipe().unwrap(), pipe::pipe().unwrap());
    let (speaker, _unspoken) = Speaker::new(requests);
    let (calls, (publish, report), mut open) = (Calls::new(speaker), watch::channel(None), Vec::new());
    for _ in 0..OPEN_CALLS {
        open.push(calls.open("Method", b"").await.unwrap().1);
    }
    let speak = async move {
        guest.write_all(&[left_over, b"\n", &Said::Report(TOKEN).encode()].concat()).await?;
        for piece in wire.chunks(piece_bytes) {
            guest.write_all(piece).await?;
            tokio::task::yield_now().await;
        }
        io::Result::Ok(())
    };
    let ((), _may_have_been_hung_up_on) = tokio::join!(listen(statuses, Some(TOKEN), publish, calls), speak);

    let mut heard = vec![Vec::new(); open.len()];
    for (call, replies) in open.iter_mut().zip(&mut heard) {
        loop {
            // No call is left waiting.
            match tokio::task::unconstrained(call.next()).now_or_never().unwrap() {
                Ok(Some(reply)) => replies.push(reply.to_vec()),
                Err(CallFailure::Told(_, text)) => break assert!(!text.contains(char::is_control)),
                _ => break,
            }
        }
    }
    let token = report.borrow().as_ref().unwrap().token;
    (token, heard)
}

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().start_paused(true).build().unwrap()
}

#[test]
fn a_guest_has_one_meaning_however_it_is_damaged_cut_and_split() {
    let runtime = runtime();
    hibernal_fuzz::run(500, (speech(), any::<Index>(), mishap(WORDS)), |(speech, cut, mishap)| {
        let sound = Vec::from_iter(speech.iter().flat_map(Said::encode));
        let (wire, cut, expected) = (mishap.damage(&sound), cut.index(sound.len()), meaning(&speech));
        let whole = runtime.block_on(outcome(&sound[cut..], &wire, usize::MAX));
        assert!(wire != sound || whole == expected, "{whole:?}");
        assert_eq!(runtime.block_on(outcome(b"", &wire, mishap.piece_bytes(&wire))), whole);
        // A guest that dies in a frame, followed by what `runsc` prints, makes up no reply.
        let died = [&sound[..cut], &[b'x'; 100]].concat();
        let (_, partial) = runtime.block_on(outcome(b"", &died, usize::MAX));
        assert!(expected.1.iter().zip(&partial).all(|(all, some)| all.starts_with(some)), "{partial:?}");
    });
}

#[test]
fn a_guest_that_ignores_its_credit_is_cut_off() {
    let flood = Said::Frame(Kind::Data, 1, vec![0; LARGEST_PAYLOAD]).encode().repeat(16);
    let wire = [flood, Said::Frame(Kind::Data, 2, "other".into()).encode()].concat();
    let (_, heard) = runtime().block_on(outcome(b"", &wire, usize::MAX));
    assert_eq!(heard[0].concat().len(), WINDOW + LARGEST_PAYLOAD);
    assert_eq!(heard[1], [b"other"]);
}
