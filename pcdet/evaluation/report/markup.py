"""HTML and SVG as trees of elements, so that a user's names are always escaped as text."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

from pcdet.visualization.view import printable

Content = Element | str


def element(tag: str, *children: Content, **attributes: object) -> Element:
    """Make an element. In an attribute's name an underscore becomes a hyphen, and a trailing one is dropped."""
    node = Element(tag, {name.rstrip("_").replace("_", "-"): str(value) for name, value in attributes.items()})
    for child in children:
        if not isinstance(child, str):
            node.append(child)
        elif len(node):
            node[-1].tail = (node[-1].tail or "") + printable(child)
        else:
            node.text = (node.text or "") + printable(child)
    return node


def table(header: Sequence[str], rows: Iterable[Sequence[Content]]) -> Element:
    """A table whose rows each begin with their title. A cell is text, or a finished `td`."""
    lines = [element("tr", *(element("th", title) for title in header))]
    for title, *cells in rows:
        finished = (element("td", cell) if isinstance(cell, str) else cell for cell in cells)
        lines.append(element("tr", element("th", title), *finished))
    return element("div", element("table", *lines), class_="wide")


def shaded_cell(text: str, share: float, is_good: bool) -> Element:
    """A cell whose green or red is the stronger, the larger its `share` from 0 to 1."""
    colour = "46 160 100" if is_good else "225 80 60"
    return element("td", text, style=f"background: rgb({colour} / {0.6 * share:.2f})")
