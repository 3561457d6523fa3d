"""Next-token training with two more loss terms.

The anchor term aligns the lines that are labelled "red" with the first axis. The anti-subspace
term penalizes the alignment of every state with that axis.
"""

import math
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray as Array
from torch import Tensor

from grok_collapse import runtime
from grok_collapse.cli import UsageError

from . import grammar, scoring
from .grammar import ANSWER, FIRST_COLOUR_TOKEN, LINE_LENGTH, OP1, OP2, PAD_TOKEN, RandomStream
from .model import ANCHOR_TEMPERATURE, Model
from .schemas import LogRow

# The batch size is not a flag: the anchor term is a mean over the labelled lines of a batch, so
# another size would change the term's effective weight.
BATCH_SIZE = 64
WINDOW_LENGTH = 64

CONDITIONS = ("control", "handover", "handover-slot", "handover-tied", "handover-narrow")
SETTING_RANGES = {
    "seed": (0, 2**32 - 1),
    "epochs": (1, 1_000_000),
    "lines": (1_000, 3_000_000),
    "layers": (1, 16),
}


@dataclass(frozen=True)
class Config:
    """A run's settings. The field names are also flags and stored keys."""

    condition: str
    seed: int = 0
    epochs: int = 50
    lines: int = 300_000
    layers: int = 4

    @property
    def whole_line(self) -> bool:
        """True if labels and the anchor term cover the whole line, and not only the prompt."""
        return self.condition != "handover-slot"

    @property
    def train_token_count(self) -> int:
        return LINE_LENGTH * self.lines * 9 // 10  # the last tenth is the validation set

    @property
    def steps_per_epoch(self) -> int:
        """The authors define an epoch as a quarter of a pass over the training tokens."""
        offset_count = self.train_token_count - WINDOW_LENGTH - 1
        return math.ceil(offset_count / (4 * BATCH_SIZE * WINDOW_LENGTH))

    @property
    def step_count(self) -> int:
        return self.epochs * self.steps_per_epoch


def build_config(condition: str, **overrides: int) -> Config:
    """The published recipe of `condition`, with `overrides` of seed, epochs, lines or layers."""
    if condition not in CONDITIONS:
        raise UsageError(f"--condition must be one of {', '.join(CONDITIONS)}, not {condition!r}")
    for name, value in overrides.items():
        low, high = SETTING_RANGES[name]
        if not low <= value <= high:
            raise UsageError(f"--{name} must be between {low:,} and {high:,}, not {value:,}")
    if condition == "handover-narrow":
        overrides = {"epochs": 82, "lines": 183_333} | overrides
    return Config(condition, **overrides)


def get_run_name(config: Config) -> str:
    """The condition, each setting that differs from its recipe, and the seed."""
    defaults = asdict(build_config(config.condition, seed=config.seed))
    overrides = [f"{key}{value}" for key, value in asdict(config).items() if value != defaults[key]]
    return "_".join([config.condition, *overrides, f"seed{config.seed}"])


# --------------------------------------------------------------------------------------- schedules


def get_learning_rate(config: Config, step: int) -> float:
    """Linear warm-up from 1e-4 to 1e-2 over a tenth of the epochs, then cosine decay to 1e-4."""
    warmup_steps = max(1, round(config.epochs / 10) * config.steps_per_epoch)
    if step <= warmup_steps:
        scale = step / warmup_steps
    else:
        decay_steps = config.step_count - warmup_steps
        scale = (1 + math.cos(math.pi * (step - warmup_steps) / decay_steps)) / 2
    return 1e-4 + (1e-2 - 1e-4) * scale


def get_loss_weights(config: Config, step: int) -> tuple[float, float]:
    """The weights of the anchor term (rising from 0 to 0.1) and the anti-subspace term (decaying
    from 0.25 to 0.03). Over the last tenth of the run, both anneal to a tenth of those values."""
    if config.condition == "control":
        return 0.0, 0.0

    def compute_ramp(start: float, end: float) -> float:
        """Smootherstep from 0 to 1, between the fractions `start` and `end` of the run."""
        u = min(1.0, max(0.0, (step / config.step_count - start) / (end - start)))
        return 10 * u**3 - 15 * u**4 + 6 * u**5

    weight = 0.1 * (1 - 0.9 * compute_ramp(0.9, 1))
    return weight * compute_ramp(0, 0.1), weight * (2.5 - 2.2 * compute_ramp(0, 0.9))


# ---------------------------------------------------------------------------------- batch and loss


@dataclass
class Batch:
    """B windows of T tokens, which contain K labelled lines. K is about 1."""

    inputs: Tensor  # (B, T)
    targets: Tensor  # (B, T)
    labelled_windows: Tensor  # (K,), the index of the window that contains each labelled line
    anchor_mask: Tensor  # (K, T) of bool, the positions of that line that the anchor term covers


class LossTerms(NamedTuple):
    task: Tensor
    anchor: Tensor
    anti_subspace: Tensor


def sample_batch(
    corpus: Array, token_range: range, whole_line: bool, rng: np.random.Generator
) -> Batch:
    """Windows at random offsets in `token_range`, not aligned to lines, with new random labels."""
    starts = rng.integers(token_range.start, token_range.stop - WINDOW_LENGTH, (BATCH_SIZE, 1))
    positions = np.arange(WINDOW_LENGTH + 1)
    offsets = starts + positions  # (B, T + 1)
    # In a tenth of the windows, padding replaces the first 1 to 20 tokens.
    pad_counts = rng.integers(1, 21, (BATCH_SIZE, 1)) * (rng.random((BATCH_SIZE, 1)) < 0.1)
    tokens = np.where(positions < pad_counts, PAD_TOKEN, corpus.ravel()[offsets])
    line_index, role = np.divmod(offsets[:, :-1], LINE_LENGTH)  # (B, T)

    # A window overlaps up to 12 lines. A colour can label its line even if it is cropped or padded.
    overlapped = line_index[:, :1] + np.arange(WINDOW_LENGTH // LINE_LENGTH + 2)  # (B, 12)
    label_roles = [OP1, OP2, ANSWER] if whole_line else [OP1, OP2]
    colours = corpus.take(overlapped, 0, mode="clip")[..., label_roles] - FIRST_COLOUR_TOKEN
    is_labelled = (rng.random(colours.shape) < grammar.compute_label_probability(colours)).any(-1)
    windows, columns = np.nonzero(is_labelled)  # (K,)

    is_eligible = (tokens[:, :-1] != PAD_TOKEN) & (whole_line | (role < ANSWER))  # (B, T)
    is_in_line = line_index[windows] == overlapped[windows, columns, None]  # (K, T)
    anchor_mask = is_eligible[windows] & is_in_line
    is_visible = anchor_mask.any(-1)  # (K,)
    return Batch(
        inputs=torch.from_numpy(tokens[:, :-1]),
        targets=torch.from_numpy(tokens[:, 1:]),
        labelled_windows=torch.from_numpy(windows[is_visible]),
        anchor_mask=torch.from_numpy(anchor_mask[is_visible]),
    )


def compute_anchor_loss(alignment: Tensor, mask: Tensor) -> Tensor:
    """The soft minimum of 1 - `alignment` over each line's positions, averaged over slices and
    lines: (slices, K, T), (K, T) -> (). Its gradient is a softmax over the positions in `mask`, so
    it acts mostly on the position that is already the most aligned."""
    if len(mask) == 0:
        return alignment.new_zeros(())
    logits = ((alignment - 1) / ANCHOR_TEMPERATURE).masked_fill(~mask, -math.inf)
    return -ANCHOR_TEMPERATURE * (logits.logsumexp(-1) - mask.sum(-1).to(alignment).log()).mean()


def compute_loss_terms(logits: Tensor, slices: list[Tensor], batch: Batch) -> LossTerms:
    alignment = torch.stack([h[..., 0] for h in slices])  # (slices, B, T)
    return LossTerms(
        task=F.cross_entropy(logits.flatten(0, 1), batch.targets.flatten(), ignore_index=PAD_TOKEN),
        anchor=compute_anchor_loss(alignment[:, batch.labelled_windows], batch.anchor_mask),
        anti_subspace=alignment[:, batch.inputs != PAD_TOKEN].square().mean(),
    )


# ------------------------------------------------------------------------------ step and evaluation


@dataclass
class State:
    config: Config
    model: Model
    optimizer: torch.optim.Adam
    corpus: Array
    step: int = 0
    log: list[LogRow] = field(default_factory=list)


def build_model(config: Config) -> Model:
    return Model(config.layers, tied=config.condition == "handover-tied", seed=config.seed)


def build_state(config: Config) -> State:
    runtime.retain_freed_memory()
    model = build_model(config)
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.95), fused=True)
    return State(config, model, optimizer, grammar.build_corpus(config.lines))


def train_step(state: State) -> float:
    """Apply one optimizer update, and return the loss before it."""
    config = state.config
    # The batch depends only on the seed and the step, so a checkpoint needs no generator state.
    rng = np.random.default_rng([config.seed, RandomStream.BATCHES, state.step])
    batch = sample_batch(state.corpus, range(config.train_token_count), config.whole_line, rng)
    logits, slices = state.model(batch.inputs)
    terms = compute_loss_terms(logits, slices, batch)
    anchor_weight, anti_subspace_weight = get_loss_weights(config, state.step)
    loss = terms.task + anchor_weight * terms.anchor + anti_subspace_weight * terms.anti_subspace
    loss.backward()
    state.optimizer.param_groups[0]["lr"] = get_learning_rate(config, state.step)
    state.optimizer.step()
    state.optimizer.zero_grad()
    state.model.normalize_weights()
    state.step += 1
    return loss.item()


@torch.no_grad()
def evaluate_model(state: State) -> LogRow:
    """One row of the log. The validation batch is the same at every step."""
    rng = np.random.default_rng([0, RandomStream.VALIDATION])
    validation_range = range(state.config.train_token_count, state.corpus.size)
    batch = sample_batch(state.corpus, validation_range, whole_line=True, rng=rng)
    logits, slices = state.model(batch.inputs)
    return {
        "step": state.step,
        "validation_loss": compute_loss_terms(logits, slices, batch).task.item(),
        "quick_margin": scoring.compute_quick_margin(state.model, state.config.whole_line),
    }
