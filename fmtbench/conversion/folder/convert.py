"""`fmtbench.convert` and `fmtbench verify` for the format `folder`."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from fmtbench.conversion.dataset_source import paths_in
from fmtbench.conversion.execute import Progress
from fmtbench.conversion.folder.files import Files
from fmtbench.conversion.folder.record import Record, path_of
from fmtbench.conversion.folder.settings import CopySettings
from fmtbench.conversion.folder.tree import tree_of
from fmtbench.conversion.folder.writing import Copying
from fmtbench.conversion.prepare import BadSampleError
from fmtbench.conversion.settings import Settings
from fmtbench.conversion.transaction import Conversion, Transaction
from fmtbench.conversion.verify import damaged_files
from fmtbench.core.errors import DatasetError, UsageError
from fmtbench.core.manifest import is_dataset, is_intact, sha256_of
from fmtbench.core.resources import usable_cores
from fmtbench.core.urls import Place
from fmtbench.formats import FOLDER
from fmtbench.images.codec import open_image
from fmtbench.images.headers import stored_size
from fmtbench.sources.options import PathLike, SourceOptions
from fmtbench.storage.stores import store_at


def make_copy(
    source: Any,
    run: Transaction,
    settings: Settings,
    options: SourceOptions,
    as_is: tuple[str, ...],
    progress: Progress,
) -> Conversion:
    paths = paths_in(source)
    if run.staging.uploads:
        raise UsageError("The format folder is for a disk. Convert there, and then upload it.")
    if not paths or any(is_dataset(Path(path)) for path in paths):
        raise UsageError("The format folder copies files. Give a folder of images, or a list file.")
    if settings.encoding == "raw":
        raise UsageError("The format folder holds image files. Leave out --encoding raw.")
    target = Path(run.staging.out, FOLDER)
    tree = tree_of(paths, options, target)
    rules = CopySettings(
        settings.resize,
        settings.encoding,
        settings.quality,
        run.skip_errors,
        as_is,
        masks=None if options.masks is None else tree.key_of(options.masks),
        root=None if options.root is None else tree.key_of(options.root),
        columns=options.columns,
        charset=options.charset,
        drawn_on=options.drawn_on,
    )
    files = {"": tree.table(" and ".join(map(str, paths)))}
    result = Copying(**vars(run), tree=tree, rules=rules).convert(files, settings, progress)
    return replace(result, copied=tree.places(paths, options, target))


def damage_in_copy(copy: Path) -> list[str]:
    """A line for each file that is not as it was written, or that was not written at all."""
    try:
        record = Record.of(copy)
    except DatasetError as error:
        return [str(error)]
    found = damaged_files(store_at(copy), record.files)
    found |= {name: "is missing" for name in record.folders if not os.path.isdir(copy / name)}
    for name, to in record.links.items():
        if not os.path.islink(copy / name) or os.readlink(copy / name) != to:
            found[name] = f"is no longer a link to {to}"
    found |= dict.fromkeys(record.strangers(copy), "is not of the copy")
    if found and Record.of(copy) != record:
        return damage_in_copy(copy)  # A writer replaced it meanwhile, which is no damage.
    changed = [f"{path_of(copy)} has been changed"] * (not is_intact(path_of(copy).read_bytes()))
    return changed + [f"{copy / name} {problem}" for name, problem in found.items()]


def differences_of_copy(
    place: Place, paths: Sequence[PathLike], options: SourceOptions
) -> list[str]:
    """A line for each file on which a sound copy and its source disagree."""
    record = Record.of(copy := Path(place))
    tree = tree_of(
        paths, replace(options, charset=options.charset or record.settings.charset), copy
    )
    files, stored = Files(tree, record.settings, copy), {f.name: f.sha256 for f in record.files}

    def difference(key: str, is_picture: bool) -> str | None:
        try:
            data = files.copied(key, is_picture)[0]
        except BadSampleError:
            if key not in stored:
                return None  # It was rightly skipped.
            data = None
        if key not in stored:
            return f"{key} is only in the source"
        if data is None:
            same = os.access(tree.top / key, os.R_OK) and sha256_of(tree.top / key) == stored[key]
        else:
            same = hashlib.sha256(data).hexdigest() == stored[key]
            same = same or (is_picture and _content(data) == _content((copy / key).read_bytes()))
        return None if same else f"{key} differs from the source"

    keys = [*tree.others, *tree.pictures]
    with ThreadPoolExecutor(usable_cores()) as pool:
        found = [*pool.map(difference, keys, (n >= len(tree.others) for n in range(len(keys))))]
    gone = sorted(stored.keys() - {*keys})
    return [*filter(None, found), *(f"{key} is no longer in the source" for key in gone)]


def _content(data: bytes) -> object:
    """Another version of an encoder may write other bytes for the same."""
    image = open_image(data)
    return image.mode, stored_size(data), image.tobytes(), image.getpalette()
