fn count_to_100(mut comm: Communicator) -> Result<()> {
    let mut step = 0;
    loop {
        comm = match work(&comm, &mut step) {
            Ok(None) => return comm.close(),
            Ok(Some(larger)) => larger,
            Err(error) if error.is_recoverable() => comm.recover()?,
            Err(error) => return Err(error),
        };
    }
}

fn work(comm: &Communicator, step: &mut u64) -> Result<Option<Communicator>> {
    *step = comm.all_reduce_value(*step, u64::max)?; // Catch up with the furthest rank.
    while *step < 100 {
        if comm.newcomers()? > 0 {
            return comm.admit().map(Some);
        }
        comm.all_reduce(&mut [1.0f32; 1024], Op::Sum)?;
        *step += 1;
    }
    Ok(None)
}
