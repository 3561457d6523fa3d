"""Markdown tables, and the text of their cells."""

import re
from collections.abc import Iterable, Sequence


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table without a final newline. The cells must already be Markdown."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def escape_text(text: str) -> str:
    """Return `text` on one line, with a backslash before each character of Markdown's syntax."""
    return re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", " ".join(text.splitlines()))


def format_range(values: Iterable[float]) -> str:
    """[5400, 900] -> '900 to 5,400', and [7, 7] -> '7'."""
    ordered = sorted(values)
    if ordered[0] == ordered[-1]:
        return f"{ordered[0]:,}"
    return f"{ordered[0]:,} to {ordered[-1]:,}"
