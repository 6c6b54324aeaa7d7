//! The allocator.

/// glibc keeps what is freed in the middle of a heap, and after snapshots that is most of it.
pub fn release_unused() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and may be called from any thread at any time.
    unsafe {
        libc::malloc_trim(0)
    };
}
