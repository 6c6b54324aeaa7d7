//! Durations as people write them, in manifests and in flags.

const EXAMPLES: &str = "write one like 500ms, 30s, 5m, 1h30m or 7d";

#[derive(Debug, thiserror::Error)]
pub enum DurationError {
    #[error("{0} has no unit; write {0}s for seconds, or use ms, m, h or d")]
    NoUnit(String),
    #[error("{0:?} is not a duration; {EXAMPLES}")]
    Malformed(String),
}

pub fn parse_duration(text: &str) -> Result<prost_types::Duration, DurationError> {
    if !text.is_empty() && text.bytes().all(|byte| byte == b'.' || byte.is_ascii_digit()) {
        return Err(DurationError::NoUnit(text.into()));
    }
    // To humantime `5M` is five months, which is not what someone who means minutes would want.
    let length = humantime::parse_duration(text).ok().filter(|_| !text.contains('M'));
    length.and_then(|length| length.try_into().ok()).ok_or_else(|| DurationError::Malformed(text.into()))
}
