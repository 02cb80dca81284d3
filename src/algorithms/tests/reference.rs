//! Plain sequential arithmetic on elements as bytes, which shares nothing with the kernels.

use fastrand::Rng;
use half::{bf16, f16};

use crate::reduce::{ElementType, Op};

pub const OPS: [Op; 7] =
    [Op::Sum, Op::Product, Op::Min, Op::Max, Op::BitAnd, Op::BitOr, Op::BitXor];

pub fn is_float(element: ElementType) -> bool {
    use ElementType::*;
    matches!(element, F16 | Bf16 | F32 | F64)
}

/// Any bits for integers. Floats are small powers of two, whose sums and products are exact in any
/// order.
pub fn draw(element: ElementType, len: usize, rng: &mut Rng) -> Vec<u8> {
    if !is_float(element) {
        return (0..len * element.size()).map(|_| rng.u8(..)).collect();
    }
    let values = [-2.0, -1.0, -0.5, 0.5, 1.0, 1.0, 2.0];
    (0..len).flat_map(|_| float_bytes(element, rng.choice(values).unwrap())).collect()
}

/// Folds the ranks' buffers from left to right.
pub fn reduce(element: ElementType, op: Op, inputs: &[Vec<u8>]) -> Vec<u8> {
    let size = element.size();
    let combine = |start: usize| {
        let operands = inputs.iter().map(|input| &input[start..start + size]);
        if is_float(element) {
            let result = operands.map(|bytes| float(element, bytes)).reduce(|a, b| match op {
                Op::Sum => a + b,
                Op::Product => a * b,
                Op::Min => a.min(b),
                _ => a.max(b),
            });
            return float_bytes(element, result.unwrap());
        }
        let result = operands.map(|bytes| integer(element, bytes)).reduce(|a, b| match op {
            Op::Sum => a.wrapping_add(b),
            Op::Product => a.wrapping_mul(b),
            Op::Min => a.min(b),
            Op::Max => a.max(b),
            Op::BitAnd => a & b,
            Op::BitOr => a | b,
            Op::BitXor => a ^ b,
            Op::Average => unreachable!("only floats are averaged"),
        });
        result.unwrap().to_le_bytes()[..size].to_vec()
    };
    (0..inputs[0].len()).step_by(size).flat_map(combine).collect()
}

/// Part `rank` of `count`, where the first parts take the elements that are left over.
pub fn part(bytes: &[u8], element: ElementType, rank: usize, count: usize) -> Vec<u8> {
    let len = bytes.len() / element.size();
    let len_of = |rank| (len / count + usize::from(rank < len % count)) * element.size();
    bytes[(0..rank).map(len_of).sum()..][..len_of(rank)].to_vec()
}

fn integer(element: ElementType, bytes: &[u8]) -> i128 {
    use ElementType::*;
    let is_negative = matches!(element, I8 | I16 | I32 | I64) && bytes[bytes.len() - 1] >= 0x80;
    let mut wide = [if is_negative { 0xff } else { 0 }; 16];
    wide[..bytes.len()].copy_from_slice(bytes);
    i128::from_le_bytes(wide)
}

fn float(element: ElementType, bytes: &[u8]) -> f64 {
    match element {
        ElementType::F16 => bytemuck::pod_read_unaligned::<f16>(bytes).into(),
        ElementType::Bf16 => bytemuck::pod_read_unaligned::<bf16>(bytes).into(),
        ElementType::F32 => bytemuck::pod_read_unaligned::<f32>(bytes).into(),
        _ => bytemuck::pod_read_unaligned(bytes),
    }
}

fn float_bytes(element: ElementType, value: f64) -> Vec<u8> {
    match element {
        ElementType::F16 => f16::from_f64(value).to_le_bytes().to_vec(),
        ElementType::Bf16 => bf16::from_f64(value).to_le_bytes().to_vec(),
        ElementType::F32 => (value as f32).to_le_bytes().to_vec(),
        _ => value.to_le_bytes().to_vec(),
    }
}
