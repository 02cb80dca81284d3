//! The constants for datatypes, operators and compression formats.
//!
//! They are plain integers and not enums, so that any value a caller passes can be checked. Each type has
//! its own range, such as 100 and up for datatypes and 200 and up for operators, so that swapped
//! arguments are caught.

use std::ffi::c_int;

use allhands::{Compression, Op};

/// The type of a buffer's elements: one of the constants from `ALLHANDS_INT8`.
pub type allhands_datatype_t = c_int;
pub const ALLHANDS_INT8: allhands_datatype_t = 100;
pub const ALLHANDS_INT16: allhands_datatype_t = 101;
pub const ALLHANDS_INT32: allhands_datatype_t = 102;
pub const ALLHANDS_INT64: allhands_datatype_t = 103;
pub const ALLHANDS_UINT8: allhands_datatype_t = 104;
pub const ALLHANDS_UINT16: allhands_datatype_t = 105;
pub const ALLHANDS_UINT32: allhands_datatype_t = 106;
pub const ALLHANDS_UINT64: allhands_datatype_t = 107;
pub const ALLHANDS_FLOAT16: allhands_datatype_t = 108;
pub const ALLHANDS_BFLOAT16: allhands_datatype_t = 109;
pub const ALLHANDS_FLOAT32: allhands_datatype_t = 110;
pub const ALLHANDS_FLOAT64: allhands_datatype_t = 111;

/// How a reduction combines two elements: one of the constants from `ALLHANDS_SUM`. The bitwise ones
/// take only integers, and the average only floats.
pub type allhands_op_t = c_int;
pub const ALLHANDS_SUM: allhands_op_t = 200;
pub const ALLHANDS_PROD: allhands_op_t = 201;
pub const ALLHANDS_MIN: allhands_op_t = 202;
pub const ALLHANDS_MAX: allhands_op_t = 203;
pub const ALLHANDS_BAND: allhands_op_t = 204;
pub const ALLHANDS_BOR: allhands_op_t = 205;
pub const ALLHANDS_BXOR: allhands_op_t = 206;
pub const ALLHANDS_AVG: allhands_op_t = 207;

/// A lossy format: one of the constants from `ALLHANDS_COMPRESS_BF16`.
pub type allhands_compression_t = c_int;
pub const ALLHANDS_COMPRESS_BF16: allhands_compression_t = 300;
pub const ALLHANDS_COMPRESS_INT8: allhands_compression_t = 301;
pub const ALLHANDS_COMPRESS_INT4: allhands_compression_t = 302;

/// Evaluates `$body` with `$T` as the type that a datatype stands for, or returns an error.
macro_rules! with_type {
    ($datatype:expr, $T:ident => $body:expr) => {
        with_type!(
            $datatype, $T => $body;
            ALLHANDS_INT8 i8, ALLHANDS_INT16 i16, ALLHANDS_INT32 i32, ALLHANDS_INT64 i64,
            ALLHANDS_UINT8 u8, ALLHANDS_UINT16 u16, ALLHANDS_UINT32 u32, ALLHANDS_UINT64 u64,
            ALLHANDS_FLOAT16 half::f16, ALLHANDS_BFLOAT16 half::bf16,
            ALLHANDS_FLOAT32 f32, ALLHANDS_FLOAT64 f64
        )
    };
    ($datatype:expr, $T:ident => $body:expr; $($constant:ident $type:ty),*) => {
        match $datatype {
            $($crate::types::$constant => {
                type $T = $type;
                $body
            })*
            other => return Err(format!("{other} is not an allhands_datatype_t").into()),
        }
    };
}
pub(crate) use with_type;

#[inline]
pub fn operator(op: allhands_op_t) -> Result<Op, String> {
    Ok(match op {
        ALLHANDS_SUM => Op::Sum,
        ALLHANDS_PROD => Op::Product,
        ALLHANDS_MIN => Op::Min,
        ALLHANDS_MAX => Op::Max,
        ALLHANDS_BAND => Op::BitAnd,
        ALLHANDS_BOR => Op::BitOr,
        ALLHANDS_BXOR => Op::BitXor,
        ALLHANDS_AVG => Op::Average,
        other => return Err(format!("{other} is not an allhands_op_t")),
    })
}

pub fn format(compression: allhands_compression_t) -> Result<Compression, String> {
    Ok(match compression {
        ALLHANDS_COMPRESS_BF16 => Compression::Bf16,
        ALLHANDS_COMPRESS_INT8 => Compression::Int8,
        ALLHANDS_COMPRESS_INT4 => Compression::Int4,
        other => return Err(format!("{other} is not an allhands_compression_t")),
    })
}

#[inline(always)]
pub fn rank_among(size: usize, name: &str, rank: c_int) -> Result<usize, String> {
    let found = usize::try_from(rank).ok().filter(|&rank| rank < size);
    found.ok_or_else(|| format!("{name} is {rank}, which is no rank in a group of {size}"))
}
