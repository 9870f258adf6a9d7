//! A collective as a list of things to put on the stream: NCCL's calls where they give the CPU's result, and otherwise
//! NCCL's moves around a kernel of our own.

use std::sync::Arc;

use crate::cuda::{ALIGNMENT, Context, DeviceBuffer, Function, Kernel, Native, Transfer};
use crate::{Place, Reduction, Region, Result};

pub(super) enum Instruction {
    Copy {
        to: DeviceBuffer,
        from: DeviceBuffer,
    },
    Kernel {
        function: Function,
        to: DeviceBuffer,
        from: DeviceBuffer,
        rest: [usize; 4],
    },
    /// Calls that run together.
    Group(Vec<Transfer>),
}

pub(super) struct Program {
    context: Arc<Context>,
    rank: usize,
    size: usize,
    instructions: Vec<Instruction>,
}

/// Rows of a buffer that lie `pitch` bytes apart. The buffer runs from the first row's start to the last one's end.
#[derive(Clone)]
struct Rows {
    buffer: DeviceBuffer,
    width: usize,
    count: usize,
    pitch: usize,
}

/// The buffers as one, if each follows the one before.
fn as_one(buffers: &[DeviceBuffer]) -> Option<DeviceBuffer> {
    let (first, rest) = buffers.split_first()?;
    rest.iter().try_fold(first.clone(), |whole, next| whole.joined(next))
}

impl Program {
    pub fn new(context: Arc<Context>, rank: usize, size: usize) -> Program {
        Program { context, rank, size, instructions: Vec::new() }
    }

    pub fn into_instructions(self) -> Vec<Instruction> {
        self.instructions
    }

    fn scratch(&self, len: usize) -> Result<DeviceBuffer> {
        DeviceBuffer::allocate(&self.context, len, self.context.stream(), self.context.stream())
    }

    pub fn copy(&mut self, to: DeviceBuffer, from: DeviceBuffer) {
        self.instructions.push(Instruction::Copy { to, from });
    }

    /// Every member leaves out the same calls, because an empty buffer is empty on both ends.
    fn group(&mut self, mut transfers: Vec<Transfer>) {
        transfers.retain(|transfer| !transfer.is_empty());
        self.instructions.extend((!transfers.is_empty()).then_some(Instruction::Group(transfers)));
    }

    /// With `may_round`, half-precision sums may be rounded at every hop.
    pub fn all_reduce(
        &mut self,
        terms: &[DeviceBuffer],
        out: &DeviceBuffer,
        reduction: Reduction<'_>,
        may_round: bool,
    ) -> Result<()> {
        match Native::exact(reduction).or(Native::rounding(reduction).filter(|_| may_round)) {
            Some(_) if self.size == 1 => self.copy(out.clone(), terms[0].clone()),
            Some(native) => self.group(vec![Transfer::AllReduce(terms[0].clone(), out.clone(), native)]),
            None => {
                let chunk = out.byte_len().div_ceil(self.size).next_multiple_of(256);
                let spans: Vec<_> = (0..self.size)
                    .map(|rank| out.byte_len().min(rank * chunk)..out.byte_len().min((rank + 1) * chunk))
                    .collect();
                let chunks: Vec<Vec<_>> =
                    spans.iter().map(|span| terms.iter().map(|term| term.slice(span.clone())).collect()).collect();
                let results: Vec<_> = spans.into_iter().map(|span| out.slice(span)).collect();
                self.fold(&chunks, &results[self.rank], reduction)?;
                self.gather(results[self.rank].clone(), &results);
            }
        }
        Ok(())
    }

    pub fn reduce_scatter(
        &mut self,
        chunks: &[DeviceBuffer],
        out: &DeviceBuffer,
        reduction: Reduction<'_>,
    ) -> Result<()> {
        let Some(native) = Native::exact(reduction) else {
            return self.fold(&chunks.iter().map(|chunk| vec![chunk.clone()]).collect::<Vec<_>>(), out, reduction);
        };
        if self.size == 1 {
            self.copy(out.clone(), chunks[0].clone());
        } else if chunks.iter().all(|chunk| chunk.byte_len() == out.byte_len()) {
            // All members must make the same call, so one whose chunks lie apart gathers them first.
            let whole = self.packed(chunks.iter().map(Rows::whole).collect())?;
            self.group(vec![Transfer::ReduceScatter(whole, out.clone(), native)]);
        } else {
            let own = self.rank;
            let reduce = |(rank, chunk): (usize, &DeviceBuffer)| {
                Transfer::Reduce(chunk.clone(), if rank == own { out } else { chunk }.clone(), native, rank)
            };
            self.group(chunks.iter().enumerate().map(reduce).collect());
        }
        Ok(())
    }

    /// Sends each rank this one's terms for its chunk, and reduces all terms for this rank's into `out`.
    fn fold(&mut self, chunks: &[Vec<DeviceBuffer>], out: &DeviceBuffer, reduction: Reduction<'_>) -> Result<()> {
        let Reduction { dtype, op, order } = reduction;
        let counts = order.map_or(vec![1; self.size], |order| order.terms().to_vec());
        let merges = order
            .map_or_else(|| (0..self.size).map(|rank| u8::from(rank > 0)).collect(), |order| order.merges().to_vec());
        let pitch = out.byte_len().next_multiple_of(ALIGNMENT);
        let terms = self.scratch(merges.len() * pitch)?;
        let places = (0..merges.len()).map(|term| order.map_or(term, |order| order.places()[term]));
        let (mut slots, mut transfers) =
            (places.map(|at| terms.slice(at * pitch..at * pitch + out.byte_len())), Vec::new());
        for (rank, count) in counts.into_iter().enumerate() {
            let slots = slots.by_ref().take(count);
            if rank == self.rank {
                slots.zip(&chunks[rank]).for_each(|(slot, term)| self.copy(slot, term.clone()));
            } else {
                transfers.extend(slots.map(|slot| Transfer::Recv(slot, rank)));
                transfers.extend(chunks[rank].iter().map(|term| Transfer::Send(term.clone(), rank)));
            }
        }
        self.group(transfers);
        if out.byte_len() > 0 {
            let (function, rest) =
                (self.context.load(&Kernel::Fold { dtype, op, merges })?, [out.byte_len() / dtype.size(), pitch, 0, 0]);
            self.instructions.push(Instruction::Kernel { function, to: out.clone(), from: terms, rest });
        }
        Ok(())
    }

    /// Puts each rank's `own` into its target on every rank, as one broadcast from each.
    fn gather(&mut self, own: DeviceBuffer, targets: &[DeviceBuffer]) {
        if self.size == 1 {
            return self.copy(targets[0].clone(), own);
        }
        let rank = self.rank;
        let broadcast = |(root, target): (usize, &DeviceBuffer)| {
            Transfer::Broadcast(if root == rank { &own } else { target }.clone(), target.clone(), root)
        };
        self.group(targets.iter().enumerate().map(broadcast).collect());
    }

    /// What goes from one rank to another is one message. Regions that are not one aligned run go through a copy.
    pub fn exchange(
        &mut self,
        buffer: impl Fn(Place) -> Result<DeviceBuffer>,
        sends: &[&[Region]],
        receives: &[&[Region]],
        same_to_all: bool,
    ) -> Result<()> {
        let rows = |regions: &[Region]| {
            let one = |&Region { place, offset, width, rows: count, pitch }: &Region| {
                Ok(Rows {
                    buffer: buffer(place)?.slice(offset..offset + (count - 1) * pitch + width),
                    width,
                    count,
                    pitch,
                })
            };
            regions.iter().filter(|region| region.len() > 0).map(one).collect::<Result<Vec<_>>>()
        };
        let receives = receives.iter().map(|regions| rows(regions)).collect::<Result<Vec<_>>>()?;
        let sizes: Vec<usize> = receives.iter().map(|parts| parts.iter().map(Rows::len).sum()).collect();
        // With equal sizes NCCL's all-gather is faster, and needs one buffer for all ranks.
        if same_to_all && self.size > 1 && sizes.iter().all(|&size| size == sizes[0]) {
            let own = self.packed(rows(sends[self.rank])?)?;
            return self.all_gather(own, receives);
        }
        let sends = sends.iter().take(if same_to_all { 1 } else { self.size });
        let sends = sends.map(|regions| self.packed(rows(regions)?)).collect::<Result<Vec<_>>>()?;
        self.receiving(receives, |this, targets| {
            if same_to_all {
                return this.gather(sends[0].clone(), targets);
            }
            let own = this.rank;
            this.copy(targets[own].clone(), sends[own].clone());
            let peers = (0..this.size).filter(|&peer| peer != own);
            this.group(
                peers
                    .flat_map(|peer| {
                        [Transfer::Send(sends[peer].clone(), peer), Transfer::Recv(targets[peer].clone(), peer)]
                    })
                    .collect(),
            );
        })
    }

    /// Gathers a buffer of the same size from each rank. NCCL lays them end to end, so each is padded to stay aligned.
    fn all_gather(&mut self, own: DeviceBuffer, receives: Vec<Vec<Rows>>) -> Result<()> {
        let (len, pitch) = (own.byte_len(), own.byte_len().next_multiple_of(ALIGNMENT));
        if len == pitch {
            return self.receiving(vec![receives.concat()], |this, all| {
                this.group(vec![Transfer::AllGather(own, all[0].clone())]);
            });
        }
        let (all, start) = (self.scratch(self.size * pitch)?, self.rank * pitch);
        self.copy(all.slice(start..start + len), own);
        self.group(vec![Transfer::AllGather(all.slice(start..start + pitch), all.clone())]);
        receives.into_iter().enumerate().try_for_each(|(rank, parts)| {
            let received = all.slice(rank * pitch..rank * pitch + len);
            Rows::within(&received, parts).try_for_each(|(packed, part)| self.copy_rows(part, packed))
        })
    }

    /// Moves whole buffers, each as one message. It needs scratch only for those that are not aligned.
    pub fn pass(&mut self, sends: &[(DeviceBuffer, &[usize])], receives: &[(DeviceBuffer, usize)]) -> Result<()> {
        let mut transfers = Vec::new();
        for (buffer, ranks) in sends {
            let aligned = self.packed(vec![Rows::whole(buffer)])?;
            transfers.extend(ranks.iter().map(|&rank| Transfer::Send(aligned.clone(), rank)));
        }
        self.receiving(receives.iter().map(|(buffer, _)| vec![Rows::whole(buffer)]).collect(), |this, targets| {
            transfers
                .extend(targets.iter().zip(receives).map(|(target, &(_, rank))| Transfer::Recv(target.clone(), rank)));
            this.group(transfers);
        })
    }

    /// One aligned buffer with room for `parts`, and whether it is those parts themselves.
    fn room_for(&self, parts: &[Rows]) -> Result<(DeviceBuffer, bool)> {
        let runs: Option<Vec<_>> = parts.iter().map(|part| (part.count == 1).then(|| part.buffer.clone())).collect();
        match runs.as_deref().and_then(as_one).filter(DeviceBuffer::is_aligned) {
            Some(whole) => Ok((whole, true)),
            None => Ok((self.scratch(parts.iter().map(Rows::len).sum())?, false)),
        }
    }

    fn packed(&mut self, parts: Vec<Rows>) -> Result<DeviceBuffer> {
        let (whole, in_place) = self.room_for(&parts)?;
        for (packed, part) in Rows::within(&whole, parts).filter(|_| !in_place) {
            self.copy_rows(packed, part)?;
        }
        Ok(whole)
    }

    /// Has `receive` fill one buffer for each list of parts, and then copies out those that are temporary.
    fn receiving(&mut self, lists: Vec<Vec<Rows>>, receive: impl FnOnce(&mut Self, &[DeviceBuffer])) -> Result<()> {
        let (targets, in_place): (Vec<_>, Vec<_>) =
            lists.iter().map(|parts| self.room_for(parts)).collect::<Result<_>>()?;
        receive(self, &targets);
        for ((parts, target), _) in lists.into_iter().zip(&targets).zip(in_place).filter(|(_, in_place)| !in_place) {
            Rows::within(target, parts).try_for_each(|(packed, part)| self.copy_rows(part, packed))?;
        }
        Ok(())
    }

    fn copy_rows(&mut self, to: Rows, from: Rows) -> Result<()> {
        if to.count == 1 {
            self.copy(to.buffer, from.buffer);
            return Ok(());
        }
        let all = to.width | to.pitch | from.pitch | (to.buffer.address() | from.buffer.address()) as usize | 8;
        let unit = 1 << all.trailing_zeros();
        let (function, rest) =
            (self.context.load(&Kernel::CopyRows(unit))?, [to.len() / unit, to.width / unit, to.pitch, from.pitch]);
        self.instructions.push(Instruction::Kernel { function, to: to.buffer, from: from.buffer, rest });
        Ok(())
    }
}

impl Rows {
    fn whole(buffer: &DeviceBuffer) -> Rows {
        Rows { buffer: buffer.clone(), width: buffer.byte_len(), count: 1, pitch: buffer.byte_len() }
    }

    fn len(&self) -> usize {
        self.width * self.count
    }

    /// Each of `parts`, after its place in `whole` when they are laid end to end.
    fn within(whole: &DeviceBuffer, parts: Vec<Rows>) -> impl Iterator<Item = (Rows, Rows)> {
        parts.into_iter().scan(0, |at, part| {
            *at += part.len();
            Some((Rows { buffer: whole.slice(*at - part.len()..*at), pitch: part.width, ..part.clone() }, part))
        })
    }
}
