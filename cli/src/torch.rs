//! The variables that `torchrun` sets, so that a script which uses `torch.distributed` also runs under `reknit run`.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;

use anyhow::Result;
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, getsockname, socket_with, sockopt};

use crate::launch::unless_set;

pub struct TorchEnvironment {
    workers: u32,
    store: SocketAddr,
    /// Bound but not listening: the kernel gives the port to nobody else, and rank 0's store can still take it.
    _reservation: OwnedFd,
}

impl TorchEnvironment {
    pub fn new(workers: u32) -> Result<TorchEnvironment> {
        let socket = socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        sockopt::set_socket_reuseaddr(&socket, true)?;
        bind(&socket, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0)))?;
        Ok(TorchEnvironment { workers, store: getsockname(&socket)?.try_into()?, _reservation: socket })
    }

    pub fn variables(&self, number: u32) -> Vec<(String, String)> {
        let variables = [
            ("RANK", number.to_string()),
            ("LOCAL_RANK", number.to_string()),
            ("WORLD_SIZE", self.workers.to_string()),
            ("LOCAL_WORLD_SIZE", self.workers.to_string()),
            ("MASTER_ADDR", self.store.ip().to_string()),
            ("MASTER_PORT", self.store.port().to_string()),
        ];
        // With any number of workers, because the number of threads changes how sums round.
        let threads = unless_set("OMP_NUM_THREADS", "1");
        variables.into_iter().map(|(name, value)| (name.into(), value)).chain(threads).collect()
    }
}
