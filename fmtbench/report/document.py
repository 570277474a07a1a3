"""A report as plain parts, which each output renders in its own way. All strings are plain text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Text:
    text: str
    # "plain", "lead", "caution" or "small"
    tone: str = "plain"


@dataclass(frozen=True)
class Code:
    language: str
    text: str


@dataclass(frozen=True)
class Number:
    """A cell that sorts by its value."""

    value: float | None
    text: str

    def __str__(self) -> str:
        return self.text


Cell = str | Number


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    def is_numeric(self, column: int) -> bool:
        return any(isinstance(row[column], Number) for row in self.rows)


@dataclass(frozen=True)
class Chart:
    description: str
    # Makes the SVG. Only HTML calls it, so the other outputs do not wait for matplotlib.
    draw: Callable[[], str]


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Card:
    """A verdict, and named facts that support it."""

    title: str
    verdict: str
    facts: Sequence[tuple[str, str]]
    # Another way, which is shown beside this one.
    offer: "Card | None" = None

    @property
    def parts(self) -> "list[Part]":
        facts = (Text(f"{name}: {text}") for name, text in self.facts)
        own: list[Part] = [Heading(self.title), Text(self.verdict, "lead"), *facts]
        return own + (self.offer.parts if self.offer else [])


@dataclass(frozen=True)
class Picture:
    """Outputs other than HTML show the caption alone."""

    caption: str
    png_base64: str


Part = Text | Code | Table | Chart | Heading | Card | Picture


@dataclass(frozen=True)
class Section:
    title: str
    parts: list[Part]
    # Whether the terminal shows it too.
    brief: bool = False

    @classmethod
    def explained(cls, title: str, key: str, parts: list[Part]) -> "Section":
        """`key` says how to read the parts. Without parts the section stays empty."""
        return cls(title, [Text(key), *parts] if parts else [])


@dataclass(frozen=True)
class Document:
    title: str
    opening: list[Part]
    sections: list[Section] = field(default_factory=list)


def number(value: float | None, form: str | Callable[[float], str] = "{:,.0f}") -> Number:
    if value is None:
        return Number(None, "-")
    return Number(value, form.format(value) if isinstance(form, str) else form(value))
