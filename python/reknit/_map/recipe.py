"""`job.map`: a function of each batch, whose results all members get."""

from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

from reknit import _device
from reknit._arrays.kinds import is_tensor
from reknit._arrays.sharing import check_sharing
from reknit._data.loader import Loading
from reknit._data.seeds import kept_streams, seed_all
from reknit._data.sources import Indexed, Streamed
from reknit._errors import UsageError
from reknit._map.sinks import maps
from reknit._map.work import BatchWork, LaneWork
from reknit._round.membership import Membership
from reknit._round.places import Site
from reknit._round.position import position
from reknit._state.state import State

#: A map has no step whose micro-batches could give a stream its lanes.
_LANES = 16


def _on_host(value: Any, depth: int = 0) -> Any:
    if isinstance(value, Mapping) and depth < 40:
        return {key: _on_host(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple) and depth < 40:
        return (list if isinstance(value, list) else tuple)(_on_host(item, depth + 1) for item in value)
    return _device.to_host(value) if is_tensor(value) else value


def run_map(
    membership: Membership,
    site: Site,
    state: State,
    source: Indexed | Streamed,
    fn: Callable[[Any], Any],
    *,
    batch: int,
    loading: Loading,
    seed: int,
    progress: bool,
) -> list[Any] | None:
    if maps.in_batch:
        raise UsageError("maps do not nest; call job.map outside the function of another")
    fingerprint, abreast = state.fingerprint(), state.abreast()
    uses_gpu, buffers = _device.current_gpu() is not None, None
    if state.model(afresh=False) is not None:
        from reknit._state.buffer_warnings import MapBuffers

        buffers = MapBuffers(state.buffer_warnings())

    def compute(data: Any, own_seed: int) -> Any:
        seed_all(own_seed)
        updates = maps.begin_batch()
        model = None if buffers is None else state.model(afresh=False)
        if buffers is not None and model is not None:
            buffers.begin_batch(model)
        try:
            result = fn(data)
            check_sharing(result)
            return _on_host(result) if uses_gpu else result, updates
        finally:
            maps.end_batch()
            if model is not None:
                model.fsdp.reset()
            if buffers is not None:
                buffers.end_batch()

    name = position.name("map", site.name)
    # Which batches this worker has taken must leave no trace in its random streams.
    with kept_streams():
        work: BatchWork | LaneWork
        if isinstance(source, Indexed):
            count, reading, work = source.samples, None, BatchWork(source.loader(loading), compute, seed)
        else:
            count, reading = source.lanes(_LANES), (loading.num_workers, source.may_be_whole, source.required)
            work = LaneWork(source.readers(loading, has_one_epoch=True), compute, seed, count, batch, abreast)
        with closing(work):
            pairs = membership.map((count, batch, progress), reading, abreast, site, (state, fingerprint), work)
    if pairs is None:
        maps.miss(name)
        return None
    maps.deliver(name, (updates for _, updates in pairs), membership.own_world)
    results = [result for result, _ in pairs]
    maps.note_origins(name, results)
    if buffers is not None:
        buffers.warn()
    return results
