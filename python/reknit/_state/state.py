"""The training state: what a worker needs in order to take the next step, and its copy to one that joins."""

import json
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from reknit import _device
from reknit._arrays.dtensors import is_dtensor
from reknit._arrays.kinds import uses_torch
from reknit._errors import UsageError
from reknit._replica import ALONE, Abreast, Replica
from reknit._state import late_groups, sharded
from reknit._state.carried_gradients import CarriedGradients
from reknit._state.description import name_of, pack, unpack
from reknit._state.first_weights import load_weights
from reknit._state.fsdp import class_name
from reknit._state.kinds import is_live, is_loadable, items_of, kind_of
from reknit._state.layouts import Meshes, layout_of, summary_of
from reknit._state.loans import Loans, checksums
from reknit._state.plain import Writer, check_size, read
from reknit._state.resharding import Resharding, Stored, Target
from reknit._state.settings import Settings

if TYPE_CHECKING:
    from reknit._state.buffer_warnings import BufferWarnings
    from reknit._state.model import Model

#: Where a part is in the state: for each level, its key and whether that level is a list.
_Keys = tuple[tuple[Any, bool], ...]


class _Entry:
    """A plain value in a dict or a list that also holds a model or the like.

    Fingerprints, and so checkpoints, depend on the name of this class.
    """

    def __init__(self, container: Any, key: Any) -> None:
        self._container, self._key = container, key

    def state_dict(self) -> Any:
        return self._container[self._key]

    def load_state_dict(self, saved: Any) -> None:
        self._container[self._key] = saved


def _write(writer: Writer, path: str, part: Any) -> Any:
    kind = kind_of(part)
    return writer.write(kind.save(part), path + kind.suffix)


def sample_of(saved: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Enough of the saved arrays, on the host, to tell one founder's state from another's."""
    return [(name, _device.to_host(x.detach().flatten()[:4096]) if _device.is_on_gpu(x) else x) for name, x in saved]


class _Encodable(Protocol):
    def encode(self) -> bytes: ...


class State:
    def __init__(
        self,
        entries: Mapping[str, Any] | None,
        on_restore: Callable[[], object] | None = None,
        replica: Replica = ALONE,
    ) -> None:
        if entries is not None and not isinstance(entries, Mapping):
            raise UsageError('state must be a dict, such as {"model": model, "optimizer": optimizer}')
        self._entries = {} if entries is None else entries
        self._replica = replica
        self._model: Model | None = None
        self.gradients = CarriedGradients()
        #: The numbers of the buffers that steps have changed.
        self.changing_buffers: set[int] = set()
        self.loans = Loans()
        #: What a worker that prepares to join is told of the loop, if it can warm up.
        self.cue: _Encodable | None = None
        self._buffer_warnings: BufferWarnings | None = None
        for path, value in self._parts():
            if not is_loadable(value):
                raise UsageError(
                    f"{path} is a {type(value).__name__}, which cannot be sent to a worker that joins and loaded in "
                    "place there. Put it in a dict or a tensor, or give it state_dict and load_state_dict"
                )
        self._settings, self._on_restore = Settings(self._parts()), on_restore
        self._first_groups = {id(one): len(one.param_groups) for _, one in self._optimizers()}

    def _optimizers(self) -> Iterator[tuple[str, Any]]:
        torch = sys.modules.get("torch")
        return ((path, one) for path, one in self._parts() if torch and isinstance(one, torch.optim.Optimizer))

    def shards(self) -> dict[str, Any]:
        """The native handle of each part that is sharded, by name."""
        if not sharded.is_in_use():
            return {}
        parts = {id(one): (name_of(path), one) for path, one in self._parts() if isinstance(one, sharded.ShardedState)}
        return {name: one._enter_state(name) for name, one in parts.values()}

    @property
    def replica(self) -> Replica:
        return self._replica

    @property
    def is_empty(self) -> bool:
        return not self._entries

    def has_entry(self, part: object) -> bool:
        return any(one is part for _, one in self._parts())

    def init_from(self, path: str, own_checkpoints: str | None) -> None:
        load_weights(path, self._parts(), own_checkpoints, self._target())

    def _parts(self) -> Iterator[tuple[str, Any]]:
        return ((path, value) for path, value, _ in self._keyed_parts())

    def _keyed_parts(self) -> Iterator[tuple[str, Any, _Keys]]:
        """The entries by path, in an order that all workers share. A list of models counts as its items."""
        pending: list[tuple[str, Any, _Keys]] = [
            (f"state[{key!r}]", value, ((key, False),)) for key, value in self._entries.items() if value is not None
        ]
        for path, value, _ in pending:
            check_size(value, path)
        while pending:
            pending.sort(key=lambda part: part[0], reverse=True)
            path, value, keys = pending.pop()
            if not kind_of(value).is_live and is_live(value) and items_of(value):
                for key, item in items_of(value):
                    part = _Entry(value, key) if not is_loadable(item) and isinstance(value, dict | list) else item
                    pending.append((f"{path}[{key!r}]", part, (*keys, (key, not isinstance(value, Mapping)))))
            else:
                yield path, value, keys

    def model(self, afresh: bool = True) -> "Model | None":
        """The parameters and buffers, if torch is in use. Unless `afresh`, the entries are taken to be the same.

        This frees what FSDP has left gathered. After a forward pass, all ranks of a replica must call it or none.
        """
        if not self._entries or not uses_torch():
            return None
        if self._model is not None:
            self._model.fsdp.reshard()
        if afresh or self._model is None or not self._model.is_current():
            from reknit._state.model import Model

            self._model = Model((name_of(path), value) for path, value in self._parts())
        return self._model

    def abreast(self) -> Abreast:
        """The ranks of this worker's replica that FSDP spans."""
        model = self.model(afresh=False)
        if model is not None and model.has_dtensors:
            torch_ranks = sys.modules["torch.distributed"].get_world_size()
            spans = max(one.device_mesh.size() for one in filter(is_dtensor, model.sharded()))
            if spans > 1 and torch_ranks != self._replica.size:
                raise UsageError(
                    f"the state has DTensors on {spans} of torch's {torch_ranks} ranks, and this worker's replica has "
                    f"{self._replica.size}. Start the workers with --replica-size, and give init_process_group no rank "
                    "or world size"
                )
        ranks = None if model is None else model.fsdp.data_ranks()
        ranks = ranks if ranks is not None and len(ranks) > 1 else (self._replica.rank,)
        return Abreast(ranks, ranks.index(self._replica.rank))

    def layout(self) -> str | None:
        """What workers compare in order to know that they have sharded the model alike."""
        if (model := self.model(afresh=False)) is None or not model.has_dtensors:
            return None
        each = [summary_of(one) if is_dtensor(one) else "" for one in model.sharded()]
        return f"FSDP over {self.abreast().width} of {self._replica.size} ranks ({zlib.crc32(repr(each).encode()):08x})"

    def buffer_warnings(self) -> "BufferWarnings":
        """The warnings about this state's buffers, each of which is given once. This imports torch."""
        if self._buffer_warnings is None:
            from reknit._state.buffer_warnings import BufferWarnings

            self._buffer_warnings = BufferWarnings()
        return self._buffer_warnings

    def fingerprint(self) -> str:
        """What workers compare in order to know that they train the same model."""
        layout = [f"{path} {class_name(value)}" for path, value in self._parts()]
        model = self.model()
        parameters = [] if model is None else model.parameters
        layout += [f"{list(parameter.shape)} {parameter.dtype} {parameter.device.type}" for parameter in parameters]
        names = "+".join(sorted(map(str, self._entries))) or "no state"
        count, digest = sum(parameter.numel() for parameter in parameters), zlib.crc32("\n".join(layout).encode())
        return f"{names} with {count} parameters in {len(parameters)} tensors (layout {digest:08x})"

    def check(self) -> None:
        """Fails now if a worker that joins later could not be given the state."""
        self.save()

    def save(self) -> list[tuple[str, Any]]:
        """The state's arrays and their description, each with a name such as `model.0.weight`."""
        description, arrays, _ = self._describe()
        return pack(description, arrays)

    def _describe(self) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        """The description, the arrays by name, and the DTensors of which some of those are shards."""
        writer, described, places = Writer(), {}, {}
        model = self.model()
        for path, value, keys in self._keyed_parts():
            places[path] = [(key if isinstance(key, int) else str(key), in_list) for key, in_list in keys]
            described[path] = _write(writer, path, value)
        extras = writer.write(None if model is None else model.extras(), "the model")
        gradients = writer.write(None if model is None else self.gradients.save(model), "the gradients")
        arrays: dict[str, Any] = {}
        for number, (path, array) in enumerate(writer.arrays):
            name = name_of(path)
            arrays[f"{name}#{number}" if name in arrays or name.startswith("__") else name] = array
        description = {"parts": described, "places": places, "extras": extras, "names": list(arrays)}
        description |= {"settings": self._settings.of_job}
        description |= {} if gradients is None else {"gradients": gradients}
        if model is not None:
            groups = {
                path: late_groups.describe(one, model) for path, one in self._optimizers() if one.param_groups[1:]
            }
            description |= {"groups": groups}
        dtensors = {name: writer.dtensors[at] for at, name in enumerate(arrays) if at in writer.dtensors}
        description |= {"layouts": {name: layout_of(x) for name, x in dtensors.items()}} if dtensors else {}
        return description, arrays, dtensors

    def _target(self) -> Target:
        if (model := self.model()) is None or not model.has_dtensors:
            return Target(self._replica.rank, self._replica.size)
        _, arrays, dtensors = self._describe()
        parameters = {
            name_of(path): [x for group in one.param_groups for x in group["params"]]
            for path, one in self._optimizers()
        }
        return Target(*self._replica[1:], list(arrays), dtensors, parameters | {"the gradients": model.parameters})

    def restored(self) -> None:
        """All members have been given a checkpoint's state."""
        self._settings.restore(self._parts, self._on_restore)

    def lend(self, saved: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
        return self.loans.lend(saved, self.model(afresh=False), self.changing_buffers)

    def guarded(self) -> set[str]:
        return self.loans.guarded

    def lend_on_gpu(self, saved: list[tuple[str, Any]], names: set[str]) -> dict[str, int]:
        named = [(name, x) for name, x in saved if name in names]
        return self.loans.lend_on_gpu(named, self.model(afresh=False), self.changing_buffers)

    def checksums(self, received: dict[str, Any]) -> dict[str, int]:
        return checksums(received)

    def homes(self) -> list[tuple[str, Any]]:
        # Saving has just looked at the model afresh.
        saved = self.save() if uses_torch() else []
        if (model := self.model(afresh=False)) is None:
            return self.loans.homes([], [], [])
        torch, others = sys.modules["torch"], Writer()
        replaced = [*model.parameters, *(table[key] for table, key in model.slots)]
        for path, value in self._parts():
            if isinstance(value, torch.optim.Optimizer):
                replaced += [x for state in value.state.values() for _, x in items_of(state)]
            elif not isinstance(value, torch.nn.Module | torch.Tensor):
                _write(others, path, value)
        return self.loans.homes(saved, replaced, (x for _, x in others.arrays))

    def encoded_cue(self) -> bytes:
        return b"" if self.cue is None else self.cue.encode()

    def load(self, received: dict[str, Any], is_rough: bool = False) -> None:
        """A state that `is_rough` is only for a warm-up: its tensors are from different steps."""
        received = self.loans.received(received, is_rough)
        (description, arrays), target = unpack(received), self._target()
        if layouts := description.get("layouts"):
            meshes, named = Meshes(target.dtensors.values()), zip(description["names"], arrays, strict=True)
            arrays = [meshes.shard(name, x, layouts[name]) if name in layouts else x for name, x in named]
        pieces = sharded.pieces_in(received)

        def as_dtensors(name: str, number: int) -> sharded.Saved | None:
            """Pieces are cut from this rank's shards. An optimizer that is not sharded takes them as DTensors."""
            saved, parameter = pieces(name, number), target.parameter(name, number)
            return None if saved is None else saved._replace(state=sharded.like(saved.state, parameter))

        self._load(description, arrays, as_dtensors, keeps_pieces=True)

    def load_stored(self, stored: Stored) -> bool:
        """Loads a checkpoint whose tensors lie otherwise on the ranks of a replica. False if they do not."""
        target = self._target()
        if stored.ranks == 1 and not target.dtensors:
            return False
        if not (resharding := Resharding(stored, target)).is_needed():
            return False
        self._load(resharding.description, resharding.arrays(), resharding.piece, keeps_pieces=False)
        return True

    def _load(self, description: dict[str, Any], arrays: list[Any], pieces: sharded.Pieces, keeps_pieces: bool) -> None:
        """If it `keeps_pieces`, a sharded optimizer gets its pieces from the native module afterwards."""
        described, extras = description["parts"], description["extras"]
        if odd := set(described).symmetric_difference(path for path, _ in self._parts()):
            raise UsageError(f"{', '.join(sorted(odd))} must be in both this worker's state and the job's")
        parts = [(path, value, read(described[path], arrays)) for path, value in self._parts()]
        for path, value, saved in parts:
            is_sharded = isinstance(value, sharded.ShardedState)
            needs_joining = sharded.is_marked(saved) and not (is_sharded and keeps_pieces)
            if needs_joining and (masters := sharded.join_pieces(name_of(path), saved, pieces)):
                if is_sharded:
                    saved[sharded.MASTERS] = masters
                else:
                    sharded.warn_of_dropped_masters(name_of(path))
        if "groups" in description and (model := self.model()) is not None:
            for path, one in self._optimizers():
                first_count = self._first_groups.get(id(one), len(one.param_groups))
                late_groups.fit(one, description["groups"].get(path, []), first_count, model)
        model, extras = self.model(), read(extras, arrays)
        if model is not None and extras is not None:
            from reknit._state.fitting import fit_buffers

            fit_buffers(model, [(value, saved) for _, value, saved in parts], extras)
        for path, value, saved in parts:
            kind_of(value).load(value, saved, path, '["inner", ' in json.dumps(described[path]))
        self._settings.adopt(description.get("settings"), self._parts())
        if (model := self.model()) is not None and extras is not None:
            from reknit._state.fitting import fit_moments

            model.load_extras(extras)
            self.gradients.load(model, read(description.get("gradients"), arrays))
            for _, value, _ in parts:
                fit_moments(value)
        # The pieces follow the parameters as they are now.
        self.shards()
