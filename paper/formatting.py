"""Markdown tables, and the formatting of their cells."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from statistics import fmean, median

from grok_collapse.markdown import format_table

from .results import MissingResultError, Results, compute_outcome, describe_horizons


@dataclass
class Row:
    name: str
    measured: Sequence[str]
    published: Sequence[str | None] = ()  # by column; None where the authors give no value


@dataclass
class Table:
    header: Sequence[str]
    rows: Sequence[Row]
    note: str = ""  # printed above it


def build_row(
    name: str, compute_cells: Callable[[], Sequence[str]], published: Sequence[str | None]
) -> Row:
    """Return a row. If a result is missing, each cell gives the reason."""
    try:
        return Row(name, compute_cells(), published)
    except MissingResultError as error:
        return Row(name, [error.get_reason()] * len(published), published)


def build_text(compute_text: Callable[[], str]) -> str:
    """Return the text, or the reason if a result is missing."""
    try:
        return compute_text()
    except MissingResultError as error:
        return error.get_reason()


def render_table(table: Table) -> str:
    lines = []
    for row in table.rows:
        cells = [
            measured if published is None else f"{measured} *({published})*"
            for measured, published in zip_longest(row.measured, row.published)
        ]
        lines.append([row.name, *cells])
    text = format_table(table.header, lines)
    return f"{table.note}\n\n{text}" if table.note else text


def render_tables(tables: Iterable[Table]) -> str:
    return "\n\n".join(map(render_table, tables))


# -------------------------------------------------------------------------------------------- cells


def format_integer(value: int | None) -> str:
    return "none" if value is None else f"{value:,}"


def format_number(value: float | None, format_spec: str = ".3g") -> str:
    return "-" if value is None or math.isnan(value) else f"{value:{format_spec}}"


def format_percent(fraction: float | None, digits: int = 2) -> str:
    """0.5 -> "50.00". The key of a page says that accuracies and shares are percentages."""
    return format_number(None if fraction is None else 100 * fraction, f".{digits}f")


def format_mean_range(values: Iterable[float], scale: float = 100) -> str:
    """Return "mean [minimum, maximum]", by default as percentages."""
    scaled = [scale * value for value in values]
    return f"{fmean(scaled):.2f} [{min(scaled):.2f}, {max(scaled):.2f}]"


def format_median_range(values: Iterable[float], format_spec: str = ".3g") -> str:
    """Return "median [minimum, maximum]", or the value itself if there is only one."""
    ordered = sorted(values)
    if not ordered:
        return "-"
    text = f"{median(ordered):{format_spec}}"
    if len(ordered) > 1:
        text += f" [{ordered[0]:{format_spec}}, {ordered[-1]:{format_spec}}]"
    return text


def describe_sample(results: Results, pattern: str, file: str = "run.json") -> str:
    """Return "seed count; horizon" for the runs that match `pattern` and have `file`."""
    runs = [results.get_run(label) for label in results.find_available(pattern, file=file)]
    seeds = {run["config"]["seed"] for run in runs}
    return f"{len(seeds)}; {describe_horizons([compute_outcome(run) for run in runs])}"
