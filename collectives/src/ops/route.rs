//! Gather, scatter, all-to-all, and send and receive: ragged items that each go from one rank to one rank.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::checks::{check_outlines, clash};
use super::delivery::{Delivery, came_inline, deliver_each, inline_tensors};
use crate::call_state::CallState;
use crate::nested::{Outline, check_dtypes};
use crate::{Nested, Result, Tensor, TensorMut};

#[derive(Clone, Copy, Debug)]
pub enum Route {
    /// Each rank has one item, for this one.
    Gather(usize),
    /// This rank has an item for each.
    Scatter(usize),
    /// Each rank has an item for each.
    AllToAll,
    /// This rank has one item, for the other of a team of two.
    Send(usize),
}

impl Route {
    fn items(self, rank: usize, size: usize) -> usize {
        match self {
            Route::Gather(_) => 1,
            Route::Scatter(root) => size * usize::from(rank == root),
            Route::AllToAll => size,
            Route::Send(from) => usize::from(rank == from),
        }
    }

    /// The ranks that `to` hears from.
    fn sources(self, to: usize, size: usize) -> Range<usize> {
        match self {
            Route::Gather(root) => 0..size * usize::from(to == root),
            Route::Scatter(root) => root..root + 1,
            Route::AllToAll => 0..size,
            Route::Send(from) => from..from + usize::from(to != from),
        }
    }

    /// Which of each source's items goes to `to`.
    fn item(self, to: usize) -> usize {
        match self {
            Route::Gather(_) | Route::Send(_) => 0,
            Route::Scatter(_) | Route::AllToAll => to,
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Offer {
    items: Vec<Outline>,
    /// What its outputs can take from each of its sources, if it has outputs.
    takes: Option<Vec<Outline>>,
}

pub(crate) fn route(
    call: &mut CallState<'_>,
    route: Route,
    items: &[Nested<Tensor<'_>>],
    outputs: Option<&mut [TensorMut<'_>]>,
) -> Result<Vec<Nested<Tensor<'static>>>> {
    let (rank, size) = (call.team().rank(), call.team().size());
    let signature = match route {
        Route::Gather(root) => format!("gather(to {})", call.host_mut().root_name("gather", root)?),
        Route::Scatter(root) => format!("scatter(from {})", call.host_mut().root_name("scatter", root)?),
        Route::AllToAll => "all_to_all()".into(),
        Route::Send(from) => format!("send(from {})", call.host_mut().root_name("send", from)?),
    };
    let (wanted, sources) = (route.items(rank, size), route.sources(rank, size));
    let (items, outputs) = (if wanted == 0 { &[] } else { items }, outputs.filter(|_| !sources.is_empty()));
    let prepared: Result<(Vec<_>, Vec<_>), String> = match outputs.as_ref().map(|outputs| outputs.len()) {
        _ if items.len() != wanted => Err(format!("it has {} tensors to send, not {wanted}", items.len())),
        Some(count) if count != sources.len() => Err(format!("it has {count} outputs, not {}", sources.len())),
        _ => items.iter().map(Outline::of).collect(),
    };
    let (outlines, items) = match prepared {
        Ok(prepared) => prepared,
        Err(problem) => return Err(call.host_mut().refuse(&signature, &problem)),
    };

    let takes = outputs
        .as_ref()
        .map(|outputs| outputs.iter().map(|out| Outline::tensor(out.descriptor().clone(), out.is_on_gpu())).collect());
    let inline = inline_tensors(call, &items)?;
    let payload: Vec<_> = inline.iter().map(Tensor::packed).collect();
    let settled = call.host_mut().settle(&signature, Ok(Offer { items: outlines, takes }), &payload)?;
    let offers = &settled.details;
    if let Some(faulty) = (0..size).find(|&rank| offers[rank].items.len() != route.items(rank, size)) {
        return Err(call.host().wire().garbled(faulty));
    }
    let sizes = check_outlines(call, &signature, &settled, offers.iter().map(|offer| &offer.items[..]))?;
    let arriving = |to: usize| route.sources(to, size).map(move |from| &offers[from].items[route.item(to)]);
    (0..size).try_for_each(|to| check_dtypes(arriving(to))).map_err(|found| clash(call, &signature, &found))?;
    let fits = |to: usize| {
        let mut pairs = route.sources(to, size).zip(arriving(to)).zip(offers[to].takes.iter().flatten());
        pairs.find(|((_, sent), takes)| sent != takes).map_or(Ok(()), |((from, sent), takes)| {
            Err(format!("its output is {takes}, and {} sends it {sent}", call.team().members()[from].name()))
        })
    };
    call.host().all_usable(&signature, (0..size).map(fits).collect())?;
    let bytes = |from: usize, items: Range<usize>| sizes[from][items].iter().sum::<usize>();
    let need = |to: usize| route.sources(to, size).map(|from| sizes[from][route.item(to)]).sum();
    call.host().check_room(&signature, &settled, need)?;

    let inline = |from: usize| {
        let total = bytes(from, 0..sizes[from].len());
        let Some(payload) = came_inline(call, &offers[from].items, total)
            .then(|| call.host().payload(&settled, from, total))
            .transpose()?
        else {
            return Ok(None);
        };
        let item = route.item(rank);
        Ok(Some(if sources.contains(&from) { &payload[bytes(from, 0..item)..bytes(from, 0..item + 1)] } else { &[] }))
    };
    let delivery = Delivery {
        items: &items,
        sends: (0..size).map(|to| route.sources(to, size).contains(&rank).then(|| route.item(to))).collect(),
        inline: (0..size).map(inline).collect::<Result<_>>()?,
        uses_gpu: offers.iter().flat_map(|offer| &offer.items).any(Outline::uses_gpu),
        same_to_all: false,
    };
    let outline = |from: usize| sources.contains(&from).then(|| &offers[from].items[route.item(rank)]);
    deliver_each(call, delivery, &(0..size).map(outline).collect::<Vec<_>>(), outputs)
}
