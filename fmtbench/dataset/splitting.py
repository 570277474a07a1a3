"""`fmtbench.split`."""

import hashlib
import warnings
from collections.abc import Iterable, Sequence
from typing import Any
from unicodedata import normalize

import numpy as np

from fmtbench.core.columns import Array
from fmtbench.core.errors import UsageError, require_choice, require_whole
from fmtbench.core.tables import spelled
from fmtbench.dataset.base import Dataset, apportion
from fmtbench.dataset.subset import samples_behind, subset


def split(
    dataset: Any,
    sizes: Sequence[float],
    seed: int = 0,
    *,
    stratify: bool = False,
    by: str = "key",
    groups: str | Sequence[Any] | Array | None = None,
) -> list[Any]:
    """Random parts that share no image.

    With shares, an image's part depends on its name and the seed alone, so it stays there however
    the dataset is converted, merged or added to. The parts then have about those shares.

    Args:
        dataset: Any map-style dataset. An `ImageFolder` gives `ImageFolder`s.
        sizes: Shares that add up to 1, or exact numbers that add up to the number of samples.
        seed: Decides which images go where.
        stratify: Whether each class is divided in exactly the same proportions.
        by: "key" keeps all samples of one file together. "position" takes each by itself.
        groups: The name of a column, such as "patient", or a value for each sample. A group stays
            together, in the part that its value and the seed decide.
    """
    require_choice("value of by", by, ("key", "position"))
    require_whole("seed", seed, 0)
    whole, total = samples_behind(dataset), sum(sizes)
    in_shares = abs(total - 1) < 1e-6
    if min(sizes, default=-1) < 0 or not (in_shares or total == len(whole)):
        raise UsageError(f"The sizes {list(sizes)} must add up to 1, or to {len(whole):,}.")
    names = whole.origins.names(whole.keys) if by == "key" else map(str, range(len(whole)))
    draws = _draws(names, seed)
    if groups is not None:
        draws = _by_group(_draws(_group_names(whole, groups), seed), draws)
    if in_shares and not stratify:
        parts = np.searchsorted(np.cumsum(sizes)[:-1] / total, draws / 2.0**53, "right")
    else:
        parts = _exactly(whole, draws, sizes, stratify)
    chosen = [np.flatnonzero(parts == number) for number in range(len(sizes))]
    if any(size and not len(part) for size, part in zip(sizes, chosen, strict=True)):
        warnings.warn(
            f"A part of {dataset} is empty, since it has few images or groups. "
            "Give exact numbers as sizes.",
            stacklevel=2,
        )
    return [subset(dataset, part) for part in chosen]


def _group_names(dataset: Dataset, groups: Any) -> list[str]:
    values = np.asarray(dataset.columns[groups] if isinstance(groups, str) else groups)
    if values.shape != (len(dataset),):
        raise UsageError(f"groups needs one value for each of the {len(dataset):,} samples.")
    names = [normalize("NFC", spelled(value)).strip() for value in values.tolist()]
    if "" in names:
        raise UsageError(
            f"{dataset.keys[names.index('')]!r} has no group. Give it one, or leave it out with "
            "fmtbench.subset."
        )
    # One list's 007 is read as a number, and another's as text.
    return [name.lstrip("0") or "0" if name.isdecimal() else name for name in names]


def _by_group(draws: Array, images: Array) -> Array:
    """Groups that share an image become one, which has the draw of one of them."""
    distinct, groups = np.unique(draws, return_inverse=True)
    # Its low bits choose that one. The least draw would favour the first part.
    ranked = distinct[np.argsort(distinct.byteswap())]
    ranks = np.argsort(ranked)[groups]
    sets = [np.unique(images, return_inverse=True)[1], groups]
    while True:
        before = ranks
        for numbers in sets:
            least = np.full(len(ranks), len(ranked))
            np.minimum.at(least, numbers, ranks)
            ranks = least[numbers]
        if np.array_equal(before, ranks):
            chosen: Array = ranked[ranks]
            return chosen


def _draws(names: Iterable[str], seed: int) -> Array:
    """53 random bits for each sample, which are the same for samples of the same name."""
    # A salt that no release of numpy can change, since people keep their splits for years.
    salt = hashlib.blake2b(b"%d" % seed, digest_size=16).digest()
    encoded = (name.encode(errors="surrogateescape") for name in names)
    hashes = b"".join(hashlib.blake2b(name, digest_size=8, salt=salt).digest() for name in encoded)
    draws: Array = np.frombuffer(hashes, "<u8") >> np.uint64(11)
    return draws


def _exactly(dataset: Dataset, draws: Array, sizes: Sequence[float], stratify: bool) -> Array:
    """Each sample's part. Sources are divided in turn, so that a later one moves no image."""
    labels = dataset.labels if stratify else np.zeros(len(dataset), np.int8)
    if labels.ndim != 1:
        raise UsageError("stratify needs one label for each sample, and these have several.")
    # Images are in the order of their draws.
    _, firsts, images, weights = np.unique(draws, True, True, True)
    sources, labels = dataset.origins.numbers[firsts], labels[firsts]
    # Exact numbers count samples. Shares count images, which a new caption must not move.
    weights = np.ones_like(weights) if abs(sum(sizes) - 1) < 1e-6 else weights
    parts, filled = np.empty(len(firsts), np.int64), np.zeros(len(sizes), np.int64)
    for source in np.unique(sources):
        own = np.flatnonzero(sources == source)
        room = np.maximum(apportion(sizes, filled.sum() + weights[own].sum()) - filled, 0)
        parts[own] = _dealt(labels[own], weights[own], apportion(room, weights[own].sum()))
        filled += np.bincount(parts[own], weights[own], len(sizes)).astype(np.int64)
    return parts[images]


def _dealt(labels: Array, weights: Array, counts: Array) -> Array:
    """Gives each class its share of each part's count, and each part a run of the class."""
    # Classes stand in the order of their first images, which does not depend on their numbers.
    _, firsts, classes = np.unique(labels, return_index=True, return_inverse=True)
    lined_up = np.argsort(firsts[classes], kind="stable")
    # The parts take turns along the line, evenly spaced, and a class's turns are then sorted.
    turns = np.concatenate([(np.arange(count) + 0.5) / max(1, count) for count in counts])
    dealt = np.repeat(np.arange(len(counts)), counts)[np.argsort(turns, kind="stable")]
    dealt = dealt[np.lexsort((dealt, np.repeat(firsts[classes][lined_up], weights[lined_up])))]
    parts = np.empty_like(lined_up)
    parts[lined_up] = dealt[np.cumsum(weights[lined_up]) - (weights[lined_up] + 1) // 2]
    return parts
