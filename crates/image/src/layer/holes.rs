//! Reading a file without its holes, which a few bytes of a layer can make of any size.

use std::{
    fs::File,
    io::{self, Read},
    os::unix::fs::FileExt,
};

use rustix::{
    fs::{SeekFrom, seek},
    io::Errno,
};

use crate::archive::Extent;

/// The parts that are not holes.
pub fn extents(file: &File) -> io::Result<Vec<Extent>> {
    let (mut extents, mut end) = (Vec::new(), 0);
    loop {
        let offset = match seek(file, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(extents),
            offset => offset?,
        };
        end = seek(file, SeekFrom::Hole(offset))?;
        extents.push(Extent { offset, length: end - offset });
    }
}

/// The bytes of the extents, end to end.
pub fn skip(file: &File, mut extents: Vec<Extent>) -> impl Read {
    extents.reverse();
    Data { file, last_first: extents }
}

struct Data<'a> {
    file: &'a File,
    last_first: Vec<Extent>,
}

impl Read for Data<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.last_first.pop_if(|extent| extent.length == 0);
        let Some(extent) = self.last_first.last_mut() else { return Ok(0) };
        let wanted = extent.length.min(buffer.len() as u64) as usize;
        let count = self.file.read_at(&mut buffer[..wanted], extent.offset)?;
        extent.offset += count as u64;
        extent.length -= count as u64;
        Ok(count)
    }
}
