//! NCCL's kernels: every rank tells its peers what it has called, and sends them its data, over UNIX sockets.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::SeqCst};
use std::time::Duration;

use half::{bf16, f16};

use crate::memory::{read, write};
use crate::{rule, setting};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    AllReduce,
    Reduce,
    ReduceScatter,
    AllGather,
    Broadcast,
    Send,
    Recv,
}

#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub verb: Verb,
    pub from: u64,
    pub to: u64,
    pub count: usize,
    pub kind: i32,
    pub op: i32,
    /// The root, or the peer.
    pub other: usize,
}

pub struct Links {
    pub rank: usize,
    /// By rank; `None` for this one.
    pub sockets: Vec<Option<UnixStream>>,
    pub stopped: AtomicBool,
}

impl Links {
    /// Like the real one, a kernel whose peer is gone spins until it is stopped.
    fn pump(&self, len: usize, mut step: impl FnMut(usize) -> std::io::Result<usize>) -> Option<()> {
        let mut done = 0;
        while done < len {
            match step(done) {
                _ if self.stopped.load(SeqCst) => return None,
                Ok(moved @ 1..) => done += moved,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                _ => std::thread::sleep(Duration::from_millis(1)),
            }
        }
        Some(())
    }

    fn send(&self, peer: usize, bytes: &[u8]) -> Option<()> {
        self.pump(bytes.len(), |done| self.sockets[peer].as_ref().unwrap().write(&bytes[done..]))
    }

    fn receive(&self, peer: usize, len: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.pump(len, |done| self.sockets[peer].as_ref().unwrap().read(&mut bytes[done..])).map(|()| bytes)
    }

    /// Runs a group of calls. If it is stopped, it leaves garbage in their outputs.
    pub fn run(&self, transfers: &[Transfer]) {
        static KERNELS: AtomicI32 = AtomicI32::new(0);
        let dies = setting("DOUBLE_DIE_IN_KERNEL") == Some(KERNELS.fetch_add(1, SeqCst) + 1);
        let ranks = 0..self.sockets.len();
        let message = |transfer: &Transfer, to: usize| {
            let Transfer { verb, from, other, .. } = *transfer;
            let len = transfer.len(self.rank, to)?;
            let start = from + if verb == Verb::ReduceScatter { (to * len) as u64 } else { 0 };
            let involved = verb != Verb::Recv && (verb != Verb::Send || other == to);
            involved.then(|| [transfer.header(), if len > 0 { read(start, len) } else { Vec::new() }].concat())
        };
        let messages: Vec<Vec<_>> =
            ranks.clone().map(|to| transfers.iter().filter_map(|one| message(one, to)).collect()).collect();
        std::thread::scope(|scope| {
            for peer in ranks.clone().filter(|&peer| peer != self.rank) {
                let bytes = messages[peer].concat();
                // A rank that dies has served only one peer, so the survivors are not all stuck.
                if !dies || peer == (self.rank + 1) % ranks.len() {
                    scope.spawn(move || self.send(peer, &bytes));
                }
            }
            let mut own = messages[self.rank].iter();
            for transfer in transfers.iter().filter(|transfer| transfer.verb != Verb::Send) {
                let own = (transfer.verb != Verb::Recv).then(|| own.next().unwrap());
                let part = |from: usize| {
                    let header = transfer.header();
                    let got = if from == self.rank { header.clone() } else { self.receive(from, header.len())? };
                    rule!(got == header, "rank {from} has made another call than {transfer:?}");
                    match own.filter(|_| from == self.rank) {
                        Some(own) => Some(own[header.len()..].to_vec()),
                        None => self.receive(from, transfer.len(from, self.rank)?),
                    }
                };
                let sources = ranks.clone().filter(|&from| transfer.verb != Verb::Recv || from == transfer.other);
                let result = match sources.map(part).collect::<Option<Vec<_>>>() {
                    Some(parts) if matches!(transfer.verb, Verb::AllGather | Verb::Broadcast | Verb::Recv) => {
                        parts.concat()
                    }
                    Some(parts) => transfer.reduce(&parts),
                    None => vec![0xee; transfer.len(transfer.other, self.rank).unwrap_or(0)],
                };
                if !result.is_empty() {
                    write(transfer.to, &result);
                }
            }
        });
        if dies {
            unsafe { libc::raise(libc::SIGKILL) };
        }
    }
}

impl Transfer {
    fn size(&self) -> usize {
        [1, 1, 4, 4, 8, 8, 2, 4, 8, 2][self.kind as usize]
    }

    /// What must be the same at both ends.
    fn header(&self) -> Vec<u8> {
        let (verb, root) =
            if matches!(self.verb, Verb::Send | Verb::Recv) { (Verb::Send, 0) } else { (self.verb, self.other) };
        [verb as usize, root, self.count, self.kind as usize, self.op as usize].map(usize::to_le_bytes).concat()
    }

    /// The bytes that go from one rank to another.
    fn len(&self, from: usize, to: usize) -> Option<usize> {
        let silent =
            self.verb == Verb::Broadcast && from != self.other || self.verb == Verb::Reduce && to != self.other;
        Some(if silent { 0 } else { self.count * self.size() })
    }

    fn reduce(&self, parts: &[Vec<u8>]) -> Vec<u8> {
        macro_rules! fold {
            ($type:ty, $add:expr, $mul:expr, $ranks:expr) => {{
                let element = |at: usize| {
                    let terms =
                        parts.iter().map(|part| <$type>::from_le_bytes(part[at..at + self.size()].try_into().unwrap()));
                    let ops: [fn($type, $type) -> $type; 5] = [$add, $mul, <$type>::max, <$type>::min, $add];
                    let folded = terms.reduce(ops[self.op as usize]).unwrap();
                    if self.op == 4 { folded / $ranks } else { folded }.to_le_bytes()
                };
                (0..parts[0].len()).step_by(self.size()).flat_map(element).collect()
            }};
            ($type:ty) => {
                fold!($type, <$type>::wrapping_add, <$type>::wrapping_mul, parts.len() as $type)
            };
        }
        match self.kind {
            0 => fold!(i8),
            1 => fold!(u8),
            2 => fold!(i32),
            3 => fold!(u32),
            4 => fold!(i64),
            5 => fold!(u64),
            // Half-precision results are rounded after each rank's term, as they are at each hop of a ring.
            6 => fold!(f16, |a, b| a + b, |a, b| a * b, f16::from_f32(parts.len() as f32)),
            9 => fold!(bf16, |a, b| a + b, |a, b| a * b, bf16::from_f32(parts.len() as f32)),
            7 => fold!(f32, |a, b| a + b, |a, b| a * b, parts.len() as f32),
            8 => fold!(f64, |a, b| a + b, |a, b| a * b, parts.len() as f64),
            kind => panic!("VIOLATION: the double does not know the type {kind}"),
        }
    }
}
