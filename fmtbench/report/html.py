"""A document as one HTML file that needs nothing else."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from fmtbench.core.text import printable
from fmtbench.report.document import Document


def to_html(document: Document) -> str:
    environment = Environment(
        loader=PackageLoader("fmtbench.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_printable,
    )
    environment.filters["kind"] = lambda part: type(part).__name__
    return environment.get_template("page.html.j2").render(document=document)


def _printable(value: Any) -> Any:
    return value if isinstance(value, Markup) else printable(str(value))
