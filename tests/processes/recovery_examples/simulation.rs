loop {
    match comm.all_reduce([1], Op::Sum).await {
        Ok([count]) => return Ok(count),
        Err(error) if error.is_recoverable() => comm = comm.recover().await?,
        Err(error) => return Err(error),
    }
}
