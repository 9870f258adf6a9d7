//! The ragged all-gather.
//!
//! Each header has a digest of the shapes that its member expects of everyone, and the member's own outline unless it is
//! the expected one. If the digests are equal, that tells every member every shape. If not, a second exchange does.
//!
//! With pushed shapes, the data does not wait for the headers. On a GPU that is a guess at everyone's shapes. A member whose
//! shape has changed then takes part with a stand-in, so that the others' kernels end, and the real gather follows.

use std::borrow::Cow;

use reknit_protocol::Descriptor;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::delivery::{Delivery, Item, Packing};
use crate::cpu::{HEAD_START, send_first_bytes};
use crate::nested::{Clash, Outline, check_dtypes, concatenate};
use crate::settle::Settled;
use crate::{Call, Error, Nested, Place, Region, Result, Tensor, TensorMut};

/// How an all-gather learns the members' shapes. The result is the same in all three ways.
#[derive(Clone, Debug, Default)]
pub enum Shapes {
    #[default]
    Discovered,
    /// What the coordinator has pushed for each rank. It is a cache: a member whose tensor differs says so.
    Pushed(Vec<Option<Descriptor>>),
    /// The caller's word for each rank. If it is wrong, every member gets an error.
    Given(Vec<Vec<usize>>),
}

#[derive(Clone, Debug, Default)]
pub struct Gathering {
    /// Must be the same on every member.
    pub name: Option<String>,
    pub shapes: Shapes,
    /// Joins the members' tensors along this dimension. A negative one counts from the last.
    pub concat: Option<isize>,
}

#[derive(Serialize, Deserialize)]
struct Offer {
    expected: u64,
    outline: Option<Outline>,
}

/// The descriptors that a member expects of each rank, and whether anything else is an error.
#[derive(Default)]
struct Expectation<'a> {
    descriptors: Cow<'a, [Option<Descriptor>]>,
    strict: bool,
    on_gpu: bool,
}

impl<'a> Expectation<'a> {
    fn new(shapes: &'a Shapes, own: &Outline, outputs: Option<&[TensorMut<'_>]>, size: usize) -> Result<Self, String> {
        let given = |shapes: &[Vec<usize>]| {
            let dtype = own.as_tensor().ok_or("shapes can be given only for one plain tensor")?.dtype;
            Ok::<Vec<_>, String>(shapes.iter().map(|shape| Some(Descriptor { dtype, shape: shape.clone() })).collect())
        };
        let of_outputs: Option<Vec<_>> =
            outputs.map(|outputs| outputs.iter().map(|out| Some(out.descriptor().clone())).collect());
        let (descriptors, strict): (Cow<'_, [_]>, _) = match (shapes, of_outputs) {
            (Shapes::Given(shapes), Some(outputs)) if given(shapes)? != outputs => {
                return Err("the outputs do not have the shapes that it gave".into());
            }
            (_, Some(outputs)) => (outputs.into(), true),
            (Shapes::Given(shapes), None) => (given(shapes)?.into(), true),
            (Shapes::Pushed(pushed), None) if pushed.iter().any(Option::is_some) => (pushed.into(), false),
            _ => return Ok(Expectation::default()),
        };
        if outputs.unwrap_or_default().iter().any(|out| out.is_on_gpu() != own.uses_gpu()) {
            return Err("its input and its outputs are on different devices".into());
        }
        if descriptors.len() != size {
            return Err(format!("it has {} shapes or outputs for {size} members", descriptors.len()));
        }
        descriptors.iter().flatten().try_for_each(|descriptor| descriptor.checked_bytes().map(drop))?;
        Ok(Expectation { descriptors, strict, on_gpu: own.uses_gpu() })
    }

    fn of(&self, rank: usize) -> Option<&Descriptor> {
        self.descriptors.get(rank)?.as_ref()
    }

    /// Whether the plan has pushed every rank's shape, and they can be gathered.
    fn is_planned(&self, shapes: &Shapes) -> bool {
        let Some(Descriptor { dtype, .. }) = self.of(0) else { return false };
        matches!(shapes, Shapes::Pushed(pushed) if !self.strict || *pushed == *self.descriptors)
            && self.descriptors.iter().all(|one| one.as_ref().is_some_and(|one| one.dtype == *dtype))
    }

    fn outlines(&self) -> Vec<Outline> {
        self.descriptors.iter().flatten().map(|descriptor| Outline::tensor(descriptor.clone(), self.on_gpu)).collect()
    }

    fn digest(&self) -> u64 {
        xxh3_64(
            &postcard::to_stdvec(&(&self.descriptors, self.strict, self.on_gpu))
                .expect("descriptors always serialise into a vector"),
        )
    }
}

impl Call<'_> {
    /// Every member's `x` in rank order, or with `concat` one joined structure. With `outputs`, one for each rank, the
    /// tensors are written there and nothing is returned.
    pub fn all_gather(
        &mut self,
        x: &Nested<Tensor<'_>>,
        gathering: &Gathering,
        outputs: Option<&mut [TensorMut<'_>]>,
    ) -> Result<Vec<Nested<Tensor<'static>>>> {
        let (rank, size) = (self.team().rank(), self.team().size());
        let signature = match (&gathering.name, gathering.concat) {
            (None, None) => "all_gather()".into(),
            (Some(name), None) => ["all_gather(name=\"", name, "\")"].concat(),
            (None, Some(dim)) => format!("all_gather(concat={dim})"),
            (Some(name), Some(dim)) => format!("all_gather(name=\"{name}\", concat={dim})"),
        };
        let prepared = Outline::of(x).and_then(|(own, tensors)| {
            if outputs.is_some() && gathering.concat.is_some() {
                return Err("a joined result cannot be written to one output for each rank".into());
            }
            let expectation = Expectation::new(&gathering.shapes, &own, outputs.as_deref(), size)?;
            self.meets(&expectation, rank, &own).map(|()| (own, [tensors], expectation))
        });
        let (own, items, expectation) = match prepared {
            Ok(prepared) => prepared,
            Err(problem) => return Err(self.refuse(&signature, &problem)),
        };

        let known = own.as_tensor().is_some_and(|own| expectation.of(rank) == Some(own));
        let offer = Offer { expected: expectation.digest(), outline: (!known).then(|| own.clone()) };
        let inline = self.inline(&items)?;
        let is_planned = expectation.is_planned(&gathering.shapes);
        let on_gpu = (is_planned && expectation.on_gpu).then(|| expectation.outlines());
        let early = on_gpu.as_ref().filter(|_| known).and_then(|outlines| {
            self.launch_early(|call| call.gather_planned(&signature, &items, outlines, gathering.concat))
        });
        let first = x.tensor().filter(|_| is_planned && inline.is_empty() && !expectation.on_gpu);
        // Packing a large strided tensor would cost more than its head start saves.
        let first = first.filter(|x| x.as_bytes().is_some() || x.byte_len() <= HEAD_START);
        let first = first.map(Tensor::contiguous).transpose()?.inspect(|_| self.note_data_leaving());
        self.wire.bulk_follows = first.is_some();
        let payload: Vec<_> = inline.iter().map(Tensor::packed).collect();
        let mut settled = self.settle_with(&signature, Ok(offer), &payload, |wire| {
            first.as_ref().map_or(Ok(()), |first| send_first_bytes(wire, first.packed()))
        })?;
        let offers = std::mem::take(&mut settled.details);
        let agreed = offers.iter().all(|offer| offer.expected == offers[0].expected);
        self.exchanged_shapes = !agreed || offers.iter().any(|offer| offer.outline.is_some());
        let outlines: Vec<Outline> = if agreed {
            let outline = |(rank, offer): (usize, Offer)| {
                let expected =
                    || expectation.of(rank).cloned().map(|descriptor| Outline::tensor(descriptor, expectation.on_gpu));
                offer.outline.or_else(expected).ok_or_else(|| self.wire.garbled(rank))
            };
            offers.into_iter().enumerate().map(outline).collect::<Result<_>>()?
        } else {
            self.share(&signature, Ok(own))?
        };

        let sizes = self.check_outlines(&signature, &settled, outlines.iter().map(std::slice::from_ref))?;
        check_dtypes(outlines.iter()).map_err(|found| self.clash(&signature, &found))?;
        if !agreed {
            let verdict = (0..size).try_for_each(|rank| self.meets(&expectation, rank, &outlines[rank]));
            self.share(&signature, verdict)?;
        }
        let total = sizes.iter().fold(0_usize, |total, sizes| total.saturating_add(sizes[0]));
        self.check_room(&signature, &settled, |_| total)?;

        if self.any_launched_early() {
            let planned = on_gpu.as_ref().filter(|_| agreed).ok_or(Error::Interrupted)?;
            let results = match early {
                Some(results) => self.verify_early_launch().map(|_| results)?,
                None if known => self.gather_planned(&signature, &items, planned, gathering.concat)?,
                None => {
                    let stand_in = self.allocate(planned[rank].check().map_err(Error::Invalid)?, true)?.into_bytes()?;
                    self.gather_planned(&signature, &[vec![&stand_in]], planned, gathering.concat)?
                }
            };
            if !self.exchanged_shapes {
                return self.hand_over(results, outputs);
            }
        }

        let inline = |rank: usize| {
            self.came_inline(&outlines[rank..=rank], sizes[rank][0])
                .then(|| self.payload(&settled, rank, sizes[rank][0]))
        };
        let inline = (0..size).map(|rank| inline(rank).transpose()).collect::<Result<_>>()?;
        let delivery = Delivery {
            items: &items,
            sends: vec![Some(0); size],
            inline,
            uses_gpu: outlines.iter().any(Outline::uses_gpu),
            same_to_all: true,
        };
        self.deliver_gathered(&signature, delivery, &outlines, gathering.concat, outputs)
    }

    /// Gathers one tensor on a GPU from each rank into new memory, as the plan describes them.
    fn gather_planned(
        &mut self,
        signature: &str,
        items: &[Item<'_, '_>],
        outlines: &[Outline],
        concat: Option<isize>,
    ) -> Result<Vec<Nested<Tensor<'static>>>> {
        let (sends, inline) = (vec![Some(0); outlines.len()], vec![None; outlines.len()]);
        let delivery = Delivery { items, sends, inline, uses_gpu: true, same_to_all: true };
        self.deliver_gathered(signature, delivery, outlines, concat, None)
    }

    /// `results`, which are on a GPU, or nothing once they have been copied to `outputs`.
    fn hand_over(
        &mut self,
        results: Vec<Nested<Tensor<'static>>>,
        outputs: Option<&mut [TensorMut<'_>]>,
    ) -> Result<Vec<Nested<Tensor<'static>>>> {
        let Some(outputs) = outputs else { return Ok(results) };
        let pair = |(out, result): (&TensorMut<'_>, &Nested<Tensor<'_>>)| {
            out.as_tensor().device_buffer().zip(result.tensor()?.device_buffer())
        };
        let pairs = outputs.iter().zip(&results).map(pair).collect::<Option<_>>();
        self.on_gpu()?.gpu.copy(self, pairs.expect("the expectation has all of them on the GPU")).map(|()| Vec::new())
    }

    fn deliver_gathered(
        &mut self,
        signature: &str,
        delivery: Delivery<'_, '_>,
        outlines: &[Outline],
        concat: Option<isize>,
        outputs: Option<&mut [TensorMut<'_>]>,
    ) -> Result<Vec<Nested<Tensor<'static>>>> {
        let Some(dim) = concat else {
            return self.deliver_each(delivery, &outlines.iter().map(Some).collect::<Vec<_>>(), outputs);
        };

        let nowhere = Region::run(Place::Output(0), 0..0);
        let mut receives: Vec<_> =
            outlines.iter().map(|outline| vec![nowhere; outline.descriptors().count()]).collect();
        let mut packing = Packing::default();
        let joined = concatenate(outlines.iter(), dim, |descriptor, rows, leaves| {
            let slot = packing.place(&descriptor, leaves[0].mark);
            let (mut offset, pitch) = (slot.1.start, slot.1.len() / rows.max(1));
            for leaf in leaves {
                let width = leaf.descriptor.elements() * descriptor.dtype.size() / rows.max(1);
                receives[leaf.rank][leaf.index] = Region::rows(Packing::output(leaf.mark), offset, width, rows, pitch);
                offset = offset.saturating_add(width);
            }
            slot
        });
        let joined = joined.map_err(|found| self.clash(signature, &found))?;
        packing.fill(self, vec![joined], |call, outputs| call.deliver(delivery, &receives, outputs))
    }

    /// Fails if the shapes were given, and `rank`'s is wrong.
    fn meets(&self, expectation: &Expectation<'_>, rank: usize, outline: &Outline) -> Result<(), String> {
        match expectation.of(rank).filter(|&given| expectation.strict && outline.as_tensor() != Some(given)) {
            Some(given) => {
                Err(format!("it expects {given} of {}, which has {outline}", self.team().members()[rank].name()))
            }
            None => Ok(()),
        }
    }

    /// The bytes of each member's items, once all of them are known to be within the limits.
    pub(super) fn check_outlines<'o, D>(
        &self,
        signature: &str,
        settled: &Settled<D>,
        outlines: impl Iterator<Item = &'o [Outline]> + Clone,
    ) -> Result<Vec<Vec<usize>>> {
        let structure = |items: &'o [Outline]| items.iter().find(|item| item.as_tensor().is_none());
        let structures: Vec<_> = outlines.clone().map(structure).collect();
        if structures.iter().any(Option::is_some) && (0..structures.len()).any(|rank| settled.takes_only_plain(rank)) {
            return Err(self.mismatch(|rank| match structures[rank] {
                Some(structure) => format!("called {signature} with {structure}"),
                None if settled.takes_only_plain(rank) => format!("called {signature} for plain tensors"),
                None => format!("called {signature}"),
            }));
        }
        let uses_gpu = |rank: usize| outlines.clone().nth(rank).unwrap_or_default().iter().any(Outline::uses_gpu);
        if outlines.clone().flatten().any(Outline::uses_gpu) && !(0..structures.len()).all(|rank| settled.has_gpu(rank))
        {
            return Err(self.mismatch(|rank| match (uses_gpu(rank), settled.has_gpu(rank)) {
                (_, false) => format!("called {signature}, and has no GPU"),
                (true, _) => format!("called {signature} with a tensor on a GPU"),
                _ => format!("called {signature}"),
            }));
        }
        let sizes: Vec<Result<_, String>> = outlines.map(|items| items.iter().map(Outline::check).collect()).collect();
        self.all_usable(signature, sizes)
    }

    pub(super) fn clash(&self, signature: &str, clash: &Clash) -> Error {
        self.mismatch(|rank| format!("called {signature} with {}", clash.held_by(rank)))
    }
}
