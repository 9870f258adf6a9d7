//! How `reknit run --attach` finds a `reknit run` of the same user on this machine, and gets numbers for its workers.
//!
//! Each run listens on the first free one of its user's abstract sockets, which leave nothing behind. It writes a line
//! with its [`Offer`], reads how many workers are wanted, and writes their numbers. They are taken until the link closes.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use reknit_worker::Config;
use rustix::net::sockopt::socket_peercred;
use rustix::process::geteuid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const SOCKETS: u32 = 256;
const PATIENCE: Duration = Duration::from_secs(5);
const LONGEST_LINE: u64 = 1 << 20;

/// What a worker needs in order to join a run.
#[derive(Clone, Serialize, Deserialize)]
pub struct Offer {
    pub job: String,
    pub coordinator: String,
    pub dashboard: String,
    pub workers: u32,
    pub replica_size: Option<u32>,
    pub token_file: Option<PathBuf>,
    pub tls: bool,
    pub insecure: bool,
    /// Those that all of the run's workers get.
    pub variables: Vec<(String, String)>,
}

impl Offer {
    pub fn apply(&self, config: &mut Config) {
        (config.job, config.coordinators) = (self.job.clone(), vec![self.coordinator.clone()]);
        (config.token_file, config.tls, config.insecure) = (self.token_file.clone(), self.tls, self.insecure);
    }
}

fn addresses() -> impl Iterator<Item = SocketAddr> {
    let name = |number| format!("reknit-run/{}/{number}", geteuid().as_raw());
    (0..SOCKETS).filter_map(move |number| SocketAddr::from_abstract_name(name(number)).ok())
}

/// A connection to another process of this user.
pub struct Link(BufReader<UnixStream>);

impl Link {
    fn new(socket: UnixStream) -> Option<Link> {
        (socket_peercred(&socket).ok()?.uid == geteuid()).then(|| Link(BufReader::new(socket)))
    }

    fn send(&mut self, value: &impl Serialize) -> io::Result<()> {
        self.0.get_mut().write_all((serde_json::to_string(value)? + "\n").as_bytes())
    }

    fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut line = String::new();
        self.0.by_ref().take(LONGEST_LINE).read_line(&mut line)?;
        Ok(serde_json::from_str(&line)?)
    }

    /// Numbers for so many more workers.
    pub fn reserve(&mut self, workers: u32) -> Result<Vec<u32>> {
        self.send(&workers).and_then(|()| self.receive()).context("the run has ended before it could be attached to")
    }
}

/// The numbers of a run's workers, its own and the attached ones.
#[derive(Clone)]
pub struct Numbers(Arc<Mutex<BTreeSet<u32>>>);

impl Numbers {
    /// Takes the lowest that are free, so that a worker which replaces another gets its GPU. Replicas come and go whole.
    fn take(&self, count: usize) -> Vec<u32> {
        let mut taken = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let free = Vec::from_iter((0..).filter(|number| !taken.contains(number)).take(count));
        taken.extend(&free);
        free
    }

    pub fn release(&self, numbers: impl IntoIterator<Item = u32>) {
        let mut taken = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        numbers.into_iter().for_each(|number| _ = taken.remove(&number));
    }
}

/// Answers those who want to attach, for as long as this process lives.
pub fn serve(offer: Offer) -> Numbers {
    let numbers = Numbers(Arc::new(Mutex::new((0..offer.workers).collect())));
    let all = numbers.clone();
    let answer = move |mut link: Link| {
        let wanted = link.send(&offer).and_then(|()| link.receive::<u16>())?;
        let own = all.take(wanted.into());
        let _ = link.send(&own).and_then(|()| io::copy(&mut link.0, &mut io::sink()));
        all.release(own);
        io::Result::Ok(())
    };
    let accept = move |listener: UnixListener| {
        for link in listener.incoming().map_while(Result::ok).filter_map(Link::new) {
            let answer = answer.clone();
            let _ = thread::Builder::new().name("reknit-attached".into()).spawn(move || answer(link));
        }
    };
    let listener = addresses().find_map(|address| UnixListener::bind_addr(&address).ok());
    let start = |listener| thread::Builder::new().name("reknit-attach".into()).spawn(move || accept(listener)).ok();
    if listener.and_then(start).is_none() {
        tracing::warn!("this run has no socket for --attach; add workers with `reknit worker`");
    }
    numbers
}

/// The run of `job`. If that `is_default`, a run of any other name will do when it is the only one.
pub fn find(job: &str, is_default: bool) -> Result<(Offer, Link)> {
    let ask = |address| {
        let socket = UnixStream::connect_addr(&address).ok()?;
        socket.set_read_timeout(Some(PATIENCE)).ok()?;
        let mut link = Link::new(socket)?;
        Some((link.receive::<Offer>().ok()?, link))
    };
    let mut runs = Vec::from_iter(addresses().filter_map(ask));
    let listed = runs.iter().map(|(offer, _)| format!("{:?} on {}", offer.job, offer.coordinator));
    let (listed, is_only) = (Vec::from_iter(listed).join(", "), runs.len() == 1);
    runs.retain(|(offer, _)| offer.job == job || is_default && is_only);
    match runs.len() {
        1 => Ok(runs.remove(0)),
        0 if listed.is_empty() => bail!("--attach has found no `reknit run` of this user on this machine"),
        0 => bail!("--attach has found no run of the job {job:?}. Choose one with --job: {listed}"),
        _ => bail!(
            "several runs have a job named {job:?}: {listed}. Add workers to one with `reknit worker --coordinator ADDR`"
        ),
    }
}
