"""A run as an animation: selecting its frames, storing them in story.npz, and drawing the GIF."""

import io
import math
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from PIL import Image  # a dependency of Matplotlib

from . import circuit, outcomes, plots, storage
from .cli import UsageError
from .schemas import Frames, RunRecord
from .storage import CorruptFileError
from .validation import validate_record

SIGNATURE = "a film by grok-collapse"  # the GIF's comment, which identifies it as replaceable
COLLAPSE_OFFSETS = (*range(-12, -4, 2), *range(-4, 9), 10, 13, 16, 20, 30, 50, 100)  # in steps
NEURON_COUNT = 4
MAX_NEURON_LEVEL = 31  # activations are quantized to 0 .. 31
POINT_SCALE = 50  # projected points are multiplied by this, and stored as int8

# ------------------------------------------------------------------------------------------- frames


class FrameSteps(NamedTuple):
    initial: list[int]  # to replay from step 0
    loaded: list[int]  # to load from checkpoints
    collapse: list[int]  # to replay from the last of those checkpoints


def select_frame_steps(run: RunRecord, saved_steps: list[int], directory: Path) -> FrameSteps:
    """Select 10 steps of memorization, up to 20 checkpoints, and the first collapse's steps."""
    summary = run["summary"]
    last_step = run["log"]["step"][-1]
    collapse = []
    if collapse_step := outcomes.get_first_collapse_step(run):
        collapse = [collapse_step + offset for offset in COLLAPSE_OFFSETS]
        collapse = [step for step in collapse if step <= last_step]

    end = min(collapse, default=last_step + 1)
    candidates = [step for step in saved_steps if step < end and step != summary["diverged_step"]]
    if not candidates:
        raise UsageError(f"--film needs a checkpoint before step {end}, and {directory} has none")
    indices = np.unique(np.linspace(0, len(candidates) - 1, 20).round().astype(int))

    initial = []
    if not run["fork"] and candidates[0] > 0:
        initial_end = min(2 * (summary["memorized_step"] or 100), candidates[0] - 1)
        initial = [int(step) for step in np.linspace(0, initial_end, 10)]
    return FrameSteps(initial, [candidates[index] for index in indices], collapse)


def quantize_neurons(maps: np.ndarray) -> np.ndarray:
    """Map the range of each of `maps` (n, p, p) to 0 .. MAX_NEURON_LEVEL."""
    maps = maps - maps.min((1, 2), keepdims=True)
    levels = MAX_NEURON_LEVEL * maps / (maps.max((1, 2), keepdims=True) + 1e-30)
    return levels.round().astype(np.uint8)


def build_frames(
    passes: Iterable[circuit.Activations], reference: circuit.Activations, run: RunRecord
) -> Frames:
    """Make a frame of each forward pass. All show the neurons and frequency of `reference`."""
    neuron_indices = circuit.select_by_variance(reference.neurons, NEURON_COUNT)
    projection = circuit.project_final(reference)
    steps = []
    grids = []
    neurons = []
    points = []
    for activations in passes:
        steps.append(activations.step)
        grids.append(activations.outcomes)
        neurons.append(quantize_neurons(activations.neurons[neuron_indices]))
        points.append(circuit.project_final(activations, projection.frequency).points)

    log = run["log"]
    summary = run["summary"]
    collapse_step = outcomes.get_first_collapse_step(run)
    return {
        "step": np.array(steps),
        "grid": np.array(grids, np.uint8),
        "neurons": np.array(neurons),
        "points": (POINT_SCALE * np.array(points)).clip(-127, 127).round().astype(np.int8),
        "phases": projection.phases,
        "held_out": reference.held_out,
        "events": np.array([summary["memorized_step"], summary["grok_step"], collapse_step], float),
        "log": np.array([log["step"], log["train_acc"], log["test_acc"]], float),
    }


# -------------------------------------------------------------------------------------------- files


def validate_directory(directory: Path) -> None:
    """Check that `directory` has a run, and that the animation would replace no other file."""
    if not (directory / "run.json").is_file():
        raise UsageError(f"--film takes a run directory, and {directory} has no run.json")
    storage.validate_replaceable(directory / "story.gif", SIGNATURE)
    storage.validate_replaceable(directory / "story.npz", "step.npy")


def write_frames(frames: Frames, path: Path) -> None:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **frames, format=storage.FORMAT)
    storage.write_bytes(path, buffer.getvalue())


def read_frames(path: Path) -> Frames:
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(path.read_bytes())) as archive:
            content = {key: archive[key] for key in archive.files}
    except ValueError, EOFError, zipfile.BadZipFile, zlib.error:
        raise CorruptFileError(f"{path} is corrupt, or is not an .npz file") from None
    format_number = np.asarray(content.pop("format", None)).tolist()
    storage.validate_format({"format": format_number}, path)
    frames = validate_record(content, Frames, path)

    frame_count = max(1, frames["step"].size)
    p = math.isqrt(frames["held_out"].size)
    test_count = int(np.count_nonzero(frames["held_out"]))
    expected_shapes = {
        "step": (frame_count,),
        "grid": (frame_count, p, p),
        "neurons": (frame_count, NEURON_COUNT, p, p),
        "points": (frame_count, test_count, 2),
        "phases": (test_count,),
        "held_out": (p * p,),
        "events": (3,),
        "log": (3, frames["log"].size // 3),
    }
    for key, expected in expected_shapes.items():
        if content[key].shape != expected:
            raise CorruptFileError(
                f"{path} is corrupt: {key} has shape {content[key].shape}, expected {expected}"
            )
    return frames


# ------------------------------------------------------------------------------------------ drawing


def describe_frame(
    frames: Frames, index: int, train_acc: float, test_acc: float
) -> tuple[str, int]:
    """Return the caption of frame `index`, and its duration in milliseconds."""
    step = frames["step"][index]
    is_correct = frames["grid"][index] > 0
    held_out = frames["held_out"].reshape(is_correct.shape)
    memorized_step, grok_step, collapse_step = frames["events"]  # NaN compares as False
    if step >= collapse_step and train_acc < 0.9:
        return "Collapse: the predictions fail, and the neurons stay periodic", 2500
    if step >= collapse_step:
        return "Recovery, in which some neurons can become inactive", 350
    if step >= collapse_step + COLLAPSE_OFFSETS[0]:
        return "The last steps before the collapse", 400
    if step >= grok_step and test_acc >= 0.9:
        return "Grokked: periodic neurons, and correct test pairs", 250
    if step >= memorized_step and (is_correct == ~held_out.T)[held_out].mean() > 0.9:
        return "Plateau: test pair (a, b) is correct only if (b, a) is trained on", 700
    if step >= memorized_step:
        return "The training pairs are memorized, and test accuracy lags", 400
    return "The model memorizes the training pairs", 250


class Renderer:
    """Draws the static parts of the figure once, and each frame over a copy of them."""

    def __init__(self, frames: Frames) -> None:
        self.frames = frames
        held_out = frames["held_out"]
        is_correct = frames["grid"].reshape(len(frames["step"]), -1) > 0
        self.train_acc = is_correct[:, ~held_out].mean(1)  # (frames,)
        self.test_acc = is_correct[:, held_out].mean(1)

        self.figure = Figure(figsize=(9, 5), dpi=90)
        self.add_maps()
        self.add_projection()
        self.add_curves()
        self.caption = self.figure.text(0.02, 0.94, "", size=12)
        self.artists = [*self.images, self.scatter, *self.lines, self.cursor, self.caption]
        for artist in self.artists:
            artist.set_animated(True)  # which leaves it out of the background
        self.accuracy_title.set_text("")  # an empty title is not in the background either
        self.artists.append(self.accuracy_title)
        self.canvas = FigureCanvasAgg(self.figure)
        self.canvas.draw()
        self.background = self.canvas.copy_from_bbox(self.figure.bbox)

    def add_maps(self) -> None:
        ax = self.figure.add_axes((0.04, 0.41, 0.26, 0.44))
        self.images = [circuit.draw_outcomes(ax, self.frames["grid"][0])]
        self.accuracy_title = ax.title
        ax = self.figure.add_axes((0.05, 0.335, 0.24, 0.018))
        colorbar = self.figure.colorbar(self.images[0], cax=ax, location="bottom")
        colorbar.set_ticks(range(3), labels=["incorrect", "train", "test"], size=8)
        for index, neuron in enumerate(self.frames["neurons"][0]):
            row, column = divmod(index, 2)
            ax = self.figure.add_axes((0.38 + 0.125 * column, 0.41 + 0.225 * row, 0.12, 0.215))
            self.images.append(circuit.draw_map(ax, neuron, "", Normalize(0, MAX_NEURON_LEVEL)))
            ax.set(xticks=[], yticks=[], xlabel="", ylabel="")
        self.figure.text(0.503, 0.865, "Four neurons, over a and b", ha="center", size=10)

    def add_projection(self) -> None:
        # Muon uses many frequencies, so on the plane of one, only the means form a circle.
        phases, self.phase_indices = np.unique(self.frames["phases"], return_inverse=True)
        ax = self.figure.add_axes((0.71, 0.41, 0.26, 0.44))
        title = "Final residuals of test pairs,\naveraged by answer"
        self.scatter = circuit.draw_points(ax, np.zeros((len(phases), 2)), phases, title)

    def add_curves(self) -> None:
        steps = self.frames["step"]
        log = np.hstack([self.frames["log"], [steps, self.train_acc, self.test_acc]])
        self.log = log[:, log[0].argsort()]  # (3, rows): the evaluations and the frames, by step
        ax = self.figure.add_axes((0.08, 0.1, 0.72, 0.17))
        self.lines = ax.plot([], [], color=plots.GREY, label="train")
        self.lines += ax.plot([], [], color=plots.BLUE, label="test")
        self.cursor = ax.axvline(0, color="black", lw=0.6)
        ax.set(xlim=(-0.01 * self.log[0, -1], 1.03 * steps[-1] + 1), ylim=(-5, 105))
        ax.set(xlabel="step", ylabel="accuracy (%)")
        ax.spines[["top", "right"]].set_visible(False)
        ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)

    def render_frame(self, index: int) -> tuple[Image.Image, int]:
        """Return the image of frame `index`, and its duration in milliseconds."""
        frames = self.frames
        step = int(frames["step"][index])
        grid = frames["grid"][index]
        for image, values in zip(self.images, [grid, *frames["neurons"][index]], strict=True):
            image.set_data(values.T)
        self.accuracy_title.set_text(circuit.format_accuracy(grid))

        sums = [np.bincount(self.phase_indices, axis) for axis in frames["points"][index].T]
        means = np.column_stack(sums) / np.bincount(self.phase_indices)[:, None]
        self.scatter.set_offsets(circuit.standardize_axes(means))

        steps, *curves = self.log[:, self.log[0] <= step]
        for line, curve in zip(self.lines, curves, strict=True):
            line.set_data(steps, 100 * curve)
        self.cursor.set_xdata([step])
        text, duration = describe_frame(frames, index, self.train_acc[index], self.test_acc[index])
        self.caption.set_text(f"Step {step:,}. {text}")

        self.canvas.restore_region(self.background)
        for artist in self.artists:
            self.figure.draw_artist(artist)
        rgb = Image.fromarray(np.asarray(self.canvas.buffer_rgba())).convert("RGB")
        return rgb.quantize(128, Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE), duration


@plots.use_default_style()
def draw_animation(frames: Frames, path: Path) -> None:
    renderer = Renderer(frames)
    images, durations = zip(*map(renderer.render_frame, range(len(frames["step"]))), strict=True)
    buffer = io.BytesIO()
    images[0].save(
        buffer,
        format="gif",
        save_all=True,
        append_images=images[1:],
        duration=[*durations[:-1], 2500],
        loop=0,
        comment=SIGNATURE,
    )
    storage.write_bytes(path, buffer.getvalue())
