"""`job.map`: a function of each batch, whose results all members get."""

from collections.abc import Callable, Mapping
from typing import Any

from reknit import _device
from reknit._arrays.kinds import is_tensor
from reknit._arrays.sharing import check_sharing
from reknit._data.seeds import kept_streams, seed_all, seed_of_batch
from reknit._data.sources import Collate, Source
from reknit._errors import UsageError
from reknit._map.sinks import maps
from reknit._round.membership import Membership
from reknit._round.places import Site
from reknit._round.position import position
from reknit._state.state import State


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
    source: Source,
    fn: Callable[[Any], Any],
    *,
    batch: int,
    collate_fn: Collate,
    seed: int,
    progress: bool,
) -> list[Any] | None:
    if maps.in_batch:
        raise UsageError("maps do not nest; call job.map outside the function of another")
    fingerprint, read = state.fingerprint(), source.reader(collate_fn)
    uses_gpu, buffers = _device.current_gpu() is not None, None
    if state.model(afresh=False) is not None:
        from reknit._state.buffer_warnings import MapBuffers

        buffers = MapBuffers(state.buffer_warnings())

    def work(start: int, end: int) -> Any:
        own_seed = seed_of_batch(seed, start)
        data = read((list(range(start, end)), own_seed))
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
        pairs = membership.map((source.samples, batch, progress), state.abreast(), site, (state, fingerprint), work)
    if pairs is None:
        maps.miss(name)
        return None
    maps.deliver(name, (updates for _, updates in pairs), membership.world)
    results = [result for result, _ in pairs]
    maps.note_origins(name, results)
    if buffers is not None:
        buffers.warn()
    return results
