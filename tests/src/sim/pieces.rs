//! A simulated worker's sharded state. Its layout is the real one, and each piece is the state that last updated it.

use std::collections::BTreeMap;

use reknit_collectives::Team;
use reknit_protocol::placement::{Keepers, Taker};
use reknit_protocol::{Attempt, Incarnation, Keeping, Kept, Member, Plan, Seat, Transfer};

const SIZES: [u64; 6] = [8, 8, 8, 8, 3, 1];

#[derive(Clone, Default)]
pub struct Pieces {
    /// 0 in a job that has no sharded state.
    pub copies: usize,
    keepers: Keepers,
    own: BTreeMap<usize, u64>,
    /// Whether its last gather has been cut short, and it has not fetched the state since.
    pub is_torn: bool,
}

/// What each holder had as an attempt began, and the layout that it had computed for it.
pub(super) type Shelf = BTreeMap<(Attempt, Incarnation), (Pieces, Keepers)>;

/// Whether `member` has the state that `transfer` copies.
pub(super) fn is_source(transfer: &Transfer, member: Incarnation) -> bool {
    match transfer {
        Transfer::None => true,
        Transfer::To(joiners) => !joiners.contains(&member),
        Transfer::Founding(source) | Transfer::Restore(source) => *source == member,
    }
}

impl Pieces {
    pub(super) fn new(copies: usize) -> Pieces {
        Pieces { copies, ..Pieces::default() }
    }

    /// A holder's layout for the attempt of `plan`, among `members`.
    pub(super) fn plan(&self, plan: &Plan, members: &[Member]) -> Keepers {
        let holds =
            |seat: Seat| members.iter().any(|one| one.seat() == seat) && is_source(&plan.transfer, seat.incarnation);
        let takers = Taker::among(members.iter().filter(|member| !plan.leaving.contains(&member.incarnation())));
        self.keepers.among(holds).placed(&SIZES, self.copies, &takers, 0)
    }

    /// What the member of `team` has if the attempt of `plan` commits. Its replicated `state` is the job's by now.
    /// `None` if a piece has no keeper.
    pub(super) fn fetch(&self, plan: &Plan, team: &Team, shelf: &Shelf, state: u64) -> Option<Pieces> {
        let holders = team.members().iter().filter_map(|member| shelf.get(&(plan.attempt, member.incarnation())));
        let (own, (first, keepers)) = (team.members()[team.rank()].seat(), holders.clone().next().expect("a holder"));
        assert!(holders.clone().all(|(_, other)| other == keepers), "holders lay the pieces out differently");
        let mut fetched = Pieces { keepers: keepers.clone(), own: BTreeMap::new(), ..self.clone() };
        for piece in 0..SIZES.len() {
            // Pieces that have not been placed are fresh, or are in the checkpoint.
            let fresh = first.keepers.of(piece).is_none().then_some(state);
            let value = fresh.or_else(|| holders.clone().find_map(|(held, _)| held.own.get(&piece).copied()))?;
            fetched.own.extend(keepers.of(piece)?.contains(&own).then_some((piece, value)));
        }
        Some(fetched)
    }

    pub(super) fn keeping(&self) -> Keeping {
        Keeping(vec![Kept::new(
            self.copies as u32,
            &Vec::from_iter((0..SIZES.len()).map(|at| self.own.contains_key(&at))),
        )])
    }

    /// Promise 7: no keeper has missed an update.
    pub(super) fn update(&mut self, before: u64, after: u64) {
        assert!(self.own.values().all(|&piece| piece == before), "a piece is not of the state that is updated");
        self.own.values_mut().for_each(|piece| *piece = after);
    }

    /// Whether each piece has a keeper that is `present`.
    pub(super) fn are_with(&self, present: impl Fn(Incarnation) -> bool) -> bool {
        let keepers = self.keepers.among(|seat| present(seat.incarnation));
        (0..SIZES.len()).all(|piece| keepers.of(piece).is_none_or(|keepers| !keepers.is_empty()))
    }

    /// Whether each piece has all the copies that `members` allow, among those.
    pub fn have_all_copies(&self, members: &[Member]) -> bool {
        let keepers = self.keepers.among(|seat| members.iter().any(|member| member.seat() == seat));
        (0..SIZES.len()).all(|piece| keepers.of(piece).is_some_and(|all| all.len() == self.copies.min(members.len())))
    }
}
