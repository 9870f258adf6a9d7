//! How the ranks of a replica take their decisions together.
//!
//! They hear of a loss at different moments. One that stopped by itself would leave the others waiting in a collective of
//! the program's own. So they vote before each pass. That needs no coordinator, and works in an aborted attempt too.
//!
//! Each rank has a pipe that the supervisor has made, and the others write their votes into it. A replica that spans
//! machines would need sockets here.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use reknit_protocol::{Replica, Scope};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::pipe::{PipeFlags, pipe_with};
use serde::{Deserialize, Serialize};

/// Names each rank's pipe by a path, as the lifeline is named.
pub(crate) const VARIABLE: &str = "REKNIT_LOCKSTEP";
/// A pipe never splits a write of this size.
const VOTE_BYTES: usize = 64;

/// The supervisor's end, for one start of a replica.
pub(crate) struct Pipes(Vec<OwnedFd>);

impl Pipes {
    pub fn new(size: usize) -> io::Result<Pipes> {
        (0..size).map(|_| Ok(pipe_with(PipeFlags::CLOEXEC)?.0)).collect::<io::Result<_>>().map(Pipes)
    }

    pub fn paths(&self) -> String {
        let path = |pipe: &OwnedFd| format!("/proc/{}/fd/{}", std::process::id(), pipe.as_raw_fd());
        Vec::from_iter(self.0.iter().map(path)).join(",")
    }
}

/// One decision: the scope that it is taken in, and how many came before it there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Turn(Scope, u64);

#[derive(Serialize, Deserialize)]
struct Vote {
    rank: usize,
    turn: Turn,
    is_yes: bool,
}

/// What a rank knows of the others' votes on one turn.
#[derive(Debug, PartialEq)]
pub(crate) struct Count {
    /// The ranks that have not come to it.
    pub awaited: Vec<usize>,
    /// Whether any has voted no, or has gone past it without a vote.
    pub is_refused: bool,
}

/// A rank's end.
pub(crate) struct Lockstep {
    rank: usize,
    pipes: Vec<File>,
    /// The turn that follows this rank's last.
    next: Turn,
    /// Each rank's votes that this one has not passed yet.
    heard: Vec<VecDeque<(Turn, bool)>>,
}

impl Lockstep {
    /// `paths` is the value of the [`VARIABLE`].
    pub fn open(replica: &Replica, paths: &str) -> io::Result<Lockstep> {
        // With a writer of its own, a pipe never seems closed.
        let open = |path| File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path);
        let pipes = paths.split(',').map(open).collect::<io::Result<Vec<_>>>()?;
        if pipes.len() != replica.size as usize {
            return Err(io::Error::other(format!("{VARIABLE} names {} ranks", pipes.len())));
        }
        let heard = vec![VecDeque::new(); pipes.len()];
        Ok(Lockstep { rank: replica.rank as usize, pipes, next: Turn::default(), heard })
    }

    /// Votes on the next turn in `scope`, and returns that.
    pub fn vote(&mut self, scope: Scope, is_yes: bool) -> io::Result<Turn> {
        let turn = self.next.max(Turn(scope, 0));
        self.next = Turn(turn.0, turn.1.saturating_add(1));
        self.send(turn, is_yes).map(|()| turn)
    }

    /// Says that this rank takes no further turn in `scope`.
    pub fn leave(&mut self, scope: Scope) -> io::Result<()> {
        if self.next >= Turn(scope, u64::MAX) {
            return Ok(());
        }
        self.next = Turn(scope, u64::MAX);
        self.send(self.next, false)
    }

    fn send(&mut self, turn: Turn, is_yes: bool) -> io::Result<()> {
        let mut bytes = [0; VOTE_BYTES];
        postcard::to_slice(&Vote { rank: self.rank, turn, is_yes }, &mut bytes).map_err(io::Error::other)?;
        let mut others = self.pipes.iter().enumerate().filter(|&(rank, _)| rank != self.rank);
        others.try_for_each(|(_, mut pipe)| pipe.write_all(&bytes))?;
        self.receive(turn)
    }

    /// Reads what has come, and forgets the votes before `turn`.
    fn receive(&mut self, turn: Turn) -> io::Result<()> {
        let mut bytes = [0; VOTE_BYTES];
        loop {
            match self.pipes[self.rank].read_exact(&mut bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                other => other?,
            }
            let Vote { rank, turn, is_yes } = postcard::from_bytes(&bytes).map_err(io::Error::other)?;
            self.heard.get_mut(rank).into_iter().for_each(|votes| votes.push_back((turn, is_yes)));
        }
        self.heard.iter_mut().for_each(|votes| votes.retain(|&(own, _)| own >= turn));
        Ok(())
    }

    pub fn count(&self, turn: Turn) -> Count {
        let others = || self.heard.iter().enumerate().filter(|&(rank, _)| rank != self.rank);
        Count {
            awaited: others().filter(|(_, votes)| votes.is_empty()).map(|(rank, _)| rank).collect(),
            is_refused: others().any(|(_, votes)| votes.front().is_some_and(|&vote| vote != (turn, true))),
        }
    }

    /// Waits up to `patience` for further votes on `turn`.
    pub fn wait(&mut self, turn: Turn, patience: Duration) -> io::Result<()> {
        let patience = Timespec::try_from(patience).map_err(io::Error::other)?;
        match poll(&mut [PollFd::new(&self.pipes[self.rank], PollFlags::IN)], Some(&patience)) {
            Ok(_) | Err(rustix::io::Errno::INTR) => self.receive(turn),
            Err(error) => Err(error.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use reknit_protocol::{Attempt, ReplicaId};

    use super::*;

    fn ranks(pipes: &Pipes) -> [Lockstep; 3] {
        let replica = |rank| Replica { name: "r0".into(), id: ReplicaId(1), rank, size: 3 };
        [0, 1, 2].map(|rank| Lockstep::open(&replica(rank), &pipes.paths()).unwrap())
    }

    fn scope(number: u32) -> Scope {
        Scope { attempt: Attempt { number, ..Attempt::default() }, after: false }
    }

    fn count(rank: &mut Lockstep, turn: Turn) -> (Vec<usize>, bool) {
        rank.wait(turn, Duration::ZERO).unwrap();
        let Count { awaited, is_refused } = rank.count(turn);
        (awaited, is_refused)
    }

    #[test]
    fn a_turn_passes_for_a_slow_rank_although_another_has_refused_the_next() {
        let pipes = Pipes::new(3).unwrap();
        let [mut a, mut b, mut c] = ranks(&pipes);
        let turn = a.vote(scope(0), true).unwrap();
        assert_eq!(count(&mut a, turn), (vec![1, 2], false));
        assert_eq!([b.vote(scope(0), true).unwrap(), c.vote(scope(0), true).unwrap()], [turn; 2]);
        b.vote(scope(0), false).unwrap();
        assert_eq!(count(&mut a, turn), (vec![], false));
        let next = a.vote(scope(0), true).unwrap();
        assert_eq!(count(&mut a, next), (vec![2], true));
    }

    #[test]
    fn a_rank_that_leaves_an_attempt_refuses_all_of_its_turns_and_none_of_the_next() {
        let pipes = Pipes::new(3).unwrap();
        let [mut a, mut b, mut c] = ranks(&pipes);
        b.leave(scope(0)).unwrap();
        let turn = a.vote(scope(0), true).unwrap();
        assert_eq!(count(&mut a, turn), (vec![2], true));
        let turns = [&mut a, &mut b, &mut c].map(|rank| rank.vote(scope(1), true).unwrap());
        assert_eq!(count(&mut a, turns[0]), (vec![], false));
    }
}
