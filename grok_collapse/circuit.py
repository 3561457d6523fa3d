"""The circuit figure: a model's embeddings, final residuals, neurons, attention and predictions."""

import math
from collections.abc import Mapping
from pathlib import Path
from types import EllipsisType
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PathCollection
from matplotlib.colorbar import Colorbar
from matplotlib.colors import Colormap, ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from torch import Tensor

from . import cli, plots, runtime
from .cli import UsageError

if TYPE_CHECKING:
    from train import Model, Pairs

type Rows = np.ndarray | slice | EllipsisType  # an index into the first dimension

PHASE_COLORMAP = "twilight_shifted"  # cyclic, and readable with red-green colour blindness
ACTIVATION_COLORMAP = "cividis"
OUTCOME_COLORS = {"incorrect": "#401000", "correct,\ntrain": "#BBBBBB", "correct,\ntest": plots.SKY}


class ModelWithData(Protocol):
    """The attributes of a train.State that the figure reads."""

    step: int
    model: Model
    test_set: Pairs
    grid: Pairs


class Activations(NamedTuple):
    """One forward pass over the grid. Neurons and attention are the last block's, at the "="."""

    step: int
    embeddings: np.ndarray  # (p, d), of the operand a
    neurons: np.ndarray  # (4d, p, p)
    attention: np.ndarray | None  # (head, p, p), to a; None if an edited model has no softmax
    final: np.ndarray  # (p * p, d)
    answers: np.ndarray  # (p * p,)
    held_out: np.ndarray  # (p * p,), boolean
    outcomes: np.ndarray  # (p, p), indices into OUTCOME_COLORS


class Projection(NamedTuple):
    """Vectors projected onto the plane of one frequency, where a Fourier code is a circle."""

    points: np.ndarray  # (N, 2)
    phases: np.ndarray  # (N,), in [0, 1): the expected angle of each point
    frequency: int
    share: float  # the frequency's fraction of the variance


def validate_grid(grid: Pairs) -> None:
    if len(grid) != grid.p**2:
        raise UsageError(f"the task has {len(grid)} pairs, expected all {grid.p**2} of p x p")


def collect_activations(state: ModelWithData) -> Activations:
    model = state.model
    p = model.config.p
    validate_grid(state.grid)
    byte_count = runtime.estimate_analysis_bytes(model.config, with_stages=True)
    runtime.validate_memory(byte_count, "the circuit figure")
    stages: dict[str, Tensor] = {}
    weights: list[Tensor] = []  # each (key position, p * p, head); the last has the query "="

    def record_stage(stage: str, value: Tensor) -> Tensor:
        stages[stage.rpartition(".")[2]] = value.cpu()  # a later block overwrites an earlier one
        return value

    with model.blocks[-1].softmax.register_forward_hook(lambda _, __, out: weights.append(out)):
        logits = model.predict(state.grid, record_stage)
    held_out = np.isin(state.grid.index.cpu(), state.test_set.index.cpu())
    is_correct = (logits.argmax(-1) == state.grid.answers).cpu().numpy()
    return Activations(
        step=state.step,
        embeddings=stages["input"][::p, 0].double().numpy(),
        neurons=stages["mlp_act"][:, -1].T.reshape(-1, p, p).numpy(),
        attention=weights[-1][0].T.reshape(-1, p, p).cpu().numpy() if weights else None,
        final=stages["final"].double().numpy(),
        answers=state.grid.answers.cpu().numpy(),
        held_out=held_out,
        outcomes=(is_correct * (1 + held_out)).reshape(p, p),
    )


def compute_coefficients(x: np.ndarray, labels: np.ndarray, p: int) -> np.ndarray:
    """Fourier coefficients of x (N, d) as a function of `labels`: (frequency 1 .. p // 2, d)."""
    basis = np.exp(-2j * np.pi * np.outer(np.arange(1, p // 2 + 1), labels) / p)
    return basis @ (x - x.mean(0)) / len(x)


def project_onto_plane(x: np.ndarray, coefficient: np.ndarray) -> np.ndarray:
    """Project the centred rows of x (N, d) onto the plane of the complex `coefficient` (d,), and
    scale them to a root mean square norm of 1: (N, 2)."""
    q, r = np.linalg.qr(np.stack([coefficient.real, -coefficient.imag], 1))
    points = (x - x.mean(0)) @ (q * np.sign(np.diag(r)))
    return points / (np.sqrt(np.square(points).sum(1).mean()) or 1)


def fit_projection(
    x: np.ndarray,
    labels: np.ndarray,
    p: int,
    fit_rows: Rows = ...,
    projected_rows: Rows = ...,
    frequency: int | None = None,
) -> Projection:
    """Fit the plane of `frequency`, by default the strongest, and project rows onto it. No rows
    are averaged, since means by label can form a circle in any model."""
    coefficients = compute_coefficients(x[fit_rows], labels[fit_rows], p)
    k = frequency or 1 + int(np.linalg.norm(coefficients, axis=1).argmax())
    share = 2 * np.linalg.norm(coefficients[k - 1]) ** 2 / (x[fit_rows].var(0).sum() or 1)
    points = project_onto_plane(x[projected_rows], coefficients[k - 1])
    return Projection(points, k * labels[projected_rows] % p / p, k, float(share))


def project_final(activations: Activations, frequency: int | None = None) -> Projection:
    """Project the held-out pairs' final residuals onto a plane fitted on the training pairs."""
    p = len(activations.outcomes)
    held_out = activations.held_out
    return fit_projection(activations.final, activations.answers, p, ~held_out, held_out, frequency)


def select_by_variance(maps: np.ndarray, count: int) -> np.ndarray:
    """The indices of the `count` maps, out of (n, p, p), with the largest variance."""
    return np.argsort(-maps.var((1, 2)), kind="stable")[:count]


# ------------------------------------------------------------------------------------------ drawing


def standardize_axes(points: np.ndarray) -> np.ndarray:
    """Scale each axis separately, or noise along one axis would flatten the circle."""
    return points / (math.sqrt(2) * points.std(0) + 1e-30)


def draw_points(ax: Axes, points: np.ndarray, phases: np.ndarray, title: str) -> PathCollection:
    size = 30 if len(points) < 200 else 6 if len(points) < 2000 else 2
    x, y = standardize_axes(points).T
    scatter = ax.scatter(
        x, y, size, phases, cmap=PHASE_COLORMAP, vmin=0, vmax=1, edgecolors="black", lw=size / 80
    )
    ax.set(xlim=(-2.4, 2.4), ylim=(-2.4, 2.4), xticks=[], yticks=[], aspect="equal")
    ax.set(xlabel="cosine direction (rescaled)", ylabel="sine direction (rescaled)")
    ax.set_title(title, size=10)
    return scatter


def draw_projection(ax: Axes, projection: Projection, name: str) -> None:
    title = f"{name}\nfrequency {projection.frequency}, {projection.share:.0%} of the power"
    draw_points(ax, projection.points, projection.phases, title)


def draw_map(
    ax: Axes,
    values: np.ndarray,
    title: str,
    norm: Normalize | None = None,
    colormap: Colormap | str = ACTIVATION_COLORMAP,
) -> AxesImage:
    """Draw `values` (p, p) over a and b. By default the colours span their range."""
    image = ax.imshow(values.T, colormap, norm, origin="lower", interpolation="nearest")
    ax.set(xticks=[0, len(values) - 1], yticks=[0, len(values) - 1])
    ax.set_xlabel("a", labelpad=-9)
    ax.set_ylabel("b", labelpad=-9)
    ax.set_title(title, size=10)
    return image


def format_accuracy(outcomes: np.ndarray) -> str:
    return f"Predictions: {np.mean(outcomes > 0):.1%} correct"


def draw_outcomes(ax: Axes, outcomes: np.ndarray) -> AxesImage:
    colormap = ListedColormap(list(OUTCOME_COLORS.values()))
    return draw_map(ax, outcomes, format_accuracy(outcomes), Normalize(-0.5, 2.5), colormap)


def draw_row(
    axes: np.ndarray, activations: Activations, neurons: np.ndarray, head: int | None
) -> None:
    """Draw one model on six axes, with the two `neurons` and the attention `head`."""
    p = len(activations.outcomes)
    embeddings = fit_projection(activations.embeddings, np.arange(p), p)
    draw_projection(axes[0], embeddings, "Embeddings of the numbers")
    draw_projection(axes[1], project_final(activations), "Final residuals of test pairs")
    for ax, neuron in zip(axes[2:4], neurons, strict=True):
        draw_map(ax, activations.neurons[neuron], f"Neuron {neuron}")
    if head is None or activations.attention is None:
        axes[4].axis("off")
    else:
        title = f'Head {head}: attention from "=" to a'
        draw_map(axes[4], activations.attention[head], title, Normalize(0, 1))
    draw_outcomes(axes[5], activations.outcomes)


def draw_colorbars(figure: Figure, outcome_image: AxesImage) -> None:
    height = figure.get_figheight()

    def add_colorbar(mappable: ScalarMappable, left: float, width: float, label: str) -> Colorbar:
        ax = figure.add_axes((left, 0.7 / height, width, 0.12 / height))
        return figure.colorbar(mappable, cax=ax, orientation="horizontal", label=label)

    label = "phase of the number, or of the answer, at that frequency (cycles)"
    add_colorbar(ScalarMappable(cmap=PHASE_COLORMAP), 0.06, 0.28, label).set_ticks([0, 0.5, 1])
    label = "activation, or attention weight"
    colorbar = add_colorbar(ScalarMappable(cmap=ACTIVATION_COLORMAP), 0.42, 0.36, label)
    colorbar.set_ticks([0, 1], labels=["low", "high"])
    add_colorbar(outcome_image, 0.82, 0.17, "").set_ticks(range(3), labels=list(OUTCOME_COLORS))


@plots.use_default_style()
def draw_circuit(states: Mapping[str, ModelWithData], path: str | Path) -> None:
    """Draw a row for each label and state. The last state selects the neurons and the head."""
    if not states:
        raise UsageError("states is empty, expected at least one label and state")
    rows = [collect_activations(state) for state in states.values()]
    last = rows[-1]
    is_active = np.all([row.neurons.any((1, 2)) for row in rows], 0)  # nonzero in every row
    neurons = select_by_variance(last.neurons * is_active[:, None, None], 2)
    head = None if last.attention is None else int(select_by_variance(last.attention, 1)[0])

    height = 2.1 + 2.9 * len(rows)  # inches; an automatic layout would take seconds
    figure = Figure(figsize=(15, height), dpi=110)
    margins = dict(left=0.05, right=0.99, top=1 - 1.1 / height, bottom=1.4 / height, hspace=0.36)
    axes = figure.subplots(len(rows), 6, squeeze=False, gridspec_kw=margins)
    for label, activations, row_axes in zip(states, rows, axes, strict=True):
        draw_row(row_axes, activations, neurons, head)
        text = row_axes[0].annotate(label, (-0.2, 0.5), xycoords="axes fraction", parse_math=False)
        text.set(size=12, weight="bold", rotation=90, va="center", ha="right")
    draw_colorbars(figure, axes[-1, 5].images[0])
    figure.suptitle(
        "A model that generalizes has periodic neurons, and final residuals whose angle follows the"
        " answer",
        size=14,
    )
    plots.save_figure(figure, cli.parse_path(path))
