//! Kubernetes quantities, such as `512Mi`, `1.5G`, `2e3` and `500m`.
//!
//! The arithmetic is exact. As in Kubernetes, a fraction of the smallest unit rounds up.

const MAX_LENGTH: usize = 64;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum QuantityError {
    #[error("{0:?} is not a quantity; write one like 512Mi or 2G for bytes, 2 or 500m for CPUs")]
    Malformed(String),
    #[error("the quantity is too large or has too many digits")]
    OutOfRange,
    #[error("the suffix m means thousandths of a byte; write Mi or M")]
    Millibytes,
}

pub fn parse_bytes(text: &str) -> Result<i64, QuantityError> {
    let bytes = parse(text, 0)?;
    if text.ends_with('m') { Err(QuantityError::Millibytes) } else { Ok(bytes) }
}

/// Reads a number of CPUs: `2` is 2000 and `500m` is 500.
pub fn parse_millicores(text: &str) -> Result<i64, QuantityError> {
    parse(text, 3)
}

/// The quantity times ten to the power `scale`.
fn parse(text: &str, scale: i32) -> Result<i64, QuantityError> {
    if text.len() > MAX_LENGTH {
        return Err(QuantityError::OutOfRange);
    }
    let malformed = || QuantityError::Malformed(text.to_owned());
    let unsigned = text.strip_prefix('+').unwrap_or(text);
    let suffix = unsigned.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let number = &unsigned[..unsigned.len() - suffix.len()];
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = [whole, fraction].concat().parse().map_err(|_| malformed())?;
    let (twos, tens) = powers(suffix).ok_or_else(malformed)?;

    let tens = tens + scale - fraction.len() as i32;
    let scaled = || {
        let (value, factor) = (digits.checked_mul(1 << twos)?, 10u128.checked_pow(tens.unsigned_abs())?);
        i64::try_from(if tens < 0 { value.div_ceil(factor) } else { value.checked_mul(factor)? }).ok()
    };
    scaled().ok_or(QuantityError::OutOfRange)
}

/// The powers of two and of ten that a suffix stands for.
fn powers(suffix: &str) -> Option<(u32, i32)> {
    Some(match suffix {
        "n" => (0, -9),
        "u" => (0, -6),
        "m" => (0, -3),
        "" => (0, 0),
        "k" => (0, 3),
        "M" => (0, 6),
        "G" => (0, 9),
        "T" => (0, 12),
        "P" => (0, 15),
        "E" => (0, 18),
        "Ki" => (10, 0),
        "Mi" => (20, 0),
        "Gi" => (30, 0),
        "Ti" => (40, 0),
        "Pi" => (50, 0),
        "Ei" => (60, 0),
        _ => (0, suffix.strip_prefix(['e', 'E'])?.parse::<i8>().ok()?.into()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_take_binary_decimal_and_exponent_suffixes() {
        for (text, bytes) in [
            ("0", 0),
            ("4Gi", 4 << 30),
            ("1.5Ki", 1536),
            ("2G", 2_000_000_000),
            ("12e3", 12_000),
            ("+1k", 1000),
        ] {
            assert_eq!(parse_bytes(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn cpus_become_millicores_rounded_up() {
        for (text, millicores) in [("2", 2000), ("500m", 500), ("0.1", 100), (".5", 500), ("0.0001", 1)] {
            assert_eq!(parse_millicores(text), Ok(millicores), "{text}");
        }
    }

    #[test]
    fn anything_else_is_refused() {
        for bad in [
            "",
            "Gi",
            ".",
            "-1",
            "1.2.3",
            "512m",
            "4GB",
            "4gi",
            "1 Gi",
            "1e",
            "8Ei",
            "1e100",
            "1e99999999999",
        ] {
            assert!(parse_bytes(bad).is_err(), "{bad:?}");
        }
    }
}
