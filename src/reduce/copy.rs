//! Copies payload, and avoids a case in which the C library's `memcpy` is very slow.
//!
//! For a few KiB or more, `memcpy` uses `rep movsb`. AMD's Zen 3 runs that 15 times slower if the target
//! is 1 to 31 bytes further into its page than the source. That is the usual case here: a ring's records
//! start at the start of a page, and a large allocation starts 16 bytes into a page. In other cases
//! `rep movsb` is the faster way, by up to a fifth on Zen 5.

use std::sync::LazyLock;
use std::sync::atomic::{Ordering, compiler_fence};

use super::dispatch::vectorised;

const PAGE_BYTES: usize = 4096;
const MAX_SHORT_BYTES: usize = 64;
const MIN_TRAPPED_BYTES: usize = 2048;

/// Whether this is a Zen 3 or a Zen 4, which are family 0x19.
static HAS_TRAP: LazyLock<bool> = LazyLock::new(|| {
    std::cfg_select! {
        target_arch = "x86_64" => {
            let signature = std::arch::x86_64::__cpuid(1).eax;
            (signature >> 8 & 0xf) + (signature >> 20 & 0xff) == 0x19
        }
        _ => { false }
    }
});

/// As `copy_from_slice`.
#[inline(always)]
pub(crate) fn copy(target: &mut [u8], source: &[u8]) {
    let lead = target.as_ptr().addr().wrapping_sub(source.as_ptr().addr()) % PAGE_BYTES;
    if source.len() <= MAX_SHORT_BYTES {
        copy_short(target, source);
    } else if source.len() >= MIN_TRAPPED_BYTES && (1..32).contains(&lead) && *HAS_TRAP {
        copy_by_lines(target, source);
    } else {
        target.copy_from_slice(source);
    }
}

/// Copies from both ends, in two moves that may overlap. A call of `memcpy` would take longer than
/// the two moves.
#[inline(always)]
fn copy_short(target: &mut [u8], source: &[u8]) {
    #[inline(always)]
    fn from_both_ends<const N: usize>(target: &mut [u8], source: &[u8]) {
        let last = source.len() - N;
        target[..N].copy_from_slice(&source[..N]);
        target[last..].copy_from_slice(&source[last..]);
    }
    match source.len() {
        32.. => from_both_ends::<32>(target, source),
        16.. => from_both_ends::<16>(target, source),
        8.. => from_both_ends::<8>(target, source),
        4.. => from_both_ends::<4>(target, source),
        _ => target.copy_from_slice(source),
    }
}

fn copy_by_lines(target: &mut [u8], source: &[u8]) {
    // A store that straddles two cache lines costs more than such a load, so we align the target.
    let (head, target) = target.split_at_mut(target.as_ptr().addr().wrapping_neg() % 64);
    head.copy_from_slice(&source[..head.len()]);
    let (target, target_tail) = target.as_chunks_mut::<64>();
    let (source, source_tail) = source[head.len()..].as_chunks::<64>();
    vectorised(
        #[inline(always)]
        || {
            for (target, source) in target.iter_mut().zip(source) {
                *target = *source;
                // Keeps the compiler from turning the loop back into `memcpy`.
                compiler_fence(Ordering::SeqCst);
            }
        },
    );
    target_tail.copy_from_slice(source_tail);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_short_length_is_copied() {
        for len in 0..=2 * MAX_SHORT_BYTES as u8 {
            let (source, mut target) = (Vec::from_iter(1..=len), vec![0; len.into()]);
            copy(&mut target, &source);
            assert_eq!(target, source);
        }
    }

    #[test]
    fn every_alignment_copies_exactly_its_bytes() {
        let mut rng = fastrand::Rng::with_seed(3);
        for (start, lead) in (0..70).flat_map(|start| (0..34).map(move |lead| (start, lead))) {
            let mut memory = vec![0; 2 * PAGE_BYTES];
            rng.fill(&mut memory);
            let (len, mut expected) = (MIN_TRAPPED_BYTES + rng.usize(..130), memory.clone());
            expected.copy_within(start..start + len, PAGE_BYTES + start + lead);
            let (source, target) = memory.split_at_mut(PAGE_BYTES);
            copy_by_lines(&mut target[start + lead..][..len], &source[start..][..len]);
            assert!(memory == expected, "{start} {lead} {len}");
        }
    }
}
