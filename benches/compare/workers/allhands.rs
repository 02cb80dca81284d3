//! One rank of allhands: `compare SOCKET blocking|join_local|join`, with settings from the
//! environment. `benches/compare/run` builds and starts it.

mod method;

use allhands::{Communicator, Config, Op, blocking};
use method::{Library, Result};
use tokio::task::LocalSet;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, socket, handle] = &arguments[..] else {
        return Err("this is a worker; start it through benches/compare/run".into());
    };
    let config = Config::from_env()?;
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
    match handle.as_str() {
        "blocking" => {
            let comm = blocking::Communicator::join(config)?;
            futures::executor::block_on(method::serve(&comm, socket))?;
            Ok(comm.close()?)
        }
        "join_local" => LocalSet::new().block_on(&runtime()?, async {
            serve_and_close(Communicator::join_local(config).await?, socket).await
        }),
        "join" => runtime()?
            .block_on(async { serve_and_close(Communicator::join(config).await?, socket).await }),
        _ => Err(format!("unknown handle: {handle}").into()),
    }
}

async fn serve_and_close(comm: Communicator, socket: &str) -> Result<()> {
    method::serve(&comm, socket).await?;
    Ok(comm.close().await?)
}

impl Library for blocking::Communicator {
    fn rank(&self) -> usize {
        self.rank()
    }

    fn world_size(&self) -> usize {
        self.world_size()
    }

    async fn all_reduce(&self, mut data: Vec<f32>) -> Result<Vec<f32>> {
        self.all_reduce(&mut data[..], Op::Sum)?;
        Ok(data)
    }

    async fn broadcast(&self, mut data: Vec<f32>, root: usize) -> Result<Vec<f32>> {
        self.broadcast(&mut data[..], root)?;
        Ok(data)
    }

    async fn all_gather(&self, part: Vec<f32>, mut all: Vec<f32>) -> Result<(Vec<f32>, Vec<f32>)> {
        self.all_gather_into(&part[..], &mut all[..])?;
        Ok((part, all))
    }
}

impl Library for Communicator {
    fn rank(&self) -> usize {
        self.rank()
    }

    fn world_size(&self) -> usize {
        self.world_size()
    }

    async fn all_reduce(&self, data: Vec<f32>) -> Result<Vec<f32>> {
        Ok(self.all_reduce(data, Op::Sum).await?)
    }

    async fn broadcast(&self, data: Vec<f32>, root: usize) -> Result<Vec<f32>> {
        Ok(self.broadcast(data, root).await?)
    }

    async fn all_gather(&self, part: Vec<f32>, all: Vec<f32>) -> Result<(Vec<f32>, Vec<f32>)> {
        Ok(self.all_gather_into(part, all).await?)
    }
}
