//! The variables that `torchrun` sets, by which PyTorch and the tools built on it find their group.

use std::io;
use std::net::Ipv4Addr;
use std::process::Command;

use tokio::net::TcpSocket;

use super::options::Launch;
use crate::config::OWN_RUN_ID_PREFIX;

pub struct TorchEnvironment {
    /// Where rank 0 will serve PyTorch's store.
    port: u16,
    /// A socket that is bound to the port but does not listen. Linux then gives the port to nobody
    /// else, yet the store can take it.
    _reservation: Option<TcpSocket>,
}

impl TorchEnvironment {
    pub fn new() -> io::Result<Self> {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
        let port = socket.local_addr()?.port();
        // On macOS this socket would hide the store, which listens on every address, from the ranks
        // that dial 127.0.0.1. So other systems are only asked for a port that is free now.
        Ok(Self { port, _reservation: cfg!(target_os = "linux").then_some(socket) })
    }

    pub fn apply(
        &self,
        process: &mut Command,
        launch: &Launch,
        slot: usize,
        restarts: usize,
        coordinator: &str,
    ) {
        let size = launch.world_size;
        let numbers = [
            ("RANK", slot),
            ("LOCAL_RANK", slot),
            ("ROLE_RANK", slot),
            ("GROUP_RANK", 0),
            ("WORLD_SIZE", size),
            ("LOCAL_WORLD_SIZE", size),
            ("ROLE_WORLD_SIZE", size),
            ("GROUP_WORLD_SIZE", 1),
            ("MASTER_PORT", self.port.into()),
            ("TORCHELASTIC_RESTART_COUNT", restarts),
            ("TORCHELASTIC_MAX_RESTARTS", launch.elasticity.map_or(0, |it| it.restarts)),
        ];
        process
            .envs(numbers.map(|(name, number)| (name, number.to_string())))
            .env("ROLE_NAME", "default")
            .env("MASTER_ADDR", Ipv4Addr::LOCALHOST.to_string())
            .env("TORCHELASTIC_RUN_ID", format!("{OWN_RUN_ID_PREFIX}{}", std::process::id()))
            .env("TORCHELASTIC_USE_AGENT_STORE", "False");
        // Otherwise each rank starts a thread for every core.
        if size > 1 && std::env::var_os("OMP_NUM_THREADS").is_none() {
            let cores = std::thread::available_parallelism().map_or(1, usize::from);
            process.env("OMP_NUM_THREADS", (cores / size).max(1).to_string());
        }
        // We offer our coordinator to PyTorch only when the job may recover, since otherwise the
        // program may want the coordinator for a group of its own.
        match launch.elasticity {
            Some(_) => process.env("ALLHANDS_TORCH_COORDINATOR", coordinator),
            None => process.env_remove("ALLHANDS_TORCH_COORDINATOR"),
        };
    }
}
