//! Lossy number formats for sums over slow links.

mod kernels;

use serde::{Deserialize, Serialize};

/// The form in which a [compressed sum](crate::Communicator::all_reduce_compressed) travels between
/// hosts. It displays and parses as `bf16`, `int8` or `int4`.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Compression {
    /// The upper half of each `f32`, rounded.
    Bf16,
    /// Integers of 8 bits, with a scale for each 64 values.
    Int8,
    /// Integers of 4 bits, with a scale for each 32 values.
    Int4,
}

/// A format, and the rounding error that the sums of one buffer have left so far.
///
/// Each sum adds that error, the *residual*, back in before it rounds. So the errors of repeated
/// sums cancel out and do not pile up. Give each buffer its own compressor, and keep the compressor
/// from one call to the next.
#[derive(Clone, PartialEq)]
pub struct Compressor {
    pub(crate) compression: Compression,
    pub(crate) residual: Vec<f32>,
}

impl Compressor {
    /// A compressor that has rounded nothing yet. It takes its length from its first buffer.
    pub fn new(compression: Compression) -> Self {
        Self { compression, residual: Vec::new() }
    }

    /// Goes on from a [`residual`](Self::residual) that was saved.
    #[must_use]
    pub fn with_residual(self, residual: Vec<f32>) -> Self {
        Self { residual, ..self }
    }

    /// The format to which this compressor rounds.
    pub fn compression(&self) -> Compression {
        self.compression
    }

    /// The residual, which has a value for each element of the buffer. It is empty before the first
    /// call, and differs from rank to rank.
    pub fn residual(&self) -> &[f32] {
        &self.residual
    }

    pub(crate) fn prepare(&mut self, len: usize) {
        if self.residual.is_empty() {
            self.residual = vec![0.0; len];
        }
    }
}

impl std::fmt::Debug for Compressor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Compressor {{ {}, {} values }}", self.compression, self.residual.len())
    }
}

/// A run of this many values is whole blocks in every format.
pub(crate) const ALIGNMENT: usize = 64;

/// Calls a function of `kernels` that is generic over the format.
macro_rules! in_format {
    ($compression:expr, $function:ident $arguments:tt) => {
        match $compression {
            Compression::Bf16 => kernels::$function::<kernels::Bf16, 32, 64> $arguments,
            Compression::Int8 => kernels::$function::<kernels::Int8, 64, 68> $arguments,
            Compression::Int4 => kernels::$function::<kernels::Int4, 32, 20> $arguments,
        }
    };
}

impl Compression {
    pub(crate) fn encoded_bytes(self, len: usize) -> usize {
        in_format!(self, encoded_bytes(len))
    }

    /// Rounds `values` plus `residual` into `encoded`, and leaves the rounding error in `residual`.
    pub(crate) fn encode(self, values: &[f32], residual: &mut [f32], encoded: &mut [u8]) {
        in_format!(self, encode(values, residual, encoded))
    }

    /// Decodes `encoded`. If `adds` is set, the numbers are added to `values`. Otherwise they
    /// replace `values`.
    pub(crate) fn decode(self, encoded: &[u8], values: &mut [f32], adds: bool) {
        in_format!(self, decode(encoded, values, adds))
    }
}

#[cfg(test)]
mod tests {
    use super::Compression::{self, *};

    /// The decoded values, and the residual.
    fn round(compression: Compression, values: &[f32]) -> (Vec<f32>, Vec<f32>) {
        let (mut decoded, mut residual) = (vec![7.0; values.len()], vec![0.0; values.len()]);
        let mut encoded = vec![0xaa; compression.encoded_bytes(values.len())];
        compression.encode(values, &mut residual, &mut encoded);
        compression.decode(&encoded, &mut decoded, false);
        (decoded, residual)
    }

    #[test]
    fn a_value_is_off_by_half_a_step_at_most_and_the_residual_is_the_rest() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (compression, steps) in [(Bf16, 128.0), (Int8, 127.0), (Int4, 7.0)] {
            for len in 0..200 {
                let largest = 10f32.powi(rng.i32(-25..37));
                let values: Vec<f32> =
                    (0..len).map(|_| (2.0 * rng.f32() - 1.0) * largest).collect();
                let (decoded, residual) = round(compression, &values);
                for ((value, decoded), residual) in values.iter().zip(decoded).zip(residual) {
                    assert_eq!(value - decoded, residual);
                    assert!(residual.abs() <= 0.501 * largest / steps, "{compression}: {value}");
                }
            }
        }
    }

    #[test]
    fn special_values_keep_their_kind_and_spare_their_neighbours_and_the_residual() {
        for compression in [Bf16, Int8, Int4] {
            let mut values = [6.0; 100];
            (values[1], values[2], values[99]) = (f32::INFINITY, f32::NEG_INFINITY, -f32::NAN);
            values[3] = f32::from_bits(0x7f80_0001);
            let (decoded, residual) = round(compression, &values);
            assert_eq!(decoded[1..3], values[1..3]);
            assert!(decoded[3].is_nan() && decoded[99].is_nan());
            assert!(decoded[4..99].iter().all(|it| (it - 6.0).abs() < 1e-5), "{decoded:?}");
            assert!(residual.iter().all(|it| it.abs() < 1e-5), "{residual:?}");
        }
    }

    #[test]
    fn the_ends_of_the_range_stay_finite() {
        for compression in [Bf16, Int8, Int4] {
            for value in [0.0, 1e-45, f32::MIN_POSITIVE, f32::MAX, f32::MIN] {
                let (decoded, residual) = round(compression, &[value]);
                assert!(residual[0].is_finite(), "{compression}: {value}");
                assert!(
                    (decoded[0] - value).abs() <= (value.abs() / 100.0).max(1e-37),
                    "{decoded:?}"
                );
            }
        }
    }

    #[test]
    fn tiny_values_are_rounded_as_finely_as_others() {
        let smallest = f32::from_bits(1);
        for (compression, steps) in [(Int8, 126.0), (Int4, 6.0)] {
            for largest in [9e-36, 1e-36, 1e-38, 1e-41, 180.0 * smallest, 8.0 * smallest] {
                let values = [largest, -0.7 * largest, 0.3 * largest, 0.0];
                for (value, decoded) in values.iter().zip(round(compression, &values).0) {
                    let bound = 0.501 * largest / steps + smallest;
                    assert!((value - decoded).abs() <= bound, "{compression}: {value:e}");
                }
            }
        }
    }

    /// They are part of the wire format.
    #[test]
    fn the_formats_keep_their_bytes() {
        let start = |compression: Compression, values: [f32; 2]| {
            let mut encoded = vec![0; compression.encoded_bytes(2)];
            compression.encode(&values, &mut [0.0; 2], &mut encoded);
            (encoded.len(), encoded[..6].to_vec())
        };
        assert_eq!(start(Bf16, [1.0, -2.0]), (64, vec![0x80, 0x3f, 0, 0xc0, 0, 0]));
        assert_eq!(start(Int8, [127.0, -2.0]), (68, vec![0, 0, 0x80, 0x3f, 127, 0xfe]));
        assert_eq!(start(Int4, [7.0, -2.0]), (20, vec![0, 0, 0x80, 0x3f, 7, 0x0e]));
    }
}
