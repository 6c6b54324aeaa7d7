//! Making glibc's allocator give memory back. Left alone, it keeps about as much as snapshots ever used.

/// Call it before starting any thread. Large buffers are then unmapped as they are freed.
pub fn keep_little() {
    #[cfg(target_env = "gnu")]
    for (setting, bytes) in [(libc::M_MMAP_THRESHOLD, 1 << 20), (libc::M_TRIM_THRESHOLD, 2 << 20)] {
        // SAFETY: it takes no pointer, and no other thread is allocating.
        unsafe { libc::mallopt(setting, bytes) };
    }
}

/// For what was freed in the middle of a heap.
pub fn release_unused() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and may be called from any thread at any time.
    unsafe {
        libc::malloc_trim(0)
    };
}
