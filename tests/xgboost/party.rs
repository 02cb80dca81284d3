//! The allhands party of the XGBoost suite. It joins through the `FEDERATED_*` variables, and its
//! argument says what to do.

#[path = "../federated/every_call.rs"]
mod every_call;

use allhands::blocking::Communicator;
use allhands::{Config, Element, Op, Result};
use serde::Serialize;
use serde_json::{Value, json};

const ARITHMETIC: [Op; 3] = [Op::Max, Op::Min, Op::Sum];
const ALL_OPS: [Op; 6] = [Op::Max, Op::Min, Op::Sum, Op::BitAnd, Op::BitOr, Op::BitXor];

fn main() -> Result<()> {
    let comm = Communicator::join(Config::from_env()?)?;
    match std::env::args().nth(1).as_deref() {
        Some("everything") => every_call::check(&comm)?,
        Some("large") => large(&comm)?,
        Some("mixed") => return mixed(&comm).map(|results| println!("{results}")),
        Some("abort") => comm.abort("the disk is full"),
        _ => panic!("usage: xgboost_party everything|large|mixed|abort"),
    }
    println!("ok");
    Ok(())
}

/// The other half of `tasks.add_64_mib`.
fn large(comm: &Communicator) -> Result<()> {
    const LEN: u32 = 16 << 20;
    let (rank, size) = (comm.rank() as u32, comm.world_size() as u32);
    let mut values: Vec<u32> = (rank..rank + LEN).collect();
    comm.all_reduce(&mut values, Op::Sum)?;
    let offset: u32 = (0..size).sum();
    assert!(values.into_iter().eq((0..LEN).map(|index| size * index + offset)));
    comm.close()
}

/// The other half of `tasks.mixed`.
fn mixed(comm: &Communicator) -> Result<Value> {
    let mut results = [
        reduce::<f32>(comm, &ARITHMETIC)?,
        reduce::<f64>(comm, &ARITHMETIC)?,
        reduce::<i8>(comm, &ALL_OPS)?,
        reduce::<i32>(comm, &ALL_OPS)?,
        reduce::<i64>(comm, &ALL_OPS)?,
        reduce::<u8>(comm, &ALL_OPS)?,
        reduce::<u32>(comm, &ALL_OPS)?,
        reduce::<u64>(comm, &ALL_OPS)?,
    ]
    .concat();
    let mut empty = [0f32; 0];
    comm.all_reduce(&mut empty, Op::Sum)?;
    results.push(json!(empty));
    results.push(json!(comm.all_gather(&[10 * comm.rank() as u32])?));
    for root in 0..comm.world_size() {
        results.push(json!(broadcast_pickled(comm, 40 + comm.rank() as u8, root)?));
    }
    comm.close()?;
    Ok(json!(results))
}

fn reduce<T>(comm: &Communicator, ops: &[Op]) -> Result<Vec<Value>>
where
    T: Element + Serialize + TryFrom<u8, Error: std::fmt::Debug>,
{
    let rank = comm.rank() as u8;
    let reduce = |&op| {
        let mut values = [rank + 1, 7 - 2 * rank].map(|value| T::try_from(value).unwrap());
        comm.all_reduce(&mut values, op).map(|()| json!(values))
    };
    ops.iter().map(reduce).collect()
}

/// As Python's `collective.broadcast` does it: a length, then a pickle. That of a small integer
/// ends with the integer and a full stop.
fn broadcast_pickled(comm: &Communicator, value: u8, root: usize) -> Result<u8> {
    let mut pickle = vec![b'K', value, b'.'];
    let mut len = [pickle.len()];
    comm.broadcast(&mut len, root)?;
    pickle.resize(len[0], 0);
    comm.broadcast(&mut pickle, root)?;
    Ok(pickle[pickle.len() - 2])
}
