"""Saving a model's buffers, finding those that have changed, and putting them back. Importing this imports torch."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, compress, repeat
from operator import attrgetter, is_
from typing import Any

import torch

from reknit._arrays.flat import ALIGNMENT, by_kind, copy_all, offsets
from reknit._arrays.readback import Readback, Reading
from reknit._device import is_on_gpu
from reknit._state.contained import Slot
from reknit._state.model import put

#: A CPU compares buffers from this size on where they are, which saves it a copy.
LARGE_BYTES = 1 << 16
_WORD = torch.int32
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
#: Those that a foreach copy takes on every device.
_DTYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}

form = attrgetter("shape", "dtype", "device")

#: Buffers' values, by the buffers' numbers.
Values = Mapping[int, torch.Tensor | None]


def are_same(a: Values, b: Values) -> bool:
    """Whether they have the same objects under the same numbers, in the same order."""
    return list(a) == list(b) and all(map(is_, a.values(), b.values()))


def is_regular(x: Any) -> bool:
    """Whether `x` is a dense tensor that can be a part of a `Pack`, and be written from one."""
    if type(x) not in _PLAIN_TYPES or x.layout is not torch.strided or x.dtype not in _DTYPES or x.is_nested:
        return False
    return not x.is_meta and (x.is_contiguous() or 0 not in x.stride())


class Pack:
    """Room for copies of tensors of any dtypes on one device, as aligned parts of one tensor of integers."""

    def __init__(self, like: Sequence[torch.Tensor], words: torch.Tensor | None = None) -> None:
        # The padding in front gives the first part a word before it, as the others have.
        self._starts = [ALIGNMENT + start for start in offsets((x.nbytes for x in like), ALIGNMENT)]
        with torch.inference_mode(False):
            self.words = Pack._zeros(like, 1) if words is None else words
            memory = self.words.view(torch.uint8)
            places = zip(self._starts, like, strict=False)
            self.parts = [memory[start : start + x.nbytes].view(x.dtype).view(x.shape) for start, x in places]
        self.groups = by_kind(self.parts)
        self._last_words: torch.Tensor | None = None

    @staticmethod
    def _zeros(like: Sequence[torch.Tensor], rows: int) -> torch.Tensor:
        size = ALIGNMENT + offsets((x.nbytes for x in like), ALIGNMENT)[-1]
        return torch.zeros(rows * size // _WORD.itemsize, dtype=_WORD, device=like[0].device)

    @staticmethod
    def rows(like: Sequence[torch.Tensor], count: int) -> tuple[torch.Tensor, list["Pack"]]:
        """One tensor of integers, and that many packs in it."""
        with torch.inference_mode(False):
            words = Pack._zeros(like, count)
            return words, [Pack(like, row) for row in words.chunk(count)]

    def fill(self, sources: Sequence[torch.Tensor]) -> None:
        copy_all(self.parts, sources, self.groups)

    def differences(self, other: "Pack") -> torch.Tensor:
        """For each part, how many of its words differ from those of `other`."""
        if not is_on_gpu(self.words) and torch.equal(self.words, other.words):
            return torch.zeros(len(self.parts), dtype=_WORD)
        if self._last_words is None:
            last_words = [start // _WORD.itemsize - 1 for start in self._starts]
            self._last_words = torch.as_tensor(last_words).to(self.words.device, non_blocking=True)
        differing = torch.ne(self.words, other.words, out=torch.empty_like(self.words))
        return differing.cumsum_(0).index_select(0, self._last_words).diff()


class _Packed:
    """The regular buffers of one device."""

    def __init__(self, numbers: list[int], tensors: list[torch.Tensor], earlier: "_Packed | None") -> None:
        self.numbers, self.on_gpu = numbers, is_on_gpu(tensors[0])
        # Through `data`, so that a graph which has saved a buffer can still run backward after it is put back.
        self.memory = [x.data for x in tensors]
        if earlier is not None and list(map(form, earlier.saved.parts)) != list(map(form, tensors)):
            earlier = None
        self.saved: Pack = Pack(tensors) if earlier is None else earlier.saved
        self._copies: dict[str, Pack] = {} if earlier is None else earlier._copies

    def copy(self, purpose: str, skipped: Mapping[int, object], reuse: bool = True) -> Pack:
        """The values as they are now. The `skipped` buffers get their saved ones."""
        if purpose not in self._copies or not reuse:
            self._copies[purpose] = Pack(self.saved.parts)
        sources = self.memory
        if skipped:
            each = zip(self.numbers, self.saved.parts, self.memory, strict=True)
            sources = [saved if number in skipped else now for number, saved, now in each]
        self._copies[purpose].fill(sources)
        return self._copies[purpose]

    def copy_unless(self, keep: torch.Tensor, skipped: Mapping[int, object]) -> Pack:
        """The copy for "changes", which takes the values as they are now unless `keep` is true."""
        kept = self._copies["changes"]
        torch.where(keep, kept.words, self.copy("later changes", skipped).words, out=kept.words)
        return kept

    def restore(self, skipped: Mapping[int, object]) -> None:
        if self.on_gpu and not skipped:
            return copy_all(self.memory, self.saved.parts, self.saved.groups)
        if self.on_gpu:
            # Comparing would wait for the GPU, and copying does not.
            written: list[Any] = [number not in skipped for number in self.numbers]
        else:
            # A buffer that nothing writes may be in read-only memory.
            written = self.saved.differences(self.copy("restore", skipped)).tolist()
        groups = ([at for at in group if written[at]] for group in self.saved.groups)
        copy_all(self.memory, self.saved.parts, [group for group in groups if group])


class Changes:
    """Copies of the buffers that may have changed, by their numbers."""

    def __init__(self) -> None:
        #: Those that were packed: their numbers, their copies, and for each a count that is 0 if it is the same.
        self.packed: list[tuple[list[int], list[torch.Tensor], Reading]] = []
        self.single: dict[int, torch.Tensor | None] = {}
        #: Those that have been replaced, and that had shared their memory with another buffer or a parameter.
        self.parted: list[int] = []

    def possible(self) -> dict[int, torch.Tensor | None]:
        copies = {n: copy for numbers, parts, _ in self.packed for n, copy in zip(numbers, parts, strict=True)}
        return copies | self.single

    def confirmed(self) -> dict[int, torch.Tensor | None]:
        """Without those that turn out to be the same. This may wait for the GPU."""
        copies: dict[int, torch.Tensor | None] = {}
        for numbers, parts, counts in self.packed:
            copies.update(compress(zip(numbers, parts, strict=True), counts.values()))
        return copies | self.single

    def copied(self) -> "Changes":
        """The confirmed ones, in memory that the snapshot does not use again."""
        copy = Changes()
        copy.single, copy.parted = {number: _clone(x) for number, x in self.confirmed().items()}, self.parted
        return copy


class _Adoption:
    """Sorts values into those that fit their `regular` buffers, which are copied together, and the others."""

    def __init__(self, values: Values, regular: Mapping[int, torch.Tensor]) -> None:
        self.values = values
        present = {n: x for n, x in values.items() if x is not None and n in regular}
        fitting = {n: x for n, x in present.items() if is_regular(x) and form(x) == form(regular[n])}
        self.targets, self.sources = [regular[number] for number in fitting], list(fitting.values())
        self.groups = by_kind(self.targets)
        self.others = [number for number in values if number not in fitting]


def _mark(tensors: Sequence[torch.Tensor]) -> tuple[list[Any], ...]:
    """A value that changes when one of the tensors is given other memory or another form."""
    tensor = torch.Tensor
    return list(map(tensor.data_ptr, tensors)), list(map(form, tensors)), list(map(tensor.stride, tensors))


class Snapshot:
    """The buffers' values at one moment. Only a comparison shows that a kernel such as BatchNorm's has written one.

    It keeps its memory from one `take` to the next. Regular buffers are handled together, and the others one by one.
    """

    def __init__(self) -> None:
        self._slots: list[Slot] = []
        self._tensors: list[Any] = []
        self._packed: list[_Packed] = []
        #: The packed buffers: their saved values by number, and in that order the tensors and their `_mark`.
        self._parts: dict[int, torch.Tensor] = {}
        self._regular: list[torch.Tensor] = []
        self._marks = _mark([])
        #: The other buffers' saved values.
        self._single: dict[int, Any] = {}
        #: How `adopt` last copied its values. A steady step has the same tensors again.
        self._adoption: _Adoption | None = None

    def _now(self) -> list[Any]:
        return [table[name] for table, name in self._slots]

    def _is_undisturbed(self, now: list[Any]) -> bool:
        is_same = len(now) == len(self._tensors) and all(map(is_, now, self._tensors))
        return is_same and _mark(self._regular) == self._marks

    def take(self, slots: list[Slot]) -> None:
        self._slots = slots
        if not slots and not self._tensors:
            return
        now = self._now()
        if not self._is_undisturbed(now):
            self._arrange(now)
        for packed in self._packed:
            packed.saved.fill(packed.memory)
        self._single = {number: _clone(now[number]) for number in self._single}

    def _arrange(self, now: list[Any]) -> None:
        devices: dict[object, list[int]] = {}
        for number, x in enumerate(now):
            if is_regular(x) and (is_on_gpu(x) or x.nbytes < LARGE_BYTES):
                devices.setdefault((x.device, is_on_gpu(x)), []).append(number)
        self._tensors, self._adoption = now, None
        each = zip(devices.values(), chain(self._packed, repeat(None)), strict=False)
        self._packed = [_Packed(numbers, [now[number] for number in numbers], earlier) for numbers, earlier in each]
        self._parts = {n: part for one in self._packed for n, part in zip(one.numbers, one.saved.parts, strict=True)}
        self._regular = [now[number] for number in self._parts]
        self._marks = _mark(self._regular)
        self._single = {number: None for number in range(len(now)) if number not in self._parts}

    def _disturbed(self, now: list[Any]) -> dict[int, Any]:
        """The saved values of the packed buffers that have been replaced or resized."""
        if self._is_undisturbed(now):
            return {}
        marks = zip(zip(*self._marks, strict=True), zip(*_mark(self._regular), strict=True), strict=True)
        each = zip(self._parts.items(), marks, strict=True)
        return {n: part for (n, part), (then, mark) in each if then != mark or now[n] is not self._tensors[n]}

    def changes(
        self, readback: Readback, parameters: Sequence[torch.Tensor], keep: torch.Tensor | None = None
    ) -> Changes:
        """What has changed since `take`. The next call overwrites the copies, unless the GPU flag `keep` is true."""
        changes, now = Changes(), self._now()
        disturbed = self._disturbed(now)
        for packed in self._packed:
            if keep is None:
                copy = packed.copy("changes", disturbed)
            elif packed.on_gpu:
                copy = packed.copy_unless(keep, disturbed)
            else:
                copy = packed.copy("later changes", disturbed, reuse=False)
            changes.packed.append((packed.numbers, copy.parts, readback.add(packed.saved.differences(copy))))
        for number, saved in (self._single | disturbed).items():
            if not _equal(now[number], saved):
                changes.single[number] = _clone(now[number])
        changes.parted = self._parted(now, parameters)
        return changes

    def comparable(self, numbers: Iterable[int]) -> list[int]:
        """Without the buffers that count as changed only because comparing them would wait for the GPU."""
        return [number for number in numbers if not is_on_gpu(self._single.get(number))]

    def _parted(self, now: list[Any], parameters: Sequence[torch.Tensor]) -> list[int]:
        if all(map(is_, now, self._tensors)):
            return []
        users = Counter(map(_memory, chain(self._tensors, parameters)))
        return [n for n, x in enumerate(self._tensors) if x is not now[n] and _memory(x) and users[_memory(x)] > 1]

    def separate(self, numbers: Iterable[int]) -> None:
        """Gives these buffers memory of their own, so that adopting a value writes no other tensor."""
        for table, name in (self._slots[number] for number in numbers):
            table[name] = _clone(table[name])

    def restore(self) -> None:
        if not self._slots:
            return
        now = self._now()
        disturbed = self._disturbed(now)
        for packed in self._packed:
            packed.restore(disturbed)
        for number, value in (self._single | disturbed).items():
            tensor = self._tensors[number]
            if number not in disturbed and _equal(now[number], value):
                continue
            table, name = self._slots[number]
            table[name] = tensor
            if tensor is not None and tensor.layout is not torch.strided:
                table[name] = value.clone()
            elif tensor is not None:
                with torch.inference_mode(tensor.is_inference()):
                    fits = form(tensor) == form(value) and 0 not in tensor.stride()
                    tensor.data = tensor.data.copy_(value) if fits else value.clone()

    def adopt(self, values: Values) -> None:
        """Gives the buffers with these numbers copies of the values."""
        if not values:
            return
        disturbed = self._disturbed(self._now())
        adoption = self._adoption
        if disturbed or adoption is None or not are_same(values, adoption.values):
            adoption = _Adoption(values, {n: self._tensors[n] for n in self._parts if n not in disturbed})
        self._adoption = None if disturbed or adoption.others else adoption
        copy_all(adoption.targets, adoption.sources, adoption.groups)
        for number in adoption.others:
            put(self._slots[number], values[number])


def _memory(x: Any) -> int:
    return x.untyped_storage().data_ptr() if type(x) in _PLAIN_TYPES and x.layout is torch.strided else 0


def _clone(x: torch.Tensor | None) -> torch.Tensor | None:
    return None if x is None else x.detach().clone()


def _equal(a: torch.Tensor | None, b: torch.Tensor | None) -> bool:
    """Whether the two are known to be equal. Always False on a GPU, since comparing would wait for it."""
    if a is None or b is None:
        return a is b
    if is_on_gpu(a) or is_on_gpu(b):
        return False
    if a.layout is not torch.strided:
        return a.layout is b.layout and torch.equal(a.to_dense(), b.to_dense())
    return a.dtype == b.dtype and torch.equal(a, b)
