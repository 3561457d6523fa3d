"""The figures of our own studies. Each shows both sizes, since no hypothesis depends on size."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from grok_collapse import plots
from grok_collapse.outcomes import get_first_collapse_step
from grok_collapse.schemas import RunRecord

from ..results import Results
from . import collapse_timing, stability_edge


def get_collapse_points(runs: Iterable[RunRecord]) -> tuple[np.ndarray, np.ndarray]:
    """Return each run's time constant and first collapse step, which is NaN if it has none."""
    points = [
        (collapse_timing.get_time_constant(run), get_first_collapse_step(run)) for run in runs
    ]
    time_constants, steps = np.array(points, dtype=float).reshape(-1, 2).T
    return time_constants, steps


def draw_collapse_timing(paper: Results) -> Figure:
    figure, (steps_ax, ratio_ax) = plots.create_figure(1, 2, (10, 4.4), sharex=True)
    limits = (80, 1800)
    band_style: dict[str, Any] = dict(color=plots.GREY, alpha=0.2, lw=0)
    band = np.outer(collapse_timing.FITTED_RANGE, limits)
    steps_ax.fill_between(limits, *band, label="fitted range", **band_style)
    ratio_ax.axhspan(*collapse_timing.FITTED_RANGE, **band_style)

    for results, color, fill_color in ((paper, "black", "black"), (paper.small, plots.RED, "none")):
        runs = {  # by name, since labels can share a run
            name: results.get_run(label)
            for label, name in results.names.items()
            if results.has_file(label)
        }
        sweep_names = [results.names[label] for label in results.find_labels("clock/*")]
        sweep = [runs.pop(name) for name in sweep_names if name in runs]
        others = [run for run in runs.values() if run["config"]["opt"] == "muon"]
        if sweep:
            time_constants, steps = get_collapse_points(sweep)
            label = f"{results.size} size"
            if uncollapsed_count := np.isnan(steps).sum():
                label += f" ({uncollapsed_count} more did not collapse)"
            steps_ax.plot(time_constants, steps, "o", color=color, mfc=fill_color, label=label)
            ratio_ax.plot(time_constants, steps / time_constants, "o", color=color, mfc=fill_color)
        if others:
            time_constants, steps = get_collapse_points(others)
            x = 1.12 * time_constants  # so that they do not cover the sweep's markers
            label = f"{results.size} size, other settings (offset to the right)"
            steps_ax.plot(x, steps, "x", color=color, alpha=0.6, label=label)
            ratio_ax.plot(x, steps / time_constants, "x", color=color, alpha=0.6)

    steps_ax.set(xscale="log", yscale="log", xlim=limits, ylabel="step of the first collapse")
    ratio_ax.set(ylim=0, ylabel="the same, in time constants")
    for ax in (steps_ax, ratio_ax):
        ax.set_xlabel("time constant: 1 / (1 - beta2) steps")
        ax.set_xticks([100, 200, 500, 1000], ["100", "200", "500", "1,000"])
    steps_ax.set_yticks([2000, 5000, 10_000, 20_000], ["2,000", "5,000", "10,000", "20,000"])
    steps_ax.minorticks_off()
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    figure.suptitle("Does a larger beta2 delay the collapse?")
    return figure


def draw_stability_edge(paper: Results) -> Figure:
    figure, (level_ax, ratio_ax) = plots.create_figure(1, 2, (11, 5), width_ratios=[1, 1.1])
    limits = (1.2, 130)
    band_style: dict[str, Any] = dict(color=plots.GREY, alpha=0.15, lw=0)
    band = np.outer(stability_edge.RATIO_RANGE, limits)
    level_ax.plot(limits, limits, color="black", lw=0.8, label="level = edge")
    level_ax.fill_between(limits, *band, label="predicted", **band_style)
    ratio_ax.axvline(1, color="black", lw=0.8)
    ratio_ax.axvspan(*stability_edge.RATIO_RANGE, **band_style)

    size_styles = {"small": dict(color=plots.BLUE, marker="o")}
    size_styles["paper"] = dict(color=plots.RED, marker="D")
    groups = stability_edge.group_by_setting(paper.small, paper)
    legend_labels = set()
    for row, (name, records) in enumerate(groups.items()):
        if not stability_edge.get_first_levels(records):
            note = "no collapse" if records else "not run"
            if any(map(stability_edge.has_immediate_collapse, records)):
                note = "collapses immediately"
            ratio_ax.text(0.3, row, note, ha="right", va="center", color=plots.GREY)
        size = name.partition(":")[0]
        for record in records:
            edge = stability_edge.get_edge(record)
            for index, level in enumerate(record["levels"]):
                if not level:
                    continue
                style: dict[str, Any] = dict(size_styles[size], ls="", ms=5)
                if index > 0:
                    style |= dict(mfc="none", mew=0.7)
                label = f"{size} size, {'later' if index else 'first'} collapse"
                level_ax.plot(edge, level, label=None if label in legend_labels else label, **style)
                ratio_ax.plot(level / edge, row, **style)
                legend_labels.add(label)

    level_ax.set(xscale="log", yscale="log", xlim=limits, title="Every collapse")
    level_ax.set_xlabel("Adam's edge: 2 (1 + beta1) / (1 - beta1)")
    level_ax.set_ylabel("level: sharpness 30 to 10 steps before a collapse")
    level_ax.legend(frameon=False, fontsize=9)
    ratio_ax.set(xscale="log", xlabel="level / edge", title="The same, by setting")
    ratio_ax.xaxis.set_major_formatter("{x:g}")
    ratio_ax.minorticks_off()
    ratio_ax.set_yticks(range(len(groups)), list(groups), fontsize=9)
    ratio_ax.set_ylim(len(groups) - 0.4, -0.6)
    figure.suptitle("How near is the readout to Adam's edge of stability just before a collapse?")
    return figure
