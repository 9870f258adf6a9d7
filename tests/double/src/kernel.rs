//! NCCL's kernels: every rank tells its peers what it has called, and sends them its data.
//!
//! On a real ring a rank's result passes through its neighbour. To have the same effect, a kernel with a collective ends
//! by telling the rank before it whether it has received everything. If it has not, that rank ends as if all were well,
//! with garbage.

use rustix::process::{Signal, getpid, kill_process};

use crate::links::{Links, REMOTE_ERROR};
use crate::memory::{read, write};
use crate::report::count;
use crate::transfers::{Transfer, Verb};
use crate::{setting, wait_until};

const GARBAGE: u8 = 0xee;

/// Whether data is what it should be. It travels as one byte, which the real kernels do not have.
#[derive(Clone, Copy, PartialEq)]
enum Quality {
    Sound,
    Garbage,
}

/// What a test has asked to go wrong in a kernel.
#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Die,
    Stall,
    Garbage,
    NetworkError,
}

struct Kernel<'a> {
    links: &'a Links,
    transfers: &'a [Transfer],
    fault: Option<Fault>,
}

/// Runs a group of calls as the process's kernel of this `number`. If it is broken off, their outputs hold garbage.
pub fn run(links: &Links, transfers: &[Transfer], number: u64) {
    let faults = [
        ("DOUBLE_DIE_IN_KERNEL", Fault::Die),
        ("DOUBLE_STALL_IN_KERNEL", Fault::Stall),
        ("DOUBLE_GARBAGE_IN_KERNEL", Fault::Garbage),
        ("DOUBLE_FAIL_IN_KERNEL", Fault::NetworkError),
    ];
    let fault = faults.into_iter().find(|(name, _)| setting(name) == Some(number)).map(|(_, fault)| fault);
    let kernel = Kernel { links, transfers, fault };
    let outcome = kernel.run();
    if outcome != Some(Quality::Sound) {
        for transfer in transfers {
            store(transfer, &vec![GARBAGE; transfer.output_len(links.rank(), links.size())]);
        }
        if outcome.is_none() {
            links.notice_lost_peers();
            count("kernels_broken_off");
        } else if fault.is_none() {
            count("kernels_given_garbage");
        }
    }
}

fn store(transfer: &Transfer, result: &[u8]) {
    if !result.is_empty() {
        write(transfer.to, result);
    }
}

impl Quality {
    fn of(byte: u8) -> Quality {
        if byte == Quality::Sound as u8 { Quality::Sound } else { Quality::Garbage }
    }

    fn and(self, other: Quality) -> Quality {
        if self == Quality::Sound { other } else { self }
    }
}

impl Kernel<'_> {
    /// The quality of the results, or `None` if it has been broken off.
    fn run(&self) -> Option<Quality> {
        let (links, fault) = (self.links, self.fault);
        let (before, after) = ((links.rank() + links.size() - 1) % links.size(), (links.rank() + 1) % links.size());
        match fault {
            Some(Fault::Stall) => self.hang(),
            Some(Fault::NetworkError) => links.flags().fail(REMOTE_ERROR, "the network has failed"),
            _ => {}
        }
        let was_aborted = links.flags().is_aborted();
        let is_sound = !was_aborted && matches!(fault, None | Some(Fault::Die));
        let own = if is_sound { Quality::Sound } else { Quality::Garbage };

        let received = std::thread::scope(|scope| {
            for peer in links.peers().filter(|&peer| fault != Some(Fault::Die) || peer != before) {
                let bytes = self.messages(peer, own);
                scope.spawn(move || links.send(peer, &bytes));
            }
            if was_aborted { None } else { self.receive_all() }
        });
        if fault == Some(Fault::Die) {
            links.disconnect();
            kill_process(getpid(), Signal::KILL).expect("a process may kill itself");
        }

        let mut quality = received.map(|received| received.and(own));
        if links.size() > 1 && self.transfers.iter().any(Transfer::is_collective) {
            links.send(before, &[quality.unwrap_or(Quality::Garbage) as u8]);
            quality = Some(quality?.and(Quality::of(links.receive(after, 1)?[0])));
        }
        if fault == Some(Fault::Garbage) {
            self.hang();
            return None;
        }
        quality
    }

    fn hang(&self) {
        wait_until(|| self.links.flags().is_aborted());
    }

    /// This rank's data for `to` in one call.
    fn payload(&self, transfer: &Transfer, to: usize) -> Vec<u8> {
        let len = transfer.len(self.links.rank(), to);
        let start = transfer.from + if transfer.verb == Verb::ReduceScatter { (to * len) as u64 } else { 0 };
        if len > 0 { read(start, len) } else { Vec::new() }
    }

    /// Everything that goes to `to`: for each call its header, its quality and its data.
    fn messages(&self, to: usize, quality: Quality) -> Vec<u8> {
        let message = |one: &Transfer| [one.header(), vec![quality as u8], self.payload(one, to)].concat();
        self.transfers.iter().filter(|one| one.sends_to(to)).map(message).collect::<Vec<_>>().concat()
    }

    /// Receives every call's data, and stores its result.
    fn receive_all(&self) -> Option<Quality> {
        let (links, rank, mut quality) = (self.links, self.links.rank(), Quality::Sound);
        let own = self.transfers.iter().filter(|one| one.sends_to(rank));
        let mut own = own.map(|one| self.payload(one, rank)).collect::<Vec<_>>().into_iter();
        for transfer in self.transfers {
            let mut parts = Vec::new();
            for from in (0..links.size()).filter(|&from| transfer.receives_from(from)) {
                parts.push(if from == rank { own.next()? } else { self.receive(transfer, from, &mut quality)? });
            }
            store(transfer, &transfer.result(&parts));
        }
        Some(quality)
    }

    /// One rank's data for one call. If that rank has made another call, the result is garbage where both move the same
    /// bytes, and otherwise the kernel hangs.
    fn receive(&self, transfer: &Transfer, from: usize, quality: &mut Quality) -> Option<Vec<u8>> {
        let expected = transfer.header();
        let mut header = self.links.receive(from, expected.len() + 1)?;
        *quality = quality.and(Quality::of(header.pop()?));
        if header != expected {
            count("mismatched_kernels");
            *quality = Quality::Garbage;
            if !transfer.moves_the_same_bytes_as(&header) {
                self.hang();
                return None;
            }
        }
        self.links.receive(from, transfer.len(from, self.links.rank()))
    }
}
