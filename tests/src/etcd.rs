//! A real etcd of one member, on loopback.

use std::sync::atomic::{AtomicU32, Ordering};

use tempfile::TempDir;

use crate::{Process, eventually, http_get};

pub struct Etcd {
    pub process: Process,
    pub url: String,
    _data: TempDir,
}

impl Etcd {
    /// Starts the program that `ETCD` names, or else `etcd`. `scripts/test` installs one.
    pub fn start() -> Etcd {
        // etcd must be told its ports. Each one gets a loopback address of its own, so they are always free.
        static STARTED: AtomicU32 = AtomicU32::new(0);
        let ([_, high, middle, low], number) =
            (std::process::id().to_be_bytes(), STARTED.fetch_add(1, Ordering::Relaxed));
        let url = |port: u32| format!("http://127.{}.{middle}.{low}:{}", 64 + high, 20000 + 2 * number + port);
        let (client, peer, data) = (url(0), url(1), TempDir::new().expect("a temporary folder"));
        let arguments = format!(
            "--name test --data-dir {} --listen-client-urls {client} --advertise-client-urls {client} \
             --listen-peer-urls {peer} --initial-advertise-peer-urls {peer} --initial-cluster test={peer}",
            data.path().display()
        );
        let process = Process::start(std::env::var_os("ETCD").unwrap_or("etcd".into()), &arguments);
        eventually("etcd to be healthy", || http_get(&format!("{client}/health")).filter(|body| body.contains("true")));
        Etcd { process, url: client, _data: data }
    }
}
