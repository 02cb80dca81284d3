//! One rank of nexar: `nexar-worker SOCKET RANK WORLD_SIZE OWN_IP SEED_ADDRESS`.

#[path = "../method.rs"]
mod method;

use std::net::SocketAddr;
use std::sync::Arc;

use method::{Library, Result};
use nexar::{ClusterConfig, CpuAdapter, DataType, NexarClient, NexarConfig, ReduceOp};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, socket, rank, world_size, own_ip, seed] = &arguments[..] else {
        return Err("usage: nexar-worker SOCKET RANK WORLD_SIZE OWN_IP SEED_ADDRESS".into());
    };
    let (rank, seed) = (rank.parse()?, seed.parse()?);
    let config = ClusterConfig::new(world_size.parse()?)
        .with_requested_rank(rank)
        .with_bind_addr(SocketAddr::new(own_ip.parse()?, 0))
        // No other library encrypts.
        .with_nexar(NexarConfig { encrypt_bulk_transport: false, ..NexarConfig::default() });
    let adapter = Arc::new(CpuAdapter::new());
    let client = match rank {
        0 => NexarClient::bootstrap_seed(seed, &config, adapter).await?,
        _ => NexarClient::bootstrap_join(seed, &config, adapter).await?,
    };
    method::serve(&client, socket).await?;
    Ok(client.shutdown().await?)
}

impl Library for NexarClient {
    fn rank(&self) -> usize {
        self.rank() as usize
    }

    fn world_size(&self) -> usize {
        self.world_size() as usize
    }

    async fn all_reduce(&self, mut data: Vec<f32>) -> Result<Vec<f32>> {
        let address = data.as_mut_ptr() as u64;
        // SAFETY: `data` holds this many floats and outlives the call.
        unsafe { self.all_reduce(address, data.len(), DataType::F32, ReduceOp::Sum).await? };
        Ok(data)
    }

    async fn broadcast(&self, mut data: Vec<f32>, root: usize) -> Result<Vec<f32>> {
        let address = data.as_mut_ptr() as u64;
        // SAFETY: `data` holds this many floats and outlives the call.
        unsafe { self.broadcast(address, data.len(), DataType::F32, root.try_into()?).await? };
        Ok(data)
    }

    async fn all_gather(&self, part: Vec<f32>, mut all: Vec<f32>) -> Result<(Vec<f32>, Vec<f32>)> {
        assert_eq!(all.len(), part.len() * Library::world_size(self));
        let (from, to) = (part.as_ptr() as u64, all.as_mut_ptr() as u64);
        // SAFETY: `all` has room for every rank's part, and both buffers outlive the call.
        unsafe { self.all_gather(from, to, part.len(), DataType::F32).await? };
        Ok((part, all))
    }
}
