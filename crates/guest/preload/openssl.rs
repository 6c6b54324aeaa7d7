//! A Node addon that makes OpenSSL take every random byte from the kernel, so it has no state to clone.
//!
//! It names no library: the process that loads it supplies its imports, under glibc or musl, and the
//! load fails cleanly if it cannot. `crates/sandbox/build.rs` compiles it.

#![no_std]

use core::ffi::{c_int, c_uint, c_void};

/// OpenSSL's `RAND_METHOD`. Its functions return 1 for success.
#[repr(C)]
struct RandMethod {
    seed: extern "C" fn(*const u8, c_int) -> c_int,
    bytes: unsafe extern "C" fn(*mut u8, c_int) -> c_int,
    cleanup: Option<extern "C" fn()>,
    add: extern "C" fn(*const u8, c_int, f64) -> c_int,
    pseudorand: unsafe extern "C" fn(*mut u8, c_int) -> c_int,
    status: extern "C" fn() -> c_int,
}

unsafe extern "C" {
    safe fn RAND_set_rand_method(method: &'static RandMethod) -> c_int;
    safe fn abort() -> !;
    fn getrandom(buffer: *mut u8, length: usize, flags: c_uint) -> isize;
}

static KERNEL: RandMethod = RandMethod { seed, bytes, cleanup: None, add, pseudorand: bytes, status };

#[unsafe(no_mangle)]
extern "C" fn napi_register_module_v1(_env: *mut c_void, exports: *mut c_void) -> *mut c_void {
    RAND_set_rand_method(&KERNEL);
    exports
}

unsafe extern "C" fn bytes(buffer: *mut u8, length: c_int) -> c_int {
    let Ok(length) = usize::try_from(length) else { return 0 };
    let mut filled = 0;
    while filled < length {
        // SAFETY: OpenSSL gives room for `length` bytes.
        match unsafe { getrandom(buffer.add(filled), length - filled, 0) } {
            more @ 1.. => filled += more.unsigned_abs(),
            _ => return 0,
        }
    }
    1
}

extern "C" fn seed(_: *const u8, _: c_int) -> c_int {
    1
}

extern "C" fn add(_: *const u8, _: c_int, _: f64) -> c_int {
    1
}

extern "C" fn status() -> c_int {
    1
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    abort()
}
