"""The work on samples, which runs the same in the caller's thread, in threads and in processes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple, Self

from fmtbench.core.columns import Array, Columns
from fmtbench.core.schema import Resize
from fmtbench.dataset.base import Dataset
from fmtbench.images import jpeg
from fmtbench.images.codec import Framing
from fmtbench.images.geometry import fitted
from fmtbench.loading.collate import divided, unshared
from fmtbench.loading.deferred import deferred
from fmtbench.loading.order.seeds import Seeds, Use
from fmtbench.loading.reuse.cache import CachedReads
from fmtbench.loading.reuse.ring import Layout, Rows
from fmtbench.transforms.batching import Batching, Deferral


class Done(NamedTuple):
    value: Any
    storage_seconds: float = 0.0
    decode_seconds: float = 0.0
    # Samples that came from storage, and from a cache across epochs.
    fresh: int = 0
    cached: int = 0
    # The seconds of each step that was not fused, by its name and the reason.
    unfused: dict[tuple[str, str], float] | None = None
    # Whether any step of a transform ran.
    transformed: bool = True


class Request(NamedTuple):
    """What a batch is made of."""

    indices: Array
    # As they are stored, unless they are `decoded` already.
    columns: Columns
    decoded: bool
    seeds: Seeds
    number: int


class Maker(ABC):
    """Makes a batch of samples that have been read. It is all that the two loaders differ in."""

    dataset: Dataset
    # What images are brought to as they are decoded.
    resize: Resize | None
    # Whether it runs only fmtbench's code, whose changes show in `snapshot`.
    builtin = False
    # Whether it does more than hand the columns on, and whether Python then runs for each sample.
    computes = by_sample = True
    # Whether it only reads the images that it is given, so that they may be views.
    borrows = True
    # Whether it only makes floats of its images, and so can take them wherever they lie.
    only_scales = False
    # Whether it takes no columns, since it asks the user's dataset for each item.
    reads_for_itself = False
    # Its dataset's images, if the device has a copy of them.
    resident: Array | None = None

    @abstractmethod
    def batch(self, request: Request, batching: Batching) -> Any: ...

    def bare_batch(self, keys: Any) -> Any:
        """With nothing around it, from one that `reads_for_itself`."""
        raise NotImplementedError

    @abstractmethod
    def start_worker(self, number: int, count: int, seed: int) -> None:
        """Once in each new process."""

    def for_pass(self) -> Self:
        """In the caller, before any worker starts."""
        return self

    def snapshot(self) -> object:
        return None

    def sample_bytes(self) -> int:
        """About what a sample takes in a batch, or 0 if that is not known."""
        return 0

    def indices_of(self, keys: Any) -> Array:
        """Of a batch that a plan or a sampler has asked for."""
        indices: Array = keys
        return indices

    def seeded(self, seeds: Seeds, use: Use, number: int) -> AbstractContextManager[None]:
        """Around other people's code, which draws from the global generators."""
        return nullcontext()

    def guarded(self, work: Callable[[], Done]) -> Done:
        return work()

    def framings(self, count: int) -> list[Framing] | None:
        return [partial(fitted, self.resize)] * count if self.resize else None


@dataclass(frozen=True)
class Job:
    maker: Maker
    cache: CachedReads | None
    # Whether decoding belongs to `fetch`, and so comes before the ring, or to `finish`.
    decode_early: bool
    # Read in place of the dataset in a pass that reads ahead.
    ahead: Dataset | None = None

    def __post_init__(self) -> None:
        if any(f.kind == "image" and not f.dense for f in self.dataset.fields.values()):
            jpeg.load_kernel()  # Before any fork.

    @property
    def dataset(self) -> Dataset:
        return self.maker.dataset

    def for_pass(self, read_ahead: bool) -> "Job":
        ahead = self.dataset.reading_ahead() if read_ahead else None
        return replace(self, maker=self.maker.for_pass(), ahead=ahead)

    def in_worker(self, number: int, count: int, seed: int) -> "Job":
        self.maker.start_worker(number, count, seed)
        return self

    def identity(self) -> dict[str, Any]:
        """What saved state must match."""
        resize = self.maker.resize
        return {"dataset": self.dataset.fingerprint, "size": resize and str(resize)}

    @property
    def runs_user_code(self) -> bool:
        return not (self.dataset.builtin and self.maker.builtin)

    def snapshot(self) -> object:
        """Differs once the program has changed anything of fmtbench's own that is in the job."""
        return self.dataset.snapshot(), self.maker.snapshot()

    @property
    def decodes(self) -> bool:
        dense = all(field.dense for field in self.dataset.fields.values())
        return self.maker.resize is not None or not dense

    @property
    def works_on_samples(self) -> bool:
        """Whether Python runs for each sample, so that threads would wait for the GIL."""
        return self.decodes or self.maker.by_sample

    @property
    def is_divisible(self) -> bool:
        """Whether several batches could be made as one, and then be cut apart."""
        traits, fields = self.dataset.traits, self.dataset.fields.values()
        tensors = all(field.shape is not None and not field.listed for field in fields)
        plain = not (self.runs_user_code or self.maker.by_sample or traits.draws)
        return plain and tensors and traits.streams is None

    @property
    def fetch_computes(self) -> bool:
        return (self.decodes and self.decode_early) or not self.dataset.fields

    @property
    def finish_computes(self) -> bool:
        decodes = self.decodes and not self.decode_early
        return self.maker.computes or decodes or self.dataset.traits.draws

    def fetched_layouts(self) -> dict[str, Layout]:
        """Of the fields whose values `fetch` is expected to give all in one shape."""
        layouts, resize = {}, self.maker.resize
        for name, field in self.dataset.fields.items():
            shape = field.shape if field.dense or self.decode_early else None
            if self.decode_early and resize and field.picture:
                shape = (resize.height, resize.width, *field.channels)
                shape = None if field.mode and not field.channels else shape
            if shape is not None:
                layouts[name] = (shape, field.dtype)
        return layouts

    def fetched_lengths(self, indices: Array) -> Columns:
        """Of the fields that `fetch` gives as bytes, where the dataset can tell."""
        return {} if self.decode_early else self.dataset.lengths(indices)

    def load(self, keys: Any, seeds: Seeds, number: int, deferral: Deferral | None = None) -> Done:
        """A batch from storage, for when no ring lies between the two."""

        if self.maker.reads_for_itself:
            return self.maker.guarded(
                partial(self._batch, self.maker.indices_of(keys), {}, seeds, number, deferral)
            )

        def work() -> Done:
            indices = self.maker.indices_of(keys)
            way = (
                "in_place" if self.maker.only_scales else "borrow" if self.maker.borrows else "read"
            )
            fetched = self.fetch(indices, seeds, number, way)
            made = self._batch(indices, fetched.value, seeds, number, deferral)
            seconds = fetched.decode_seconds + made.decode_seconds
            return Done(made.value, fetched.storage_seconds, seconds, *fetched[3:5], made.unfused)

        return self.maker.guarded(work)

    def together(self, sizes: list[int], method: str, *arguments: Any) -> Done:
        """Several batches from one call of `load` or `finish`. See `is_divisible`."""
        done: Done = getattr(self, method)(*arguments)
        parts = zip(*(divided(tensor, sizes) for tensor in done.value.values()), strict=True)
        return done._replace(value=[dict(zip(done.value, part, strict=True)) for part in parts])

    def fill(self, indices: Array, rows: Rows, seeds: Seeds, position: int) -> Done:
        """From storage into the ring."""
        # What is copied into the ring at once need not be copied before that.
        whole = rows.ragged and rows.ragged.keys() | rows.dense.keys() == self.dataset.fields.keys()
        fetched = self.fetch(indices, seeds, position, "borrow" if whole else "read")
        start = perf_counter()
        rest = rows.write(fetched.value)
        seconds = fetched.storage_seconds + perf_counter() - start
        return fetched._replace(value=rest, storage_seconds=seconds)

    def finish(
        self, indices: Array, rows: Rows, seeds: Seeds, number: int, deferral: Deferral | None
    ) -> Done:
        """A batch from the ring."""

        def work() -> Done:
            start, fields = perf_counter(), self.dataset.fields
            columns = rows.read(fields, copy=not (self.maker.borrows and self.dataset.builtin))
            if self.maker.by_sample:
                # The ring's objects will be used again, and a transform might change them in place.
                cut = {
                    name for name, f in fields.items() if f.kind == "image" and self.maker.borrows
                }
                columns |= {name: unshared(columns[name]) for name in rows.loose.keys() - cut}
            columns = {name: columns[name] for name in fields or columns}
            batch = self._batch(indices, columns, seeds, number, deferral)
            return batch._replace(decode_seconds=perf_counter() - start)

        return self.maker.guarded(work)

    def fetch(self, indices: Array, seeds: Seeds, position: int, way: str = "read") -> Done:
        """`way` is the dataset's method."""
        start, cached = perf_counter(), 0
        dataset = self.dataset if self.ahead is None else self.ahead
        with nullcontext() if dataset.fields else self.maker.seeded(seeds, Use.READ, position):
            if self.cache:
                columns, cached = self.cache.read(indices)
            else:
                columns = getattr(dataset, way if dataset.builtin else "read")(indices)
        read = perf_counter()
        if self.decode_early:
            columns = self.dataset.decode(indices, columns, self.maker.framings(len(indices)))
        return Done(columns, read - start, perf_counter() - read, len(indices) - cached, cached)

    def _batch(
        self, indices: Array, columns: Columns, seeds: Seeds, number: int, deferral: Deferral | None
    ) -> Done:
        start = perf_counter()
        with Batching(deferral and deferral._replace(resident=self.maker.resident)) as made:
            request = Request(indices, columns, self.decode_early, seeds, number)
            batch = self.maker.batch(request, made)
            batch = deferred(batch, made) if deferral else batch
        unfused = {e: made.seconds[e[0]] for e in made.reasons.items()} if made.reasons else None
        return Done(batch, 0.0, perf_counter() - start, 0, 0, unfused, bool(made.seconds))
