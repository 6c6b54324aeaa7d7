//! Reads tar streams as Go's `archive/tar` does, since that is what writes and reads images elsewhere.
//!
//! The `tar` crate supplies the header's layout. Its own reader loads extension headers of any size, cuts
//! binary attributes at a newline and does not know PAX sparse files.

use std::{
    ffi::{OsStr, OsString},
    io::{self, BufRead, Read},
    os::unix::ffi::OsStrExt,
    path::{Component, Path, PathBuf},
};

use rustix::fs::Timespec;
use tar::{GnuExtSparseHeader, GnuSparseHeader, Header};

use crate::{error::malformed, limits, stream::for_each_chunk};

const BLOCK: u64 = 512;

pub struct Entry {
    /// Relative, with no `.` or `..`; empty for the root.
    pub path: PathBuf,
    pub kind: Kind,
    pub metadata: Metadata,
}

pub enum Kind {
    /// The bytes of the extents follow in order; the rest of the file is holes.
    File {
        size: u64,
        extents: Vec<Extent>,
    },
    Directory,
    Symlink(PathBuf),
    HardLink(PathBuf),
    Fifo,
    Device,
}

#[derive(Clone)]
pub struct Extent {
    pub offset: u64,
    pub length: u64,
}

#[derive(Clone)]
pub struct Metadata {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub mtime: Timespec,
    pub xattrs: Vec<(OsString, Vec<u8>)>,
}

pub struct Reader<R> {
    /// Limited to what is left of the current entry.
    input: io::Take<R>,
    padding: u64,
}

impl<R: BufRead> Reader<R> {
    pub fn new(input: R) -> Self {
        Self { input: input.take(0), padding: 0 }
    }

    /// The bytes of the entry that was read last.
    pub fn contents(&mut self) -> &mut impl BufRead {
        &mut self.input
    }

    pub fn next_entry(&mut self) -> io::Result<Option<Entry>> {
        let mut records = Records::default();
        let mut allowance = limits::HEADER_BYTES;
        while let Some(header) = self.next_header()? {
            let flag = header.as_old().linkflag[0];
            if !b"xgLK".contains(&flag) {
                return self.entry(&header, &records).map(Some);
            }
            let size = number(&header.as_old().size)?;
            allowance = allowance.checked_sub(size.saturating_add(BLOCK)).ok_or_else(header_too_large)?;
            self.begin(size);
            let mut body = vec![0; size as usize];
            self.input.read_exact(&mut body)?;
            match flag {
                b'x' => records.parse(&body)?,
                b'L' => records.0.push((b"path".into(), until_nul(&body).into())),
                b'K' => records.0.push((b"linkpath".into(), until_nul(&body).into())),
                _ => {}
            }
        }
        Ok(None)
    }

    fn begin(&mut self, size: u64) {
        self.input.set_limit(size);
        self.padding = size.wrapping_neg() % BLOCK;
    }

    fn next_header(&mut self) -> io::Result<Option<Header>> {
        let unread = self.input.limit();
        for_each_chunk(&mut self.input, unread, |_| Ok(()))?;
        let input = self.input.get_mut();
        // Some tools end the stream with the last file's last byte.
        if input.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let mut header = Header::new_old();
        input.read_exact(&mut header.as_mut_bytes()[..std::mem::take(&mut self.padding) as usize])?;
        if input.fill_buf()?.is_empty() {
            return Ok(None);
        }
        input.read_exact(header.as_mut_bytes()).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => malformed("it is cut short, or not a tar archive"),
            _ => error,
        })?;
        match header.as_bytes() {
            block if block == &[0; BLOCK as usize] => Ok(None),
            block if is_header(block) => Ok(Some(header)),
            _ => Err(malformed("it is damaged, or not a tar archive (plain, gzip or zstd)")),
        }
    }

    fn entry(&mut self, header: &Header, records: &Records) -> io::Result<Entry> {
        let fields = header.as_old();
        let field = |key, fallback: &[u8]| records.get(key).map_or_else(|| number(fallback), decimal);
        let id = |key, fallback| match u32::try_from(field(key, fallback)?) {
            Ok(id) if id != u32::MAX => Ok(id),
            _ => Err(malformed(format!("an entry's {key} is out of range"))),
        };
        let short_name = header.path_bytes();
        let name = records.get("GNU.sparse.name").or(records.get("path")).unwrap_or(&short_name);
        let target = records.get("linkpath").unwrap_or(until_nul(&fields.linkname));
        let kind = match fields.linkflag[0] {
            0 if name.ends_with(b"/") => Kind::Directory,
            0 | b'0' | b'7' | b'S' => self.file(header, records, field("size", &fields.size)?)?,
            b'1' => Kind::HardLink(clean(as_path(target))?),
            b'2' if target.is_empty() => return Err(malformed("a symlink has no target")),
            b'2' => Kind::Symlink(as_path(target).into()),
            b'3' | b'4' => Kind::Device,
            b'5' => Kind::Directory,
            b'6' => Kind::Fifo,
            flag => {
                return Err(malformed(format!("an entry has the unknown type '{}'", flag.escape_ascii())));
            }
        };
        let mtime = match records.get("mtime") {
            Some(text) => timestamp(text)?,
            None => Timespec { tv_sec: number(&fields.mtime)? as i64, tv_nsec: 0 },
        };
        let metadata = Metadata {
            mode: number(&fields.mode)? as u32 & 0o7777,
            uid: id("uid", &fields.uid)?,
            gid: id("gid", &fields.gid)?,
            mtime,
            xattrs: records.xattrs(),
        };
        Ok(Entry { path: clean(as_path(name))?, kind, metadata })
    }

    fn file(&mut self, header: &Header, records: &Records, stored: u64) -> io::Result<Kind> {
        self.begin(stored);
        let pax_size = records.get("GNU.sparse.realsize").or(records.get("GNU.sparse.size"));
        let (size, map) = match (header.as_gnu(), pax_size) {
            (Some(gnu), _) if gnu.typeflag == *b"S" => (number(&gnu.realsize)?, self.gnu_sparse_map(gnu)?),
            (_, Some(size)) if records.get("GNU.sparse.major") == Some(b"1") => {
                (decimal(size)?, self.inline_sparse_map()?)
            }
            (_, Some(size)) => (decimal(size)?, records.sparse_map()?),
            (_, None) => (stored, vec![0, stored]),
        };
        let extents: Vec<_> =
            map.chunks_exact(2).map(|pair| Extent { offset: pair[0], length: pair[1] }).collect();
        let end = extents.iter().try_fold(0, |end, extent| {
            extent.offset.checked_add(extent.length).filter(|_| extent.offset >= end)
        });
        if end.is_none_or(|end| end > size)
            || extents.iter().map(|e| e.length).sum::<u64>() != self.input.limit()
        {
            return Err(malformed("a sparse file's map does not match its size"));
        }
        Ok(Kind::File { size, extents })
    }

    /// GNU's own format: offsets and lengths in the header, and in blocks after it.
    fn gnu_sparse_map(&mut self, gnu: &tar::GnuHeader) -> io::Result<Vec<u64>> {
        let pairs = |slots: &[GnuSparseHeader]| -> io::Result<Vec<u64>> {
            let used = slots.iter().take_while(|slot| slot.offset[0] != 0);
            used.flat_map(|slot| [number(&slot.offset), number(&slot.numbytes)]).collect()
        };
        let mut map = pairs(&gnu.sparse)?;
        let mut extended = gnu.is_extended();
        for _ in 0..limits::HEADER_BYTES / BLOCK {
            if !extended {
                return Ok(map);
            }
            let mut block = GnuExtSparseHeader::new();
            self.input.get_mut().read_exact(block.as_mut_bytes())?;
            map.extend(pairs(block.sparse())?);
            extended = block.is_extended();
        }
        Err(header_too_large())
    }

    /// PAX sparse format 1.0: a count, then offsets and lengths, one to a line, ahead of the data.
    fn inline_sparse_map(&mut self) -> io::Result<Vec<u64>> {
        let mut text = (&mut self.input).take(limits::HEADER_BYTES);
        let mut next = || {
            let mut line = Vec::new();
            text.read_until(b'\n', &mut line)?;
            decimal(line.strip_suffix(b"\n").ok_or_else(header_too_large)?)
        };
        let map = (0..next()?.saturating_mul(2)).map(|_| next()).collect::<io::Result<_>>()?;
        let padding = text.limit() % BLOCK;
        for_each_chunk(&mut text, padding, |_| Ok(()))?;
        Ok(map)
    }
}

/// The PAX records of one entry, in order.
#[derive(Default)]
struct Records(Vec<(Vec<u8>, Vec<u8>)>);

impl Records {
    /// Each is `LENGTH KEY=VALUE\n`, where the length counts all of it.
    fn parse(&mut self, mut body: &[u8]) -> io::Result<()> {
        fn split(body: &[u8]) -> Option<(&[u8], &[u8], &[u8])> {
            let space = body.iter().position(|&byte| byte == b' ')?;
            let (record, rest) = body.split_at_checked(decimal(&body[..space]).ok()?.try_into().ok()?)?;
            let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
            let equals = pair.iter().position(|&byte| byte == b'=')?;
            Some((&pair[..equals], &pair[equals + 1..], rest))
        }
        while !body.is_empty() {
            let (key, value, rest) = split(body).ok_or_else(|| malformed("a PAX header is damaged"))?;
            if !value.is_empty() {
                self.0.push((key.into(), value.into()));
            }
            body = rest;
        }
        Ok(())
    }

    fn get(&self, wanted: &str) -> Option<&[u8]> {
        self.0.iter().rfind(|(key, _)| key == wanted.as_bytes()).map(|(_, value)| &value[..])
    }

    fn xattrs(&self) -> Vec<(OsString, Vec<u8>)> {
        let name = |key: &[u8]| Some(OsStr::from_bytes(key.strip_prefix(b"SCHILY.xattr.")?).to_owned());
        self.0.iter().filter_map(|(key, value)| Some((name(key)?, value.clone()))).collect()
    }

    /// PAX sparse formats 0.0 (a record for each number) and 0.1 (one list).
    fn sparse_map(&self) -> io::Result<Vec<u64>> {
        let keys: [&[u8]; 3] = [b"GNU.sparse.offset", b"GNU.sparse.numbytes", b"GNU.sparse.map"];
        let lists = self.0.iter().filter(|(key, _)| keys.contains(&&key[..]));
        lists.flat_map(|(_, list)| list.split(|&byte| byte == b',')).map(decimal).collect()
    }
}

/// Whether these bytes begin with a tar header, going by its checksum.
pub fn is_header(bytes: &[u8]) -> bool {
    let sum = |bytes: &[u8]| bytes.iter().map(|&byte| u64::from(byte)).sum::<u64>();
    bytes.get(..BLOCK as usize).is_some_and(|block| {
        let field = &block[148..156];
        number(field).is_ok_and(|stated| stated == sum(block) - sum(field) + sum(&[b' '; 8]))
    })
}

/// Makes a path relative to the root. `..` stops there, as it does in a container.
pub fn clean(path: &Path) -> io::Result<PathBuf> {
    let mut cleaned = PathBuf::with_capacity(path.as_os_str().len());
    for component in path.components() {
        match component {
            Component::Normal(name) => cleaned.push(name),
            Component::ParentDir => _ = cleaned.pop(),
            _ => {}
        }
    }
    check_length(&cleaned)?;
    Ok(cleaned)
}

pub fn check_length(path: &Path) -> io::Result<()> {
    let (bytes, depth) = (limits::PATH_BYTES, limits::PATH_DEPTH);
    if path.as_os_str().len() > bytes || (path.as_os_str().len() > depth && path.iter().count() > depth) {
        return Err(malformed(format!("a path is over the limit of {bytes} bytes or {depth} levels")));
    }
    Ok(())
}

fn header_too_large() -> io::Error {
    malformed(format!("an entry's header is over the limit of {} bytes", limits::HEADER_BYTES))
}

fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default()
}

fn bad_number() -> io::Error {
    malformed("a tar header holds a damaged number")
}

/// A header's field: octal and maybe blank, or two's complement if its top bit is set.
fn number(field: &[u8]) -> io::Result<u64> {
    if let [0x80 | 0xff, digits @ ..] = field {
        return Ok(digits.iter().fold(0, |value, &byte| value << 8 | u64::from(byte)));
    }
    match until_nul(field).trim_ascii() {
        [] => Ok(0),
        digits => str::from_utf8(digits)
            .ok()
            .and_then(|text| u64::from_str_radix(text, 8).ok())
            .ok_or_else(bad_number),
    }
}

fn decimal(text: &[u8]) -> io::Result<u64> {
    str::from_utf8(text).ok().and_then(|text| text.parse().ok()).ok_or_else(bad_number)
}

/// Seconds, with an optional sign and fraction.
fn timestamp(text: &[u8]) -> io::Result<Timespec> {
    let parse = || {
        let text = str::from_utf8(text).ok()?;
        let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
        let nanoseconds: i128 = format!("{seconds}{fraction:0<9.9}").parse().ok()?;
        Some(Timespec {
            tv_sec: nanoseconds.div_euclid(1_000_000_000).try_into().ok()?,
            tv_nsec: nanoseconds.rem_euclid(1_000_000_000) as _,
        })
    };
    parse().ok_or_else(bad_number)
}
