"""Telling splits by name. Training on the test set by accident would be worse than any error."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import reduce
from operator import and_

# Words that mean one split. `dev` and `eval` are val too, but no two of these are ever merged.
_SPELLINGS = {
    "trainval": "trainval(?:id|idation)?",
    "train": "train(?:ing)?|data_batch",
    "minival": "minival",
    "val": "val(?:id|idate|idation)?",
    "dev": "dev(?:el|elopment)?",
    "eval": "eval(?:uation)?",
    "test": "test(?:ing)?",
}
_USUAL = {"trainval": "train", "dev": "val", "eval": "val"}
_ANY = "|".join(f"(?P<{name}>{words})" for name, words in _SPELLINGS.items())
_FILLER = "(?:set|data|dataset|images?|imgs?|split)"
WORD = re.compile(f"(?<![a-z])(?:{_ANY}){_FILLER}?(?![a-z])")
# As in "cifartrain" or "mnist_te". These also occur by chance, so they count only against another.
_RUN_TOGETHER = re.compile(_ANY)
_SHORT = re.compile(r"(?<![a-z])(?:(?P<train>trn?)|(?P<val>va|vld?)|(?P<test>te|ts|tst))(?![a-z])")


def _spaced(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).lower()


def _words(name: str, pattern: re.Pattern[str]) -> list[str]:
    """Those nearest to the file come first."""
    steps = reversed(_spaced(name).split("/"))
    return [str(found.lastgroup) for step in steps for found in pattern.finditer(step)]


def _rest(name: str) -> str:
    """What a name says beside its split: `seg` for `seg_train`, and nothing for `test_data2`."""
    spaced = _spaced(name)
    pattern = next((each for each in (WORD, _RUN_TOGETHER) if each.search(spaced)), _SHORT)
    words = re.findall(r"[^\W\d_]+", pattern.sub(" ", spaced))
    return " ".join(word for word in words if not re.fullmatch(_FILLER, word))


def split_of(name: str) -> str:
    return next(iter(_words(name, WORD)), "")


def is_split(name: str) -> bool:
    """Whether it names a split and nothing else, as `val2017` does and `bullet_train` does not."""
    return bool(split_of(name)) and not _rest(name)


def splits_of(names: Sequence[str]) -> list[str]:
    """The split of each, or "". Words that all the names have tell nothing."""
    found = _told_apart(names, WORD)
    for pattern in (_RUN_TOGETHER, _SHORT):
        if "" in found and len({*(loosely := _told_apart(names, pattern))} - {""}) > 1:
            found = [strict or loose for strict, loose in zip(found, loosely, strict=True)]
    usual = Counter(_USUAL.get(word, word) for word in {*found})
    renamed = {word: name for word, name in _USUAL.items() if usual[name] == 1}
    return [renamed.get(word, word) for word in found]


def _told_apart(names: Sequence[str], pattern: re.Pattern[str]) -> list[str]:
    words = [Counter(_words(name, pattern)) for name in names]
    common = reduce(and_, words)
    return [next(iter(each - common), "") for each in words]


def split_folders(names: Sequence[str]) -> list[str]:
    """Those that name splits, among folders that could be classes such as `test_tube`."""
    if len(names) > 1 and all(found := splits_of(names)) and len({*found}) > 1:
        rests = {*map(_rest, names)}
        if len(rests) == 1 or "" in rests:
            return [*names]
    rivals = defaultdict[str, set[str]](set)
    for name in (named := [*filter(split_of, names)]):
        rivals[_rest(name)].add(split_of(name))
    return [name for name in named if is_split(name) or len(rivals[_rest(name)]) > 1]


def in_order(names: Iterable[str]) -> list[str]:
    """The training split first, and the test split last."""
    order = ["train", *_SPELLINGS, ""]
    return sorted(names, key=lambda name: order.index(split_of(name)))


def is_held_out(name: str) -> bool:
    """Whether it names a validation or a test set, and no training set."""
    words = {_USUAL.get(word, word) for word in _words(name, WORD)}
    return bool(words) and "train" not in words
