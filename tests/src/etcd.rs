//! A real etcd of one member on loopback, and what an operator can do to one.

use std::net::TcpStream;
use std::sync::atomic::{AtomicU32, Ordering};

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{PATIENCE, Process, eventually, http_get};

/// The program that `ETCD` names, or else `etcd`. `scripts/test` installs one.
pub(crate) fn program() -> String {
    std::env::var("ETCD").unwrap_or("etcd".into())
}

pub struct Etcd {
    pub process: Process,
    pub url: String,
    /// The URL that needs TLS, if it was started with certificates.
    pub secure_url: String,
    arguments: String,
    data: TempDir,
}

impl Etcd {
    pub fn start() -> Etcd {
        Etcd::start_with(|_| String::new())
    }

    /// `options` is given the address that it will listen on.
    pub fn start_with(options: impl FnOnce(&str) -> String) -> Etcd {
        // etcd must be told its ports. Each one gets a loopback address of its own, so they are always free.
        static STARTED: AtomicU32 = AtomicU32::new(0);
        let ([_, high, middle, low], number) =
            (std::process::id().to_be_bytes(), STARTED.fetch_add(1, Ordering::Relaxed));
        let ip = format!("127.{}.{middle}.{low}", 64 + high);
        let url = |scheme, port: u32| format!("{scheme}://{ip}:{}", 20000 + 3 * number + port);
        let (client, peer, secure_url) = (url("http", 0), url("http", 1), url("https", 2));
        let (data, options) = (TempDir::new().expect("a temporary folder"), options(&ip));
        let clients = if options.contains("--cert-file") { format!("{client},{secure_url}") } else { client.clone() };
        let arguments = format!(
            "--name test --data-dir {} --listen-client-urls {clients} --advertise-client-urls {clients} \
             --listen-peer-urls {peer} --initial-advertise-peer-urls {peer} --initial-cluster test={peer} {options}",
            data.path().display()
        );
        let etcd = Etcd { process: Process::start(program(), &arguments), url: client, secure_url, arguments, data };
        etcd.gateway().wait_until_healthy();
        etcd
    }

    pub fn gateway(&self) -> Gateway {
        Gateway(self.url.clone())
    }

    pub fn kill(&self) {
        self.process.signal(Signal::KILL);
        self.process.wait();
    }

    /// Removes all that it has stored, after [`kill`](Self::kill).
    pub fn wipe(&self) {
        std::fs::remove_dir_all(self.data.path().join("member")).expect("it has data");
    }

    /// Starts it again after [`kill`](Self::kill), and does not wait until it is healthy.
    pub fn restart(&mut self) {
        self.process = Process::start(program(), &self.arguments);
        eventually("etcd to listen", || TcpStream::connect(self.url.trim_start_matches("http://")).ok());
    }
}

/// A member's JSON interface, by its URL.
pub struct Gateway(pub String);

impl Gateway {
    pub fn wait_until_healthy(&self) {
        eventually("etcd to be healthy", || {
            http_get(&format!("{}/health", self.0)).filter(|body| body.contains("true"))
        });
    }

    pub fn post(&self, route: &str, body: &Value) -> Option<Value> {
        let request = ureq::post(format!("{}/v3/{route}", self.0)).config().proxy(None).timeout_global(Some(PATIENCE));
        serde_json::from_str(&request.build().send(body.to_string()).ok()?.body_mut().read_to_string().ok()?).ok()
    }

    /// Every key, and the present revision.
    pub fn keys(&self) -> Value {
        eventually("etcd to list its keys", || {
            self.post("kv/range", &json!({"key": "AA==", "range_end": "AA==", "keys_only": true}))
        })
    }

    pub fn value(&self, key: &str) -> Option<String> {
        let found = self.post("kv/range", &json!({"key": BASE64_STANDARD.encode(key)}))?;
        String::from_utf8(BASE64_STANDARD.decode(found["kvs"][0]["value"].as_str()?).ok()?).ok()
    }

    pub fn compact(&self) {
        self.post("kv/compaction", &json!({"revision": self.keys()["header"]["revision"]}));
    }

    /// Says how many there were.
    pub fn revoke_leases(&self) -> usize {
        let leases = eventually("etcd to list its leases", || self.post("lease/leases", &json!({})));
        leases["leases"].as_array().into_iter().flatten().filter_map(|lease| self.post("lease/revoke", lease)).count()
    }
}
