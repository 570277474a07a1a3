"""The datasets of an HDF5 file by name, which are opened only when they are asked for."""

import os
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any

import h5py

from fmtbench.formats.hdf5.read import open_file
from fmtbench.formats.scanning import Refusal
from fmtbench.sources.roles import role_of

# Links to groups can stand for far more names than a file holds.
_MOST_ALIASES, _MOST_DEPTH = 1_000_000, 64


class Tree(Mapping[str, Any]):
    """Links within the file are followed. Those that leave it never are."""

    def __init__(self, path: Path) -> None:
        self.file, self.strays = open_file(path), list[str]()
        # The address of each dataset, which is the same for all its names.
        self.addresses: dict[str, int] = {}
        self._seen, self._aliases = set[int](), 0
        self._enter(self.file.id, "", (h5py.h5o.get_info(self.file.id).addr,))

    def _enter(self, group: Any, prefix: str, above: tuple[int, ...]) -> None:
        # Soft links come last, so that a dataset's own name is its first.
        kinds = {link: group.links.get_info(link).type for link in group}
        for link in sorted(kinds, key=lambda link: (kinds[link] != h5py.h5l.TYPE_HARD, link)):
            name = prefix + os.fsdecode(link)
            if kinds[link] != h5py.h5l.TYPE_HARD and (why := self._unreachable(name)):
                if role_of(name) in ("image", "label", "mask"):
                    raise Refusal(
                        f"its {name} is {why}",
                        "Copy the values themselves into it, as h5repack --merge does.",
                    )
                self.strays.append(f"{name}, {why}")
                continue
            found = h5py.h5o.get_info(group, link)
            self._aliases += found.addr in self._seen
            self._seen.add(found.addr)
            if self._aliases > _MOST_ALIASES or len(above) > _MOST_DEPTH:
                raise Refusal(
                    f"it is past the limits of {_MOST_ALIASES:,} links and {_MOST_DEPTH} levels",
                    "Copy the samples into a plainer file.",
                )
            if found.type == h5py.h5o.TYPE_DATASET:
                self.addresses[name] = found.addr
            elif found.type == h5py.h5o.TYPE_GROUP and found.addr not in above:
                self._enter(h5py.h5g.open(group, link), f"{name}/", (*above, found.addr))

    def _unreachable(self, name: str) -> str | None:
        """A step at a time, since HDF5 would open any file that a link on the way names."""
        links, reached, steps = self.file.id.links, "/", name.split("/")
        for _ in range(4 * _MOST_DEPTH):
            if not (steps := [step for step in steps if step not in ("", ".")]):
                return None
            path = os.fsencode(posixpath.join(reached, steps.pop(0)))
            with suppress(KeyError, RuntimeError):
                kind = links.get_info(path).type
                if kind == h5py.h5l.TYPE_HARD:
                    reached = os.fsdecode(path)
                elif kind == h5py.h5l.TYPE_SOFT:
                    target = os.fsdecode(links.get_val(path))
                    reached, steps = (
                        "/" if target[:1] == "/" else reached,
                        target.split("/") + steps,
                    )
                else:
                    return f"a link to another file, {os.fsdecode(links.get_val(path)[0])}"
                continue
            break
        return "a link that leads nowhere"

    def __getitem__(self, name: str) -> Any:
        array = self.file[os.fsencode(name)]
        settings = array.id.get_create_plist()
        if settings.get_external_count() or settings.get_layout() == h5py.h5d.VIRTUAL:
            raise Refusal(
                f"its {name} takes its bytes from another file, which could be any or none",
                "Give those files themselves, or copy the values in with h5repack -l CONTI.",
            )
        for number in range(settings.get_nfilters()):
            code, _, _, title = settings.get_filter(number)
            _require_filter(name, code, title)
        return array

    def __contains__(self, name: object) -> bool:
        return name in self.addresses

    def __iter__(self) -> Iterator[str]:
        return iter(self.addresses)

    def __len__(self) -> int:
        return len(self.addresses)


def _require_filter(name: str, code: int, title: bytes) -> None:
    if h5py.h5z.filter_avail(code):
        return
    way_out = "Set HDF5_PLUGIN_PATH to the folder of its plugin, or save the file with gzip."
    try:
        import_module("hdf5plugin")  # Importing it registers its filters.
    except ImportError:
        way_out = (
            "For Blosc, LZ4, Zstandard and the other usual ones, install fmtbench with its extra: "
            ".[hdf5]"
        )
    if not h5py.h5z.filter_avail(code):
        called = "".join(f" ({word})" for word in islice(os.fsdecode(title).split(), 1))
        raise Refusal(
            f"its {name} is compressed with the filter {code}{called}, which is not installed",
            way_out,
        )
