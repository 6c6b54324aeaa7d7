//! Making one statement of several writes, so that a transaction costs one round trip.

use std::fmt::Write;

use crate::sql::Statement;

/// Keeps a statement under PostgreSQL's 65,535 parameters.
const WRITES_AT_ONCE: usize = 16;

/// The first of the statements selects what the guard returns, or fails before any other write is made.
pub fn merge(guard: Option<&Statement>, rest: &[Statement]) -> Vec<Statement> {
    let writes = Vec::from_iter(guard.into_iter().chain(rest));
    let merge = |(index, writes): (usize, &[&Statement])| {
        let (mut text, mut values) = (String::new(), Vec::new());
        for (number, write) in writes.iter().enumerate() {
            let _ = write!(text, "{} write{number} AS (", if number == 0 { "WITH" } else { "," });
            push_renumbered(&mut text, &write.text, values.len());
            text.push(')');
            values.extend_from_slice(&write.values);
        }
        let is_guarded = index == 0 && guard.is_some();
        text.push_str(if is_guarded { " SELECT or_stale((TABLE write0))" } else { " SELECT 0::bigint" });
        Statement { text: text.into(), values }
    };
    writes.chunks(WRITES_AT_ONCE).enumerate().map(merge).collect()
}

/// In this crate's statements every `$` begins a placeholder.
fn push_renumbered(merged: &mut String, text: &str, used: usize) {
    let mut pieces = text.split('$');
    merged.extend(pieces.next());
    for piece in pieces {
        let after = piece.trim_start_matches(|it: char| it.is_ascii_digit());
        let place: usize = piece[..piece.len() - after.len()].parse().expect("a placeholder has a number");
        let _ = write!(merged, "${}{after}", place + used);
    }
}
