"""What the files of a converted dataset are called."""

import re
from collections.abc import Iterable
from pathlib import Path

from fmtbench.core.index import INDEX
from fmtbench.core.manifest import MANIFEST, Manifest

SKIPPED = "fmtbench-skipped.tsv"
SPARE_INDEX = "fmtbench-index-earlier.npz"
_SHARD = re.compile(r"shard-\d{5,}(-\d{5,})?\.[a-z0-9]+(\.db)?")
_NUMBERED = re.compile(r"fmtbench-(index-\d{5,}\.npz|skipped-\d{5,}\.tsv)")


def is_shard(name: str) -> bool:
    return _SHARD.fullmatch(name) is not None


def is_our_name(name: str) -> bool:
    fixed = (MANIFEST, INDEX, SPARE_INDEX, SKIPPED)
    return name in fixed or is_shard(name) or _NUMBERED.fullmatch(name) is not None


def numbered(name: str, number: int) -> str:
    """An index or a list of skipped samples, named after the first shard that came with it."""
    return Path(name).with_stem(f"{Path(name).stem}-{number:05d}").name if number else name


def number_of(name: str) -> int:
    found = re.search(r"\d+", name)
    return int(found[0]) if found else 0


def unlisted(names: Iterable[str], manifest: Manifest) -> set[str]:
    """Those that are named as a dataset's files are, and that this one does not have."""
    listed = {file.name.partition("/")[0] for file in manifest.files + manifest.notes}
    return {name for name in names if is_our_name(name)} - listed - {MANIFEST}


def next_shard(manifests: Iterable[Manifest]) -> int:
    """The number after those of all their shards."""
    return 1 + max((number_of(part.name) for each in manifests for part in each.parts), default=-1)
