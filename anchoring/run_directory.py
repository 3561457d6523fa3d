"""A run's directory: saving checkpoints, resuming from them, and writing the final scores."""

import copy
import math
import time
from dataclasses import asdict, replace
from datetime import timedelta
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from grok_collapse import cli, identity, runtime, storage
from grok_collapse.cli import UsageError
from grok_collapse.schemas import Fingerprint, to_columns
from grok_collapse.serialization import CodeMismatchError
from grok_collapse.storage import CorruptFileError

from . import grammar, schemas, scoring, training
from .model import Model
from .schemas import Checkpoint, CodeHistory, Log, LogRow, Recipe, RunScores, Weights
from .training import Config, State

CHECKPOINT_NAME = "checkpoint.pt"
WEIGHTS_NAME = "weights.pt"
SCORES_NAME = "score.json"

LOG_INTERVAL = 50
CHECKPOINT_INTERVAL = 250  # each checkpoint costs the three steps of its fingerprint
OUTPUT_TOLERANCE = 1e-3  # absolute, on the stored logits

# The files that determine a run's weights.
SOURCE = {
    name: identity.read_source(Path(__file__).with_name(name))
    for name in ("grammar.py", "model.py", "training.py")
}

# ------------------------------------------------------------------------------------------ saving


def get_recipe(config: Config) -> Recipe:
    return cast(Recipe, asdict(config))


@torch.no_grad()
def compute_sample_logits(model: Model) -> Tensor:
    logits, _ = model(torch.from_numpy(grammar.build_walk("mix")[:2].prompts))
    return logits


def compute_fingerprint(state: State) -> Fingerprint:
    """Fingerprint the next few steps, on a copy of `state`."""
    model, optimizer = copy.deepcopy((state.model, state.optimizer))
    trial = replace(state, model=model, optimizer=optimizer)
    losses = [training.train_step(trial) for _ in range(identity.FINGERPRINT_STEP_COUNT)]
    return identity.make_fingerprint(losses, model.parameters())


def build_weights(state: State) -> Weights:
    return {
        "recipe": get_recipe(state.config),
        "model": dict(state.model.state_dict()),
        "output": compute_sample_logits(state.model),
    }


def build_checkpoint(state: State, history: CodeHistory) -> Checkpoint:
    return {
        **build_weights(state),
        "optimizer": state.optimizer.state_dict()["state"],
        "step": state.step,
        "log": state.log,
        **history,
        "next_fingerprint": compute_fingerprint(state),
    }


def build_scores(state: State, history: CodeHistory) -> RunScores:
    log = cast(Log, to_columns(state.log))
    return {
        **get_recipe(state.config),
        "steps": state.config.step_count,
        "env": runtime.get_environment(),
        **history,
        **scoring.score_retention(log["step"], log["quick_margin"]),
        **scoring.score_model(state.model, state.config.whole_line),
        "log": log,
    }


# ----------------------------------------------------------------------------------------- loading


def restore_config(recipe: Recipe, path: Path) -> Config:
    """Rebuild the Config of a `recipe` that was read from `path`."""
    settings = {name: recipe[name] for name in ("seed", "epochs", "lines", "layers")}
    try:
        return training.build_config(recipe["condition"], **settings)
    except UsageError as error:
        raise CorruptFileError(f"{path} has an invalid setting: {error}") from None


def find_shape_difference(model: Model, weights: Weights) -> str | None:
    stored = {name: tuple(tensor.shape) for name, tensor in weights["model"].items()}
    current = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    for name in stored | current:
        if stored.get(name) != current.get(name):
            return f"{name} has shape {current.get(name)}, stored {stored.get(name)}"
    return None


def find_output_difference(model: Model, weights: Weights) -> str | None:
    """`model` must already hold `weights`."""
    if "output" not in weights:
        return None
    stored = weights["output"]
    current = compute_sample_logits(model)
    if current.shape != stored.shape:
        return f"logits have shape {tuple(current.shape)}, stored {tuple(stored.shape)}"
    if torch.allclose(current, stored, atol=OUTPUT_TOLERANCE, equal_nan=True):
        return None
    error = (current - stored).abs().max()
    return f"logits differ from the stored output by {error:.1e}, tolerance {OUTPUT_TOLERANCE:.0e}"


def load_model(path: Path) -> tuple[Model, Config]:
    """Load a weights.pt or a checkpoint.pt, and verify that the model computes the same logits."""
    weights = schemas.read_weights(path)
    config = restore_config(weights["recipe"], path)
    model = training.build_model(config)
    difference = find_shape_difference(model, weights)
    if not difference:
        model.load_state_dict(weights["model"])
        difference = find_output_difference(model, weights)
    if difference:
        raise CodeMismatchError(f"{path} was written by other code: {difference}")
    return model, config


# ---------------------------------------------------------------------------------------- resuming


def find_checkpoint(config: Config, directory: Path) -> Checkpoint | None:
    """Read the checkpoint in `directory`, if any. Reject a directory that holds another run."""
    path = directory / CHECKPOINT_NAME
    if not path.exists():
        if other_paths := [*directory.glob("*.json"), *directory.glob("*.pt")]:
            raise UsageError(
                f"{directory} holds {min(other_paths).name} but no {CHECKPOINT_NAME}: "
                "choose another --out"
            )
        return None
    checkpoint = schemas.read_checkpoint(path)
    stored_config = restore_config(checkpoint["recipe"], path)
    if stored_config != config:
        raise UsageError(
            f"{directory} holds another run (stored {training.get_run_name(stored_config)}, "
            f"requested {training.get_run_name(config)}): choose another --out"
        )
    return checkpoint


def restore_state(state: State, checkpoint: Checkpoint) -> None:
    if difference := find_shape_difference(state.model, checkpoint):
        raise CodeMismatchError(
            f"{CHECKPOINT_NAME} does not fit the model ({difference}): choose another --out"
        )
    state.model.load_state_dict(checkpoint["model"])
    optimizer_state = state.optimizer.state_dict() | {"state": checkpoint["optimizer"]}
    state.optimizer.load_state_dict(optimizer_state)
    state.step = checkpoint["step"]
    state.log = checkpoint["log"]


def find_log_difference(state: State, log: list[LogRow]) -> str | None:
    """Compare the validation loss of `state` with that in `log`, if it has a row for this step."""
    logged = {row["step"]: row["validation_loss"] for row in log}.get(state.step)
    if logged is None:
        return None
    current = training.evaluate_model(state)["validation_loss"]
    if math.isclose(current, logged, rel_tol=1e-5):
        return None
    return f"validation_loss at step {state.step} is {current:.6f}, logged {logged:.6f}"


def find_code_difference(config: Config, checkpoint: Checkpoint) -> str | None:
    """Describe how the current code differs from the code that wrote `checkpoint`, if it does."""
    current_code = identity.add_versions(SOURCE, {})
    if difference := identity.find_source_difference(checkpoint["code"], current_code):
        return difference
    state = training.build_state(config)
    if difference := find_shape_difference(state.model, checkpoint):
        return difference
    if "next_fingerprint" in checkpoint:
        restore_state(state, checkpoint)
        stored = checkpoint["next_fingerprint"]
        return identity.find_fingerprint_difference(stored, compute_fingerprint(state))
    # Formats before 5 have no fingerprint, so compare with the log, at step 0 and at their own.
    initial_difference = find_log_difference(state, checkpoint["log"])
    restore_state(state, checkpoint)
    return initial_difference or find_log_difference(state, checkpoint["log"])


# ---------------------------------------------------------------------------------------- training


def train_to_end(state: State, history: CodeHistory, directory: Path) -> None:
    """Train until the last step or a stop signal, and save a checkpoint at either."""
    first_step = state.step
    last_step = state.config.step_count
    start_time = time.monotonic()

    def append_log_row() -> None:
        row = training.evaluate_model(state)
        state.log.append(row)
        time_left = ""
        if state.step > first_step:
            seconds_per_step = (time.monotonic() - start_time) / (state.step - first_step)
            time_left = str(timedelta(seconds=round(seconds_per_step * (last_step - state.step))))
        metrics = f"{row['validation_loss']:16.4f} {row['quick_margin']:13.3f}"
        print(f"{state.step:8} {metrics} {time_left:>10}")

    print(f"{'step':>8} {'validation_loss':>16} {'quick_margin':>13} {'time left':>10}")
    with cli.defer_interrupts() as interrupts:
        if not state.log:
            append_log_row()
            storage.write_checkpoint(directory / CHECKPOINT_NAME, build_checkpoint(state, history))
        should_stop = state.step == last_step
        while not should_stop:
            training.train_step(state)
            if state.step % LOG_INTERVAL == 0 or state.step == last_step:
                append_log_row()
            should_stop = state.step == last_step or bool(interrupts)
            if should_stop or state.step % CHECKPOINT_INTERVAL == 0:
                checkpoint = build_checkpoint(state, history)
                storage.write_checkpoint(directory / CHECKPOINT_NAME, checkpoint)


def train_and_score(config: Config, directory: Path, resume: bool = False) -> RunScores:
    """Train the run in `directory`, from its checkpoint if it has one, and return its scores.

    If other code wrote the checkpoint, a finished run is left unchanged, and an unfinished one
    continues only with `resume`.
    """
    scores_path = directory / SCORES_NAME
    with storage.lock_directory(directory):
        state = training.build_state(config)
        history: CodeHistory = {"code": {}, "code_changed_at": []}
        if checkpoint := find_checkpoint(config, directory):
            difference = find_code_difference(config, checkpoint)
            is_finished = checkpoint["step"] == config.step_count and scores_path.exists()
            if difference and is_finished:
                print(
                    f"{directory}: finished at step {checkpoint['step']:,} under other code "
                    f"({difference}), so nothing is trained. The scores below are that code's; "
                    "for the current code, choose another --out."
                )
                return schemas.read_scores(scores_path)
            if difference and not resume:
                raise UsageError(
                    f"{directory} holds a run of other code ({difference}): choose another --out, "
                    "or give --resume to continue it with the changed code"
                )
            restore_state(state, checkpoint)
            history["code"] = checkpoint["code"]
            history["code_changed_at"] = checkpoint["code_changed_at"]
            if difference:
                history["code_changed_at"].append(state.step)
        history["code"] = identity.add_versions(SOURCE, history["code"])
        identity.write_source(SOURCE, directory)

        print(f"{directory}: at step {state.step:,} of {config.step_count:,}")
        train_to_end(state, history, directory)
        storage.write_checkpoint(directory / WEIGHTS_NAME, build_weights(state))
        print("scoring")
        scores = build_scores(state, history)
        storage.write_json(scores_path, scores)
    return scores
