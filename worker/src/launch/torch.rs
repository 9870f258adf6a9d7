//! The variables that `torchrun` sets, so that a script which uses `torch.distributed` also runs under `reknit run`,
//! and in a replica.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, getsockname, socket_with, sockopt};

/// A variable for the workers, unless the user has set it.
pub fn unless_set(name: &str, value: &str) -> Option<(String, String)> {
    std::env::var_os(name).is_none().then(|| (name.into(), value.into()))
}

pub struct TorchEnvironment {
    workers: u32,
    store_port: u16,
    /// Bound but not listening: the kernel gives the port to nobody else, and rank 0's store can still take it.
    /// The store listens on every address, so the port is reserved on every address.
    _reservation: OwnedFd,
}

impl TorchEnvironment {
    pub fn new(workers: u32) -> std::io::Result<TorchEnvironment> {
        let socket = socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        sockopt::set_socket_reuseaddr(&socket, true)?;
        bind(&socket, &SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)))?;
        let store_port = SocketAddr::try_from(getsockname(&socket)?)?.port();
        Ok(TorchEnvironment { workers, store_port, _reservation: socket })
    }

    pub fn variables(&self, number: u32) -> Vec<(String, String)> {
        let variables = [
            ("RANK", number.to_string()),
            ("LOCAL_RANK", number.to_string()),
            ("WORLD_SIZE", self.workers.to_string()),
            ("LOCAL_WORLD_SIZE", self.workers.to_string()),
            ("MASTER_ADDR", Ipv4Addr::LOCALHOST.to_string()),
            ("MASTER_PORT", self.store_port.to_string()),
        ];
        // This is set even for one worker, because the number of threads changes how sums round.
        let threads = unless_set("OMP_NUM_THREADS", "1");
        variables.into_iter().map(|(name, value)| (name.into(), value)).chain(threads).collect()
    }
}
