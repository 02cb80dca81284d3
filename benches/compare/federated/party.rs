//! An allhands party of the federated benchmark. `measure.py` has the same loop for XGBoost.
//!
//! Each argument is `BYTES:CALLS`. For each it prints the mean seconds of one all-reduce.

use std::error::Error;
use std::time::Instant;

use allhands::blocking::Communicator;
use allhands::{Config, Op};

fn main() -> Result<(), Box<dyn Error>> {
    let comm = Communicator::join(Config::from_env()?)?;
    let expected = (1..=comm.world_size()).sum::<usize>() as f32;
    for argument in std::env::args().skip(1) {
        let (bytes, calls) = argument.split_once(':').ok_or("expected BYTES:CALLS")?;
        let (bytes, calls): (usize, u32) = (bytes.parse()?, calls.parse()?);
        let mut values = vec![comm.rank() as f32 + 1.0; bytes / size_of::<f32>()];
        comm.all_reduce(&mut values, Op::Sum)?;
        assert!(values.iter().all(|&sum| sum == expected), "wrong sum");

        values.fill(0.0);
        let mut time = |calls| -> allhands::Result<f64> {
            let start = Instant::now();
            (0..calls).try_for_each(|_| comm.all_reduce(&mut values, Op::Sum))?;
            Ok(start.elapsed().as_secs_f64() / f64::from(calls))
        };
        time(calls / 4 + 1)?;
        println!("{}", time(calls)?);
    }
    Ok(comm.close()?)
}
