"""Telling splits by name. Training on the test set by accident would be worse than any error."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from operator import and_

ORDER = ("train", "val", "test")
# Words that mean one split. `dev` and `eval` are val too, but no two of these are ever merged.
_SPELLINGS = {
    "trainval": "trainval(?:id|idation)?",
    "train": "train(?:ing)?|data_batch",
    "val": "val(?:id|idate|idation)?",
    "dev": "dev(?:el|elopment)?",
    "eval": "eval(?:uation)?",
    "test": "test(?:ing)?",
}
_USUAL = {"trainval": "train", "dev": "val", "eval": "val"}
_ANY = "|".join(f"(?P<{name}>{words})" for name, words in _SPELLINGS.items())
WORD = re.compile(f"(?<![a-z])(?:{_ANY})(?:set|data|dataset|images)?(?![a-z])")
# As in "cifartrain" or "mnist_te". These also occur by chance, so they count only against another.
_RUN_TOGETHER = re.compile(_ANY)
_SHORT = re.compile(r"(?<![a-z])(?:(?P<train>trn?)|(?P<val>va|vld?)|(?P<test>te|ts|tst))(?![a-z])")


def _words(name: str, pattern: re.Pattern[str]) -> list[str]:
    """Those nearest to the file come first."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).lower()
    steps = reversed(spaced.split("/"))
    return [str(found.lastgroup) for step in steps for found in pattern.finditer(step)]


def split_of(name: str) -> str:
    return next(iter(_words(name, WORD)), "")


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


def is_held_out(name: str) -> bool:
    """Whether it names a validation or a test set, and no training set."""
    words = {_USUAL.get(word, word) for word in _words(name, WORD)}
    return bool(words) and "train" not in words
