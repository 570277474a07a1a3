"""A folder of an object store, read as a disk is."""

import hashlib
import io
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from fmtbench.core.columns import Array
from fmtbench.core.errors import DatasetError, Error, ReplacedError, StorageError, UsageError
from fmtbench.core.index import IndexFile
from fmtbench.core.manifest import MANIFEST, File, Manifest, damaged
from fmtbench.core.urls import WRITABLE, Url
from fmtbench.storage import engine
from fmtbench.storage.base import STREAM_BUFFER, Meter, R, Ranged, Span, Store, T
from fmtbench.storage.handles import Handles

# Requests under way in one process. At 20 ms each, these make 3,200 a second.
REQUESTS = 64
# A longer range is split, since a store gives each connection only so much.
REQUEST_BYTES = 32 << 20
# What tells one state of an object from another.
Version = dict[str, str]


class NoSuchObjectError(StorageError):
    pass


class Bucket(Store):
    place: Url
    meter: Meter = Meter()
    transfers = REQUESTS
    # Stores keep objects in parts of 5 to 8 MB, and some read a whole one for each end of a range.
    block_bytes = 24 << 20

    def __init__(self, url: Url) -> None:
        engine.require_obstore(f"Using {url}")
        self.place = url
        self._clients: Handles[Any] = Handles()
        self._pools: Handles[ThreadPoolExecutor] = Handles()
        # The tag that each object must still have, from a listing or from its first read.
        self.tags: dict[str, str | None] = {}
        # Whether its endpoint is known to be right, so that silence is an outage to wait out.
        self._reached = False

    @property
    def forkable(self) -> bool:
        return engine.is_unused()

    @property
    def client(self) -> Any:
        return self._clients.get(None, lambda: engine.client_for(self.place))

    def describe(self) -> str:
        return f"an object store ({self.place.scheme})"

    def manifest(self) -> Manifest:
        try:
            return Manifest.parse(self.read(MANIFEST), self.name_of(MANIFEST))
        except NoSuchObjectError:
            raise DatasetError(
                f"There is no {self.name_of(MANIFEST)}. Give the folder of one format that "
                f"`fmtbench convert` has finished, such as {self.name_of('hdf5')}."
            ) from None

    def open_dataset(self) -> tuple[Manifest, IndexFile]:
        manifest, index, self.tags = engine.in_subprocess(self._fetch_metadata)
        self._reached = True
        return manifest, IndexFile(self.name_of(manifest.index.name), index)

    def _fetch_metadata(self) -> tuple[Manifest, bytes, dict[str, str | None]]:
        while True:
            manifest = self.manifest()
            try:
                return self._fetch_rest(manifest)
            except (DatasetError, NoSuchObjectError):
                # A writer removes files as soon as its manifest has replaced theirs.
                if self.manifest() == manifest:
                    raise

    def _fetch_rest(self, manifest: Manifest) -> tuple[Manifest, bytes, dict[str, str | None]]:
        index = self.read(name := manifest.index.name)
        if File(name, len(index), hashlib.sha256(index).hexdigest()) != manifest.index:
            raise damaged(self.name_of(name), "it is not the manifest's")
        # A web server has no listing, so there each answer is checked instead.
        if self.place.scheme not in WRITABLE:
            return manifest, index, {}
        listing = self.listing()
        for name in (f.name for f in manifest.files if listing.get(f.name, [None])[0] != f.size):
            raise damaged(self.name_of(name), "it is missing, or has been truncated or changed")
        return manifest, index, {name: tag for name, (_, tag) in listing.items()}

    def retries(self, name: str, doing: str = "read") -> Callable[[Exception], float]:
        """For one request. Given what a try raised, it says how long to wait, or gives up."""
        pauses = engine.pauses()

        def pause_after(error: Exception) -> float:
            if isinstance(error, Error | MemoryError):
                raise error
            failure, (spent, pause) = engine.failure_of(error), next(pauses)
            patience = engine.patience()
            # These begin all work on a bucket, and so are where a wrong endpoint shows.
            is_first = not self._reached and doing != "write" and name in ("", MANIFEST)
            if is_first and not failure.answered:
                patience = min(patience, engine.FIRST_PATIENCE)
            missing = isinstance(error, FileNotFoundError)
            if failure.passing and not missing and spent < patience:
                return pause
            raise (NoSuchObjectError if missing else StorageError)(
                f"Cannot {doing} {self.name_of(name)}: {failure.reason}. {failure.advice}."
            ) from None

        return pause_after

    def _request(self, attempt: Callable[[], R], name: str, doing: str = "read") -> R:
        pause_after = None
        while True:
            try:
                result, self._reached = attempt(), True
                return result
            except Exception as error:
                pause_after = pause_after or self.retries(name, doing)
                pause = pause_after(error)
            time.sleep(pause)

    def each(self, action: Callable[[T], R], items: Sequence[T]) -> list[R]:
        if len(items) <= 1:
            return [action(item) for item in items]
        pool = self._pools.get(None, lambda: ThreadPoolExecutor(REQUESTS, "fmtbench-bucket"))
        return list(pool.map(action, items))

    def close(self) -> None:
        self._pools.clear()

    def _get(self, name: str, span: Any = None) -> Any:
        answer = self.client.get(name, options={"range": span} if span else None)
        tag = _tag(answer.meta)
        if tag and tag != (self.tags.setdefault(name, tag) or tag):
            raise ReplacedError(
                f"{self.name_of(name)} was replaced while it was open. Open it again."
            )
        return answer

    def fetch(self, name: str, span: tuple[int, int] | None = None, size: int | None = None) -> Any:
        """A buffer of the object or a span of it. `size` is what the whole must have."""

        def attempt() -> Any:
            answer = self._get(name, span)
            if size not in (None, found := answer.meta["size"]):
                raise damaged(self.name_of(name), f"it has {found:,} bytes, not {size:,}")
            if len(data := answer.bytes()) != (span[1] - span[0] if span else found):
                raise EOFError("short body")
            self.meter.add(len(data))
            return data

        return self._request(attempt, name)

    def read(self, name: str) -> bytes:
        name = name.removeprefix("./")
        data = bytes(self.fetch(name))
        self.tags.pop(name, None)  # There may be millions of these, each read whole.
        return data

    def open(self, name: str) -> BinaryIO:
        stream, done = None, 0

        def next_chunk() -> Any:
            """A stream that has broken off is taken up where it stopped."""
            nonlocal stream, done
            # It is put back only once it has given a chunk.
            current, stream = stream, None
            if current is None:
                answer = self._get(name, {"offset": done} if done else None)
                current = iter(answer.stream(STREAM_BUFFER))
            chunk = next(current, b"")
            stream, done = current, done + len(chunk)
            self.meter.add(len(chunk))
            return chunk

        chunks = iter(lambda: self._request(next_chunk, name) or None, None)
        return io.BufferedReader(_ChunkStream(chunks), STREAM_BUFFER)

    def ranged(self, names: Sequence[str], sizes: Sequence[int]) -> Ranged:
        return _RangedObjects(self, names, sizes)

    def seekable(self, name: str, size: int) -> Any:
        return _SeekableObject(lambda start, stop: self.fetch(name, (start, stop), size), size)

    def zarr_store(self) -> Any:
        from fmtbench.storage.zarr import BucketStore

        return BucketStore(self.client, self.retries, self.meter)

    def require_writable(self) -> None:
        if self.place.scheme not in WRITABLE:
            raise UsageError(
                f"{self.place} can only be read. To write, give an s3://, gs:// or az:// URL."
            )

    def listing(self) -> dict[str, tuple[int, str | None]]:
        """The size and the tag of every object. obstore asks for them a page at a time."""

        def attempt() -> dict[str, tuple[int, str | None]]:
            # Consoles make an empty object for a folder, whose name here is "".
            return {e["path"]: (e["size"], _tag(e)) for e in self._objects("") if e["path"]}

        return self._request(attempt, "", "list")

    def _objects(self, prefix: str) -> list[Any]:
        """obstore fails a whole listing for one key such as `a//b`, so that is listed around."""
        from obstore.exceptions import InvalidPathError

        with suppress(InvalidPathError):
            return [each for page in self.client.list(prefix) for each in page]
        with suppress(InvalidPathError):
            level = self.client.list_with_delimiter(prefix)
            return [*level["objects"], *chain(*map(self._objects, level["common_prefixes"]))]
        # One name stands for those that cannot be spelled. Digits and letters sort after them.
        found = [{"path": f"{prefix}//", "size": 0, "e_tag": None}]
        with suppress(InvalidPathError):
            found += chain(*self.client.list(prefix, offset=f"{prefix}/0".lstrip("/")))
        return found

    def put(self, name: str, content: Path | bytes) -> None:
        self._request(lambda: self.client.put(name, content), name, "write")

    def version(self, name: str) -> Version | None:
        try:
            found = self._request(lambda: self.client.get(name).meta, name)
        except NoSuchObjectError:
            return None
        return {key: found[key] for key in ("e_tag", "version") if found[key]}

    def replace(self, name: str, content: bytes, version: Version | None) -> bool:
        """Writes the object if it still has this version, or with None, if it is still absent."""
        from obstore.exceptions import AlreadyExistsError, PreconditionError

        def attempt() -> bool:
            try:
                self.client.put(name, content, mode="create" if version is None else version)
            except (AlreadyExistsError, PreconditionError):
                # An earlier try may have arrived, and only its answer been lost.
                return bool(self.version(name)) and self.read(name) == content
            except Exception as error:
                if not engine.lacks_conditions(error):
                    raise
                if self.version(name) != version:
                    return False
                self.client.put(name, content)
            return True

        return self._request(attempt, name, "write")

    def put_files(self, source: Path, names: Sequence[str]) -> None:
        self.each(lambda name: self.put(name, source / name), names)

    def delete(self, names: Sequence[str]) -> None:
        """One that is not there is no error, though some stores say so."""
        try:
            self._request(lambda: names and self.client.delete(list(names)), "", "delete from")
        except NoSuchObjectError:
            if len(names) > 1:
                self.each(lambda name: self.delete([name]), names)


def _tag(metadata: Any) -> str | None:
    return (metadata["e_tag"] or "").strip('"') or None


class _ChunkStream(io.RawIOBase):
    """A Python file over one request, for a library that wants a file.

    obstore's own reader has no `readinto`, which h5py calls, and does not show each answer's tag
    and size, by which a replaced object is noticed.
    """

    def __init__(self, chunks: Iterator[Any]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(target), len(self._rest))
        target[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


class _SeekableObject(io.RawIOBase):
    """Each read is a call of `fetch(start, stop)`."""

    def __init__(self, fetch: Callable[[int, int], Any], size: int) -> None:
        self._fetch, self._size, self._at = fetch, size, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, target: Any) -> int:
        start, self._at = self._at, max(self._at, min(self._at + len(target), self._size))
        if self._at > start:
            memoryview(target)[: self._at - start] = self._fetch(start, self._at)
        return self._at - start


class _RangedObjects(Ranged):
    # A request takes about as long as this many bytes do, even from a store nearby.
    merge_gap = 64 << 10

    _store: Bucket

    def _joined(self, spans: list[Span]) -> Array:
        requests = [
            (file, offset + done, min(REQUEST_BYTES, length - done))
            for file, offset, length in spans
            for done in range(0, length, REQUEST_BYTES)
        ]
        pieces = self._store.each(self._fetch, requests)
        return pieces[0] if len(pieces) == 1 else np.concatenate([np.empty(0, np.uint8), *pieces])

    def _fetch(self, span: Span) -> Array:
        file, offset, length = span
        data = self._store.fetch(self._names[file], (offset, offset + length), self._sizes[file])
        return np.frombuffer(data, np.uint8)

    def close(self) -> None:
        self._store.close()
