"""Writing one shard in every format. Shards share nothing, so any worker can take any of them."""

import io
import json
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path
from time import perf_counter

import numpy as np

from fmtbench import formats
from fmtbench.conversion.leases import past_gate
from fmtbench.conversion.plan import ATTEMPT, Plan, ShardStats
from fmtbench.conversion.prepare import BadSampleError, Prepared, ShapeVariesError, prepare
from fmtbench.core.columns import Array, Columns, checksum, objects
from fmtbench.core.errors import StorageError
from fmtbench.core.index import is_inline
from fmtbench.core.manifest import File
from fmtbench.core.schema import name_of
from fmtbench.core.urls import Place
from fmtbench.formats.base import Writer
from fmtbench.storage.pagecache import files_under
from fmtbench.storage.stores import store_at

# Samples go to the writers in chunks, which bounds memory. A chunk is also one pickle batch.
CHUNK_SAMPLES = 1024
CHUNK_BYTES = 16 << 20


# A shard's receipt, and the folder in which its files wait, unless they have been uploaded.
Finished = tuple[bytes, str | None]


def new_attempt(staged: Path, out: Place) -> Path:
    if not staged.is_dir():
        raise StorageError(
            f"A worker cannot see {out}. Write to a bucket, or to storage that every worker has "
            "mounted at the same path."
        )
    attempt = staged / f"{ATTEMPT}{uuid.uuid4().hex}"
    attempt.mkdir()
    return attempt


class Shard:
    def __init__(self, plan: Plan, number: int, skip_errors: bool, threads: int) -> None:
        # With its own samples alone, since it may be sent to another machine.
        self.source = plan.source.take(plan.shards[number])
        # Libraries make whatever folders a path lacks, which would reopen a gate that was shut.
        self.plan = replace(plan, source=self.source, staged=past_gate(plan.staged).absolute())
        self.stem, self.skip_errors, self.threads = plan.stem(number), skip_errors, threads
        self.stored, self.formats = plan.stored, plan.settings.writer_options(self.source.classes)
        self._stats, self._kept, self._checksums = ShardStats(), list[int](), list[int]()
        self._digests, self._sizes = list[int](), list[tuple[int, ...]]()

    def write(self, progress: Callable[[int], None]) -> Finished:
        """Each try has a folder of its own, since a worker that was given up may write on."""
        plan = self.plan
        if plan.uploads:
            with tempfile.TemporaryDirectory(prefix="fmtbench-") as folder:
                receipt = self._write(Path(folder), progress)
                for name in self.formats:
                    own = Path(folder, name)
                    files = [os.path.relpath(file, own) for file in files_under(own)]
                    store_at(plan.out / name).put_files(own, files)
            return receipt, None
        attempt = new_attempt(plan.staged, plan.out)
        return self._write(attempt, progress), attempt.name

    def _write(self, folder: Path, progress: Callable[[int], None]) -> bytes:
        for name in self.formats:
            (folder / name).mkdir()
        start, stats = perf_counter(), self._stats
        inline: dict[str, list[Array]] = {n: [] for n, f in self.stored.items() if is_inline(f)}
        with ExitStack() as stack:
            writers: dict[str, Writer] = {}
            for chunk in _chunks(self._samples(progress)):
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
            "kept": np.array(self._kept, np.int64),
            "checksums": np.array(self._checksums, np.uint32),
            "digests": np.array(self._digests, np.uint64),
            "sizes": np.array(self._sizes, np.uint32).reshape(-1, 2),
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

    def _samples(self, progress: Callable[[int], None]) -> Iterator[Prepared]:
        stats, image = self._stats, name_of("image", self.stored)
        for index, prepared in enumerate(self._prepare_all(progress)):
            if isinstance(prepared, BadSampleError):
                if not self.skip_errors:
                    raise prepared
                stats.skipped.append((self.source.keys[index], str(prepared)))
                continue
            self._kept.append(index)
            self._checksums.append(checksum(*prepared.values.values()))
            self._digests.append(prepared.digest)
            self._sizes.append(prepared.shapes[image][:2] if image else (0, 0))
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
                quality = self.plan.settings.quality
                return prepare(self.source, index, self.plan.found, self.stored, quality)
            except BadSampleError as error:
                return error
            except ShapeVariesError as error:
                key = self.source.keys[index]
                raise ShapeVariesError(error.args[0], self.plan.split, key) from None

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
