"""A document as Markdown that can be pasted into a pull request."""

import re
from collections.abc import Iterable

from fmtbench.core.text import printable
from fmtbench.report.document import Card, Code, Document, Heading, Part, Picture, Table, Text

SIGNATURE = "<!-- written by fmtbench -->"


def to_markdown(document: Document) -> str:
    blocks = [SIGNATURE, f"# {_escape(document.title)}", *map(_block, document.opening)]
    for section in document.sections:
        if body := [*filter(None, map(_block, section.parts))]:
            blocks += [f"## {_escape(section.title)}", *body]
    return "\n\n".join(blocks) + "\n"


def _block(part: Part) -> str:
    if isinstance(part, Card):
        return "\n\n".join(map(_block, part.parts))
    if isinstance(part, Picture):
        return _block(Text(part.caption))
    if isinstance(part, Heading):
        return f"### {_escape(part.text)}"
    if isinstance(part, Text):
        # At the start of a line, these would begin a list.
        text = re.sub(r"^(\d*)([-+.)])", r"\1\\\2", _escape(part.text).lstrip())
        return {"lead": f"**{text}**", "caution": f"> {text}"}.get(part.tone, text)
    if isinstance(part, Code):
        fence = "`" * max([2, *map(len, re.findall("`+", part.text))]) + "`"
        return f"{fence}{part.language}\n{printable(part.text)}\n{fence}"
    if isinstance(part, Table):
        rule = ("--:" if part.is_numeric(column) else "---" for column in range(len(part.header)))
        lines = [_line(part.header), f"|{'|'.join(rule)}|", *map(_line, part.rows)]
        return "\n".join(lines)
    return ""


def _line(cells: Iterable[object]) -> str:
    return f"| {' | '.join(_escape(str(cell)) for cell in cells)} |"


def _escape(text: str) -> str:
    text = re.sub(r"[\\`*_\[\]|#~$@]", r"\\\g<0>", printable(text).replace("\n", " "))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
