"""A document in the terminal. Nothing in it is read as markup."""

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text as RichText

from fmtbench.core.text import printable
from fmtbench.report.document import Card, Code, Document, Heading, Part, Table, Text

_STYLES = {"plain": "", "lead": "bold", "caution": "yellow", "small": "dim"}


def show(document: Document, console: Console) -> None:
    show_parts(document.opening, console)
    # The first sections matter most, so they come last: there they are still on the screen.
    for section in (section for section in reversed(document.sections) if section.brief):
        console.print()
        console.print(_text(section.title, "bold underline"))
        show_parts(section.parts, console)


def show_parts(parts: list[Part], console: Console) -> None:
    for part in parts:
        if isinstance(part, Card):
            show_parts(part.parts, console)
        elif isinstance(part, Heading):
            console.print()
            console.print(_text(part.text, "bold cyan"))
        elif isinstance(part, Text):
            console.print(_text(part.text, _STYLES[part.tone]), soft_wrap=not console.is_terminal)
        elif isinstance(part, Code):
            for line in part.text.splitlines():
                console.print(_text(f"    {line}", "green"), soft_wrap=True)
        elif isinstance(part, Table):
            table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
            for column, name in enumerate(part.header):
                side = "right" if part.is_numeric(column) else "left"
                table.add_column(_text(name), justify=side, overflow="fold")  # type: ignore[arg-type]
            for row in part.rows:
                table.add_row(*(_text(str(cell)) for cell in row))
            console.print(table)


def _text(text: str, style: str = "") -> RichText:
    return RichText(printable(text), style)
