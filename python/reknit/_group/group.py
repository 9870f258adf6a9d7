"""Groups and their collectives."""

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, ClassVar, TypeVar, cast

import numpy as np

from reknit import _native
from reknit._arrays.exchange import Output, assign, tensors
from reknit._arrays.kinds import is_array, is_tensor, uses_torch
from reknit._arrays.sharing import CONTAINERS, check_sharing
from reknit._errors import MismatchError, Unusable, UsageError
from reknit._native import Call, Operation
from reknit._profiling import span

#: Makes a collective's return value from its results and its contributors.
_Finish = Callable[[list[Any], list[str]], Any]
_Prepared = tuple[Call, _Finish]
#: Takes a plain copy of a group, the name of a method, and its arguments.
_StandIn = Callable[["Group", str, tuple[Any, ...], dict[str, Any]], Any]
_Method = TypeVar("_Method", bound=Callable[..., Any])


class Gathered(list[Any]):
    """What each member gave, in rank order."""

    #: The contributors' names, in the same order.
    members: list[str]

    def __init__(self, values: Sequence[Any], members: list[str]) -> None:
        super().__init__(values)
        self.members = members


class Handle:
    """A collective that runs in the background. Leave its arguments alone until `wait` has returned."""

    def __init__(self, native: _native.Handle | None, finish: _Finish | None, value: Any = None) -> None:
        """Without a native handle, it is of a call that has ended with `value`."""
        self._native, self._finish, self._value = native, finish, value
        self._error: Exception | None = None

    def is_completed(self) -> bool:
        """Whether `wait` would return at once."""
        return self._native is None or self._native.is_done()

    def wait(self) -> Any:
        """Returns what the blocking call would have, or raises what it would have."""
        if self._finish is not None and self._native is not None:
            finish, self._finish = self._finish, None
            try:
                with span("wait"):
                    reply = self._native.wait()
                self._value = None if reply is None else finish(*reply)
            except Exception as error:
                self._error = error
        if self._error is not None:
            raise self._error
        return self._value


def _first(results: list[Any], _: list[str]) -> Any:
    return results[0] if results else None


def _one(operation: Operation, inputs: Sequence[Any], out: Any, finish: _Finish = _first) -> _Prepared:
    """A call with one result."""
    if out is None:
        return Call(operation, inputs), finish
    output = Output(out)
    return Call(operation, inputs, [output.target]), lambda *_: output.finish()


def _each(operation: Operation, inputs: Sequence[Any], out: Any, size: int) -> _Prepared:
    """A call with a result from each rank."""
    if out is None:
        return Call(operation, inputs), Gathered
    if is_array(out) and (out.ndim == 0 or len(out) != size):
        raise ValueError(f"an output tensor needs one row for each of the {size} members; or use concat=")
    outputs = [Output(out[rank, ...] if is_array(out) else out[rank]) for rank in range(len(out))]

    def finish(_: list[Any], members: list[str]) -> Any:
        written = [output.finish() for output in outputs]
        return out if is_array(out) else Gathered(written, members)

    return Call(operation, inputs, [output.target for output in outputs]), finish


def _dense(x: Any) -> Any:
    return tensors().dense(x) if is_tensor(x) else x


def _is_number(x: object) -> bool:
    return isinstance(x, bool | int | float | complex) and not isinstance(x, np.generic)


def _reduction(operation: Operation, x: Any, given: Any, out: Any) -> _Prepared:
    """A reduction of `x`, which is `given` as it can be sent. The result is the kind of thing that was given."""
    if _is_number(x):
        return _one(operation, [np.asarray(x)], out, lambda results, _: results[0].item() if results else None)
    if is_tensor(given) and (x is not given or tensors().is_sparse(given)):
        if out is not None:
            return _one(operation, [_dense(x)], out)
        return Call(operation, [x]), lambda results, _: tensors().in_layout_of(given, results[0]) if results else None
    return _one(operation, [x], out)


def parts_of(x: Any, size: int) -> list[Any]:
    """One part for each rank: a list's items, or a tensor split on dimension 0."""
    if isinstance(x, list | tuple):
        return list(x)
    if not is_array(x) or x.ndim == 0:
        raise TypeError("expected a list with one item for each rank, or a tensor to split on dimension 0")
    return list(_dense(x).tensor_split(size) if is_tensor(x) else np.array_split(x, size))


def joinable(x: Any, depth: int = 0) -> Any:
    """`x` with numbers and sparse tensors made plain arrays."""
    if isinstance(x, Mapping) and depth < 40:
        return {key: joinable(value, depth + 1) for key, value in x.items()}
    if isinstance(x, list | tuple) and depth < 40:
        return (list if isinstance(x, list) else tuple)(joinable(item, depth + 1) for item in x)
    return np.asarray(x) if _is_number(x) else _dense(x)


def needs_gradient(x: Any, depth: int = 0) -> bool:
    if is_tensor(x):
        return bool(x.requires_grad)
    if not isinstance(x, CONTAINERS) or depth >= 40:
        return False
    return any(needs_gradient(item, depth + 1) for item in (x.values() if isinstance(x, Mapping) else x))


class _Calls:
    """What this process's groups have done."""

    count = 0
    #: The verbs that have warned of a tensor that needs a gradient.
    warned: ClassVar[set[str]] = set()
    #: During a pass in lockstep: what is called in place of a method of the program's groups.
    in_pass: ClassVar[_StandIn | None] = None


def set_pass(stand_in: _StandIn | None) -> None:
    _Calls.in_pass = stand_in


def _follows_passes(method: _Method) -> _Method:
    """Leaves a method of the program's groups to their stand-ins, during a pass in lockstep."""

    name = method.__name__

    @wraps(method)
    def call(self: "Group", *arguments: Any, **keywords: Any) -> Any:
        if _Calls.in_pass is None or self._plain is None:
            return method(self, *arguments, **keywords)
        return _Calls.in_pass(self._plain, name, arguments, keywords)

    return cast(_Method, call)


def calls_made() -> int:
    return _Calls.count


def _check_input(verb: str, x: Any) -> None:
    if isinstance(x, CONTAINERS):
        check_sharing(x)
    if verb not in _Calls.warned and uses_torch() and needs_gradient(x) and sys.modules["torch"].is_grad_enabled():
        _Calls.warned.add(verb)
        warnings.warn(
            f"{verb}() was given a tensor that needs a gradient, and its result is cut from the graph: backward() "
            "will not reach that tensor through it. Pass x.detach() if that is what you mean. Collectives are "
            "differentiable in the micro-batches of job.steps(..., lockstep=True)",
            stacklevel=5,
        )


class Group:
    """Workers that run collectives together. Get one from `job.world` or `job.group`.

    Collectives take torch tensors and NumPy arrays, and return the kind that they were given. They leave their input
    unchanged and return a new result, unless given `out=`. With `async_op=True` they return a `Handle`. On a non-member
    they return None at once.

    Inside a step, a lost member makes a collective raise `StepAborted`. Outside, it is tried again among the survivors,
    and `members` then names those.
    """

    def __init__(self, native: _native.Group, is_the_programs: bool = False) -> None:
        self._native, self._plain = native, Group(native) if is_the_programs else None

    def __repr__(self) -> str:
        return f"<reknit.Group {self.name!r} of {self.members}>"

    @property
    def name(self) -> str:
        return self._native.name()

    @property
    @_follows_passes
    def rank(self) -> int | None:
        """This worker's position among the members, or None on a non-member. It holds until the next step or retry."""
        return self._native.rank()

    @property
    @_follows_passes
    def size(self) -> int:
        return self._native.size()

    @property
    @_follows_passes
    def members(self) -> list[str]:
        """The members' names, in rank order."""
        return self._native.members()

    @property
    def is_member(self) -> bool:
        return self._native.rank() is not None

    def _run(self, verb: str, async_op: bool, prepare: Callable[[_native.Group], _Prepared], x: Any = None) -> Any:
        """`x` is the input that this member gives."""
        bound = self._native.bind(verb)
        if bound is None:
            return None
        _Calls.count += 1
        try:
            _check_input(verb, x)
            call, finish = prepare(bound)
        except (TypeError, ValueError, OverflowError) as problem:
            if verb in ("send", "recv"):
                raise UsageError(f"{verb}: {problem}") from problem
            # The others are waiting in this call, and have to learn why it cannot run.
            try:
                return bound.refuse(verb, str(problem))
            except MismatchError as mismatch:
                raise Unusable(str(mismatch)) from None
        with span(verb):
            if async_op:
                return Handle(bound.start(call), finish)
            reply = bound.perform(call)
        return None if reply is None else finish(*reply)

    @_follows_passes
    def barrier(self, *, async_op: bool = False) -> Any:
        """Returns once every member has called it."""
        return self._run("barrier", async_op, lambda _: _one(Operation("barrier"), [], None))

    @_follows_passes
    def all_gather(
        self,
        x: Any,
        shapes: Sequence[Sequence[int]] | None = None,
        name: str | None = None,
        concat: int | None = None,
        *,
        out: Any = None,
        async_op: bool = False,
    ) -> Any:
        """Every member's `x` in rank order, as a `Gathered`.

        `x` is a tensor or an array of any shape, or dicts and lists of them with any keys and lengths. Numbers, strings
        and None may be among them. The shapes are discovered, unless `shapes` gives each rank's or `name` is one that
        was declared. With `concat=DIM` the result is one structure, each tensor joined across the ranks along DIM.
        """

        def prepare(group: _native.Group) -> _Prepared:
            operation = Operation("all_gather", shapes=shapes, name=name, concat=concat)
            if concat is None:
                return _each(operation, [x], out, group.size())
            if out is not None and not (is_array(out) and is_array(x)):
                raise TypeError("with concat=, out= needs one tensor as the input and one as the output")
            return Call(operation, [joinable(x)]), _first if out is None else write

        def write(results: list[Any], _: list[str]) -> Any:
            got, room = (f"{str(one.dtype).removeprefix('torch.')}{list(one.shape)}" for one in (results[0], out))
            if got != room:
                raise UsageError(f"all_gather: the output is {room} and the result is {got}")
            assign(out, results[0])
            return out

        return self._run("all_gather", async_op, prepare, x)

    def declare(self, name: str, x: Any) -> None:
        """Says that this worker will gather something of `x`'s shape and dtype under `name`.

        From the next step on, `all_gather(x, name=name)` needs no exchange of shapes. A shape that changes is declared
        again by the gather itself.
        """
        try:
            check_sharing(x)
            self._native.declare(name, x)
        except (TypeError, ValueError) as problem:
            if self.is_member:
                raise UsageError(f"declare: {problem}") from None

    @_follows_passes
    def all_reduce(self, x: Any, op: str = "sum", *, out: Any = None, async_op: bool = False) -> Any:
        """Every member's `x`, reduced element by element with `op`: sum, prod, min, max or avg. `out` may be `x`."""

        def prepare(_: _native.Group) -> _Prepared:
            return _reduction(Operation("all_reduce", op=op), tensors().summable(x, op) if is_tensor(x) else x, x, out)

        return self._run("all_reduce", async_op, prepare, x)

    @_follows_passes
    def reduce(self, x: Any, dst: int = 0, op: str = "sum", *, out: Any = None, async_op: bool = False) -> Any:
        """`all_reduce` on rank `dst` alone. The others get None."""

        def prepare(group: _native.Group) -> _Prepared:
            return _reduction(Operation("reduce", op=op, rank=dst), _dense(x), x, out if group.rank() == dst else None)

        return self._run("reduce", async_op, prepare, x)

    @_follows_passes
    def reduce_scatter(self, x: Any, op: str = "sum", *, out: Any = None, async_op: bool = False) -> Any:
        """On rank r, the reduction of every member's r-th chunk.

        `x` is a list with one tensor for each rank, or one tensor that is split evenly on dimension 0.
        """

        def prepare(group: _native.Group) -> _Prepared:
            return _one(Operation("reduce_scatter", op=op), [_dense(part) for part in parts_of(x, group.size())], out)

        return self._run("reduce_scatter", async_op, prepare, x)

    @_follows_passes
    def broadcast(self, x: Any, src: int = 0, *, out: Any = None, async_op: bool = False) -> Any:
        """The `x` of rank `src`, which may be anything that `all_gather` takes. The others may pass None."""

        def prepare(group: _native.Group) -> _Prepared:
            inputs = [x if out is None else _dense(x)] if group.rank() == src or is_array(x) else []
            return _one(Operation("broadcast", rank=src), inputs, out)

        return self._run("broadcast", async_op, prepare, x if self.rank == src else None)

    @_follows_passes
    def gather(self, x: Any, dst: int = 0, *, out: Any = None, async_op: bool = False) -> Any:
        """`all_gather` on rank `dst` alone. The others get None."""

        def prepare(group: _native.Group) -> _Prepared:
            operation = Operation("gather", rank=dst)
            return _each(operation, [x], out, group.size()) if group.rank() == dst else _one(operation, [x], None)

        return self._run("gather", async_op, prepare, x)

    @_follows_passes
    def scatter(self, x: Any, src: int = 0, *, out: Any = None, async_op: bool = False) -> Any:
        """On rank r, the r-th part of rank `src`'s `x`: a list, or a tensor to split. The others may pass None."""

        def prepare(group: _native.Group) -> _Prepared:
            return _one(Operation("scatter", rank=src), parts_of(x, group.size()) if group.rank() == src else [], out)

        return self._run("scatter", async_op, prepare, x if self.rank == src else None)

    @_follows_passes
    def all_to_all(self, x: Any, *, out: Any = None, async_op: bool = False) -> Any:
        """On rank r, every member's r-th part, as a `Gathered`. `x` is a list of any shapes, or a tensor to split."""

        def prepare(group: _native.Group) -> _Prepared:
            return _each(Operation("all_to_all"), parts_of(x, group.size()), out, group.size())

        return self._run("all_to_all", async_op, prepare, x)

    @_follows_passes
    def send(self, x: Any, dst: int, *, async_op: bool = False) -> Any:
        """Returns once rank `dst` has received `x`. No other member takes part."""
        return self._run("send", async_op, lambda _: _one(Operation("send", rank=dst), [x], None), x)

    @_follows_passes
    def recv(self, src: int, *, out: Any = None, async_op: bool = False) -> Any:
        """The next thing that rank `src` sends to this member, whatever its shape."""
        return self._run("recv", async_op, lambda _: _one(Operation("recv", rank=src), [], out))


def expected_members(group: Group) -> list[str]:
    """Those that the group will have once this worker, which prepares to join, has been admitted."""
    return group._native.expected_members()


def seats(group: Group) -> list[str]:
    """The members as `NAME@VIEW`, which tells a worker from an earlier one of the same name."""
    return group._native.seats()


def refuse(group: Group, verb: str, problem: str) -> Any:
    """Takes this member's part in a call that it cannot make, which then raises on every member."""

    def prepare(_: _native.Group) -> _Prepared:
        raise TypeError(problem)

    return group._run(verb, False, prepare)
