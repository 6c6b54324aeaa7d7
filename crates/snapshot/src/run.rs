//! A file's contents are a list of runs, in order. What no run covers is a hole.

use std::io::{self, Read, Write};

use crate::tree::read_array;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Run {
    pub(crate) length: u32,
    pub(crate) file_offset: u64,
    pub(crate) pack: u32,
    /// In the pack's plain form.
    pub(crate) pack_offset: u32,
}

impl Run {
    /// Takes `next` in, if it carries on where this ends.
    pub(crate) fn absorb(&mut self, next: &Self) -> bool {
        let follows = next.pack == self.pack
            && next.pack_offset == self.pack_offset + self.length
            && next.file_offset == self.file_offset + u64::from(self.length);
        if follows {
            self.length += next.length;
        }
        follows
    }

    pub(crate) fn write(&self, to: &mut impl Write) -> io::Result<()> {
        to.write_all(&self.length.to_le_bytes())?;
        to.write_all(&self.file_offset.to_le_bytes())?;
        to.write_all(&self.pack.to_le_bytes())?;
        to.write_all(&self.pack_offset.to_le_bytes())
    }

    /// A length of zero ends a list.
    pub(crate) fn write_end(to: &mut impl Write) -> io::Result<()> {
        to.write_all(&0u32.to_le_bytes())
    }

    pub(crate) fn read(from: &mut impl Read) -> io::Result<Option<Self>> {
        let length = u32::from_le_bytes(read_array(from)?);
        if length == 0 {
            return Ok(None);
        }
        Ok(Some(Self {
            length,
            file_offset: u64::from_le_bytes(read_array(from)?),
            pack: u32::from_le_bytes(read_array(from)?),
            pack_offset: u32::from_le_bytes(read_array(from)?),
        }))
    }
}
