//! One worker's way through the schedule.

use std::collections::VecDeque;
use std::iter::Peekable;
use std::ops::Range;

use super::schedule::{DEEPEST, Item, Schedule, Task};
use super::stages::Stages;
use crate::cpu::Wire;
use crate::cpu::transport::MAX_PAYLOAD;
use crate::{Order, Reduction, Result, Storage};

/// How many pieces of terms may leave for each leader before the call has settled.
const HEAD_START: usize = 2;

/// What is left to do, in order.
type Agenda<'a, T> = Peekable<Box<dyn Iterator<Item = T> + 'a>>;

fn agenda<'a, T>(items: impl Iterator<Item = T> + 'a) -> Agenda<'a, T> {
    (Box::new(items) as Box<dyn Iterator<Item = T>>).peekable()
}

/// One direction of a link.
struct Flow<'a> {
    peer: usize,
    items: Agenda<'a, Item>,
}

/// A partial result on its way out or in. It may take several frames.
#[derive(Default)]
struct Partial {
    storage: Storage,
    len: usize,
    moved: usize,
}

impl Partial {
    /// Begins one of `len` bytes in the same memory, if that is enough.
    fn begin(&mut self, len: usize) -> Result<()> {
        if self.storage.len() < len {
            self.storage = Storage::zeroed(len)?;
        }
        (self.len, self.moved) = (len, 0);
        Ok(())
    }

    /// Has `pass` send or fill each frame that is left, and says whether all are through.
    fn advance(&mut self, mut pass: impl FnMut(&mut [u8]) -> Result<bool>) -> Result<bool> {
        loop {
            let end = self.len.min(self.moved + MAX_PAYLOAD);
            if !pass(&mut self.storage[self.moved..end])? {
                return Ok(false);
            }
            self.moved = end;
            if end == self.len {
                return Ok(true);
            }
        }
    }
}

/// How far the partial result from the host before has come.
#[derive(PartialEq)]
enum Arrival {
    Awaited,
    Begun,
    Whole,
}

struct Pipeline<'a> {
    schedule: Schedule<'a>,
    stages: Stages<'a>,
    /// `None` if the output is this rank's one term.
    terms: Option<&'a [&'a [u8]]>,
    output: &'a mut [u8],
    /// Which pieces of the output hold the result.
    finished: Vec<bool>,
    tasks: Agenda<'a, Task>,
    /// The partial result for the next task that needs one.
    given: Partial,
    arrival: Arrival,
    /// The partial results that have yet to leave, and the memory of those that have left.
    made: VecDeque<Partial>,
    spare: Vec<Partial>,
    /// A copy of this rank's term for the piece that is being finished in place.
    scratch: Storage,
}

pub(in crate::cpu) fn send_first_terms(wire: &mut Wire<'_>, terms: &[&[u8]], order: Option<&Order>) -> Result<()> {
    let Some(first) = terms.first() else { return Ok(()) };
    let (rank, schedule) = (wire.team().rank(), Schedule::new(wire.team().hosts(), first.len(), order));
    for leader in schedule.other_leaders(rank) {
        let leading = schedule.items(rank, leader).take(HEAD_START);
        let mut tasks = leading.map_while(|item| if let Item::Terms(task) = item { Some(task) } else { None });
        let Some(task) = tasks.nth(wire.head_start(leader)) else { continue };
        let parts: Vec<_> = terms.iter().map(|term| &term[schedule.span(task.piece)]).collect();
        if wire.send_early(leader, &parts)? {
            wire.advance_head_start(leader, 1);
        }
    }
    Ok(())
}

pub(in crate::cpu) fn all_reduce(
    wire: &mut Wire<'_>,
    terms: Option<&[&[u8]]>,
    output: &mut [u8],
    reduction: Reduction<'_>,
    finished: &mut Vec<Range<usize>>,
) -> Result<()> {
    let (team, rank, head_start) = (wire.team(), wire.team().rank(), wire.take_head_start());
    let schedule = Schedule::new(team.hosts(), output.len(), reduction.order);
    let [targets, sources] = schedule.neighbours(rank);
    let outgoing = |peer| Flow { peer, items: agenda(schedule.items(rank, peer).skip(head_start[peer])) };
    let incoming = |peer| Flow { peer, items: agenda(schedule.items(peer, rank)) };
    let mut outgoing: Vec<_> = targets.into_iter().map(outgoing).collect();
    let mut incoming: Vec<_> = sources.into_iter().map(incoming).collect();
    let mut pipeline = Pipeline {
        schedule,
        stages: Stages::new(team, reduction),
        terms,
        output,
        finished: vec![false; schedule.pieces()],
        tasks: agenda(schedule.tasks(rank)),
        given: Partial::default(),
        arrival: Arrival::Awaited,
        made: VecDeque::new(),
        spare: Vec::new(),
        scratch: Storage::default(),
    };
    let outcome = wire.drive(|wire| {
        for flow in &mut outgoing {
            while pipeline.send(wire, flow)? {}
        }
        for flow in &mut incoming {
            while pipeline.receive(wire, flow)? {}
        }
        // A leader's first source is the host before, and the others are the workers of its own.
        pipeline.reduce(wire, incoming.get_mut(1..).unwrap_or_default())?;
        let mut flows = outgoing.iter_mut().chain(&mut incoming);
        Ok(pipeline.tasks.peek().is_none() && flows.all(|flow| flow.items.peek().is_none()))
    });
    let pieces = (0..schedule.pieces()).filter(|&piece| pipeline.finished[piece]);
    outcome.inspect_err(|_| *finished = pieces.map(|piece| schedule.span(piece)).collect())
}

impl Pipeline<'_> {
    fn send(&mut self, wire: &mut Wire<'_>, Flow { peer, items }: &mut Flow<'_>) -> Result<bool> {
        let sent = match (items.peek(), self.made.front_mut()) {
            (Some(Item::Terms(task)), _) => {
                let (span, in_place) = (self.schedule.span(task.piece), [&*self.output]);
                let terms = self.terms.unwrap_or(&in_place).iter();
                wire.send(*peer, &terms.map(|term| &term[span.clone()]).collect::<Vec<_>>())?
            }
            (Some(Item::Partial(_)), Some(partial)) => {
                let sent = partial.advance(|frame| wire.send(*peer, &[frame]))?;
                self.spare.extend(sent.then(|| self.made.pop_front()).flatten());
                sent
            }
            (Some(&Item::Result(piece)), _) if self.finished[piece] => {
                wire.send(*peer, &[&self.output[self.schedule.span(piece)]])?
            }
            _ => false,
        };
        Ok(items.next_if(|_| sent).is_some())
    }

    /// Takes a result or a partial one. Terms stay in their links until they are reduced.
    fn receive(&mut self, wire: &mut Wire<'_>, Flow { peer, items }: &mut Flow<'_>) -> Result<bool> {
        let arrived = match items.peek() {
            Some(&Item::Result(piece)) => {
                self.finished[piece] = wire.receive_exactly(*peer, &mut self.output[self.schedule.span(piece)])?;
                self.finished[piece]
            }
            Some(Item::Partial(task)) if self.arrival != Arrival::Whole => {
                if self.arrival == Arrival::Awaited {
                    self.given.begin(self.schedule.span(task.piece).len() * self.stages.given(task.stage))?;
                }
                let is_whole = self.given.advance(|frame| wire.receive_exactly(*peer, frame))?;
                self.arrival = if is_whole { Arrival::Whole } else { Arrival::Begun };
                is_whole
            }
            _ => false,
        };
        Ok(items.next_if(|_| arrived).is_some())
    }

    /// Does the next task, if all that it needs has come from the host before and from the `near` workers.
    fn reduce(&mut self, wire: &mut Wire<'_>, near: &mut [Flow<'_>]) -> Result<()> {
        let Some(&task @ Task { piece, stage }) = self.tasks.peek() else { return Ok(()) };
        let (rank, span, is_last) = (wire.team().rank(), self.schedule.span(piece), self.stages.is_last(stage));
        if stage > 0 && self.arrival != Arrival::Whole
            || !is_last && self.made.len() > DEEPEST
            || near.iter_mut().any(|flow| flow.items.peek() != Some(&Item::Terms(task)))
        {
            return Ok(());
        }
        let (len, mut made) = (span.len(), self.spare.pop().unwrap_or_default());
        made.begin(if is_last { 0 } else { len * self.stages.made(stage) })?;
        let frames = near.iter().map(|flow| (flow.peer, len * self.stages.terms(flow.peer)));
        let senders: Vec<_> = frames.filter(|&(_, frame)| frame > 0).collect();
        let arrived = wire.receive_all(&senders, |frames| {
            let (output, partial) = (&mut self.output[span.clone()], &mut made.storage[..made.len]);
            let (own, out) = match self.terms {
                Some(terms) => {
                    (terms.iter().map(|term| &term[span.clone()]).collect(), if is_last { output } else { partial })
                }
                None if is_last => (vec![self.scratch.set(output)], output),
                None => (vec![&*output], partial),
            };
            let (before, after) = frames.split_at(senders.partition_point(|&(peer, _)| peer < rank));
            let [before, after] = [before, after].map(|frames| frames.iter().flat_map(|frame| frame.chunks(len)));
            let given = &self.given.storage[..len * self.stages.given(stage)];
            self.stages.reduce(stage, len, given, &before.chain(own).chain(after).collect::<Vec<_>>(), out);
        })?;
        if arrived && !is_last {
            self.made.push_back(made);
        } else {
            self.spare.push(made);
        }
        if arrived {
            // An empty partial result does not travel, so the result may have come before this task was done.
            self.finished[piece] |= is_last;
            self.tasks.next();
            for flow in near {
                flow.items.next();
            }
            if stage > 0 {
                self.arrival = Arrival::Awaited;
            }
        }
        Ok(())
    }
}
