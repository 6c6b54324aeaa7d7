use hibernal_fuzz::mishap;
use http::Method;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::tests::parse;

const WORDS: &[&[u8]] = &[
    b"\r\n",
    b"\r",
    b"\n",
    b" ",
    b",",
    b":",
    b";",
    b"+",
    b"0",
    b"9",
    b"F",
    b"ffffffffffffffff",
    b"18446744073709551616",
    b"content-length: 1\r\n",
    b"transfer-encoding: chunked\r\n",
    b"connection: close\r\n",
    b"HTTP/1.0 101 \r\n\r\n",
];
const FIELDS: &[&str] = &["a: b", "Set-Cookie:\tx=y; z ", "empty:", "Connection: keep-alive", "x: caf\u{e9}"];

#[derive(Clone, Copy, Debug)]
enum Framing {
    Length,
    Chunks { extension: &'static str, has_trailer: bool },
    Close,
}

/// A reply, and what `parse` says of it.
fn reply() -> impl Strategy<Value = (Vec<u8>, String)> {
    let framing = prop_oneof![
        Just(Framing::Length),
        (select(&["", ";a=b", " "][..]), any::<bool>())
            .prop_map(|(extension, has_trailer)| Framing::Chunks { extension, has_trailer }),
        Just(Framing::Close),
    ];
    let chunks = vec(vec(select(&b"\r\n0a\xff"[..]), 1..30), 0..4);
    (0..3usize, select(&[200, 404, 599][..]), vec(select(FIELDS), 0..4), framing, chunks).prop_map(
        |(interims, status, fields, framing, chunks)| {
            let mut head = "HTTP/1.1 103 Hints\r\nlink: x\r\n\r\n".repeat(interims)
                + &format!("HTTP/1.1 {status} Hm\r\n");
            head.extend(fields.iter().map(|field| format!("{field}\r\n")));
            let data = chunks.concat();
            let mut meaning =
                format!("{status} {}", String::from_iter(data.iter().map(|&byte| char::from(byte))));
            let body = match framing {
                Framing::Length => {
                    [format!("Content-Length: {}\r\n\r\n", data.len()).as_bytes(), &data].concat()
                }
                Framing::Close => [b"\r\n", &data[..]].concat(),
                Framing::Chunks { extension, has_trailer } => {
                    let mut body = Vec::from("Transfer-Encoding: chunked\r\n\r\n");
                    for chunk in chunks {
                        body.extend(
                            [format!("{:x}{extension}\r\n", chunk.len()).as_bytes(), &chunk, b"\r\n"]
                                .concat(),
                        );
                    }
                    body.extend(if has_trailer { "0\r\nt: u\r\n\r\n" } else { "0\r\n\r\n" }.bytes());
                    meaning.extend(has_trailer.then_some(r#"{"t": "u"}"#));
                    body
                }
            };
            meaning += if matches!(framing, Framing::Close) { " close" } else { " reuse" };
            ([head.as_bytes(), &body].concat(), meaning)
        },
    )
}

#[test]
fn a_reply_has_one_meaning_however_it_is_damaged_and_split() {
    hibernal_fuzz::run(5000, (reply(), mishap(WORDS)), |((sound, meaning), mishap)| {
        let wire = mishap.damage(&sound);
        let whole = parse(&Method::GET, &wire, usize::MAX);
        assert!(wire != sound || whole == meaning, "{whole:?} for {meaning:?}");
        assert_eq!(parse(&Method::GET, &wire, mishap.piece_bytes(&wire)), whole, "{}", wire.escape_ascii());
    });
}
