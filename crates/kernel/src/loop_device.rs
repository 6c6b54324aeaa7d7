//! Block devices backed by files.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

use crate::check;

const LOOP_CONFIGURE: libc::Ioctl = 0x4C0A;
const LOOP_CTL_GET_FREE: libc::Ioctl = 0x4C82;
const LO_FLAGS_AUTOCLEAR: u32 = 4;

/// `struct loop_config` of `<linux/loop.h>`, with the fields we leave zero merged.
#[repr(C)]
struct LoopConfig {
    fd: u32,
    block_size: u32,
    before_flags: [u32; 13],
    flags: u32,
    after_flags: [u64; 30],
}
const _: () = assert!(size_of::<LoopConfig>() == 304);

/// Attaches `backing` to a free loop device. The kernel detaches it once the returned file is closed
/// and nothing has it mounted, so a killed server leaks none.
pub fn attach(backing: &File) -> io::Result<(PathBuf, File)> {
    // Finding a device does not reserve it: take turns here, and retry against other processes.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let control = File::open("/dev/loop-control")?;
    let config = LoopConfig {
        fd: backing.as_raw_fd().cast_unsigned(),
        block_size: 0,
        before_flags: [0; 13],
        flags: LO_FLAGS_AUTOCLEAR,
        after_flags: [0; 30],
    };
    for _ in 0..64 {
        // SAFETY: this request takes no argument.
        let number = check(unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE) })?;
        let path = PathBuf::from(format!("/dev/loop{number}"));
        if !path.exists() {
            make_node(&path, number)?;
        }
        let device = File::options().read(true).write(true).open(&path)?;
        // SAFETY: `config` has the layout that the request reads, and outlives the call.
        match check(unsafe { libc::ioctl(device.as_raw_fd(), LOOP_CONFIGURE, &raw const config) }) {
            Ok(_) => return Ok((path, device)),
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {}
            Err(error) => return Err(error),
        }
    }
    Err(io::ErrorKind::ResourceBusy.into())
}

/// A container's /dev has only the devices that there were when it started.
fn make_node(path: &Path, number: libc::c_int) -> io::Result<()> {
    let numbers = std::fs::read_to_string(format!("/sys/block/loop{number}/dev"))?;
    let parse = |(major, minor): (&str, &str)| Some(makedev(major.parse().ok()?, minor.parse().ok()?));
    let device = numbers.trim().split_once(':').and_then(parse).ok_or(io::ErrorKind::InvalidData)?;
    match mknodat(CWD, path, FileType::BlockDevice, Mode::RUSR | Mode::WUSR, device) {
        Err(rustix::io::Errno::EXIST) => Ok(()),
        made => Ok(made?),
    }
}
