//! Runs a loop with the widest vector instructions that this processor has.
#![allow(unsafe_code)]

/// Calls `work`, compiled for AVX2 where the processor has it and for the baseline otherwise.
/// `work` and what it calls must inline, or they keep the baseline's instructions.
#[inline(always)]
pub(crate) fn vectorised(work: impl FnOnce()) {
    #[cfg(target_arch = "x86_64")]
    if std::arch::is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2(work: impl FnOnce()) {
            work();
        }
        // SAFETY: the processor has just reported AVX2, the function's only requirement.
        return unsafe { with_avx2(work) };
    }
    work();
}
