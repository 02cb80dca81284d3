//! Runs a loop with the widest vector instructions that this processor has.
//!
//! On x86-64 that is AVX-512, AVX2 or SSE2. Every aarch64 processor has NEON, so there is nothing to
//! choose there.
#![allow(unsafe_code)]

#[cfg(test)]
thread_local! {
    /// The widest vectors that this thread may use, so that tests can compare them all.
    pub(super) static MAX_BITS: std::cell::Cell<usize> = const { std::cell::Cell::new(512) };
}

/// Calls `work`, compiled for the widest instructions. `work` and all that it calls must be
/// inlined, or they are compiled only for the baseline instructions.
#[inline(always)]
pub(crate) fn vectorised(work: impl FnOnce()) {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::is_x86_feature_detected as has;

        #[target_feature(enable = "avx512bw,avx512vl")]
        fn with_avx512(work: impl FnOnce()) {
            work();
        }
        #[target_feature(enable = "avx2")]
        fn with_avx2(work: impl FnOnce()) {
            work();
        }
        let max_bits = std::cfg_select! { test => { MAX_BITS.get() } _ => { 512 } };
        if max_bits >= 512 && has!("avx512bw") && has!("avx512vl") {
            // SAFETY: the processor has just reported both features, the function's only requirement.
            return unsafe { with_avx512(work) };
        }
        if max_bits >= 256 && has!("avx2") {
            // SAFETY: as above.
            return unsafe { with_avx2(work) };
        }
    }
    work();
}
