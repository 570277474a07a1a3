"""Putting names and numbers into messages and files."""

import os
import re
from collections.abc import Iterable, Sequence


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def printable(text: str) -> str:
    """`text` with control characters and undecodable bytes spelled out, so that it stays text."""
    return re.sub(
        r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]",
        lambda match: ascii(match[0])[1:-1],
        text,
    )


def spreadsheet_text(text: str) -> str:
    """`text` such that a spreadsheet shows it and does not take it for a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def pattern_for(names: Sequence[str]) -> str:
    """The one name, or a star between what they all begin and end with."""
    if len(names) == 1:
        return names[0]
    start = os.path.commonprefix(names)  # noqa: RUF071
    end = os.path.commonprefix([name[len(start) :][::-1] for name in names])  # noqa: RUF071
    return f"{start}*{end[::-1]}"


def names_in(value: str | Iterable[str]) -> tuple[str, ...]:
    """From a list, from "a,b", or from both at once, without repeats."""
    texts = [value] if isinstance(value, str) else value
    names = (name.strip() for text in texts for name in text.split(","))
    return tuple(dict.fromkeys(name for name in names if name))
