"""The four figures of report.md, one for each of H1 to H4."""

from collections.abc import Callable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from grok_collapse.plots import BLUE, GREEN, GREY, LEGEND_ABOVE, ORANGE, RED, create_figure

from . import gates, grammar
from .gates import Study
from .grammar import OPS, SYNTAX_WORDS
from .schemas import RunScores

STYLES = {  # condition -> (colour, marker)
    "control": (GREY, "x"),
    "handover": (RED, "o"),
    "handover-slot": (BLUE, "s"),
    "handover-tied": (GREEN, "^"),
    "handover-narrow": (ORANGE, "D"),
}


def plot_seeds(
    ax: Axes, study: Study, labels: Sequence[str], get_score: Callable[[RunScores, str], float]
) -> None:
    """A strip plot of `get_score(run, label)`: for each label along x and each condition, one
    marker for each seed and a dash at their mean."""
    study = {condition: runs for condition, runs in study.items() if runs}
    for index, (condition, runs) in enumerate(study.items()):
        colour, marker = STYLES[condition]
        x = np.arange(len(labels)) + 0.15 * (index - (len(study) - 1) / 2)
        y = gates.to_array(get_score(run, label) for label in labels for run in runs)
        seed_x = x.repeat(len(runs))
        ax.plot(seed_x, y, ls="", marker=marker, ms=4.5, mfc="none", color=colour, label=condition)
        means = y.reshape(len(labels), len(runs)).mean(1)
        mean_label = "mean over seeds" if index == 0 else None
        ax.plot(x, means, "k_", ms=9, mew=1.5, label=mean_label, zorder=3)
    ax.set_xticks(range(len(labels)), labels, rotation=30, ha="right")
    ax.set_xlim(-0.6, len(labels) - 0.4)
    if not study:
        mark_not_run(ax)


def mark_not_run(ax: Axes) -> None:
    ax.text(0.5, 0.5, "not run", ha="center", color=GREY, transform=ax.transAxes)


def draw_gate(ax: Axes, gate: float) -> None:
    ax.axhline(gate, color="black", lw=0.8, ls="--", label="gate")


def plot_task(study: Study) -> Figure:
    figure, (ax,) = create_figure(1, 1, (9, 4.5))
    control_runs = study["control"]

    def subtract_control(run: RunScores, op: str) -> float:
        control_eem = gates.average_seeds(control["eem"][op] for control in control_runs)
        return run["eem"][op] - control_eem

    plot_seeds(ax, study if control_runs else {}, OPS, subtract_control)
    ax.axhline(0, color=GREY, lw=0.5)
    draw_gate(ax, gates.TASK_GATE)
    ax.set(ylabel="expected exact match\nminus the control's mean")
    ax.legend(**LEGEND_ABOVE)
    return figure


def plot_placement(study: Study) -> Figure:
    figure, (left, right) = create_figure(1, 2, (10, 4.5))
    left.set(xlabel="similarity to red (one point for each colour)")
    left.set(ylabel="alignment with the axis\nas the first operand (handover)")
    if study["handover"]:
        colours = np.arange(grammar.COLOUR_COUNT)
        alignments = np.array([run["alignment_by_colour"] for run in study["handover"]])
        similarity = grammar.compute_red_similarity(colours)
        rgb = grammar.get_rgb(colours) / 15
        left.scatter(similarity, alignments.mean(0), c=rgb, edgecolors="black", lw=0.3)
    else:
        mark_not_run(left)

    right.set(xlabel="step (line: mean over seeds; shading: range)")
    right.set(ylabel="alignment of labelled lines\nminus that of all lines (quick_margin)")
    for condition, runs in study.items():
        if not runs:
            continue
        colour, marker = STYLES[condition]
        logs = [run["log"] for run in runs]
        steps = logs[0]["step"]  # the other logs are resampled, in case their interval differs
        margins = np.array([np.interp(steps, log["step"], log["quick_margin"]) for log in logs])
        mean = margins.mean(0)
        right.plot(steps, mean, color=colour, marker=marker, markevery=20, ms=4, label=condition)
        right.fill_between(steps, margins.min(0), margins.max(0), color=colour, alpha=0.15, lw=0)
    if right.lines:
        right.legend(**LEGEND_ABOVE | {"fontsize": 9})
    else:
        mark_not_run(right)
    return figure


def plot_removal(study: Study) -> Figure:
    figure, (upper, lower) = create_figure(2, 1, (9, 6.5), sharex=True)
    plot_seeds(upper, study, OPS, lambda run, op: run["kept"][op])
    plot_seeds(lower, study, OPS, lambda run, op: run["deficit"][op])
    draw_gate(upper, gates.KEPT_GATE)
    draw_gate(lower, gates.DEFICIT_GATE)
    upper.set(ylabel="fraction of eem kept\non removal lines", ylim=0)
    lower.set(ylabel="eem lost on\nnon-red lines (deficit)")
    upper.legend(**LEGEND_ABOVE)
    return figure


def plot_syntax(study: Study) -> Figure:
    figure, (upper, lower) = create_figure(2, 1, (9, 6.5), sharex=True, sharey=True)
    study = {condition: study[condition] for condition in ("handover", "handover-tied")}
    plot_seeds(upper, study, SYNTAX_WORDS, lambda run, word: run["embedding_component"][word])
    plot_seeds(lower, study, SYNTAX_WORDS, lambda run, word: run["readout_component"][word])
    upper.set(ylabel="|alignment| of the embedding row", ylim=0)
    lower.set(ylabel="|alignment| of the readout row")
    if upper.lines:
        upper.legend(**LEGEND_ABOVE)
    return figure


FIGURES = {  # hypothesis -> (file name, plotting function)
    "H1": ("task.png", plot_task),
    "H2": ("placement.png", plot_placement),
    "H3": ("removal.png", plot_removal),
    "H4": ("syntax.png", plot_syntax),
}
