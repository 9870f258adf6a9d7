"""A `ProcessGroup` over Reknit's collectives."""

import atexit
import functools
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from reknit import _device
from reknit._arrays import torch_tensors
from reknit._arrays.exchange import Output
from reknit._errors import UsageError
from reknit._native import Call, Operation
from reknit.torch._rendezvous import connect
from reknit.torch._work import Lane, Work

_Task = Callable[[], Any]

_Base: Any = dist.ProcessGroup
_Op: Any = dist.ReduceOp
_OPS = {_Op.SUM: "sum", _Op.PRODUCT: "prod", _Op.MIN: "min", _Op.MAX: "max", _Op.AVG: "avg", _Op.PREMUL_SUM: "sum"}
_BITWISE = {_Op.BAND: torch.bitwise_and, _Op.BOR: torch.bitwise_or, _Op.BXOR: torch.bitwise_xor}
_groups: "weakref.WeakSet[ProcessGroup]" = weakref.WeakSet()
_operation = functools.lru_cache(1024)(Operation)
_ALL_REDUCE, _REDUCE_SCATTER = (
    {kind: Operation(verb, op=op) for kind, op in _OPS.items() if kind != _Op.PREMUL_SUM}
    for verb in ("all_reduce", "reduce_scatter")
)


def create(options: Any, _: object) -> "ProcessGroup":
    return ProcessGroup(options)


@atexit.register
def _finish_collectives() -> None:
    """Finishes the calls that were not waited for, since peers may still need this rank's part of them."""
    for group in list(_groups):
        group._flush()


def _blocks(opts: Any) -> bool:
    return not getattr(opts, "asyncOp", True)


def _kind(opts: Any) -> Any:
    return _Op.SUM if opts is None else opts.reduceOp.op


def _term(x: Tensor, opts: Any) -> Tensor:
    return x.detach() * opts.reduceOp.__getstate__()[1] if _kind(opts) == _Op.PREMUL_SUM else x


def _like(x: Tensor, own: Tensor) -> Tensor:
    """An input in the shape of this rank's own output, which torch's backends do not insist on."""
    return x.reshape(own.shape) if x.shape != own.shape and x.numel() == own.numel() else x


def _only(tensors: Sequence[Any]) -> Any:
    if len(tensors) != 1:
        raise ValueError(f"it takes one tensor for each process, not {len(tensors)}")
    return tensors[0]


def _each(tensors: Iterable[Any]) -> Iterator[Tensor]:
    """The tensors in lists of any depth."""
    for x in tensors:
        if isinstance(x, Tensor):
            yield x
        elif isinstance(x, list | tuple):
            yield from _each(x)


def _gpu_of(tensors: Iterable[Tensor]) -> int | None:
    return next((gpu for gpu in map(_device.gpu_of, tensors) if gpu is not None), None)


def _needs_copies(tensors: Iterable[Tensor], opts: Any) -> bool:
    is_scaled = hasattr(opts, "reduceOp") and _kind(opts) == _Op.PREMUL_SUM
    return is_scaled or not all(x.layout is torch.strided and x.is_contiguous() for x in tensors)


# Its methods have the overloads that torch's own code calls, which are fewer than its stubs declare.
class ProcessGroup(_Base):  # type: ignore[misc]
    """Each method prepares its tasks at once, unless that copies a tensor. A lane then runs them in order."""

    supports_coalescing = False
    supports_splitting = False

    def __init__(self, options: Any) -> None:
        try:
            super().__init__(options.store, options.group_rank, options.group_size)
        except TypeError:
            # In torch 2.11, a subclass cannot be given a store.
            super().__init__(options.group_rank, options.group_size)
        self._rank, self._size = options.group_rank, options.group_size
        self._name, self._description, self._process = str(options.group_id), "", os.getpid()
        names = [f"rank {rank}" for rank in options.global_ranks_in_group or range(self._size)]
        self._native = connect(options.store, self._name, self._rank, names, options.timeout)
        self._collectives = Lane()
        self._pairs: defaultdict[tuple[str, int, int], Lane] = defaultdict(Lane)
        #: The GPU of the latest call that had one.
        self._gpu: int | None = None
        _groups.add(self)

    def getBackendName(self) -> str:
        return "reknit"

    name = _get_backend_name = getBackendName

    def _get_backend(self, device: torch.device) -> Any:
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        """Torch asks this before an asynchronous checkpoint, and when it chooses a device for a broadcast."""
        return [torch.device("cpu"), torch.device("cuda")]

    @property
    def group_name(self) -> Any:
        return self._name

    def getGroupName(self) -> str:
        return self._name

    def _set_group_name(self, name: Any) -> None:
        self._name = name

    @property
    def group_desc(self) -> str:
        return self._description

    def getGroupDesc(self) -> str:
        return self._description

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    def set_timeout(self, timeout: timedelta) -> None:
        self._native.set_timeout(timeout)

    def _flush(self) -> None:
        if self._process == os.getpid():
            self._collectives.flush()
            self._native.flush()

    def shutdown(self) -> None:
        self._flush()
        self._native.close()

    def abort(self) -> None:
        self._native.close()

    def _task(
        self, operation: Operation, inputs: Sequence[Any], outputs: Sequence[Tensor] | None, tag: int = 0
    ) -> _Task:
        targets = None if outputs is None else [Output(out) for out in outputs]
        call = Call(operation, inputs, None if targets is None else [output.target for output in targets])

        def task() -> list[Any]:
            results = self._native.perform(call, tag)
            for output in targets or ():
                output.finish()
            return results

        return task

    def _work(self, tasks: Sequence[_Task], result: list[Any], gpu: int | None) -> Work:
        def run() -> list[Any]:
            for task in tasks:
                task()
            return result

        if gpu is not None:
            self._gpu = gpu
        return Work(run, gpu)

    def _submit(
        self, verb: str, opts: Any, inputs: Any, result: list[Any], prepare: Callable[[], Sequence[_Task]]
    ) -> Work:
        def prepared() -> Sequence[_Task]:
            try:
                return prepare()
            except (TypeError, ValueError) as problem:
                # The other ranks are waiting in this call, and have to learn why it cannot run.
                return [functools.partial(self._native.refuse, verb, str(problem))]

        # A copy that was made now would miss what the calls ahead of this one still write.
        tensors = list(_each([result, inputs]))
        tasks = [lambda: [task() for task in prepared()]] if _needs_copies(tensors, opts) else prepared()
        return self._collectives.submit(self._work(tasks, result, _gpu_of(tensors)), _blocks(opts))

    def _parts(self, x: Tensor, sizes: Sequence[int] = ()) -> list[Tensor]:
        """A contiguous tensor's elements in a flat part for each rank: equal ones, or of so many rows each."""
        flat = x.detach().reshape(-1)
        if not sizes and flat.numel() % self._size:
            raise ValueError(f"{flat.numel()} elements cannot be split evenly among {self._size} ranks")
        if sizes and (len(sizes) != self._size or sum(sizes) != len(x)):
            raise ValueError(f"the split sizes {list(sizes)} do not fit {len(x)} rows and {self._size} ranks")
        row = flat.numel() // max(len(x), 1) if sizes else 0
        return list(
            flat.split([size * row for size in sizes]) if sizes else flat.view(self._size, -1 if flat.numel() else 0)
        )

    def _into(self, out: Tensor, prepare: Callable[[Tensor], Sequence[_Task]]) -> list[_Task]:
        """The tasks that `prepare` makes for a contiguous `out`, which may be a stand-in."""
        output = Output(out)
        return [*prepare(output.target), output.finish]

    def _bitwise(self, operation: Operation, inputs: Sequence[Tensor], out: Tensor | None, opts: Any) -> _Task:
        """Reknit has no bitwise reductions, so `operation` brings the terms here."""
        if any(x.is_floating_point() or x.is_complex() for x in inputs):
            raise TypeError("a bitwise reduction needs integers")
        gather = self._task(operation, inputs, None)

        def task() -> None:
            terms = gather()
            if out is not None:
                torch_tensors.assign(out, functools.reduce(_BITWISE[_kind(opts)], terms))

        return task

    def _all_reduce(self, x: Tensor, opts: Any) -> _Task:
        if _kind(opts) in _BITWISE:
            return self._bitwise(_operation("all_gather", shapes=(x.shape,) * self._size), [x], x, opts)
        op = _OPS[_kind(opts)]
        if not torch_tensors.is_sparse(x):
            return self._task(_operation("all_reduce", op=op), [_term(x, opts)], [x])
        reduce = self._task(_operation("all_reduce", op=op), [torch_tensors.summable(_term(x, opts), op)], None)
        return lambda: torch_tensors.assign(x, reduce()[0])

    def _is_quick(self, opts: Any) -> bool:
        """Whether a call blocks, and has nothing ahead of it. With everyday tensors it then needs no `Work`."""
        return _blocks(opts) and self._collectives.is_idle()

    def _in_place(self, operation: Operation | None, tensors: Sequence[Tensor]) -> bool:
        """Makes a blocking call without a `Work` if it can, and says whether it has."""
        if operation is None or len(tensors) != 1 or (x := torch_tensors.plain(tensors[0])) is None:
            return False
        self._native.perform_plain(operation, None, x, (False, False))
        return True

    def _between(self, operation: Operation | None, part: Tensor, whole: Tensor, gathers: bool) -> bool:
        """That fast path for a call from one rank's `part` to the `whole` of all, or back."""
        one, each = torch_tensors.plain(part), torch_tensors.plain(whole)
        if operation is None or one is None or each is None or one[1] != each[1]:
            return False
        size = part.nbytes
        if whole.nbytes != size * self._size or -size < one[0] - each[0] < size * self._size:
            return False
        flat = one[0], one[1], (part.numel(),)
        source, target = (flat, each) if gathers else (each, flat)
        self._native.perform_plain(operation, source, target, (not gathers, gathers))
        return True

    def allreduce(self, tensors: Any, opts: Any = None) -> Work | None:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        if self._is_quick(opts) and self._in_place(_ALL_REDUCE.get(opts.reduceOp.op), tensors):
            return None
        return self._submit("all_reduce", opts, [], tensors, lambda: [self._all_reduce(x, opts) for x in tensors])

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Any, opts: Any = None) -> Work:
        def prepare() -> list[_Task]:
            x, root = _only(tensors), opts.rootRank
            out = x if root == self._rank else None
            if _kind(opts) in _BITWISE:
                return [self._bitwise(_operation("gather", rank=root), [x], out, opts)]
            operation = _operation("reduce", op=_OPS[_kind(opts)], rank=root)
            return [self._task(operation, [torch_tensors.dense(_term(x, opts))], None if out is None else [out])]

        return self._submit("reduce", opts, [], tensors, prepare)

    def broadcast(self, tensors: Any, opts: Any = None) -> Work | None:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        root = opts if isinstance(opts, int) else getattr(opts, "rootRank", 0)
        operation = _operation("broadcast", rank=root)
        if self._is_quick(opts) and self._in_place(operation, tensors):
            return None
        return self._submit("broadcast", opts, [], tensors, lambda: [self._task(operation, [], [x]) for x in tensors])

    def _all_gather(self, outputs: Sequence[Tensor], x: Tensor) -> _Task:
        own = outputs[self._rank] if len(outputs) == self._size else x
        return self._task(_operation("all_gather"), [_like(torch_tensors.dense(x), own)], outputs)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        outputs, inputs = ([outputs], [inputs]) if isinstance(inputs, Tensor) else (outputs, inputs)
        flat = [out for each in outputs for out in each]
        return self._submit("all_gather", opts, inputs, flat, lambda: [self._all_gather(_only(outputs), _only(inputs))])

    def allgather_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        def prepare() -> list[_Task]:
            if any(len(each) != len(inputs) for each in outputs):
                raise ValueError("each rank's outputs must be as many as the inputs")
            return [self._all_gather([each[at] for each in outputs], x) for at, x in enumerate(inputs)]

        return self._submit("all_gather", opts, inputs, [out for each in outputs for out in each], prepare)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        def one(out: Tensor, x: Tensor) -> list[_Task]:
            return self._into(out, lambda target: [self._all_gather(self._parts(target), x)])

        return self._submit(
            "all_gather", opts, inputs, outputs, lambda: [t for ts in map(one, outputs, inputs) for t in ts]
        )

    def all_gather_single(self, output: Any, input: Any, opts: Any = None) -> Work | None:
        if self._is_quick(opts) and self._between(_operation("all_gather"), input, output, True):
            return None
        return self.all_gather_single_coalesced([output], [input], opts)

    def _gather(self, outputs: Sequence[Tensor], x: Tensor, root: int) -> _Task:
        is_root = root == self._rank
        own = outputs[root] if is_root and len(outputs) == self._size else x
        return self._task(_operation("gather", rank=root), [_like(x, own)], outputs if is_root else None)

    def gather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        flat = [out for each in outputs for out in each]
        return self._submit("gather", opts, inputs, flat, lambda: [self._gather(flat, _only(inputs), opts.rootRank)])

    def gather_single(self, output: Any, input: Any, opts: Any = None) -> Work:
        def prepare() -> list[_Task]:
            x, root = input.reshape(-1), opts.rootRank
            if root != self._rank:
                return [self._gather([], x, root)]
            return self._into(output, lambda target: [self._gather(self._parts(target), x, root)])

        return self._submit("gather", opts, input, [output], prepare)

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        operation, parts = _operation("scatter", rank=opts.rootRank), [x for each in inputs for x in each]
        return self._submit("scatter", opts, inputs, outputs, lambda: [self._task(operation, parts, outputs)])

    def _reduce_scatter(self, out: Tensor, chunks: Sequence[Tensor], opts: Any) -> list[_Task]:
        def prepare(target: Tensor) -> list[_Task]:
            flat = [_term(chunk, opts).reshape(-1) for chunk in chunks]
            if _kind(opts) in _BITWISE:
                return [self._bitwise(_operation("all_to_all"), flat, target.view(-1), opts)]
            return [self._task(_operation("reduce_scatter", op=_OPS[_kind(opts)]), flat, [target.view(-1)])]

        return self._into(out, prepare)

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._submit(
            "reduce_scatter", opts, inputs, outputs, lambda: self._reduce_scatter(_only(outputs), _only(inputs), opts)
        )

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        def one(out: Tensor, x: Tensor) -> list[_Task]:
            return self._reduce_scatter(out, self._parts(x), opts)

        return self._submit(
            "reduce_scatter", opts, inputs, outputs, lambda: [t for ts in map(one, outputs, inputs) for t in ts]
        )

    def reduce_scatter_single(self, output: Any, input: Any, opts: Any = None) -> Work | None:
        if self._is_quick(opts) and self._between(_REDUCE_SCATTER.get(opts.reduceOp.op), output, input, False):
            return None
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._submit(
            "all_to_all", opts, inputs, outputs, lambda: [self._task(_operation("all_to_all"), inputs, outputs)]
        )

    def all_to_all_single(self, output: Any, input: Any, output_sizes: Any, input_sizes: Any, opts: Any = None) -> Work:
        def prepare(target: Tensor) -> list[_Task]:
            parts, outputs = self._parts(input, input_sizes), self._parts(target, output_sizes)
            return [self._task(_operation("all_to_all"), parts, outputs)]

        return self._submit("all_to_all", opts, input, [output], lambda: self._into(output, prepare))

    # The names of these before torch 2.14.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = None) -> Work:
        """As with NCCL, it ends when every rank's GPU has done what that rank had given its stream."""
        gpu = next(iter(getattr(opts, "device_ids", ())), self._gpu)
        if gpu is None:
            gpu = _device.busy_gpu()
        tasks = [self._task(_operation("barrier"), [], None)]
        if gpu is not None:
            tasks = [lambda: _device.cuda.current_stream(gpu).synchronize(), self._native.flush, *tasks]
        return self._collectives.submit(self._work(tasks, [], gpu), _blocks(opts))

    def monitored_barrier(self, *_: Any, **__: Any) -> None:
        raise UsageError("monitored_barrier is for Gloo alone; use barrier()")

    def _receiving(self, out: Tensor, source: int, tag: int) -> list[_Task]:
        return self._into(out, lambda target: [self._task(_operation("recv", rank=source), [], [target.view(-1)], tag)])

    def _pass(self, key: tuple[str, int, int], tensors: Any, prepare: Callable[[Tensor], Sequence[_Task]]) -> Work:
        try:
            tasks = prepare(_only(tensors))
        except (TypeError, ValueError) as problem:
            raise UsageError(f"{key[0]}: {problem}") from problem
        work = self._work(tasks, list(tensors), _gpu_of(tensors))
        work.source = key[1]
        return self._pairs[key].submit(work, False)

    def send(self, tensors: Any, destination: int, tag: int = 0) -> Work:
        operation = _operation("send", rank=destination)
        return self._pass(
            ("send", destination, tag), tensors, lambda x: [self._task(operation, [x.reshape(-1)], None, tag)]
        )

    def recv(self, tensors: Any, source: int, tag: int = 0) -> Work:
        return self._pass(("recv", source, tag), tensors, lambda out: self._receiving(out, source, tag))

    def recv_anysource(self, tensors: Any, tag: int = 0) -> Work:
        def run() -> list[Any]:
            work.source = self._native.wait_for_sender(tag)
            return self.recv(tensors, work.source, tag).result()

        work = Work(run, _gpu_of(tensors))
        return self._pairs["recv", -1, tag].submit(work, False)

    recvAnysource = recv_anysource
