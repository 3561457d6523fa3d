"""A run's directory: which run it holds, where that run resumes, and writing to it."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from . import identity, metrics, plots, runtime, schemas, serialization, storage, verification
from .cli import UsageError
from .config import add_default_settings, find_setting_difference
from .metadata import RunMetadata, mark_custom_settings
from .schemas import Checkpoint, Fork, RunIdentity, RunRecord, StoredConfig
from .storage import CorruptFileError
from .verification import RunTrial

if TYPE_CHECKING:
    from train import Config, Model

MAX_CHECKPOINT_ROWS = 1001  # a periodic checkpoint leaves a longer log to run.json
PLOT_INTERVAL_SECONDS = 60


def get_checkpoint_path(directory: Path, step: int) -> Path:
    return directory / f"step_{step:06d}.pt"


def list_checkpoints(directory: Path) -> dict[int, Path]:
    """Return a run's checkpoints by step, in ascending order."""
    matches = [re.fullmatch(r"step_(\d{6,})\.pt", path.name) for path in directory.glob("*.pt")]
    return dict(sorted((int(match[1]), directory / match[0]) for match in matches if match))


# ------------------------------------------------------------------------------ which run it holds


def are_forks_equal(stored: Fork | None, current: Fork | None) -> bool:
    """Compare the keys that both have: format 1 stores only a fork's step and weights."""
    if stored is None or current is None:
        return stored is current
    return all(stored.get(key, value) == value for key, value in current.items())


def describe_origin(fork: Fork | None) -> str:
    if fork is None:
        return "step 0"
    parent = f" of {fork['parent']}" if "parent" in fork else ""
    return f"step {fork['step']}{parent} (weights {fork['weights_sha256'][:8]})"


def validate_same_run(
    directory: Path,
    stored_config: StoredConfig,
    stored: RunIdentity,
    config: Config,
    current: Checkpoint,
) -> None:
    """Require the same settings, the same edits of param_groups, and the same origin."""
    history = current["history"]
    stored_settings = mark_custom_settings(stored_config, stored["custom"])
    difference = find_setting_difference(
        add_default_settings(stored_settings, config),
        mark_custom_settings(current["config"], history["custom"]),
    )
    stored_edits = stored["custom"].get("options", {})
    edits = history["custom"].get("options", {})
    if not difference and (
        stored_edits.keys() != edits.keys()
        or serialization.find_changed_values(stored_edits, edits)
    ):
        difference = f"its edited param_groups are {stored_edits}, requested {edits}"
    origins = [(stored["fork"], history["fork"])]
    if stored["manual_origin"]:  # which formats before 5 lack
        origins.append((stored["manual_origin"], history["manual_origin"]))
    for stored_origin, origin in origins:
        if not difference and not are_forks_equal(stored_origin, origin):
            difference = (
                f"it starts from {describe_origin(stored_origin)},"
                f" requested {describe_origin(origin)}"
            )
    if difference:
        raise UsageError(f"{directory} holds another run ({difference}): choose another --out")


def find_code_difference(stored: RunIdentity, current: RunIdentity) -> str | None:
    """Compare the source text, and the fingerprints of the settings."""
    if identity.is_unrecorded(stored["code"]) and "edited" in stored["custom"]:
        return "its model had been edited"
    return identity.find_source_difference(
        stored["code"], current["code"]
    ) or identity.find_fingerprint_difference(stored["fingerprint"], current["fingerprint"])


def find_step_difference(
    config: Config, stored: Checkpoint, current: Checkpoint, run_trial: RunTrial
) -> str | None:
    """Compare the steps that follow a checkpoint with those that its own code would have taken."""
    if stored["history"]["fingerprint"] is None:  # before format 5
        options = stored["history"]["hyperparameters"], current["history"]["hyperparameters"]
        changed = serialization.find_changed_values(*options)
        return f"the optimizers' options are now {changed}" if changed else None
    # Late in a run, rounding alone decides the loss, so these steps need the same environment.
    expected = stored.get("next_fingerprint")
    if not expected or expected["env"] != identity.hash_environment() or config.device != "cpu":
        return None
    actual = verification.compute_fingerprint(config, stored, run_trial)
    return identity.find_fingerprint_difference(expected, actual)


# --------------------------------------------------------------------------------- where it resumes


@dataclass
class Progress:
    """What a directory holds of a run."""

    run: RunRecord | None = None
    checkpoint: Checkpoint | None = None  # the newest intact one
    code_difference: str | None = None
    is_finished: bool = False

    @property
    def logged_step(self) -> int:
        return self.run["log"]["step"][-1] if self.run else 0

    @property
    def record_of_other_code(self) -> RunRecord | None:
        """The record of a run that other code has finished, to which nothing is written."""
        return self.run if self.is_finished and self.code_difference else None


def read_progress(directory: Path, config: Config, current: Checkpoint) -> Progress:
    """Read run.json and the newest intact checkpoint, rejecting those of another run."""
    progress = Progress()
    corruption = None
    if (directory / "run.json").exists():
        try:
            progress.run = schemas.read_run(directory / "run.json")
            validate_same_run(directory, progress.run["config"], progress.run, config, current)
        except CorruptFileError as error:
            corruption = error
    for path in reversed(list_checkpoints(directory).values()):
        try:
            checkpoint = schemas.read_checkpoint(path)
        except CorruptFileError as error:
            corruption = error
            continue
        validate_same_run(directory, checkpoint["config"], checkpoint["history"], config, current)
        if "rows_left_out" not in checkpoint:  # else run.json could not complete its log
            progress.checkpoint = checkpoint
            break
    if not (progress.run or progress.checkpoint):
        if corruption:
            raise UsageError(
                f"{corruption}; no other file identifies the run: choose another --out"
            )
        if (directory / "branch.json").exists():
            raise UsageError(f"{directory} holds forks: choose another --out")
        plots.validate_replaceable(directory / "curves.png")
    return progress


def find_progress(
    directory: Path, config: Config, current: Checkpoint, run_trial: RunTrial, resume: bool
) -> Progress:
    """Find where a run continues in `directory`, without writing. `current` is its state_dict."""
    progress = read_progress(directory, config, current)
    checkpoint = progress.checkpoint
    checkpoint_step = checkpoint["step"] if checkpoint else 0
    reached_step = max(progress.logged_step, checkpoint_step)
    if reached_step > config.steps:
        raise UsageError(
            f"{directory} is already at step {reached_step}, past --steps {config.steps}:"
            " give more --steps or another --out"
        )
    if progress.run:
        has_diverged = progress.run["summary"]["diverged_step"] is not None
        progress.is_finished = has_diverged or progress.logged_step == config.steps
        progress.code_difference = find_code_difference(progress.run, current["history"])
    if checkpoint:
        path = get_checkpoint_path(directory, checkpoint_step)
        model_difference = verification.find_model_difference(config, checkpoint, path, run_trial)
        progress.code_difference = (
            find_code_difference(checkpoint["history"], current["history"])
            or progress.code_difference
            or model_difference
            or find_step_difference(config, checkpoint, current, run_trial)
        )
        # Never restore an older state than the caller's, or weights that mean another model here.
        if checkpoint_step < current["step"] or (
            progress.record_of_other_code and model_difference
        ):
            progress.checkpoint = None
    if progress.record_of_other_code:
        return progress

    if progress.code_difference and not resume:
        raise UsageError(
            f"{directory} holds a run of other code ({progress.code_difference}):"
            " choose another --out, or give --resume to continue it with the changed code"
        )
    validate_log_replaceable(directory, progress, config, current["step"])
    if progress.checkpoint:  # the run continues under the current code
        history = progress.checkpoint["history"]
        history["fingerprint"] = current["history"]["fingerprint"]
        if progress.code_difference:
            history["custom"].setdefault("code_changed_at", []).append(checkpoint_step)
    return progress


def validate_log_replaceable(
    directory: Path, progress: Progress, config: Config, current_step: int
) -> None:
    """The steps between the checkpoint and the end of the log are trained again. If there are
    more than a checkpoint interval of them, only an exact replay may replace their rows."""
    if not progress.run:
        return
    resume_step = progress.checkpoint["step"] if progress.checkpoint else current_step
    max_unsaved_steps = progress.run["config"]["checkpoint_every"] - 1
    difference = runtime.find_environment_difference(progress.run["env"], config.device)
    if progress.code_difference:
        difference = progress.code_difference
        max_unsaved_steps = max_unsaved_steps if progress.checkpoint else 0
    if difference and progress.logged_step > resume_step + max_unsaved_steps:
        raise UsageError(
            f"{directory} has a log to step {progress.logged_step} and no checkpoint after step"
            f" {resume_step}, and training again would replace it with another run's"
            f" ({difference}): choose another --out"
        )


def print_progress(directory: Path, progress: Progress, step: int, device: str) -> None:
    if progress.record_of_other_code:
        print(
            f"{directory}: finished at step {progress.logged_step} under other code"
            f" ({progress.code_difference}), so nothing is trained. The results below are that"
            " code's; for the current code, choose another --out or --tag."
        )
        return
    checkpoint = progress.checkpoint
    print(f"{directory}: {'resuming' if checkpoint else 'starting'} at step {step}")
    if step < max(list_checkpoints(directory), default=0):
        print("note: the later checkpoints are corrupt, so their steps are trained again")
    if checkpoint and not progress.is_finished:
        if identity.is_unrecorded(checkpoint["history"]["code"]):
            print("note: this run's format does not record its code, so only its model is checked")
        if difference := runtime.find_environment_difference(checkpoint["history"]["env"], device):
            print(f"note: rounding may differ from this step on ({difference})")


# ------------------------------------------------------------------------------------------ writing


@dataclass
class RunWriter:
    """Writes a run's checkpoints, run.json and curves.png as it trains."""

    directory: Path
    title: str
    config: Config
    run_trial: RunTrial
    first_step: int
    logged_step: int  # run.json already reaches this step, and is never shortened
    last_timing_step: int | None = None
    last_timing_time: float = field(default_factory=time.perf_counter)
    last_plot_time: float = field(default_factory=time.perf_counter)

    def update_metadata(self, metadata: RunMetadata, model: Model, step: int) -> None:
        """Call this at every step, for the timing and for a fork's peak gradient norm."""
        if metadata.fork:  # the paper's Table 8 reports the peak, which lasts a step or two
            norm = metrics.compute_grad_norm(model.weights("token", "position", "readout"))
            metadata.peak_grad_norm = max(metadata.peak_grad_norm, norm)
        if (
            self.last_timing_step is None
            or step % self.config.eval_every == 0
            or step == self.config.steps
        ):
            now = time.perf_counter()
            if self.last_timing_step is not None:
                metadata.ms_per_step.append(
                    1000 * (now - self.last_timing_time) / (step - self.last_timing_step)
                )
            self.last_timing_step = step
            self.last_timing_time = now

    def is_checkpoint_due(self, step: int) -> bool:
        return step % self.config.checkpoint_every == 0 and step > self.first_step

    def is_plot_due(self) -> bool:
        return time.perf_counter() - self.last_plot_time > PLOT_INTERVAL_SECONDS

    def is_save_due(self, step: int) -> bool:
        return step == self.first_step or self.is_checkpoint_due(step) or self.is_plot_due()

    def save(self, run: RunRecord, get_checkpoint: Callable[[], Checkpoint], is_last: bool) -> None:
        step = run["log"]["step"][-1]
        extends_log = step >= self.logged_step
        if is_last or self.is_checkpoint_due(step):
            self.write_checkpoint(get_checkpoint(), may_omit_rows=extends_log and not is_last)
        if extends_log:
            storage.write_json(self.directory / "run.json", run)
        if is_last or self.is_plot_due():
            if extends_log:
                with plots.report_draw_errors(path := self.directory / "curves.png"):
                    plots.draw_curves(run, self.title, path)
            self.last_plot_time = time.perf_counter()

    def write_checkpoint(self, checkpoint: Checkpoint, may_omit_rows: bool) -> None:
        history = checkpoint["history"]
        if self.config.device == "cpu" and history["diverged_step"] is None:
            fingerprint = verification.compute_fingerprint(self.config, checkpoint, self.run_trial)
            checkpoint["next_fingerprint"] = fingerprint
        if may_omit_rows and len(history["log"]) > MAX_CHECKPOINT_ROWS:
            checkpoint["rows_left_out"] = len(history["log"]) - 1
            history["log"] = history["log"][-1:]
            history["ms_per_step"] = history["ms_per_step"][-100:]
        storage.write_checkpoint(
            get_checkpoint_path(self.directory, checkpoint["step"]), checkpoint
        )
