//! Copies straight to main memory, past the caches.
#![allow(unsafe_code)]

/// As `copy_from_slice`, but it does not read the target's old bytes into the cache. So it is
/// faster if the target would not have stayed in a cache anyway.
#[cfg(target_arch = "x86_64")]
pub(crate) fn copy_past_cache(target: &mut [u8], source: &[u8]) {
    use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_stream_si256};

    #[target_feature(enable = "avx")]
    fn stream(target: &mut [[__m256i; 2]], source: &[[u8; 64]]) {
        // SAFETY: each store is through a reference. The fence completes them before anything else
        // can use the target.
        unsafe {
            for ([low, high], &line) in target.iter_mut().zip(source) {
                let halves: [__m256i; 2] = bytemuck::cast(line);
                _mm256_stream_si256(low, halves[0]);
                _mm256_stream_si256(high, halves[1]);
            }
            _mm_sfence();
        }
    }

    // Only whole cache lines are streamed, since streaming part of a line is slow.
    let start = target.as_ptr().addr().wrapping_neg() % 64;
    let end = start + target.len().saturating_sub(start) / 64 * 64;
    if start == end || !is_x86_feature_detected!("avx") {
        return super::copy(target, source);
    }
    target[..start].copy_from_slice(&source[..start]);
    target[end..].copy_from_slice(&source[end..]);
    let lines = bytemuck::cast_slice_mut(&mut target[start..end]);
    // SAFETY: the processor has just reported the feature, the function's only requirement.
    unsafe { stream(lines, source[start..end].as_chunks().0) }
}

#[cfg(not(target_arch = "x86_64"))]
pub(crate) use super::copy::copy as copy_past_cache;

/// How many bytes of the processor's last-level cache a job can expect to use. If the system does
/// not report the cache's size, we assume a common size.
pub(crate) fn last_cache_bytes() -> usize {
    // A larger cache is shared by dozens of cores, and a virtual machine is told the size of the
    // whole cache even if it has only a few of those cores.
    const MAX_BYTES: usize = 64 << 20;
    static BYTES: std::sync::LazyLock<Option<usize>> = std::sync::LazyLock::new(|| {
        let size =
            std::fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index3/size").ok()?;
        Some(size.trim().strip_suffix('K')?.parse::<usize>().ok()? << 10)
    });
    BYTES.unwrap_or(32 << 20).min(MAX_BYTES)
}

#[cfg(test)]
#[test]
fn every_alignment_and_length_is_copied_exactly() {
    let source = Vec::from_iter(1..=200);
    for (start, len) in (0..64).flat_map(|start| (0..192).map(move |len| (start, len))) {
        let mut target = vec![0; 256];
        copy_past_cache(&mut target[start..][..len], &source[..len]);
        assert_eq!(target, [&vec![0; start], &source[..len], &vec![0; 256 - start - len]].concat());
    }
}
