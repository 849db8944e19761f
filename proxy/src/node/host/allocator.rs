//! Settings of the C library's allocator.

/// Left alone, glibc raises this threshold each time a large block is freed. The tables that a cold
/// start outgrows would then stay in the heap, instead of going back to the kernel.
#[cfg(target_env = "gnu")]
#[expect(unsafe_code, reason = "mallopt has no safe wrapper")]
pub fn tune_allocator() {
    // SAFETY: it takes two integers, and glibc locks its arena for the call.
    unsafe { nix::libc::mallopt(nix::libc::M_MMAP_THRESHOLD, 128 << 10) };
}

#[cfg(not(target_env = "gnu"))]
pub fn tune_allocator() {}
