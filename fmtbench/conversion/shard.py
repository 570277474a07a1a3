"""Writing one shard in every format. Shards share nothing, so any worker can take any of them."""

import io
import json
import os
import tempfile
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from fmtbench import formats
from fmtbench.conversion.prepare import (
    BadSampleError,
    Prepared,
    ShapeVariesError,
    prepare,
    values_checksum,
)
from fmtbench.core.columns import Array, Columns, objects
from fmtbench.core.errors import StorageError
from fmtbench.core.index import is_inline
from fmtbench.core.manifest import File
from fmtbench.core.schema import Fields
from fmtbench.core.urls import Place
from fmtbench.formats.base import Writer
from fmtbench.sources.base import Source
from fmtbench.storage.pagecache import files_under
from fmtbench.storage.stores import store_at

# Samples go to the writers in chunks, which bounds memory. A chunk is also one pickle batch.
CHUNK_SAMPLES = 1024
CHUNK_BYTES = 16 << 20
ATTEMPT = "attempt-"


@dataclass
class ShardStats:
    """What became of a shard's samples."""

    payload: int = 0
    # For each field, up to two of the shapes seen: enough to tell whether they vary.
    shapes: dict[str, list[list[int]]] = field(default_factory=dict)
    recoloured: Counter[str] = field(default_factory=Counter)
    skipped: list[tuple[str, str]] = field(default_factory=list)
    # All the work, and the part of it that only each format needed.
    seconds: float = 0.0
    own_seconds: dict[str, float] = field(default_factory=dict)
    # For each format.
    parts: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    files: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    # The formats whose values have no ranges.
    unranged: list[str] = field(default_factory=list)

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = perf_counter()
        yield
        self.own_seconds[name] = self.own_seconds.get(name, 0.0) + perf_counter() - start


@dataclass(frozen=True)
class Receipt:
    """Written last and in one step, so a shard that has one is finished."""

    path: Path

    def stats(self) -> ShardStats:
        return ShardStats(**json.loads(self.array("tally").tobytes()))

    def array(self, name: str) -> Array:
        with np.load(self.path) as archive:
            array: Array = archive[name]
        return array


@dataclass(frozen=True)
class Finished:
    receipt: bytes
    # The folder in which its files wait, unless they have been uploaded.
    attempt: str | None


@dataclass(frozen=True)
class Shard:
    source: Source
    found: Fields
    stored: Fields
    quality: int | None
    # The options of each format's writer.
    formats: dict[str, dict[str, int]]
    # The staging folder, and the folder that the formats end up in.
    staged: Path
    out: Place
    # Whether its files go straight to `out`, and do not wait in the staging folder.
    uploads: bool
    split: str
    stem: str
    skip_errors: bool
    threads: int

    def write(self, progress: Callable[[int], None]) -> Finished:
        """Each try has a folder of its own, since a worker that was given up may write on."""
        if self.uploads:
            with tempfile.TemporaryDirectory(prefix="fmtbench-") as folder:
                receipt = self._write(Path(folder), progress)
                for name in self.formats:
                    own = Path(folder, name)
                    files = [os.path.relpath(file, own) for file in files_under(own)]
                    store_at(self.out / name).put_files(own, files)
            return Finished(receipt, None)
        if not self.staged.is_dir():
            raise StorageError(
                f"A worker cannot see {self.out}. Write to a bucket, or to storage that every "
                "worker has mounted at the same path."
            )
        attempt = self.staged / f"{ATTEMPT}{uuid.uuid4().hex}"
        attempt.mkdir()
        return Finished(self._write(attempt, progress), attempt.name)

    def _write(self, folder: Path, progress: Callable[[int], None]) -> bytes:
        for name in self.formats:
            (folder / name).mkdir()
        start = perf_counter()
        stats, kept, checksums = ShardStats(), list[int](), list[int]()
        inline: dict[str, list[Array]] = {n: [] for n, f in self.stored.items() if is_inline(f)}
        with ExitStack() as stack:
            writers: dict[str, Writer] = {}
            for chunk in _chunks(self._samples(stats, kept, checksums, progress)):
                columns = {name: self._column(name, chunk) for name in self.stored}
                for name, pieces in inline.items():
                    pieces.append(columns[name])
                for name in self.formats:
                    if name not in writers:
                        writer = formats.load(name).writer(
                            folder / name, self.stem, self.stored, **self.formats[name]
                        )
                        writers[name] = writer
                        stack.callback(_close_quietly, writer)
                    with stats.timing(name):
                        writers[name].add(columns)
            for name, writer in writers.items():
                with stats.timing(name):
                    writer.finish()
        arrays: Columns = {
            "kept": np.array(kept, np.int64),
            "checksums": np.array(checksums, np.uint32),
        }
        for name, writer in writers.items():
            with stats.timing(name):
                files = self._record_files(name, writer, stats)
            for key in self.stored:
                if key in inline:
                    arrays[f"{name}.{key}"] = np.concatenate(inline[key])
                elif writer.places:
                    arrays[f"{name}.{key}"] = writer.ranges(key, files)
                else:
                    stats.unranged.append(name)
        stats.seconds = perf_counter() - start
        receipt, text = io.BytesIO(), np.frombuffer(json.dumps(vars(stats)).encode(), np.uint8)
        np.savez(receipt, tally=text, **arrays)  # type: ignore[arg-type]
        return receipt.getvalue()

    def _samples(
        self,
        stats: ShardStats,
        kept: list[int],
        checksums: list[int],
        progress: Callable[[int], None],
    ) -> Iterator[Prepared]:
        for index, prepared in enumerate(self._prepare_all(progress)):
            if isinstance(prepared, BadSampleError):
                if not self.skip_errors:
                    raise prepared
                stats.skipped.append((self.source.keys[index], str(prepared)))
                continue
            kept.append(index)
            checksums.append(values_checksum(prepared.values.values()))
            stats.payload += prepared.nbytes
            stats.recoloured.update(prepared.recoloured)
            for name, shape in prepared.shapes.items():
                seen = stats.shapes.setdefault(name, [])
                if len(seen) < 2 and list(shape) not in seen:
                    seen.append(list(shape))
            yield prepared

    def _prepare_all(self, progress: Callable[[int], None]) -> Iterator[Prepared | BadSampleError]:
        def attempt(index: int) -> Prepared | BadSampleError:
            try:
                return prepare(self.source, index, self.found, self.stored, self.quality)
            except BadSampleError as error:
                return error
            except ShapeVariesError as error:
                raise ShapeVariesError(error.args[0], self.split) from None

        count, step = len(self.source), 8 * self.threads
        with ThreadPoolExecutor(self.threads) as pool:
            for first in range(0, count, step):
                progress(first)
                indices = range(first, min(first + step, count))
                yield from (pool.map if self.threads > 1 else map)(attempt, indices)

    def _column(self, name: str, chunk: list[Prepared]) -> Array:
        values = [prepared.values[name] for prepared in chunk]
        return np.array(values) if self.stored[name].dense else objects(values)

    def _record_files(self, name: str, writer: Writer, stats: ShardStats) -> list[str]:
        folder, files = writer.folder, list[str]()
        for part in writer.parts:
            inside = [os.path.relpath(path, folder) for path in files_under(folder / part.name)]
            files += sorted(inside) or [part.name]
        files += writer.companions
        stats.parts[name] = [asdict(part) for part in writer.parts]
        stats.files[name] = [asdict(File.of(folder, file)) for file in files]
        return files


def _chunks(samples: Iterator[Prepared]) -> Iterator[list[Prepared]]:
    chunk, size = [], 0
    for prepared in samples:
        chunk.append(prepared)
        size += prepared.nbytes
        if len(chunk) == CHUNK_SAMPLES or size >= CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _close_quietly(writer: Writer) -> None:
    # Only a writer that has already failed can fail to close, and the first error says more.
    with suppress(Exception):
        writer.close()
