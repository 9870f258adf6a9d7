//! A communicator's connections: a UNIX socket to each other rank, and what is known of that rank.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::SeqCst};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::log::log;
use crate::report::{count, worker};
use crate::{context, wait_until};

pub const REMOTE_ERROR: i32 = 6;
const POLL: Duration = Duration::from_millis(1);
const GREETING_BYTES: usize = 512;

/// What a communicator shares with its kernels.
#[derive(Default)]
pub struct Flags {
    abort: AtomicBool,
    /// The async result, once it is an error.
    error: AtomicI32,
}

impl Flags {
    pub fn abort(&self) {
        self.abort.store(true, SeqCst);
    }

    pub fn error(&self) -> i32 {
        self.error.load(SeqCst)
    }

    /// Sets the error without counting or logging it.
    pub fn fail_silently(&self, code: i32) {
        self.error.store(code, SeqCst);
    }

    pub fn is_aborted(&self) -> bool {
        self.abort.load(SeqCst)
    }

    pub fn fail(&self, code: i32, why: &str) {
        if self.error.compare_exchange(0, code, SeqCst, SeqCst).is_ok() {
            count("async_errors");
            log(&format!("WARN {why}"));
        }
    }
}

/// Who a rank is, and where.
struct Identity {
    worker: String,
    host: String,
    gpu: String,
}

impl Identity {
    fn own_greeting() -> Vec<u8> {
        let (gpu, visible) = (context::own_gpu().unwrap_or(0), std::env::var("CUDA_VISIBLE_DEVICES").ok());
        let gpu = visible.and_then(|list| list.split(',').nth(gpu).map(String::from)).unwrap_or(gpu.to_string());
        let host = std::env::var("NCCL_HOSTID").unwrap_or_default();
        let mut bytes = format!("{}\0{host}\0{gpu}", worker()).into_bytes();
        bytes.resize(GREETING_BYTES, 0);
        bytes
    }

    fn parse(greeting: &[u8]) -> Identity {
        let mut fields = greeting.split(|&byte| byte == 0).map(|field| String::from_utf8_lossy(field).into_owned());
        let [worker, host, gpu] = std::array::from_fn(|_| fields.next().unwrap_or_default());
        Identity { worker, host, gpu }
    }
}

struct Link {
    socket: UnixStream,
    /// Set once a message has been cut short. Nothing more is sent then.
    torn: AtomicBool,
}

pub struct Links {
    rank: usize,
    flags: Arc<Flags>,
    /// By rank; `None` for this one.
    links: Vec<Option<Link>>,
    /// By rank; empty until all have greeted.
    ranks: Vec<Identity>,
}

impl Links {
    /// Waits for all ranks of the communicator called `name`. `None` if it is aborted first.
    pub fn connect(name: &str, rank: usize, size: usize, flags: Arc<Flags>) -> Option<Links> {
        let address = |rank| SocketAddr::from_abstract_name(format!("{name}/{rank}")).unwrap();
        let listener = UnixListener::bind_addr(&address(rank)).unwrap();
        listener.set_nonblocking(true).unwrap();
        let mut this = Links { rank, flags, links: (0..size).map(|_| None).collect(), ranks: Vec::new() };
        for other in (0..size).filter(|&other| other != rank) {
            let open = || match other < rank {
                true => UnixStream::connect_addr(&address(other))
                    .and_then(|mut to| to.write(&[rank as u8]).map(|_| (other, to))),
                false => listener.accept().and_then(|(mut from, _)| {
                    let mut rank = [0];
                    from.read_exact(&mut rank).map(|()| (rank[0].into(), from))
                }),
            };
            let mut opened = None;
            wait_until(|| {
                opened = open().ok();
                opened.is_some() || this.flags.is_aborted()
            });
            let (peer, socket) = opened?;
            socket.set_read_timeout(Some(POLL)).and(socket.set_write_timeout(Some(POLL))).unwrap();
            this.links[peer] = Some(Link { socket, torn: false.into() });
        }
        let own = Identity::own_greeting();
        this.peers().try_for_each(|peer| this.send(peer, &own))?;
        let greeting = |from| if from == rank { Some(own.clone()) } else { this.receive(from, GREETING_BYTES) };
        this.ranks = (0..size).map(|from| Some(Identity::parse(&greeting(from)?))).collect::<Option<_>>()?;
        Some(this)
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn flags(&self) -> &Flags {
        &self.flags
    }

    pub fn size(&self) -> usize {
        self.links.len()
    }

    pub fn peers(&self) -> impl Iterator<Item = usize> {
        (0..self.size()).filter(|&peer| peer != self.rank)
    }

    /// The workers' names, sorted, with commas between them.
    pub fn workers(&self) -> String {
        let mut names: Vec<_> = self.ranks.iter().map(|rank| rank.worker.as_str()).collect();
        names.sort_unstable();
        names.join(",")
    }

    pub fn has_two_ranks_on_one_gpu(&self) -> bool {
        let shares = |a: &Identity, b: &Identity| a.host == b.host && a.gpu == b.gpu;
        self.ranks.iter().enumerate().any(|(at, one)| self.ranks[..at].iter().any(|other| shares(one, other)))
    }

    fn is_on_another_host(&self, peer: usize) -> bool {
        self.ranks.get(peer).is_some_and(|other| other.host != self.ranks[self.rank].host)
    }

    fn link(&self, peer: usize) -> &Link {
        self.links[peer].as_ref().unwrap()
    }

    /// Moves `len` bytes, unless it has to wait and is aborted. If the peer is gone, it spins until then.
    fn pump(&self, len: usize, mut step: impl FnMut(usize) -> std::io::Result<usize>) -> Option<()> {
        let mut done = 0;
        while done < len {
            match step(done) {
                Ok(moved @ 1..) => {
                    done += moved;
                    continue;
                }
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                _ => {
                    self.notice_lost_peers();
                    std::thread::sleep(POLL);
                }
            }
            if self.flags.is_aborted() {
                return None;
            }
        }
        Some(())
    }

    pub fn send(&self, peer: usize, bytes: &[u8]) -> Option<()> {
        let Link { socket, torn } = self.link(peer);
        let write = |done: usize| (&*socket).write(&bytes[done..]);
        let sent = if torn.load(SeqCst) { None } else { self.pump(bytes.len(), write) };
        torn.store(sent.is_none(), SeqCst);
        sent
    }

    pub fn receive(&self, peer: usize, len: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.pump(len, |done| (&self.link(peer).socket).read(&mut bytes[done..])).map(|()| bytes)
    }

    pub fn disconnect(&self) {
        self.peers().for_each(|peer| _ = self.link(peer).socket.shutdown(Shutdown::Write));
    }

    fn has_disconnected(&self, peer: usize) -> bool {
        poll(&mut [PollFd::new(&self.link(peer).socket, PollFlags::RDHUP)], Some(&Timespec::default())) == Ok(1)
    }

    /// Whether every other rank on this host has disconnected or died.
    pub fn is_last_on_its_host(&self) -> bool {
        self.peers().all(|peer| self.is_on_another_host(peer) || self.has_disconnected(peer))
    }

    /// Sets the async error if a peer is gone. Only the network tells that; shared memory does not.
    pub fn notice_lost_peers(&self) {
        if let Some(peer) = self.peers().find(|&peer| self.is_on_another_host(peer) && self.has_disconnected(peer)) {
            self.flags.fail(REMOTE_ERROR, &format!("rank {peer} has closed its connection"));
        }
    }
}
