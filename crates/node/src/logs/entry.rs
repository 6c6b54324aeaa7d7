//! One line of a log file: `TIME CONTAINER F|P TEXT`. `P` marks text that had no newline of its own.

use std::io::Write;
use std::time::SystemTime;

use hibernal_api::hibernal::LogLine;
use prost_types::Timestamp;

pub fn encode(container: &str, output: &[u8]) -> Vec<u8> {
    let time = Timestamp::from(SystemTime::now()).to_string();
    let mut entries = Vec::new();
    for text in output.split_inclusive(|byte| *byte == b'\n') {
        let (mark, end) = if text.ends_with(b"\n") { ('F', "") } else { ('P', "\n") };
        write!(entries, "{time} {container} {mark} ").expect("a Vec takes any write");
        entries.extend_from_slice(text);
        entries.extend_from_slice(end.as_bytes());
    }
    entries
}

/// `None` for a line that a power cut or a full disk tore.
pub fn decode(entry: &[u8]) -> Option<LogLine> {
    let mut fields = entry.splitn(4, |byte| *byte == b' ');
    let mut word = || str::from_utf8(fields.next()?).ok();
    let (time, container, mark) = (word()?.parse().ok()?, word()?.to_owned(), word()?);
    let text = fields.next()?;
    let text = if mark == "F" { text } else { text.strip_suffix(b"\n")? };
    Some(LogLine { time: Some(time), container, text: text.to_vec() })
}
