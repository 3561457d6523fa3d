"""The comparison's figures: accuracy curves, survival curves, and medians against the settings."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from . import plots, stats
from .config import format_value, to_flag
from .group_statistics import GroupSummary, is_forked
from .grouping import Group, get_sort_key, to_key
from .stats import Median, Observation

COLORS = (plots.BLUE, plots.RED, plots.GREEN, plots.ORANGE, plots.PINK, plots.SKY, "black")
LINE_STYLES = ("-", "--", ":", "-.")
MAX_GROUPS = len(COLORS) * len(LINE_STYLES)  # in a figure that gives each a style, panel or row
MAX_LABELLED_CELLS = 64


class EventEstimates(NamedTuple):
    """One panel's data, with an entry for each group."""

    name: str
    empty_text: str  # why a group has no sample
    samples: list[list[Observation]]
    medians: list[Median | None]


def wrap_label(label: str, width: int) -> str:
    return textwrap.fill(label, width, break_on_hyphens=False)


def count_lines(labels: Sequence[str]) -> int:
    """Count the lines of the longest label."""
    return max(label.count("\n") + 1 for label in labels)


def get_color(index: int) -> str:
    return COLORS[index % len(COLORS)]


def make_marker(label: str, marker: str, fill_color: str = plots.GREY, style: str = "") -> Line2D:
    """Return a legend entry."""
    return Line2D([], [], label=label, color=plots.GREY, marker=marker, mfc=fill_color, ls=style)


def set_title(figure: Figure, title: str, group_count: int) -> None:
    if group_count > MAX_GROUPS:
        title += f"\n(the first {MAX_GROUPS} of {group_count:,} groups)"
    figure.suptitle(title)


def get_step_label(groups: Sequence[Group]) -> str:
    if all(map(is_forked, groups)):
        return "steps since the fork"
    return "step (for a fork, since the fork)" if any(map(is_forked, groups)) else "step"


# ------------------------------------------------------------------------------------------ compare


def plot_group_accuracy(ax: Axes, group: Group, split: plots.Split, line: Line2D) -> None:
    """Plot all runs with one artist of each kind, which is much faster than one for each run."""
    records = [run.record for run in group.runs]
    curves = [np.column_stack(plots.get_accuracy_curve(record, split)) for record in records]
    color = line.get_color()
    ax.add_collection(
        LineCollection(curves, color=color, ls=line.get_linestyle(), lw=1.1, alpha=0.8)
    )
    ax.plot(*np.transpose([curve[-1] for curve in curves]), "s", color=color, ms=4)
    for early, fill_color, edge_color in ((False, color, "black"), (True, "white", color)):
        minima = [*plots.get_collapse_minima(record, split, early=early) for record in records]
        if minima:
            steps, _, accuracies = zip(*minima, strict=True)
            ax.plot(steps, accuracies, "v", mfc=fill_color, mec=edge_color, mew=0.8)


@plots.use_default_style()
def draw_accuracy(groups: Sequence[Group], path: Path) -> None:
    """Overlay the runs' accuracy curves."""
    shown_groups = groups[:MAX_GROUPS]
    labels = []
    for group in shown_groups:
        seeds = f"{len(group.runs)} runs" if len(group.runs) > 1 else f"seed {group.runs[0].seed}"
        labels.append(wrap_label(f"{group.label} ({seeds})", 100))
    size = (9, 6.4 + 0.2 * count_lines(labels) * len(labels))
    figure, (test_ax, train_ax) = plots.create_figure(2, 1, size, sharex=True)
    handles = []
    for index, (group, label) in enumerate(zip(shown_groups, labels, strict=True)):
        style = LINE_STYLES[index // len(COLORS)]
        handles.append(Line2D([], [], color=get_color(index), ls=style, label=label))
        plot_group_accuracy(test_ax, group, "test", handles[-1])
        plot_group_accuracy(train_ax, group, "train", handles[-1])
    handles += [make_marker("a run's last step", "s"), make_marker("collapse (its minimum)", "v")]
    early_lists = [run.record["summary"]["early_collapses"] for g in shown_groups for run in g.runs]
    if any(early_lists):
        handles.append(make_marker("collapse before grokking", "v", "white"))
    if unrecorded_count := early_lists.count(None):
        label = f"before grokking: not recorded in {unrecorded_count} of {len(early_lists)} runs"
        handles.append(make_marker(label, ""))

    column_count = 1 if max(len(str(handle.get_label())) for handle in handles) > 55 else 2
    legend = figure.legend(
        handles=handles, loc="outside lower center", ncols=column_count, frameon=False
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    test_ax.set(ylim=(-5, 105), ylabel="test accuracy (%)")
    train_ax.set(ylim=(-5, 105), ylabel="training accuracy (%)", xlabel="step")
    set_title(figure, "Which runs grok, and which collapse?", len(groups))
    plots.save_figure(figure, path)


# ----------------------------------------------------------------------------------------- survival


def plot_survival(ax: Axes, sample: Sequence[Observation], color: str) -> None:
    curve = stats.estimate_survival(sample)
    ax.fill_between(
        curve.steps, 100 * curve.lower, 100 * curve.upper, step="post", fc=color, alpha=0.2
    )
    ax.step(curve.steps, 100 * curve.survival, where="post", color=color, lw=1.8)
    is_censored = np.isin(curve.steps, [step for step, has_event in sample if not has_event])
    ax.plot(curve.steps[is_censored], 100 * curve.survival[is_censored], "|", color=color, ms=10)


def format_survival_title(summary: GroupSummary, baseline: Group) -> str:
    label = summary.group.label
    if summary.group is baseline:
        label += " (baseline)"
    counts = f"{len(summary.collapse_sample)} of {len(summary.group.runs)} runs grokked"
    return f"{wrap_label(label, 40)}\n{counts}"


@plots.use_default_style()
def draw_survival(summaries: Sequence[GroupSummary], baseline: Group, path: Path) -> None:
    """Draw each group's Kaplan-Meier curve in its own panel, since wide bands hide one another."""
    shown_summaries = summaries[:MAX_GROUPS]
    row_count = math.ceil(len(shown_summaries) / 4)
    column_count = math.ceil(len(shown_summaries) / row_count)
    titles = [format_survival_title(summary, baseline) for summary in shown_summaries]
    size = (max(7, 1 + 3 * column_count), 1.5 + (2.2 + 0.15 * count_lines(titles)) * row_count)
    figure, axes = plots.create_figure(row_count, column_count, size, sharex=True, sharey=True)
    while len(axes) > len(shown_summaries):
        axes.pop().remove()
    baseline_sample = next(s.collapse_sample for s in summaries if s.group is baseline)
    for index, (ax, summary) in enumerate(zip(axes, shown_summaries, strict=True)):
        group = summary.group
        if baseline_sample and group is not baseline and is_forked(group) == is_forked(baseline):
            curve = stats.estimate_survival(baseline_sample)
            ax.step(curve.steps, 100 * curve.survival, "--", where="post", color=plots.GREY, lw=1)
        if summary.collapse_sample:
            plot_survival(ax, summary.collapse_sample, get_color(index))
        ax.set_title(titles[index], size=9, parse_math=False)
        ax.set_ylim(-4, 104)
        ax.locator_params(axis="x", nbins=4)
        if index >= len(axes) - column_count:  # it has no panel below it
            ax.set_xlabel(get_step_label([s.group for s in shown_summaries]))
            ax.tick_params(labelbottom=True)
        if index % column_count == 0:
            ax.set_ylabel("not yet collapsed (%)")
    handles = [
        Patch(color=plots.GREY, alpha=0.3, lw=0, label="pointwise 95% band"),
        make_marker("a run ends with no collapse", "|"),
    ]
    if len(summaries) > 1:
        handles.append(make_marker("baseline", "", style="--"))
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
    set_title(figure, "Time to the first collapse after grokking (Kaplan-Meier)", len(summaries))
    plots.save_figure(figure, path)


# ------------------------------------------------------------------------------------------ medians


def find_swept_names(groups: Sequence[Group]) -> list[str]:
    """Return the differing factors, without those that only follow from another: an optimizer,
    for example, has its own default rates."""

    def count_values(*names: str) -> int:
        return len({tuple(to_key(group.factors[name]) for name in names) for group in groups})

    names = list(groups[0].factors)
    other_names = [name for name in names if name != "forked_from"]
    if count_values(*other_names) == len(groups):  # the parents' names repeat a swept setting
        names = other_names
    for cause in ("preset", "opt", "freeze"):
        if cause in names:
            names = [n for n in names if n == cause or count_values(cause, n) > count_values(cause)]
    return names


def get_sorted_values(groups: Sequence[Group], name: str) -> list[str]:
    values = sorted((group.factors[name] for group in groups), key=get_sort_key)
    return list(dict.fromkeys(map(format_value, values)))


def plot_medians(
    ax: Axes, positions: Sequence[float], estimates: EventEstimates, is_horizontal: bool
) -> None:
    """Plot each group's runs, median and interval, with the steps along x if `is_horizontal`."""

    def plot_steps(position: float, steps: Sequence[float], style: str, **options: object) -> None:
        points = [[position] * len(steps), steps]
        x, y = reversed(points) if is_horizontal else points
        ax.plot(x, y, style, **options)  # type: ignore[arg-type]

    arrow = ">" if is_horizontal else "^"
    for position, sample, median in zip(
        positions, estimates.samples, estimates.medians, strict=False
    ):
        if median is None:
            continue
        if median.lower > 0 or math.isfinite(median.upper):
            limits = [median.lower, min(median.upper, median.last_step)]
            plot_steps(
                position, limits, "-", color=plots.BLUE, lw=7, alpha=0.3, solid_capstyle="butt"
            )
        plot_steps(position, [run.step for run in sample if run.has_event], ".", color=plots.GREY)
        if median.step is not None:
            plot_steps(position, [median.step], "o", color=plots.BLUE, ms=8)
        if median.step is None or (median.lower > 0 and math.isinf(median.upper)):
            fill_color = plots.BLUE if median.step is None else "white"
            plot_steps(position, [median.last_step], arrow, color=plots.BLUE, mfc=fill_color, ms=8)


def add_median_legend(figure: Figure, is_horizontal: bool) -> None:
    arrow = ">" if is_horizontal else "^"
    handles = [
        Line2D([], [], color=plots.BLUE, marker="o", ls="", label="median"),
        Line2D([], [], color=plots.BLUE, lw=7, alpha=0.3, label="95% interval (5 runs or more)"),
        make_marker("one run", "."),
        Line2D([], [], color=plots.BLUE, marker=arrow, ls="", label="median not reached by here"),
        Line2D([], [], color=plots.BLUE, marker=arrow, ls="", mfc="white", label="no upper limit"),
    ]
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False, fontsize=9)


def draw_against_setting(
    groups: Sequence[Group], name: str, panels: Sequence[EventEstimates]
) -> Figure:
    figure, axes = plots.create_figure(1, len(panels), (2.5 + 3.5 * len(panels), 4.4))
    values = [float(format_value(group.factors[name])) for group in groups]
    for ax, estimates in zip(axes, panels, strict=True):
        plot_medians(ax, values, estimates, is_horizontal=False)
        if min(values) > 0 and max(values) >= 4 * min(values):
            ax.set_xscale("log")
        if len(values) <= 8:
            ax.set_xticks(values, map(format_value, values))
            ax.minorticks_off()
        ax.margins(x=0.15)
        ax.set(title=estimates.name, xlabel=to_flag(name), ylabel=get_step_label(groups))
        ax.set_ylim(bottom=0)
    add_median_legend(figure, is_horizontal=False)
    return figure


def draw_by_group(groups: Sequence[Group], panels: Sequence[EventEstimates]) -> Figure:
    labels = [wrap_label(group.label, 50) for group in groups[:MAX_GROUPS]]
    size = (4.5 + 3.5 * len(panels), 2.2 + (0.2 + 0.15 * count_lines(labels)) * len(labels))
    figure, axes = plots.create_figure(1, len(panels), size, sharey=True)
    for ax, estimates in zip(axes, panels, strict=True):
        plot_medians(ax, range(len(labels)), estimates, is_horizontal=True)
        ax.set_yticks(range(len(labels)), labels, size=9, parse_math=False)
        ax.set(title=estimates.name, xlabel=get_step_label(groups), ylim=(len(labels) - 0.5, -0.5))
        ax.set_xlim(left=0)
        ax.locator_params(axis="x", nbins=5)
    add_median_legend(figure, is_horizontal=True)
    set_title(figure, "Kaplan-Meier medians", len(groups))
    return figure


def draw_heat_maps(
    groups: Sequence[Group], names: Sequence[str], panels: Sequence[EventEstimates]
) -> Figure:
    y_name, x_name = names
    y_values = get_sorted_values(groups, y_name)
    x_values = get_sorted_values(groups, x_name)
    width = 2.2 + 1.3 * min(len(x_values), 8)
    height = 1.6 + 0.7 * min(len(y_values), 8)
    figure, axes = plots.create_figure(1, len(panels), (width * len(panels), height))
    for ax, estimates in zip(axes, panels, strict=True):
        steps = np.full((len(y_values), len(x_values)), np.nan)  # NaN is drawn white
        for group, median in zip(groups, estimates.medians, strict=True):
            y = y_values.index(format_value(group.factors[y_name]))
            x = x_values.index(format_value(group.factors[x_name]))
            if median and median.step is not None:
                steps[y, x] = median.step
            if steps.size <= MAX_LABELLED_CELLS:
                text = stats.format_median(median) if median else estimates.empty_text
                text = text.replace(" (", "\n(").replace(" by", "\nby")
                background = dict(facecolor="white", alpha=0.8, lw=0, pad=2)
                ax.text(x, y, text, ha="center", va="center", size=8, bbox=background)
        image = ax.imshow(steps, origin="lower", aspect="auto")
        if not np.isnan(steps).all():
            figure.colorbar(image, ax=ax, label=get_step_label(groups))
        ax.set_xticks(range(len(x_values)), x_values, parse_math=False)
        ax.set_yticks(range(len(y_values)), y_values, parse_math=False)
        ax.set(title=estimates.name, xlabel=to_flag(x_name), ylabel=to_flag(y_name))
    figure.suptitle("Kaplan-Meier medians (95% interval)")
    return figure


@plots.use_default_style()
def draw_medians(summaries: Sequence[GroupSummary], path: Path) -> None:
    """Draw the medians against one numeric setting, over a grid of two, or else in one row each."""
    groups = [summary.group for summary in summaries]
    collapse = EventEstimates(
        "First collapse",
        "no run grokked",
        [summary.collapse_sample for summary in summaries],
        [summary.collapse_median for summary in summaries],
    )
    grok = EventEstimates(
        "Grokking",
        "before the fork",
        [summary.grok_sample for summary in summaries],
        [summary.grok_median for summary in summaries],
    )
    panels = [collapse, grok] if any(grok.samples) else [collapse]

    names = find_swept_names(groups)
    cell_count = math.prod(len(get_sorted_values(groups, name)) for name in names)
    if len(names) == 1 and all(type(group.factors[names[0]]) in (int, float) for group in groups):
        figure = draw_against_setting(groups, names[0], panels)
    elif len(names) == 2 and len(groups) > 0.75 * cell_count:  # a control and two arms fill 3 of 4
        figure = draw_heat_maps(groups, names, panels)
    else:
        figure = draw_by_group(groups, panels)
    plots.save_figure(figure, path)
