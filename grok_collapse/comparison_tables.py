"""The comparison as text: compare.md, the two CSV files, and the lines that the command prints."""

import csv
import io
import math
from collections.abc import Mapping, Sequence

from . import outcomes, stats
from .config import format_value
from .group_statistics import (
    GroupSummary,
    find_test_obstacle,
    get_grokked_runs,
    get_step_count,
    is_forked,
    is_stopped_early,
)
from .grouping import Group, Run, find_differing_names, has_repeated_seed
from .markdown import escape_text, format_range, format_table
from .schemas import RunRecord

type Row = dict[str, object]

TITLE = "# Runs compared"
NOT_RECORDED = "not recorded"
MAX_PRINTED_GROUPS = 20
COUNTING_RULES = (
    "Parentheses hold 95% intervals. Medians are Kaplan-Meier estimates, which count a run without"
    " the event only up to its last step, whether it finished, diverged or was stopped. A median"
    " needs five runs for an interval. The share that collapse has Wilson's interval, widened to"
    ' allow either outcome for a run that ended too soon to tell ("unknown"). Collapses and'
    " evaluations under 95% count from grokking, so those columns omit a run that never grokked."
)

# --------------------------------------------------------------------------------------------- runs


def describe_run(record: RunRecord) -> str:
    if not is_stopped_early(record):
        return outcomes.describe_outcome(record)
    text = f"stopped early, at step {record['log']['step'][-1]:,} of {record['config']['steps']:,}"
    if record["summary"]["collapses"] or outcomes.is_unsolved_at_end(record):
        return f"{outcomes.describe_outcome(record)}; {text}"
    return text  # it is too soon to say that it does not collapse


def get_results(record: RunRecord) -> Row:
    summary = record["summary"]
    has_grokked = summary["grok_step"] is not None  # if not, 0 collapses would imply stability
    early_collapses = summary["early_collapses"]
    minima = [collapse["min_test_acc"] for collapse in summary["collapses"]]
    if summary["min_test_acc"] is not None:
        minima.append(summary["min_test_acc"])
    return {
        "horizon": record["log"]["step"][-1],
        "grok_step": summary["grok_step"],
        "collapses": len(summary["collapses"]) if has_grokked else None,
        "first_collapse": outcomes.get_first_collapse_step(record),
        "evaluations_under_95": summary["below_95"] if has_grokked else None,
        "lowest_test_acc": min(minima, default=None),
        "final_test_acc": record["log"]["test_acc"][-1],
        "diverged_step": summary["diverged_step"],
        "outcome": describe_run(record),
        "early_collapses": None if early_collapses is None else len(early_collapses),
    }


def make_run_rows(runs: Sequence[Run]) -> list[Row]:
    """Return compare.csv's rows, which have only the settings that differ."""
    names = [*find_differing_names([run.settings for run in runs]), "seed"]
    rows = []
    for run in runs:
        row: Row = {"run": str(run.directory)}
        row |= {name: run.settings.get(name) for name in names}
        row |= get_results(run.record)
        if row["early_collapses"] is None:
            row["early_collapses"] = NOT_RECORDED
        rows.append(row)
    return rows


def format_run_table(runs: Sequence[Run]) -> str:
    result_names = get_results(runs[0].record).keys()

    def format_cell(name: str, value: object) -> str:
        if value is None:
            return "-"
        if name in result_names and not isinstance(value, str):
            return f"{value:.1%}" if name.endswith("_acc") else f"{value:,}"
        return escape_text(format_value(value))

    rows = make_run_rows(runs)
    header = [name.replace("_", " ") for name in rows[0]]
    return format_table(header, ([format_cell(*item) for item in row.items()] for row in rows))


# ------------------------------------------------------------------------------------------- groups


def count_exceptions(group: Group) -> dict[str, int]:
    """Count the runs for which "no collapse" would be misread as stability."""
    records = [run.record for run in group.runs]
    return {
        "diverged": sum(record["summary"]["diverged_step"] is not None for record in records),
        "stopped early": sum(map(is_stopped_early, records)),
        "under 95% at the end": sum(map(outcomes.is_unsolved_at_end, records)),
    }


def count_early_collapses(group: Group) -> tuple[int, int]:
    """Count the runs that collapse before grokking, and the runs that would have recorded it."""
    lists = [run.record["summary"]["early_collapses"] for run in group.runs]
    return sum(map(bool, lists)), sum(collapses is not None for collapses in lists)


def format_early_collapses(group: Group) -> str:
    collapsed_count, recorded_count = count_early_collapses(group)
    if recorded_count == 0:
        return NOT_RECORDED
    text = f"{collapsed_count} of {recorded_count}"
    if recorded_count < len(group.runs):
        text += f"; {len(group.runs) - recorded_count} {NOT_RECORDED}"
    return text


def format_share(summary: GroupSummary) -> str:
    share = summary.share
    parts = ["no run grokked"]
    if share.grokked_count:
        text = f"{share.collapsed_count} of {share.grokked_count}"
        if share.unknown_count:
            text += f", {share.unknown_count} unknown"
        parts = [f"{text} ({share.lower:.0%} to {share.upper:.0%})"]
    parts += [f"{count} {name}" for name, count in count_exceptions(summary.group).items() if count]
    return "; ".join(parts)


def format_group_cells(summary: GroupSummary) -> dict[str, str]:
    """Return a group's row of compare.md, keyed by the column's heading."""
    group = summary.group
    grokked_runs = get_grokked_runs(group)
    cells = {
        "Settings": escape_text(group.label),
        "Runs": str(len(group.runs)),
        "Horizon": format_range(get_step_count(run.record) for run in group.runs),
        "Grok": f"{len(grokked_runs)} of {len(group.runs)}",
        "Median grok step": "before the fork",
        "Collapse": format_share(summary),
        "Median collapse step": "-",
        "Collapse before grokking": format_early_collapses(group),
        "Evaluations under 95%": "-",
    }
    if summary.grok_median:
        cells["Median grok step"] = stats.format_median(summary.grok_median)
    if summary.collapse_median:
        cells["Median collapse step"] = stats.format_median(summary.collapse_median)
        counts = [run.record["summary"]["below_95"] for run in grokked_runs]
        cells["Evaluations under 95%"] = format_range(counts)
    return cells


def make_median_columns(event: str, median: stats.Median | None) -> Row:
    """An empty cell stands for a median that is not reached, or a limit that the runs lack."""
    name = f"median_{event}_step"
    row: Row = dict.fromkeys([name, f"{name}_lower", f"{name}_upper"])
    if median:
        row[name] = median.step
        row[f"{name}_lower"] = median.lower or None
        row[f"{name}_upper"] = median.upper if math.isfinite(median.upper) else None
    return row


def make_group_row(summary: GroupSummary, baseline: Group) -> Row:
    """Return a group's row of groups.csv."""
    group = summary.group
    share = summary.share
    test = summary.test
    step_counts = [get_step_count(run.record) for run in group.runs]
    exception_counts = count_exceptions(group)
    early_count, recorded_count = count_early_collapses(group)
    has_p_value = test is not None and test.is_supported
    return {
        "group": group.label,
        **group.factors,
        "runs": len(group.runs),
        "min_horizon": min(step_counts),
        "max_horizon": max(step_counts),
        "grokked": share.grokked_count,
        **make_median_columns("grok", summary.grok_median),
        "collapsed": share.collapsed_count if share.grokked_count else None,
        "collapse_unknown": share.unknown_count,
        "collapse_share_lower": share.lower,
        "collapse_share_upper": share.upper,
        **make_median_columns("collapse", summary.collapse_median),
        "collapsed_before_grokking": early_count if recorded_count else None,
        "early_collapses_not_recorded": len(group.runs) - recorded_count,
        "diverged": exception_counts["diverged"],
        "stopped_early": exception_counts["stopped early"],
        "under_95_at_end": exception_counts["under 95% at the end"],
        "is_baseline": group is baseline,
        "test": test.name if test else None,
        "test_n": test.sample_size if test else None,
        "test_effect": test.effect if test else None,
        "p_value": test.significance.p_value if test and has_p_value else None,
        "holm_p_value": test.adjusted_p_value if test and has_p_value else None,
    }


def describe_test(summary: GroupSummary, baseline: Group, test_count: int) -> str:
    test = summary.test
    if test is None:
        return f"not tested: {find_test_obstacle(summary.group, baseline)}"
    text = f"{test.effect} ({test.name}; n = {test.sample_size})"
    if not test.is_supported:
        return f"{text}; no p-value, since this sample cannot reach {stats.ALPHA}"
    text += f"; p = {test.significance.p_value:.3g}"
    if test_count > 1:
        text += f", or {test.adjusted_p_value:.3g} with Holm's correction for {test_count} tests"
    return text


def describe_tests(summaries: Sequence[GroupSummary], baseline: Group) -> dict[str, str]:
    """Map the label of each group but the baseline to the result of its test."""
    test_count = sum(summary.test is not None for summary in summaries)
    return {
        summary.group.label: describe_test(summary, baseline, test_count)
        for summary in summaries
        if summary.group is not baseline
    }


def get_warnings(groups: Sequence[Group]) -> list[str]:
    warnings = []
    step_counts = [get_step_count(run.record) for group in groups for run in group.runs]
    if len(set(step_counts)) > 1:
        warnings.append(
            f"Horizons differ ({format_range(step_counts)} steps): compare the medians and not the"
            " shares, since a longer run has more time to collapse."
        )
    if any(map(is_forked, groups)):
        warnings.append(
            "A group of forks counts its horizon and its medians from each fork's step."
        )
    if any(map(has_repeated_seed, groups)):
        warnings.append(
            "Some runs have the same settings and seed. They are not independent, so their group's"
            " intervals are too narrow."
        )
    return warnings


# ------------------------------------------------------------------------------------------ outputs


def encode_csv(rows: Sequence[Mapping[str, object]]) -> bytes:
    def format_cell(value: object) -> str:
        if value is None:
            return ""
        text = format_value(value)
        if not isinstance(value, int | float) and text.lstrip().startswith(("=", "+", "-", "@")):
            return f"'{text}"  # or a spreadsheet would evaluate it as a formula
        return text

    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(rows[0])
    writer.writerows(map(format_cell, row.values()) for row in rows)
    return buffer.getvalue().encode("utf-8-sig")  # without the BOM, Excel guesses a code page


def format_page(summaries: Sequence[GroupSummary], baseline: Group, figure_links: list[str]) -> str:
    groups = [summary.group for summary in summaries]
    rows = [format_group_cells(summary) for summary in summaries]
    parts = [
        TITLE,
        *(f"**{warning}**" for warning in get_warnings(groups)),
        format_table(list(rows[0]), (list(row.values()) for row in rows)),
        COUNTING_RULES,
    ]
    if tests := describe_tests(summaries, baseline):
        header = ["Settings", "First collapse (exact, two-sided)"]
        parts.append(f"## Against the baseline, {escape_text(baseline.label)}")
        parts.append(format_table(header, ([escape_text(k), v] for k, v in tests.items())))
    parts += [
        "## Figures",
        *figure_links,
        "## Runs",
        format_run_table([run for group in groups for run in group.runs]),
        "Here every step counts from step 0. The lowest test accuracy is from the grok step on, and"
        " includes collapses between two evaluations. Early collapses are those before grokking.",
    ]
    return "\n\n".join(parts) + "\n"


def format_console_summary(summaries: Sequence[GroupSummary], baseline: Group) -> str:
    tests = describe_tests(summaries, baseline)
    lines = []
    for summary in summaries[:MAX_PRINTED_GROUPS]:
        group = summary.group
        cells = format_group_cells(summary)
        lines.append(group.label if group is not baseline else f"{group.label} (baseline)")
        if summary.grok_median:
            lines.append(f"  grok      {cells['Grok']}; median {cells['Median grok step']}")
        lines.append(f"  collapse  {cells['Collapse']}")
        if summary.collapse_median:
            lines[-1] += f"; median {cells['Median collapse step']}"
        if count_early_collapses(group) != (0, len(group.runs)):
            lines.append(f"  collapse before grokking: {cells['Collapse before grokking']}")
        if group is not baseline:
            lines.append(f"  test      {tests[group.label]}")
    if len(summaries) > MAX_PRINTED_GROUPS:
        lines.append(f"and {len(summaries) - MAX_PRINTED_GROUPS:,} more groups")
    lines += [f"note: {text}" for text in get_warnings([summary.group for summary in summaries])]
    return "\n".join(lines)
