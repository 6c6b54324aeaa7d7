//! The allocator.

/// mimalloc returns freed memory only in the course of later work, which an idle server has none of.
pub fn release_unused() {
    // SAFETY: it takes no pointer, and may be called from any thread at any time.
    unsafe { libmimalloc_sys::mi_collect(true) }
}
