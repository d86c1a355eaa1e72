"""Lays out a benchmark's figures for people to read."""

from collections.abc import Mapping, Sequence


def format_table(titles: Sequence[str], rows: Mapping[str, Sequence[float]], decimals: int) -> str:
    """A line of the columns' titles, and then a line for each named row."""
    name_width = max(map(len, rows))
    widths = [max(len(title), decimals + 4) + 2 for title in titles]
    lines = [" " * name_width + "".join(title.rjust(width) for title, width in zip(titles, widths, strict=True))]
    for name, values in rows.items():
        cells = [f"{value:{width}.{decimals}f}" for value, width in zip(values, widths, strict=True)]
        lines.append(name.ljust(name_width) + "".join(cells))
    return "\n".join(lines)
