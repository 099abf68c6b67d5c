//! Keeps glibc's allocator from holding on to memory in a process that runs for ever.
#![allow(unsafe_code)]

/// By default each thread gets an arena that stays as large as it ever was, and once a large buffer
/// has been freed, the next ones are put in the heap between things that last.
pub fn limit_heap_arenas() {
    #[cfg(target_env = "gnu")]
    // SAFETY: mallopt takes no pointer, and locks the allocator itself.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
    }
}

/// Gives free pages back to the kernel.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: malloc_trim takes no pointer, and locks the allocator itself.
    unsafe {
        libc::malloc_trim(0);
    }
}
