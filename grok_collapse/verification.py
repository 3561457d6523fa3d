"""Checks that a model, a setting or a checkpoint does what it appears to do.

Most of them compare short trial runs, which train.run_trial makes and the caller passes in.
"""

import io
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch.optim import Optimizer

from . import identity, runtime, schemas, serialization, storage
from .cli import UsageError
from .config import OPTIMIZER_SETTINGS, get_changed_settings, override_config, to_flag
from .schemas import Checkpoint, Fingerprint, LogRow
from .serialization import CodeMismatchError

if TYPE_CHECKING:
    from train import Config, Model, Pairs

OUTPUT_TOLERANCE = 1e-4  # relative, on a checkpoint's stored logits


class Trial(NamedTuple):
    """The result of a few steps on a state that is then discarded."""

    losses: list[float]  # before each step
    checkpoint: Checkpoint  # after the last step
    model: Model
    optimizers: Sequence[Optimizer]
    evaluate: Callable[[], LogRow]


type RunTrial = Callable[[Config, Checkpoint | None, int], Trial]  # the int is a step count

# -------------------------------------------------------------------------- models and optimizers


def validate_logit_shape(model: Model, pairs: Pairs) -> None:
    batch = pairs[:2]
    shape = tuple(model.predict(batch).shape)
    if shape != (len(batch), pairs.p):
        raise UsageError(f"logits must be (N, p) = {len(batch), pairs.p}, not {shape}")


@torch.no_grad()
def requires_textbook_pass(model: Model, pairs: Pairs) -> bool:
    """Return whether the fast pass would train another model than the textbook pass does.

    The fast pass shares rows between examples and skips positions. That is wrong for an edit that
    draws random numbers, depends on the batch, or mixes positions outside attention.
    """
    batch = pairs[torch.arange(16) * 7919 % len(pairs)]  # a prime stride covers the grid

    def do_passes_differ(probe: Model) -> bool:
        rng_state = torch.get_rng_state()
        buffers = serialization.copy_buffers(probe)
        expected = probe.textbook(batch)[:8]
        serialization.load_buffers(probe, buffers)
        if not torch.equal(rng_state, torch.get_rng_state()):
            return True
        try:
            actual = probe(batch[:8])  # a smaller batch, on purpose
            return not actual.dist(expected) <= 1e-5 * expected.norm()
        except RuntimeError:  # the edit needs the textbook pass's shapes
            return True

    with runtime.seed_rng(0), torch.autocast("cpu", enabled=False):
        probe = serialization.copy_model(model)
        for weight in probe.parameters():  # a layer that starts at zero would hide its effect
            weight.add_(torch.randn_like(weight), alpha=0.01)
        return do_passes_differ(probe) and do_passes_differ(probe.double())  # so not by rounding


def validate_optimizers(optimizers: Sequence[Optimizer], model: Model) -> None:
    """Require exactly one optimizer for each trainable parameter."""
    entry = f"OPTIMIZERS[{model.config.opt!r}]"
    if not isinstance(optimizers, list | tuple):
        raise UsageError(
            f"{entry} must return a list of optimizers, not {type(optimizers).__name__}"
        )
    counts = Counter([*serialization.get_parameters(optimizer) for optimizer in optimizers])
    for name, weight in model.named_parameters():
        if weight.requires_grad and counts[weight] != 1:
            hint = ": train.adamw takes leave_out=[PART]" if counts[weight] else ""
            raise UsageError(f"{entry} gives {name} {counts[weight]} optimizers, expected 1{hint}")


def validate_serializable(optimizers: Sequence[Optimizer]) -> None:
    """Reject optimizer state that no checkpoint holds, and that may act only after a trial ends."""
    for optimizer in optimizers:
        attributes = serialization.get_attributes(optimizer)
        unsaved = [
            f"attribute {name}"
            for name, value in attributes.items()
            if isinstance(value, dict | Optimizer) and not serialization.is_plain_data(value)
        ]
        hook_tables = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
        if "step" in attributes or any(vars(optimizer).get(name) for name in hook_tables):
            unsaved.append("hook or scheduler")
        if unsaved:
            raise UsageError(
                f"this run cannot be saved or forked with {type(optimizer).__name__}'s"
                f" {unsaved[0]}: move that logic into its `step`, and the data into `self.state`"
            )


# ------------------------------------------------------------------------------------------- trials


def compute_fingerprint(
    config: Config, checkpoint: Checkpoint | None, run_trial: RunTrial
) -> Fingerprint:
    """Fingerprint the steps after `checkpoint`, or else the first steps of `config` at seed 0."""
    if checkpoint is None:
        config = replace(config, seed=0, device="cpu")
    trial = run_trial(config, checkpoint, identity.FINGERPRINT_STEP_COUNT)
    return identity.make_fingerprint(trial.losses, trial.model.parameters())


def are_trials_equal(first: Trial, second: Trial) -> bool:
    """Compare the examples, the weights, and the hyperparameters of the groups that trained."""
    if first.model.config.device == second.model.config.device == "cpu":
        digests = [serialization.hash_tensors(t.model.parameters()) for t in (first, second)]
        are_results_equal = digests[0] == digests[1]
    else:  # a GPU does not repeat bit for bit
        are_results_equal = identity.are_losses_close(first.losses[-1:], second.losses[-1:])
    hyperparameters = [
        serialization.get_hyperparameters(trial.optimizers, active_only=True)
        for trial in (first, second)
    ]
    return (
        are_results_equal
        and first.checkpoint["history"]["task"] == second.checkpoint["history"]["task"]
        and not serialization.find_changed_values(*hyperparameters)
    )


def verify_effect(name: str, first: Trial, second: Trial) -> None:
    """Reject the setting `name` if two trials that differ only in it are equal."""
    if are_trials_equal(first, second):
        raise UsageError(
            f"--{to_flag(name)} has no effect: it reaches no weight that"
            f" --opt {first.model.config.opt} trains in this run"
        )


def verify_optimizer_settings(
    config: Config, baseline: Config, run_step: Callable[[Config], Trial]
) -> None:
    """Verify the effect of each optimizer setting in which `config` differs from `baseline`."""
    config = replace(config, device="cpu")  # on a GPU, a small effect would look like rounding
    names = [name for name in get_changed_settings(config, baseline) if name in OPTIMIZER_SETTINGS]
    if names:
        trial = run_step(config)
        for name in names:
            reverted = override_config(config, **{name: getattr(baseline, name)})
            verify_effect(name, trial, run_step(reverted))


def verify_freeze(config: Config, run_trial: RunTrial) -> None:
    if config.freeze:
        frozen = run_trial(replace(config, device="cpu", freeze_at=0), None, 1)
        unfrozen = run_trial(replace(config, device="cpu", freeze_at=1), None, 1)
        verify_effect("freeze", frozen, unfrozen)


def verify_resume(
    expected: Trial, config: Config, checkpoint: Checkpoint, run_trial: RunTrial
) -> None:
    """Verify that `config` and `checkpoint` rebuild a state, whose own next steps gave `expected`.
    The last step follows a save and a load, for state that only the earlier steps create."""
    validate_serializable(expected.optimizers)
    initial = run_trial(config, None, 0)
    layouts = [serialization.get_layout(t.model, t.optimizers) for t in (initial, expected)]
    if layouts[0] == layouts[1]:
        checkpoint = run_trial(config, checkpoint, len(expected.losses) - 1).checkpoint
        buffer = io.BytesIO(storage.encode_checkpoint(checkpoint))
        if are_trials_equal(expected, run_trial(config, torch.load(buffer, weights_only=True), 1)):
            return
    raise UsageError(
        "this run cannot be saved or forked, because its settings and state_dicts do not rebuild"
        " it: make the change in the model, or in an entry of OPERATIONS, LOSSES or OPTIMIZERS that"
        " keeps its data in `self.state` and takes no schedule from config.steps"
    )


# -------------------------------------------------------------------------------------- checkpoints


def find_model_difference(
    config: Config, checkpoint: Checkpoint, path: Path, run_trial: RunTrial
) -> str | None:
    """Describe how the current model or examples differ from those that `checkpoint` stored."""
    try:
        trial = run_trial(config, checkpoint, 0)
    except CodeMismatchError as error:
        return str(error)
    if checkpoint["history"]["task"] not in (None, trial.checkpoint["history"]["task"]):
        return f"--op {config.op} now gives other examples"
    if "output" not in checkpoint:
        return find_log_difference(config, checkpoint, path, trial, run_trial)
    stored = checkpoint["output"].double()
    current = trial.checkpoint["output"].double()
    if current.shape != stored.shape:
        return f"logits have shape {tuple(current.shape)}, stored {tuple(stored.shape)}"
    relative_error = current.dist(stored) / stored.norm()
    if relative_error > OUTPUT_TOLERANCE:
        return (
            f"logits differ from the stored output (relative error {relative_error:.1e},"
            f" tolerance {OUTPUT_TOLERANCE:.0e})"
        )
    return None


def find_log_difference(
    config: Config, checkpoint: Checkpoint, path: Path, trial: Trial, run_trial: RunTrial
) -> str | None:
    """Formats 1 and 2 store no logits, so compare with the log at step 0 and at the checkpoint."""
    if list(trial.model.buffers()):  # running statistics make the logged values irreproducible
        return None
    rows = {row["step"]: row for row in checkpoint["history"]["log"]}
    if 0 not in rows and (run := schemas.read_run_if_valid(path.with_name("run.json"))):
        rows = {row["step"]: row for row in schemas.to_rows(run["log"])} | rows
    trials = {checkpoint["step"]: trial}
    if 0 in rows and "data" not in checkpoint:
        trials.setdefault(0, run_trial(config, None, 0))
    for step in trials.keys() & rows.keys():
        row = trials[step].evaluate()
        for name in ("test_loss", "mean_residual_norm"):
            current = row.get(name)
            logged = rows[step].get(name)
            if isinstance(current, float) and isinstance(logged, float) and math.isfinite(logged):
                if not math.isclose(current, logged, rel_tol=2e-4, abs_tol=1e-5):
                    return f"{name} at step {step} is {current:.6g}, logged {logged:.6g}"
    return None


def verify_checkpoint(
    config: Config, checkpoint: Checkpoint, path: Path, run_trial: RunTrial
) -> None:
    if difference := find_model_difference(config, checkpoint, path, run_trial):
        source_directory = path.with_name("source")
        hint = f"; the run's source is in {source_directory}" if source_directory.is_dir() else ""
        raise CodeMismatchError(f"{path} was written by other code: {difference}{hint}")
    if "rows_left_out" in checkpoint:
        print(f"note: {path} has no run.json beside it, so its log starts at its own step")
