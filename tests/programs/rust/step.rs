//! One line of a rank's program, and the forms of its buffers and its result.

use allhands::{Compressor, MessageStatus, Op, Ragged, Result};
use bytemuck::Pod;
use futures::future::LocalBoxFuture;
use serde::Deserialize;

/// A call's result: no part, one part, or a part from each rank.
pub type Parts = Vec<Vec<u8>>;
pub type Pending = LocalBoxFuture<'static, Result<Parts>>;

/// `step.py` explains the fields.
#[derive(Deserialize)]
pub struct Step {
    pub call: String,
    pub element: String,
    pub input: (usize, usize),
    pub layout: String,
    pub start: bool,
    pub other_form: bool,
    op: String,
    pub root: usize,
    pub counts: Vec<usize>,
    pub lengths: Vec<usize>,
    pub peer: Option<usize>,
    pub tag: Option<u64>,
    compression: String,
    pub color: Option<usize>,
    pub key: Option<usize>,
    pub seconds: f64,
}

impl Step {
    pub fn op(&self) -> Op {
        match self.op.as_str() {
            "sum" => Op::Sum,
            "product" => Op::Product,
            "min" => Op::Min,
            "max" => Op::Max,
            "bit_and" => Op::BitAnd,
            "bit_or" => Op::BitOr,
            "bit_xor" => Op::BitXor,
            "average" => Op::Average,
            other => panic!("there is no operator {other}"),
        }
    }

    pub fn compressor(&self) -> Compressor {
        Compressor::new(self.compression.parse().unwrap())
    }

    /// The peer and the tag, unless either is a wildcard.
    pub fn envelope(&self) -> Option<(usize, u64)> {
        self.peer.zip(self.tag)
    }

    pub fn values<T: Pod>(&self, input: &[u8]) -> Values<T> {
        let mut values = self.zeros(input.len() / size_of::<T>());
        bytemuck::cast_slice_mut(values.as_mut()).copy_from_slice(input);
        values
    }

    /// An output that is as long as the whole result.
    pub fn room<T: Pod>(&self) -> Values<T> {
        self.zeros(self.lengths.iter().sum())
    }

    fn zeros<T: Pod>(&self, len: usize) -> Values<T> {
        let first = usize::from(self.layout == "unaligned");
        Values { memory: bytemuck::zeroed_vec(first + len), first }
    }
}

/// A slice cannot be unaligned for its type, but it can start one element past an aligned address.
pub struct Values<T> {
    memory: Vec<T>,
    first: usize,
}

impl<T> AsRef<[T]> for Values<T> {
    fn as_ref(&self) -> &[T] {
        &self.memory[self.first..]
    }
}

impl<T> AsMut<[T]> for Values<T> {
    fn as_mut(&mut self) -> &mut [T] {
        &mut self.memory[self.first..]
    }
}

pub fn bytes<T: Pod>(values: &[T]) -> Vec<u8> {
    bytemuck::cast_slice(values).to_vec()
}

pub fn whole<T: Pod>(values: impl AsRef<[T]>) -> Parts {
    vec![bytes(values.as_ref())]
}

pub fn ragged<T: Pod>(parts: Ragged<T>) -> Parts {
    parts.parts().map(bytes).collect()
}

pub fn cut<T: Pod>(mut values: &[T], counts: &[usize]) -> Parts {
    counts.iter().map(|&count| bytes(values.split_off(..count).unwrap())).collect()
}

pub fn probed(status: MessageStatus) -> Parts {
    whole([status.source as u64, status.tag, status.bytes as u64])
}

pub fn message<T: Pod>((values, status): (Vec<T>, MessageStatus)) -> Parts {
    vec![bytes(&values), bytes(&[status.source as u64, status.tag])]
}

pub fn join(lower: Vec<u8>, higher: Vec<u8>) -> Vec<u8> {
    [lower, higher].concat()
}
