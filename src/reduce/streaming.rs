//! Copies straight to main memory, past the caches.
#![allow(unsafe_code)]

/// As `copy_from_slice`. It spares reading the target's old bytes, and so is faster where the target
/// would not have stayed in a cache anyway.
#[cfg(target_arch = "x86_64")]
pub(crate) fn copy_past_cache(target: &mut [u8], source: &[u8]) {
    use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};

    let (head, middle, tail) = bytemuck::pod_align_to_mut::<u8, __m128i>(target);
    let (source_head, source) = source.split_at(head.len());
    let (source, source_tail) = source.as_chunks::<16>();
    head.copy_from_slice(source_head);
    tail.copy_from_slice(source_tail);
    // SAFETY: every x86-64 has SSE2, and each store is through a reference. The fence completes them
    // before anything else can use the target.
    unsafe {
        middle
            .iter_mut()
            .zip(source)
            .for_each(|(to, &from)| _mm_stream_si128(to, bytemuck::cast(from)));
        _mm_sfence();
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub(crate) use super::copy::copy as copy_past_cache;

/// The bytes in the processor's last cache, or a common size where the system does not tell.
pub(crate) fn last_cache_bytes() -> usize {
    static BYTES: std::sync::LazyLock<Option<usize>> = std::sync::LazyLock::new(|| {
        let size =
            std::fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index3/size").ok()?;
        Some(size.trim().strip_suffix('K')?.parse::<usize>().ok()? << 10)
    });
    BYTES.unwrap_or(32 << 20)
}

#[cfg(test)]
#[test]
fn every_alignment_and_length_is_copied_exactly() {
    let source = Vec::from_iter(1..=200);
    for (start, len) in (0..40).flat_map(|start| (0..200).map(move |len| (start, len))) {
        let mut target = vec![0; 256];
        copy_past_cache(&mut target[start..][..len], &source[..len]);
        assert_eq!(target, [&vec![0; start], &source[..len], &vec![0; 256 - start - len]].concat());
    }
}
