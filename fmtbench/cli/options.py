"""Options that several commands share."""

from typing import Annotated

from typer import Option

from fmtbench.core.errors import UsageError
from fmtbench.core.text import names_in

Size = Annotated[
    str | None, Option(metavar="64|HxW", help="Resize images to this.", show_default=False)
]
Fit = Annotated[
    str,
    Option(metavar="NAME", help="How other proportions meet --size: stretch, crop, pad, shorter."),
]
Mode = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="rgb, gray, gray16, or bands for values as they are. Default: rgb, or what keeps "
        "the depth of deeper images.",
    ),
]
Classes = Annotated[
    str | None,
    Option(metavar="FILE|DATASET", help="Take class numbers from a file of names, or a dataset."),
]
Columns = Annotated[
    str | None,
    Option(
        metavar="SPEC",
        help="A list file's fields, as in label:int64, label=HEADING:str, text:text or "
        "boxes:boxes. With blank=nan or blank=0, numbers may be missing.",
    ),
]
Masks = Annotated[str | None, Option(metavar="DIR", help="Masks, named as their images are.")]
Root = Annotated[
    str | None, Option(metavar="DIR", help="Where the paths in a list or annotation start.")
]
Charset = Annotated[
    str | None, Option(metavar="NAME", help="Of a list file that is not Unicode, such as gbk.")
]
Fields = Annotated[
    str | None,
    Option(metavar="MAP", help="Of another tool's dataset, as in image=pixels,label=digit."),
]
DrawnOn = Annotated[
    str | None,
    Option(
        metavar="stored|upright",
        help="What masks and boxes were drawn on, if images have an orientation and sizes cannot "
        "tell.",
    ),
]
PickleProtocol = Annotated[int | None, Option(metavar="0-5", help="Of pickle batches. Default: 5.")]


def listed(help: str) -> object:
    """An option that takes a,b and may also be repeated."""
    return Option(metavar="LIST", help=help, show_default=False)


def whole_numbers(flag: str, texts: list[str]) -> tuple[int, ...]:
    try:
        return tuple(dict.fromkeys(int(text) for text in names_in(texts)))
    except ValueError:
        raise UsageError(f"{flag} takes whole numbers, with commas between them.") from None
