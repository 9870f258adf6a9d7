"""The pieces of one optimizer's state that this worker keeps."""

import weakref
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

import torch

from reknit import _native
from reknit._arrays.dtensors import local
from reknit._errors import UsageError
from reknit._shards.cuts import Cut, cut, working_dtype
from reknit._shards.refusals import check_parameters, refuse
from reknit._state.sharded import COUNTERS, Saved, pack_piece, unpack_piece, warn_of_dropped_masters
from reknit._state.stand_ins import StandIns


class Pieces:
    """The optimizer sees each piece as a parameter of its own, which is the key of its state.

    That key is the piece's master weights if it has any, and otherwise the parameter or a view of it.
    """

    def __init__(self, optimizer: Any, copies: int, master_dtype: torch.dtype | None) -> None:
        self._owner = weakref.ref(optimizer)
        self._master_dtype, self._kind = master_dtype, type(optimizer)
        detail = "" if master_dtype is None else f" with {master_dtype} master weights"
        self.native = _native.Shards(weakref.proxy(self), copies, detail)
        #: The optimizer's name in the job's state.
        self.name = "optimizer"
        #: The optimizer's parameters, and the same with this rank's shard in place of each DTensor.
        self.originals: list[torch.Tensor] = []
        self.parameters: list[torch.Tensor] = []
        self.stand_ins = StandIns()
        self.cuts: list[Cut] = []
        #: The parameters that have ever been trainable. The others have no state, and so weigh nothing.
        self.trained: set[int] = set()
        self._keys: dict[int, torch.Tensor] = {}
        #: Of the parameters, and of the keys.
        self._ids: set[int] = set()
        self._key_ids: set[int] = set()
        self._forms: list[list[tuple[int, torch.dtype]]] = []
        self._weighed: set[int] | None = None

    @property
    def _optimizer(self) -> Any:
        return self._owner()

    def refresh(self, may_shrink: bool = False) -> None:
        """Follows the optimizer's groups, to which the program may have added some."""
        groups = self._optimizer.param_groups
        forms = [[(id(one), one.dtype) for one in group["params"]] for group in groups]
        if forms != self._forms:
            changed = forms[: len(self._forms)] != self._forms and not may_shrink
            if changed and (self._keys or self.native.is_spread()):
                refuse(self._optimizer, "its parameters or their dtypes have changed, and only groups may be added")
            self.originals = [one for group in groups for one in group["params"]]
            check_parameters(self._optimizer, self._kind, self.originals)
            self.parameters, self._forms, self._weighed = self.stand_ins.follow(self.originals), forms, None
            shards = iter(self.parameters)
            self.cuts = cut([list(islice(shards, len(group))) for group in forms], self._kind, self._master_dtype)
            self._ids = set(map(id, self.originals))
        elif self.stand_ins.originals:
            self.stand_ins.follow(self.originals)
        self.trained.update(number for number, one in enumerate(self.parameters) if one.requires_grad)
        if self.trained != self._weighed:
            self._weighed = set(self.trained)
            self.native.set_pieces([self._describe(one) for one in self.cuts])

    def _describe(self, one: Cut) -> tuple[int, int, int, int]:
        parameter = self.parameters[one.parameter]
        size = (one.stop - one.start) * self._dtype(parameter).itemsize if one.parameter in self.trained else 0
        return one.parameter, one.start * parameter.itemsize, one.stop * parameter.itemsize, size

    def _dtype(self, parameter: torch.Tensor) -> torch.dtype:
        return working_dtype(parameter, self._master_dtype)

    def lacks_state_of(self, parameter: object) -> bool:
        """Whether this is one of the optimizer's parameters, and is not the key of a piece that is kept here."""
        return id(parameter) in self._ids and id(parameter) not in self._key_ids

    def any_master(self, dtype: torch.dtype) -> bool:
        """Whether any parameter of this dtype has master weights."""
        return self._master_dtype is not None and any(one.dtype == dtype for one in self.parameters)

    def has_master(self, piece: int) -> bool:
        parameter = self.parameters[self.cuts[piece].parameter]
        return self._dtype(parameter) != parameter.dtype

    def weights(self, piece: int) -> torch.Tensor:
        """The piece's part of its parameter."""
        one = self.cuts[piece]
        parameter = self.parameters[one.parameter]
        if not one.is_whole and not parameter.is_contiguous():
            refuse(self._optimizer, f"its parameter {one.parameter} has got another memory format since reknit.shard")
        return parameter if one.is_whole else one.of(parameter.detach())

    def key(self, piece: int) -> torch.Tensor:
        """The tensor that the optimizer updates for this piece, as the parameter stands now."""
        one, key = self.cuts[piece], self._keys.get(piece)
        parameter = self.parameters[one.parameter]
        if key is not None and key.data_ptr() == parameter.data_ptr() + one.start * parameter.itemsize:
            return key
        weights = self.weights(piece)
        if key is None:
            key = self._keys[piece] = weights.detach().to(self._dtype(weights)) if self.has_master(piece) else weights
            self._key_ids.add(id(key))
        elif self.has_master(piece):
            # The program may have written the parameter since the last step.
            torch.where(key.to(weights.dtype) == weights, key, weights.detach(), out=key)
        else:
            key.data = weights
        if self.has_master(piece):
            # An optimizer may read attributes that the program has put on a parameter.
            vars(key).update(vars(parameter))
        return key

    def _saved(self, piece: int) -> Saved | None:
        if (key := self._keys.get(piece)) is None:
            return None
        state, master = self._optimizer.state.get(key), key if self.has_master(piece) else None
        return Saved(dict(state or {}), master, key.dtype) if state or master is not None else None

    def _put(self, piece: int, saved: Saved, place: Callable[[str, torch.Tensor], torch.Tensor]) -> None:
        """Gives the piece a copy of `saved`. `place` copies the tensors that have no element for each weight."""
        key = self.key(piece)

        def own(name: str, value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(own(name, item) for item in value)
            if type(value) is dict:
                return {inner: own(inner, item) for inner, item in value.items()}
            if not isinstance(value, torch.Tensor):
                return value
            if name in COUNTERS or value.shape != key.shape or value.layout is not torch.strided:
                return place(name, value)
            # A fused kernel pairs elements by their places in memory.
            return torch.empty_like(key, dtype=key.dtype if value.dtype == saved.dtype else value.dtype).copy_(value)

        if saved.state:
            self._optimizer.state[key] = own("", saved.state)
        if saved.master is not None and self.has_master(piece):
            key.copy_(saved.master)
        elif saved.master is not None:
            warn_of_dropped_masters(self.name)

    # What the native module calls.

    def save(self, piece: int, with_weights: bool) -> list[tuple[str, Any]]:
        number, saved = self.cuts[piece].parameter, self._saved(piece)
        arrays = [] if saved is None else pack_piece(self.name, number, self.parameters[number].shape, saved)
        return [*arrays, ("weights", self.weights(piece).detach())] if with_weights else arrays

    def load(self, piece: int, arrays: dict[str, Any]) -> None:
        number = self.cuts[piece].parameter
        self._put(
            piece, unpack_piece(self.name, number, arrays, self.parameters[number].device), lambda _, x: x.clone()
        )

    def retain(self, pieces: Iterable[int]) -> None:
        for piece in self._keys.keys() - pieces:
            self._optimizer.state.pop(key := self._keys.pop(piece), None)
            self._key_ids.discard(id(key))

    # The state of whole parameters, as torch's state dicts have it.

    def cut_up(self, states: dict[int, dict[str, Any]], masters: dict[int, torch.Tensor]) -> None:
        """Replaces this worker's pieces with their parts of the state of each parameter, by its number."""
        self.retain([])
        for piece in self.native.kept():
            one = self.cuts[piece]
            if (state := states.get(one.parameter)) or one.parameter in masters:
                own = {name: local(x) for name, x in (state or {}).items()}
                self._put_part(piece, own, local(masters.get(one.parameter)))

    def _put_part(self, piece: int, state: dict[str, Any], master: torch.Tensor | None) -> None:
        one = self.cuts[piece]
        parameter, group = self.parameters[one.parameter], self._optimizer.param_groups[one.group]
        alike = {name: x for name, x in state.items() if isinstance(x, torch.Tensor) and x.shape == parameter.shape}
        floats = (x.dtype for name, x in alike.items() if x.is_floating_point() and name not in COUNTERS)

        def place(name: str, x: torch.Tensor) -> torch.Tensor:
            stays = name in COUNTERS and not (group.get("capturable") or group.get("fused"))
            return x.to("cpu" if stays else parameter.device, copy=True)

        part = state | {name: one.of(x) for name, x in alike.items()}
        self._put(piece, Saved(part, None if master is None else one.of(master), next(floats, parameter.dtype)), place)

    def kept(self) -> dict[int, Saved | None]:
        """This worker's pieces. One without any state yet is None."""
        self.refresh()
        return {piece: self._saved(piece) for piece in self.native.kept()}

    def joined(self, pieces: dict[int, Saved | None]) -> tuple[dict[int, dict[str, Any]], dict[int, torch.Tensor]]:
        """The state and the master weights of each parameter, by its number."""
        if len(pieces) < len(self.cuts):
            raise UsageError(
                f"this worker keeps only some pieces of the sharded {type(self._optimizer).__name__}, so it has no "
                "state_dict(). Make the optimizer an entry of the job's state, and use job.save() and reknit.load"
            )
        parts: dict[int, list[Saved]] = {}
        for piece, one in enumerate(self.cuts):
            if (saved := pieces[piece]) is not None:
                parts.setdefault(one.parameter, []).append(saved)
        states, masters = {}, {}
        for number, each in parts.items():
            shape = self.parameters[number].shape
            if each[0].state:
                states[number] = {name: _join([one.state[name] for one in each], shape) for name in each[0].state}
            if each[0].master is not None:
                masters[number] = _join([one.master for one in each], shape)
        return states, masters


def _join(values: list[Any], shape: torch.Size) -> Any:
    is_split = len(values) > 1 and isinstance(values[0], torch.Tensor) and values[0].ndim > 0
    return torch.cat(values).view(shape) if is_split else values[0]
