"""Where the time goes when anyone's code makes a sample: reading, decoding or augmenting.

It follows Python's calls, and tells them apart by their library, so nothing is patched. Time in
which another process had the core counts for nothing, so a busy machine does not look like slow
storage.
"""

import re
import resource
import sys
from collections.abc import Iterable, Sequence
from functools import cache
from time import perf_counter, thread_time
from types import CodeType, FrameType
from typing import Any, NamedTuple, Self


class Split(NamedTuple):
    """Seconds. `reading` includes each wait for storage, even one within a decoder."""

    reading: float = 0.0
    decoding: float = 0.0
    augmenting: float = 0.0
    rest: float = 0.0

    @property
    def total(self) -> float:
        return sum(self)


_READING, _DECODING, _AUGMENTING, _REST = range(4)
# A pattern for "module.function", its kind, and whether that holds within a call of another kind.
_KINDS = (
    (r"(_?io|posix|_socket|_ssl|mmap)\.(open|p?read|recv|[fl]?stat|seek|close)", _READING, True),
    (r"torchvision\.io\.image\.read_file|numpy\..*\.(fromfile|load)$", _READING, True),
    (r"(h5py|lmdb|zarr|fsspec|urllib3|botocore|fmtbench\.(storage|formats))\.", _READING, True),
    (r"PIL\.(ImageFile|\w+ImagePlugin)\.|cv2\.im(read|decode)", _DECODING, True),
    (r"(torchvision\.io|skimage\.io|imageio|tifffile|simplejpeg|turbojpeg)\.", _DECODING, True),
    (r"fmtbench\.(images\.(jpeg|codec)\.|transforms\.lazy\._(decod|load)ed)", _DECODING, True),
    (r"PIL\.Image\.(open|convert)$|fmtbench\.transforms\.lazy\.", _DECODING, False),
    (r"(torchvision|monai)\.transforms\.|(albumentations|kornia|imgaug)\.", _AUGMENTING, False),
    (r"timm\.data\.(transforms|auto_augment|random_erasing)\.", _AUGMENTING, False),
    (r"fmtbench\.transforms\.(?!batching|libraries\.fusing)", _AUGMENTING, False),
    (r"(PIL|cv2|skimage|scipy\.ndimage)\.|transformers\.image_", _AUGMENTING, False),
)
_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)
_known: dict[CodeType, tuple[int, bool]] = {}


@cache
def _kind_of(module: object, name: str) -> tuple[int, bool]:
    each = (row[1:] for row in _KINDS if re.match(row[0], f"{module}.{name}"))
    return next(each, (_REST, False))


def _module_of(builtin: Any) -> str:
    """A method names none, and nor do OpenCV's functions."""
    owner = getattr(builtin, "__self__", None)
    return str(builtin.__module__ or ("cv2" if owner is None else type(owner).__module__))


class Profiler:
    """Adds up the time of the `with` blocks of one thread. They run slower, which it allows for."""

    def __init__(self, cost: float | None = None) -> None:
        """`cost` is the seconds that it takes to follow one call or return."""
        self._cost = _cost_of_following() if cost is None else cost
        self._seconds = [0.0] * len(Split._fields)
        # The seconds that following has added, and the libraries that were seen augmenting.
        self.overhead, self.libraries = 0.0, set[str]()
        self._most = float("inf")

    def limited(self, overhead: float) -> Self:
        """The next block is followed only until that has added this many seconds."""
        self._most = self.overhead + overhead
        return self

    def split(self, samples: int = 1) -> Split:
        return Split(*(max(0.0, seconds) / samples for seconds in self._seconds))

    def __enter__(self) -> Self:
        self._stack, self._events, self._mark = [_REST], 0, _clocks()
        self._before, self._following = sys.getprofile(), True
        sys.setprofile(self._follow)
        return self

    def __exit__(self, *_: object) -> None:
        if self._following:
            sys.setprofile(self._before)
            self._following = False
            self._charge(self._stack[-1])

    def _follow(self, frame: FrameType, event: str, argument: Any) -> None:
        stack = self._stack
        was = stack[-1]
        self._events += 1
        if event == "call":
            if (found := _known.get(code := frame.f_code)) is None:
                found = _known[code] = _kind_of(frame.f_globals.get("__name__"), code.co_name)
            stack.append(found[0] if found[1] or was == _REST else was)
        elif event == "c_call":
            kind, always = _kind_of(_module_of(argument), argument.__name__)
            stack.append(kind if always or was == _REST else was)
        elif len(stack) > 1:
            stack.pop()
        if stack[-1] != was:
            self._charge(was)
            if was == _REST and stack[-1] == _AUGMENTING:
                module = _module_of(argument) if event == "c_call" else frame.f_globals["__name__"]
                self.libraries.add(module.partition(".")[0])
        if self.overhead + self._events * self._cost > self._most:
            self.__exit__()

    def _charge(self, kind: int) -> None:
        wall, cpu, sleeps = (now - then for now, then in zip(_clocks(), self._mark, strict=True))
        self._seconds[kind] += cpu - self._events * self._cost
        if sleeps:
            self._seconds[_READING if kind == _DECODING else kind] += max(0.0, wall - cpu)
        self.overhead += self._events * self._cost
        self._events, self._mark = 0, _clocks()


def _clocks() -> tuple[float, float, int]:
    return perf_counter(), thread_time(), resource.getrusage(_THREAD).ru_nvcsw


@cache
def _cost_of_following() -> float:
    def calls() -> float:
        start = thread_time()
        for number in range(100):
            (lambda value: abs(value))(number)
        return thread_time() - start

    plain = min(calls() for _ in range(3))
    with Profiler(0.0):
        followed = min(calls() for _ in range(3))
    return max(0.0, followed - plain) / 400


def profile(dataset: Any, indices: Iterable[Any]) -> Split:
    """The seconds that one sample of a map-style dataset takes, in this thread.

    Of several samples, the first is not counted, since it pays for imports and for compiling.
    """
    keys: Sequence[Any] = [*indices]
    if len(keys) > 1:
        dataset[keys[0]]
        keys = keys[1:]
    with Profiler() as profiler:
        for key in keys:
            dataset[key]
    return profiler.split(max(1, len(keys)))
