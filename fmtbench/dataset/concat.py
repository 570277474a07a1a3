"""`fmtbench.concat`."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from itertools import chain, combinations
from typing import Any

import numpy as np

from fmtbench.core.coco import extras_of
from fmtbench.core.columns import (
    Array,
    Columns,
    merge,
    objects,
    offsets_of,
    split_by_part,
    stack,
    take,
)
from fmtbench.core.errors import UnsupportedError, UsageError
from fmtbench.core.origins import Origins
from fmtbench.core.samples import states_classes
from fmtbench.core.schema import Field, Fields, name_of
from fmtbench.core.strings import Strings
from fmtbench.core.tables import joined
from fmtbench.dataset.base import Composite, Dataset, Mix, Traits, apportion, unless_ascending
from fmtbench.dataset.wrapped import WrappedDataset, as_dataset
from fmtbench.images import codec
from fmtbench.sources.samples.headings import require_alike
from fmtbench.sources.samples.labels import are_numerals, is_counting, positions, union

# Beside a member that streams, the others are read in runs of this many samples.
_RUN_SAMPLES = 1024


def concat(datasets: Sequence[Any], weights: Sequence[float] | None = None) -> Dataset:
    """Datasets of any formats and encodings, end to end, with their classes merged by name.

    Args:
        datasets: The members, which must have the same fields.
        weights: One for each member. A shuffled epoch then keeps its length and takes that share
            from each, repeating samples or leaving some out.
    """
    members = [*map(as_dataset, datasets)]
    if not members:
        raise UsageError("concat needs at least one dataset.")
    if any(member.traits.mix is not None for member in members):
        raise UsageError("A weighted mix cannot be part of another. Give all to one concat.")
    for member in () if all(member.classes for member in members) else members:
        if isinstance(member, WrappedDataset) and not states_classes(member.inner):
            member.classes = []
    layouts = [{n: (f.kind, f.dtype, f.mode) for n, f in own.items()} for own in _shared(members)]
    for member, layout in zip(members, layouts, strict=True):
        if layout != layouts[0] or bool(member.classes) != bool(members[0].classes):
            raise UsageError(
                f"{members[0]} and {member} differ in their fields, or only one names its classes. "
                "Convert them alike, with fmtbench.convert."
            )
    # A list's whole numbers have classes only in that each is its own name.
    numbered = [member for member in members if is_counting(member.classes)]
    for other in (m for m in members if numbered and not are_numerals(m.classes)):
        raise UsageError(
            f"{other} names its classes, and {numbered[0]} numbers them. Say what the numbers "
            "mean with classes=."
        )
    for first, second in combinations(members, 2):
        require_alike(second.headings, first.headings, str(second))
    if weights is not None:
        usable = all(
            0 <= w < np.inf and (len(m) or not w) for w, m in zip(weights, members, strict=False)
        )
        if len(weights) != len(members) or not usable or not sum(weights):
            raise UsageError("Give a weight of 0 or more for each dataset, and not only zeros.")
        if any(member.traits.streams is not None for member in members):
            raise UnsupportedError(
                "A reader that can only stream cannot be weighted. Use 'direct'."
            )
    return Concat(members, weights)


def _shared(members: Sequence[Dataset]) -> list[Fields]:
    """The fields of each, without what only those from COCO have, unless all are."""
    extras = [extras_of(member.fields) for member in members]
    each = zip(members, [frozenset[str]()] * len(members) if all(extras) else extras, strict=True)
    return [{n: f for n, f in member.fields.items() if n not in own} for member, own in each]


def _common(fields: Sequence[Field]) -> Field:
    if len({*fields}) == 1:
        return fields[0]
    shapes = {field.shape for field in fields}
    shape = shapes.pop() if len(shapes) == 1 else None
    return replace(fields[0], shape=shape, encoding="original", resize=None)


def _holding(dtype: Any, classes: int) -> np.dtype[Any]:
    """This dtype if it holds the number of every class exactly, and otherwise int64."""
    dtype = np.dtype(dtype)
    fits = dtype.kind == "O" or np.can_cast(np.min_scalar_type(classes - 1), dtype)
    fits = fits or (dtype.kind == "i" and classes - 1 <= np.iinfo(dtype).max)
    return dtype if fits else np.dtype(np.int64)


class Concat(Composite):
    """Where members store a field differently, all of it travels as bytes until it is decoded."""

    def __init__(self, members: list[Dataset], weights: Sequence[float] | None) -> None:
        self.members, self._weights = members, weights
        self._starts = offsets_of([*map(len, members)])
        self.fields = {n: _common([m.fields[n] for m in members]) for n in _shared(members)[0]}
        self.classes, self._numbers = members[0].classes, list[Array]()
        same = [*range(len(self.classes))]
        alike = (
            m.classes == self.classes or positions(m.classes, self.classes).tolist() == same
            for m in members
        )
        if not all(alike):
            self.classes = union(member.classes for member in members)
            self._numbers = [positions(member.classes, self.classes) for member in members]
            if self.fields:
                self._require_numbers(self.fields)
            if label := self.fields.get("label"):
                dtype = _holding(label.dtype, len(self.classes))
                self.fields["label"] = replace(label, dtype=dtype.name)

    def _require_numbers(self, names: Collection[str]) -> None:
        """Merged classes are of use only where the values that count into them are known."""
        label = self.fields.get("label")
        if label is not None:
            known = label.kind == "array" and label.shape in ((), (1,))
        else:
            known = "label" in names or name_of("labels", self.fields) is not None
        if not known:
            raise UsageError(
                "These datasets name different classes, and have no `label` of one number to "
                "renumber. Convert them with the same --classes."
            )

    def __len__(self) -> int:
        return int(self._starts[-1])

    @cached_property
    def keys(self) -> Sequence[str]:
        return Strings.of(chain.from_iterable(member.keys for member in self.members))

    @property
    def origins(self) -> Origins:
        return Origins.joined([member.origins for member in self.members])

    @cached_property
    def labels(self) -> Array:
        return np.concatenate([self._renumbered(n, m.labels) for n, m in enumerate(self.members)])

    def sizes_at(self, indices: Array) -> Array:
        sizes = np.empty((len(indices), 2), np.int64)
        for number, rows, own in split_by_part(self._starts, indices):
            sizes[rows] = self.members[number].sizes_at(own)
        return sizes

    def column_headings(self) -> list[str]:
        return [*dict.fromkeys(name for m in self.members for name in m.column_headings())]

    def column(self, name: str) -> Array:
        parts = [m.column(name) if name in m.column_headings() else None for m in self.members]
        column = joined(parts, [*map(len, self.members)])
        # The numbers of classes are no longer the members' own.
        return (
            self.labels if name == "label" and self._numbers and column.dtype != object else column
        )

    def _renumbered(self, member: int, labels: Array) -> Array:
        if not self._numbers:
            return labels
        numbers, own = self._numbers[member], labels.astype(np.int64)
        # A number that is no class, such as -1 for "unlabelled", stays if it is still none.
        named = (own >= 0) & (own < len(numbers))
        for label in own[~named & (own >= 0) & (own < len(self.classes))]:
            raise UsageError(
                f"{self.members[member]} has the label {label}, which is none of its "
                f"{len(numbers):,} classes and would become {self.classes[label]!r}. Leave those "
                "samples out with fmtbench.subset."
            )
        own[named] = numbers[own[named]]
        return own.astype(_holding(labels.dtype, len(self.classes)))

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(" ".join(m.fingerprint for m in self.members).encode()).hexdigest()

    @cached_property
    def traits(self) -> Traits:
        each, streams = [member.traits for member in self.members], None
        if any(traits.streams is not None for traits in each):
            inner = (
                start + (np.arange(0, len(m), _RUN_SAMPLES) if t.streams is None else t.streams)
                for start, m, t in zip(self._starts, self.members, each, strict=False)
            )
            streams = np.union1d(np.concatenate([*inner]), self._starts)
        stored = np.dot([traits.stored_bytes for traits in each], np.diff(self._starts))
        order = [
            start + traits.indices_at(np.arange(len(member)))
            for start, member, traits in zip(self._starts, self.members, each, strict=False)
        ]
        return Traits(
            order=unless_ascending(np.concatenate(order)),
            stored_bytes=float(stored) / max(1, len(self)),
            # The runs of a folder would be runs of one class.
            contiguous=streams is not None or all(traits.contiguous for traits in each),
            streams=streams,
            holds_gil=any(traits.holds_gil for traits in each),
            draws=any(traits.draws for traits in each),
            local=all(traits.local for traits in each),
            block_bytes=max(traits.block_bytes for traits in each),
            mix=None
            if self._weights is None
            else Mix(self._starts, apportion(self._weights, len(self))),
        )

    def read(self, indices: Array) -> Columns:
        pieces = [*split_by_part(self._starts, indices)]
        if len(pieces) == 1 or self.cached or not self.fields:
            return merge(len(indices), map(self._read, pieces))
        with ThreadPoolExecutor(min(len(pieces), 16), "fmtbench-concat") as pool:
            return merge(len(indices), pool.map(self._read, pieces))

    def _read(self, piece: tuple[int, Array, Array]) -> tuple[Array, Columns]:
        number, rows, own = piece
        columns = self.members[number].read(own)
        if self.fields:
            columns = {name: columns[name] for name in self.fields}
        for name in self._repacked(number):
            columns[name] = objects([codec.encode(value, "raw") for value in columns[name]])
        if self._numbers and "label" in self.fields:
            columns["label"] = columns["label"].astype(self.fields["label"].dtype, copy=False)
        return rows, columns

    def _repacked(self, member: int) -> list[str]:
        own = self.members[member].fields
        return [name for name, field in self.fields.items() if own[name].dense and not field.dense]

    def decode(
        self, indices: Array, columns: Columns, framings: Sequence[codec.Framing] | None = None
    ) -> Columns:
        def decode(member: Dataset, rows: Array, own: Array, stored: Columns) -> Columns:
            return member.decode(own, stored, framings and [framings[row] for row in rows])

        return self._by_member(indices, columns, decode)

    def decode_lazily(self, indices: Array, columns: Columns) -> Columns:
        return self._by_member(indices, columns, lambda member, _, *own: member.decode_lazily(*own))

    def _by_member(
        self,
        indices: Array,
        columns: Columns,
        decode: Callable[[Dataset, Array, Array, Columns], Columns],
    ) -> Columns:
        pieces = []
        for number, rows, own in split_by_part(self._starts, indices):
            member, stored = self.members[number], take(columns, rows)
            for name in self._repacked(number):
                values = (codec.decode(value, member.fields[name]) for value in stored[name])
                stored[name] = stack(values, len(rows))
            decoded = decode(member, rows, own, stored)
            if self._numbers and not self.fields:
                self._require_numbers(decoded)
            if "label" in decoded:
                decoded["label"] = self._renumbered(number, decoded["label"])
            if labels := name_of("labels", self.fields):
                decoded[labels] = objects([self._renumbered(number, v) for v in decoded[labels]])
            pieces.append((rows, decoded))
        return merge(len(indices), pieces)
