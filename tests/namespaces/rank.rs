//! The rank that `tests/namespaces/run` starts. It checks sums, recovers from every failure, and
//! prints what happens.

use allhands::blocking::Communicator;
use allhands::{Config, Op, Result};

fn main() -> Result<()> {
    let mut comm = Communicator::join(Config::from_env()?)?;
    loop {
        check_sum(&comm)?;
        println!("working in a group of {}", comm.world_size());
        let error = std::iter::repeat(&comm).try_for_each(check_sum).unwrap_err();
        println!("failed: {:?} {:?} {error}", error.kind(), error.ranks());
        comm = comm.recover()?;
    }
}

fn check_sum(comm: &Communicator) -> Result<()> {
    let (mut sums, size) = (vec![comm.rank() + 1; 100_000], comm.world_size());
    comm.all_reduce(&mut sums, Op::Sum)?;
    assert!(sums.iter().all(|&sum| sum == size * (size + 1) / 2), "a wrong sum");
    Ok(())
}
