//! A party of the benchmark of masked sums. Its arguments are a number of floats and a number of calls.
//! It prints the mean seconds of one average, leaving out the first call.

use std::error::Error;
use std::time::Instant;

use allhands::blocking::Communicator;
use allhands::{Config, Op};

fn main() -> Result<(), Box<dyn Error>> {
    let argument = |index| std::env::args().nth(index).unwrap_or_default().parse::<u32>();
    let (len, calls) = (argument(1)?, argument(2)?);
    let comm = Communicator::join(Config::from_env()?)?;
    let input = |rank: usize, index: u32| {
        (index.wrapping_mul(2_654_435_761) as i32 >> 12) as f32 * (rank + 1) as f32 / 1e7
    };
    let mut values: Vec<f32> = (0..len).map(|index| input(comm.rank(), index)).collect();
    comm.all_reduce(&mut values, Op::Average)?;

    let start = Instant::now();
    (1..calls).try_for_each(|_| comm.all_reduce(&mut values, Op::Average))?;
    println!("{}", start.elapsed().as_secs_f64() / f64::from(calls - 1));
    let mean = |index| input(comm.world_size(), index) / 2.0;
    assert!(
        (0..len).zip(values).all(|(index, it)| (it - mean(index)).abs() < 1e-4),
        "wrong average"
    );
    Ok(comm.close()?)
}
