//! Reading a text file of the image's, which may be a FIFO, a device or of any size.

use std::fs::{self, File};
use std::io::{self, Read};

const LARGEST_BYTES: u64 = 32 << 20;

pub fn read(path: &str) -> io::Result<String> {
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() || metadata.len() > LARGEST_BYTES {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut bytes = Vec::new();
    File::open(path)?.take(LARGEST_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
