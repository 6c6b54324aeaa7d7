use futures::FutureExt;
use hibernal_fuzz::mishap;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use tonic::Code;

use super::tests::files;

const WORDS: &[&[u8]] = &[
    b"\r\n",
    b"\n",
    b"--",
    b"\r\n--b",
    b"\r\n--b--",
    b"\"",
    b"\\",
    b";",
    b"=",
    b"; name=file",
    b"a: b\r\n",
    b"\xc3",
];
const IN_NAMES: &[&str] = &["a", "/", "\"", "\\", ";", "name=", "\n", "\r", " ", "\u{e9}"];
/// Nearly the delimiter, and never it.
const IN_CONTENTS: &[&str] = &["\r\n", "-", "\r\n--", "\r\n--a", "\r\n-xb", "x--b", "\0"];

/// A form, and the names and contents of its files.
fn form() -> impl Strategy<Value = (Vec<u8>, Vec<(String, String)>)> {
    let text = |words| vec(select(words), 0..8).prop_map(|words: Vec<&str>| words.concat());
    let part = (select(&["file", "\"file\"", "other"][..]), text(IN_NAMES), text(IN_CONTENTS));
    (select(&["", "preamble\r\n"][..]), vec(part, 0..4)).prop_map(|(preamble, parts)| {
        let (mut form, mut files) = (preamble.to_owned(), Vec::new());
        for (field, name, contents) in parts {
            let quoted =
                name.replace('\\', "\\\\").replace('"', "%22").replace('\n', "%0A").replace('\r', "%0D");
            form +=
                &format!("--b\r\nContent-Disposition: form-data; name={field}; filename=\"{quoted}\"\r\n");
            form += &format!("Content-Type: text/plain\r\n\r\n{contents}\r\n");
            files.extend((field != "other").then_some((name, contents)));
        }
        ((form + "--b--\r\n").into_bytes(), files)
    })
}

#[test]
fn a_form_has_one_meaning_however_it_is_damaged_and_split() {
    hibernal_fuzz::run(5000, (form(), mishap(WORDS)), |((sound, expected), mishap)| {
        let wire = mishap.damage(&sound);
        let read = |piece| files(&wire, piece).now_or_never().unwrap().map_err(|status| status.code());
        let whole = read(usize::MAX);
        assert!(wire != sound || whole == Ok(expected), "{whole:?}");
        assert!(matches!(whole, Ok(_) | Err(Code::InvalidArgument)));
        assert_eq!(read(mishap.piece_bytes(&wire)), whole);
    });
}
