//! A BPF `sk_lookup` program that gives one network namespace's TCP, for any address and port, to one socket.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use crate::check;

const MAP_CREATE: libc::c_int = 0;
const MAP_UPDATE_ELEM: libc::c_int = 2;
const PROG_LOAD: libc::c_int = 5;
const LINK_CREATE: libc::c_int = 28;
const MAP_TYPE_SOCKMAP: u32 = 15;
const PROG_TYPE_SK_LOOKUP: u32 = 30;
const ATTACH_SK_LOOKUP: u32 = 36;

/// Offsets in `struct bpf_sk_lookup`.
const PROTOCOL: i16 = 12;
const LOCAL_IP4: i16 = 40;

const MAP_LOOKUP_ELEM: i32 = 1;
const SK_RELEASE: i32 = 86;
const SK_ASSIGN: i32 = 124;
const SK_PASS: i32 = 1;

/// `struct bpf_insn`: the operation, the destination and source registers, an offset and a constant.
#[repr(C)]
struct Instruction(u8, u8, i16, i32);

/// The start of `union bpf_attr`. Each pointer in it takes two words.
type Attributes = [u32; 18];

/// Sends TCP to `tcp` and UDP to `udp`, for every IPv4 address outside `spared`, whose ranges are an
/// address and a prefix length. It lasts until the result is closed.
pub fn steer(
    namespace: BorrowedFd<'_>,
    tcp: BorrowedFd<'_>,
    udp: BorrowedFd<'_>,
    spared: &[(Ipv4Addr, u8)],
) -> io::Result<OwnedFd> {
    let word = |fd: &dyn AsRawFd| fd.as_raw_fd().cast_unsigned();
    // SAFETY: these attributes hold no pointer.
    let sockets = unsafe { create(MAP_CREATE, &[MAP_TYPE_SOCKMAP, 4, 4, 2]) }?;
    for (key, socket) in [(0u32, word(&tcp)), (1, word(&udp))] {
        let ([key_low, key_high], [value_low, value_high]) = (pointer(&key), pointer(&socket));
        // SAFETY: the key and the value have the map's sizes, and outlive the call.
        unsafe { bpf(MAP_UPDATE_ELEM, &[word(&sockets), 0, key_low, key_high, value_low, value_high]) }?;
    }

    let code = program(sockets.as_raw_fd(), spared);
    let mut load = Attributes::default();
    (load[0], load[1], load[17]) = (PROG_TYPE_SK_LOOKUP, code.len() as u32, ATTACH_SK_LOOKUP);
    ([load[2], load[3]], [load[4], load[5]]) = (pointer(&code[..]), pointer(c"Apache-2.0"));
    // SAFETY: the code has the length given, the licence ends in NUL, and both outlive the call.
    let program = unsafe { create(PROG_LOAD, &load) }?;
    // SAFETY: these attributes hold no pointer.
    unsafe { create(LINK_CREATE, &[word(&program), word(&namespace), ATTACH_SK_LOOKUP]) }
}

fn program(sockets: i32, spared: &[(Ipv4Addr, u8)]) -> Vec<Instruction> {
    let op = |code, to: u8, from: u8, offset, constant| Instruction(code, to | from << 4, offset, constant);
    let (copy, set) = (|to, from| op(0xbf, to, from, 0, 0), |to, constant| op(0xb7, to, 0, 0, constant));
    let (load, call) = (|to, offset| op(0x61, to, 6, offset, 0), |helper| op(0x85, 0, 0, 0, helper));
    let skip_if = |register, constant, count| op(0x15, register, 0, count, constant);
    let skip_unless_word = |register, constant, count| op(0x56, register, 0, count, constant);
    let pass = || [set(0, SK_PASS), op(0x95, 0, 0, 0, 0)];
    let on_wire = |bits: u32| i32::from_ne_bytes(bits.to_be_bytes());

    // r6 is the look-up throughout.
    let mut code = vec![copy(6, 1)];
    for (address, length) in spared {
        let mask = u32::MAX << (32 - length);
        code.extend([load(2, LOCAL_IP4), op(0x54, 2, 0, 0, on_wire(mask))]);
        code.push(skip_unless_word(2, on_wire(address.to_bits() & mask), 2));
        code.extend(pass());
    }
    // The key, on the stack, is 0 for TCP and else 1.
    code.extend([
        load(2, PROTOCOL),
        set(3, 0),
        skip_if(2, libc::IPPROTO_TCP, 1),
        set(3, 1),
        op(0x63, 10, 3, -4, 0),
    ]);
    // r1 is the map, which takes two instructions, and r2 the key's address.
    code.extend([op(0x18, 1, 1, 0, sockets), op(0, 0, 0, 0, 0), copy(2, 10), op(0x07, 2, 0, 0, -4)]);
    let assign =
        [copy(7, 0), copy(1, 6), copy(2, 7), set(3, 0), call(SK_ASSIGN), copy(1, 7), call(SK_RELEASE)];
    code.extend([call(MAP_LOOKUP_ELEM), skip_if(0, 0, assign.len() as i16)]);
    code.extend(assign.into_iter().chain(pass()));
    code
}

/// Both architectures that gVisor runs on are little-endian.
fn pointer<T: ?Sized>(to: &T) -> [u32; 2] {
    let address = std::ptr::from_ref(to).cast::<u8>().expose_provenance() as u64;
    [address as u32, (address >> 32) as u32]
}

/// # Safety
///
/// Each pointer in `attributes` must be valid for what `command` reads through it.
unsafe fn bpf(command: libc::c_int, attributes: &[u32]) -> io::Result<libc::c_int> {
    // SAFETY: the kernel reads no more than the size given, and the caller answers for the pointers.
    check(unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size_of_val(attributes)) }
        as libc::c_int)
}

/// # Safety
///
/// As for [`bpf`], and `command` must be one that returns a new descriptor.
unsafe fn create(command: libc::c_int, attributes: &[u32]) -> io::Result<OwnedFd> {
    // SAFETY: the caller answers for the call, and nothing else owns what it returns.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(command, attributes)?)) }
}
