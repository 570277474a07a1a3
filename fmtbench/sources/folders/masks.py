"""Pairing each image with the mask that has its name."""

import os
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from fmtbench.core.errors import SourceError
from fmtbench.core.strings import Strings
from fmtbench.sources.files.walk import Walk, stem_of
from fmtbench.sources.options import IMAGES_ALONE
from fmtbench.sources.roles import MASK_ENDING, image_stem
from fmtbench.sources.samples.table import Table


def with_masks(table: Table, folder: Path) -> Table:
    if not folder.is_dir():
        raise SourceError(f"The masks' folder {folder} does not exist. Check --masks.")
    if "mask" in table.kinds:
        raise SourceError(f"{table.name} already names its masks. Leave out --masks.")
    walk = Walk(Path(os.path.abspath(folder)))
    files = list(walk.files(""))
    by_path, by_name = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for file in files:
        for stem in {stem_of(file), image_stem(stem_of(file))}:
            by_path[stem].append(file)
            by_name[os.path.basename(stem)].append(file)
    paths, owners = [], dict[str, str]()
    for key in table.keys:
        exact = by_path.get(stem_of(key))
        found = exact or by_name.get(os.path.basename(stem_of(key)), [])
        if len(found) > 1:
            raise SourceError(
                f"The mask of {key} could be {found[0]} or {found[1]} in {folder}. Remove one, or "
                "pair them in a list file."
            )
        if found and stem_of(owners.setdefault(found[0], key)) != stem_of(key):
            raise SourceError(
                f"{folder / found[0]} could be the mask of {owners[found[0]]} or of {key}. Lay the "
                "masks out like the images, or pair them in a list file."
            )
        # A mask that is not there fails its sample by name, like any unreadable file.
        paths.append(str(walk.root / (found[0] if found else f"{stem_of(key)}.png")))
    if not owners:
        raise SourceError(
            f"No file in {folder} is named like an image of {table.name}, such as "
            f"{table.keys[0]}. Name each mask as its image, or pair them in a list file."
        )
    walk.left_out["mask with no image"] += len(files) - len(owners)
    return replace(masked(table, paths), left_out=table.left_out + walk.left_out)


def masked(table: Table, paths: list[str]) -> Table:
    kinds, files = table.kinds | {"mask": "mask"}, table.paths | {"mask": Strings.of(paths)}
    return replace(table, kinds=kinds, paths=files)


def masks_among(table: Table) -> tuple[Table, list[str]]:
    """The images and their masks, if most have one beside them, as `a.jpg` has `a_mask.png`."""
    if table.kinds["image"] != "image" or not re.search(MASK_ENDING.encode(), table.keys.text):
        return table, []
    masks = defaultdict[str, list[str]](list)
    for key in table.keys:
        if (own := image_stem(stem := stem_of(key))) != stem:
            masks[own].append(key)
    apart = {key for keys in masks.values() for key in keys}
    rows = np.flatnonzero([key not in apart for key in table.keys])
    stems = [stem_of(table.keys[row]) for row in rows.tolist()]
    if 2 * sum(stem in masks for stem in stems) <= len(stems):
        return table, []
    for first, second, *_ in (masks[stem] for stem in stems if len(masks.get(stem, ())) > 1):
        raise SourceError(
            f"In {table.name}, {first} and {second} look like masks of one image. Pair the right "
            f"ones in a list file, or read every file as an image with --columns {IMAGES_ALONE}."
        )
    return table.take(rows), [masks.get(stem, [f"{stem}_mask.png"])[0] for stem in stems]
