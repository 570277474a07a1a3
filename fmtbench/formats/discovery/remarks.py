"""What the names in a dataset say beyond its columns, and the notes that tell its user."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from urllib.parse import unquote

from fmtbench.core.columns import offsets_of
from fmtbench.core.strings import Strings
from fmtbench.core.text import counted
from fmtbench.formats.discovery.labels import as_numbers
from fmtbench.formats.scanning import KEY
from fmtbench.formats.survey import NUMBERS, TEXT, Column, ScanResult
from fmtbench.sources.roles import role_in
from fmtbench.sources.samples.labels import numbered
from fmtbench.sources.splits import split_of, splits_of
from fmtbench.sources.summary import some_of

# The column of labels that come from the folders in the samples' keys.
FOLDERS = "__folder__"
# The column that holds the name of each sample's file, for --fields.
FILES = "__file__"


def quoted(names: Iterable[str]) -> str:
    return some_of([*map(repr, names)])


def remarks_on(scans: Mapping[str, ScanResult]) -> list[str]:
    notes = [*dict.fromkeys(note for scan in scans.values() for note in scan.notes)][:10]
    if strays := [name for scan in scans.values() for name in scan.strays]:
        names = quoted([*dict.fromkeys(strays)])
        notes.append(f"Left out, as part of no sample: {counted(len(strays), 'item')} ({names}).")
    return notes


def classes_by_folder(keys: Column) -> tuple[tuple[Column, list[str]] | None, list[str]]:
    """Labels and their names, if the keys are the paths of a tree of class folders. Then notes."""
    paths = [key.removeprefix("./") for key in keys.texts or ()]
    start = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071
    folders = [path[start:].partition("/")[0] for path in paths if "/" in path[start:]]
    # A folder for each sample is no class.
    if not 1 < len({*folders}) < len(folders):
        return None, []
    names, labels = numbered(folders)
    apart = all(len({*folders[a:b]}) == 1 for a, b in pairwise(offsets_of(keys.counts)))
    if len(folders) < len(paths) or apart or all(map(split_of, names)):
        return None, [
            f"Its samples lie in the folders {quoted(names)}, which were not taken for classes. "
            "If they are, unpack them into one folder and give that."
        ]
    column = Column(NUMBERS, keys.counts, 0, labels.dtype.str, (), labels)
    return (column, names), [f"The classes are the folders in its keys: {quoted(names)}."]


def names_of_files(files: Iterable[str], counts: tuple[int, ...]) -> Column:
    stems = zip(map(_stem, files), counts, strict=True)
    return Column(TEXT, counts, texts=Strings.of(s for s, count in stems for _ in range(count)))


def partitions(files: Sequence[str], counts: tuple[int, ...]) -> dict[str, Column]:
    """Spark and pyarrow move a column into the names of folders: `label=cat/part-0.parquet`."""
    each = [dict(re.findall(r"([^/=]+)=([^/]*)/", file)) for file in files]
    found = {}
    for name in (name for name in each[0] if all(name in own for own in each)):
        texts = (unquote(own[name]) for own, n in zip(each, counts, strict=True) for _ in range(n))
        found[name] = as_numbers(Column(TEXT, counts, texts=Strings.of(texts)))
    return found


def side_by_side(scans: dict[str, ScanResult]) -> dict[str, dict[str, tuple[str, str]]]:
    """Moves the columns of `train_y.h5` into the scan of `train_x.h5`.

    It returns, for each such file, the file and the name there of each column that it has gained.
    """
    roles = {name: role_in(name) for name in scans}
    images = {rest: name for name, (role, rest) in roles.items() if role == "image"}
    gained = defaultdict[str, dict[str, tuple[str, str]]](dict)
    for name, (role, rest) in roles.items():
        if role in ("label", "mask") and (main := images.get(rest)):
            own, columns = scans.pop(name), scans[main].columns
            for theirs, column in own.columns.items():
                ours = role if len(own.columns.keys() - {KEY}) == 1 and theirs != KEY else theirs
                if columns.setdefault(ours, column) is column:
                    gained[main][ours] = name, theirs
                    scans[main].classes[ours] = own.classes.get(theirs, [])
    return dict(gained)


def classes_by_file(files: Iterable[str]) -> list[str]:
    """A note, if files without labels may each be a class, as ImageNet's tars are."""
    stems = sorted({*map(_stem, files)})
    numbered_alike = len({re.sub(r"\d+", "0", stem) for stem in stems}) == 1
    # Shards are numbered from about 0, or with few gaps.
    runs = zip(*(re.findall(r"\d{1,18}", stem) for stem in stems), strict=False)
    spans = (max(map(int, run)) - min(map(int, run)) for run in runs)
    if (numbered_alike and max(spans, default=0) < 10 * len(stems)) or all(splits_of(stems)):
        return []
    way_out = f"If each is a class, pass --fields label={FILES}."
    return [f"The samples have no labels, and lie in the files {quoted(stems)}. {way_out}"]


def _stem(file: str) -> str:
    return os.path.splitext(re.sub(r"\.(gz|xz|bz2)$|/data\.mdb$", "", file))[0]
