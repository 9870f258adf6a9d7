//! The ragged all-gather.
//!
//! Each header has a digest of the shapes that its member expects of everyone, and the member's own outline unless it
//! is the expected one. If the digests are equal, that tells every member every shape. If not, a second exchange does.
//!
//! With pushed shapes, the data does not wait for the headers. On a GPU that is a guess at everyone's shapes. A member
//! whose shape has changed then takes part with a placeholder, so that the others' kernels end, and the real gather
//! follows.

use std::borrow::Cow;

use reknit_protocol::Descriptor;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::checks::{check_outlines, clash};
use super::delivery::{Delivery, Item, Packing, came_inline, deliver, deliver_each, inline_tensors};
use crate::call_state::CallState;
use crate::cpu::{HEAD_START, send_first_bytes};
use crate::nested::{Outline, check_dtypes, concatenate};
use crate::{Error, Nested, Place, Region, Result, Tensor, TensorMut};

/// How an all-gather learns the members' shapes. The result is the same in all three ways.
#[derive(Clone, Debug, Default)]
pub enum Shapes {
    #[default]
    Discovered,
    /// What the coordinator has pushed for each rank. It is a cache: a member whose tensor differs says so.
    Pushed(Vec<Option<Descriptor>>),
    /// The shape that the caller states for each rank. If one is wrong, every member gets an error.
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

pub(crate) fn all_gather(
    call: &mut CallState<'_>,
    x: &Nested<Tensor<'_>>,
    gathering: &Gathering,
    outputs: Option<&mut [TensorMut<'_>]>,
) -> Result<Vec<Nested<Tensor<'static>>>> {
    let (rank, size) = (call.team().rank(), call.team().size());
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
        meets(call, &expectation, rank, &own).map(|()| (own, [tensors], expectation))
    });
    let (own, items, expectation) = match prepared {
        Ok(prepared) => prepared,
        Err(problem) => return Err(call.host_mut().refuse(&signature, &problem)),
    };

    let known = own.as_tensor().is_some_and(|own| expectation.of(rank) == Some(own));
    let offer = Offer { expected: expectation.digest(), outline: (!known).then(|| own.clone()) };
    let inline = inline_tensors(call, &items)?;
    let is_planned = expectation.is_planned(&gathering.shapes);
    let on_gpu = (is_planned && expectation.on_gpu).then(|| expectation.outlines());
    let early = on_gpu.as_ref().filter(|_| known).and_then(|outlines| {
        call.launch_early(|call| gather_planned(call, &signature, &items, outlines, gathering.concat))
    });
    let first = x.tensor().filter(|_| is_planned && inline.is_empty() && !expectation.on_gpu);
    // Packing a large strided tensor would cost more than its head start saves.
    let first = first.filter(|x| x.as_bytes().is_some() || x.byte_len() <= HEAD_START);
    let first = first.map(Tensor::contiguous).transpose()?.inspect(|_| call.host_mut().note_data_leaving());
    call.host_mut().wire_mut().set_bulk_follows(first.is_some());
    let payload: Vec<_> = inline.iter().map(Tensor::packed).collect();
    let mut settled = call.host_mut().settle_with(&signature, Ok(offer), &payload, |wire| {
        first.as_ref().map_or(Ok(()), |first| send_first_bytes(wire, first.packed()))
    })?;
    let offers = std::mem::take(&mut settled.details);
    let agreed = offers.iter().all(|offer| offer.expected == offers[0].expected);
    call.set_exchanged_shapes(!agreed || offers.iter().any(|offer| offer.outline.is_some()));
    let outlines: Vec<Outline> = if agreed {
        let outline = |(rank, offer): (usize, Offer)| {
            let expected =
                || expectation.of(rank).cloned().map(|descriptor| Outline::tensor(descriptor, expectation.on_gpu));
            offer.outline.or_else(expected).ok_or_else(|| call.host().wire().garbled(rank))
        };
        offers.into_iter().enumerate().map(outline).collect::<Result<_>>()?
    } else {
        call.host_mut().share(&signature, Ok(own))?
    };

    let sizes = check_outlines(call, &signature, &settled, outlines.iter().map(std::slice::from_ref))?;
    check_dtypes(outlines.iter()).map_err(|found| clash(call, &signature, &found))?;
    if !agreed {
        let verdict = (0..size).try_for_each(|rank| meets(call, &expectation, rank, &outlines[rank]));
        call.host_mut().share(&signature, verdict)?;
    }
    let total = sizes.iter().fold(0_usize, |total, sizes| total.saturating_add(sizes[0]));
    call.host().check_room(&signature, &settled, |_| total)?;

    if call.any_launched_early() {
        let planned = on_gpu.as_ref().filter(|_| agreed).ok_or(Error::Interrupted)?;
        let results = match early {
            Some(results) => call.verify_early_launch().map(|_| results)?,
            None if known => gather_planned(call, &signature, &items, planned, gathering.concat)?,
            None => {
                let placeholder = call.allocate(planned[rank].check().map_err(Error::Invalid)?, true)?.into_bytes()?;
                gather_planned(call, &signature, &[vec![&placeholder]], planned, gathering.concat)?
            }
        };
        if !call.exchanged_shapes() {
            return copy_to_outputs(call, results, outputs);
        }
    }

    let inline = |rank: usize| {
        came_inline(call, &outlines[rank..=rank], sizes[rank][0])
            .then(|| call.host().payload(&settled, rank, sizes[rank][0]))
    };
    let inline = (0..size).map(|rank| inline(rank).transpose()).collect::<Result<_>>()?;
    let delivery = Delivery {
        items: &items,
        sends: vec![Some(0); size],
        inline,
        uses_gpu: outlines.iter().any(Outline::uses_gpu),
        same_to_all: true,
    };
    deliver_gathered(call, &signature, delivery, &outlines, gathering.concat, outputs)
}

/// Gathers one tensor on a GPU from each rank into new memory, as the plan describes them.
fn gather_planned(
    call: &mut CallState<'_>,
    signature: &str,
    items: &[Item<'_, '_>],
    outlines: &[Outline],
    concat: Option<isize>,
) -> Result<Vec<Nested<Tensor<'static>>>> {
    let (sends, inline) = (vec![Some(0); outlines.len()], vec![None; outlines.len()]);
    let delivery = Delivery { items, sends, inline, uses_gpu: true, same_to_all: true };
    deliver_gathered(call, signature, delivery, outlines, concat, None)
}

/// `results`, which are on a GPU, or nothing once they have been copied to `outputs`.
fn copy_to_outputs(
    call: &mut CallState<'_>,
    results: Vec<Nested<Tensor<'static>>>,
    outputs: Option<&mut [TensorMut<'_>]>,
) -> Result<Vec<Nested<Tensor<'static>>>> {
    let Some(outputs) = outputs else { return Ok(results) };
    let pair = |(out, result): (&TensorMut<'_>, &Nested<Tensor<'_>>)| {
        out.as_tensor().device_buffer().zip(result.tensor()?.device_buffer())
    };
    let pairs = outputs.iter().zip(&results).map(pair).collect::<Option<_>>();
    let pairs = pairs.expect("the expectation has all of them on the GPU");
    call.with_gpu(|gpu, host| gpu.copy(host, pairs)).map(|()| Vec::new())
}

fn deliver_gathered(
    call: &mut CallState<'_>,
    signature: &str,
    delivery: Delivery<'_, '_>,
    outlines: &[Outline],
    concat: Option<isize>,
    outputs: Option<&mut [TensorMut<'_>]>,
) -> Result<Vec<Nested<Tensor<'static>>>> {
    let Some(dim) = concat else {
        return deliver_each(call, delivery, &outlines.iter().map(Some).collect::<Vec<_>>(), outputs);
    };

    let nowhere = Region::run(Place::Output(0), 0..0);
    let mut receives: Vec<_> = outlines.iter().map(|outline| vec![nowhere; outline.descriptors().count()]).collect();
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
    let joined = joined.map_err(|found| clash(call, signature, &found))?;
    packing.fill(call, vec![joined], |call, outputs| deliver(call, delivery, &receives, outputs))
}

/// Fails if the shapes were given, and `rank`'s is wrong.
fn meets(call: &CallState<'_>, expectation: &Expectation<'_>, rank: usize, outline: &Outline) -> Result<(), String> {
    match expectation.of(rank).filter(|&given| expectation.strict && outline.as_tensor() != Some(given)) {
        Some(given) => {
            Err(format!("it expects {given} of {}, which has {outline}", call.team().members()[rank].name()))
        }
        None => Ok(()),
    }
}
