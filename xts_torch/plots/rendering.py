"""A report is a list of sections. Here it becomes text, a notebook's HTML, or a page."""

import base64
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
import pandas as pd

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
)


@dataclass(frozen=True)
class Paragraph:
    """`style` is `plain`, `small`, `lead`, `trusted` or `caution`. Text leaves out `small` ones."""

    text: str
    style: str = "plain"


@dataclass(frozen=True)
class Table:
    """Cells of text.

    Attributes:
        best: True where a cell is bold.
        bars: For each row, the places of 0, the low end, the mean and the high end, in percent.
    """

    cells: pd.DataFrame
    caption: str = ""
    best: pd.DataFrame | None = None
    bars: Sequence[Sequence[float]] = ()


@dataclass(frozen=True)
class Picture:
    """A PNG or an SVG. With a caption, it can be folded away."""

    content: bytes
    description: str
    caption: str = ""
    is_open: bool = True

    @property
    def url(self) -> str:
        kind = "png" if self.content.startswith(b"\x89PNG") else "svg+xml"
        return f"data:image/{kind};base64,{base64.b64encode(self.content).decode()}"


Block = Paragraph | Table | Picture
Sections = dict[str, list[Block]]  # by title


def as_text(sections: Sections) -> str:
    """Return the paragraphs and tables."""
    parts = []
    for block in (block for blocks in sections.values() for block in blocks):
        if isinstance(block, Table):
            parts.append(f"{block.caption}\n{block.cells.to_string(max_cols=9)}".lstrip("\n"))
        elif isinstance(block, Paragraph) and block.style != "small":
            parts.append(textwrap.fill(block.text, 100))
    return "\n\n".join(parts)


def as_html(sections: Sections) -> str:
    """Return the sections without a page around them."""
    return _TEMPLATES.get_template("page.html.jinja").render(sections=sections, title=None)


def as_page(title: str, sections: Sections) -> bytes:
    """Return one page that needs no other file."""
    page = _TEMPLATES.get_template("page.html.jinja").render(sections=sections, title=title)
    return page.encode(errors="replace")
