//! The kernel's random number generator.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use crate::check;

const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

/// `struct rand_pool_info` of `<linux/random.h>`.
#[repr(C)]
struct Entropy {
    bits: libc::c_int,
    bytes: libc::c_int,
    seed: [u8; 32],
}

/// Everything that the kernel draws from now on depends on `seed`.
pub fn reseed(seed: [u8; 32]) -> io::Result<()> {
    let (device, entropy) = (File::open("/dev/urandom")?, Entropy { bits: 256, bytes: 32, seed });
    // SAFETY: `entropy` has the layout that the first request reads, and the second takes no argument.
    unsafe {
        check(libc::ioctl(device.as_raw_fd(), RNDADDENTROPY, &raw const entropy))?;
        check(libc::ioctl(device.as_raw_fd(), RNDRESEEDCRNG)).map(drop)
    }
}
