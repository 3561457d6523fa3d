"""A TypedDict for each stored file, the functions that read them, and every format migration.

A `read_*` function returns a file of any format as the current format has it. docs/formats.md
describes the keys. A config or a log may have more keys than are listed here.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

import numpy as np
from torch import Tensor

from . import storage
from .storage import CorruptFileError
from .validation import validate_record

type Column = list[float | None]  # None where a value is undefined or not finite
type Columns = dict[str, Column]
type Hyperparameters = dict[str, object]  # "1.0.eps": optimizer 1, parameter group 0, key "eps"
type CodeVersions = dict[str, list[str]]  # a source's name -> the digest of each version of it

# ---------------------------------------------------------------------------------- run identity


class StoredConfig(TypedDict):
    """The fields of train.Config that code outside train.py reads by name."""

    opt: str
    preset: str
    p: int
    op: str
    train_frac: float
    d_model: int
    depth: int
    seed: int
    steps: int
    eval_every: int
    checkpoint_every: int
    lr: float
    wd: float
    beta1: float
    beta2: float
    freeze: list[str] | tuple[str, ...]
    loss: str
    norm: str
    dtype: str
    device: str
    tag: str


class Environment(TypedDict, total=False):
    """What determines a run's rounding, apart from its settings and its code."""

    python: str
    torch: str
    numpy: str
    system: str
    cpu: str
    cpu_capability: str
    threads: int
    matmul: str
    subnormals: str
    device: str


class Fingerprint(TypedDict):
    """What a few training steps compute. identity.py compares two."""

    losses: list[float]
    weights_sha256: str
    env: str  # a digest of the Environment in which the steps ran


class Fork(TypedDict):
    step: int
    weights_sha256: str
    parent: NotRequired[str]  # the parent's run name
    parent_fork: NotRequired[Fork | None]


class Customizations(TypedDict, total=False):
    """What the user changed other than through the settings."""

    options: Hyperparameters  # edited param_groups
    loss: list[int]  # the range of steps that were given a loss computed by the caller
    code_changed_at: list[int]
    # Only a run that began in format 2 has the rest.
    fixed: list[str]  # parameters with requires_grad=False
    op: object
    opt: object
    hooks: object
    model: list[float]
    edited: object


class RunIdentity(TypedDict):
    """The keys that run.json and a checkpoint's history share."""

    code: CodeVersions
    first_losses: list[float]
    fingerprint: Fingerprint | None  # of the run's settings at seed 0, from step 0
    custom: Customizations
    env: Environment
    fork: Fork | None
    manual_origin: Fork | None  # the state that a user changed by hand, when it was first saved


# -------------------------------------------------------------------------------------- run.json


class Collapse(TypedDict):
    step: int
    min_train_acc: float
    min_test_acc: float
    recovered_step: int | None


class Events(TypedDict):
    memorized_step: int | None
    grok_step: int | None
    freeze_step: int | None
    diverged_step: int | None
    collapses: list[Collapse]  # from the grok step on
    early_collapses: list[Collapse] | None  # before it; None if the run did not record them


class Summary(Events):
    below_95: int
    min_test_acc: float | None
    ms_per_step: float | None


class LogRow(TypedDict):
    step: int
    train_loss: float
    train_acc: float
    test_loss: float
    test_acc: float
    mean_residual_norm: NotRequired[float | None]


class Log(TypedDict):
    step: list[int]
    train_loss: Column
    train_acc: Column
    test_loss: Column
    test_acc: Column
    train_loss64: NotRequired[Column]
    logit_grad_error: NotRequired[Column]
    mean_residual_norm: NotRequired[Column]
    readout_sharpness: NotRequired[Column]


class RunRecord(RunIdentity):
    format: NotRequired[int]
    config: StoredConfig
    optimizers: NotRequired[list[str]]
    forward: NotRequired[str]  # the forward pass that ran: "fast" or "textbook"
    summary: Summary
    log: Log


# ----------------------------------------------------------------------------------- checkpoints


class StoredHistory(Events):
    rule_every: int
    log: list[LogRow]
    streak_start: dict[str, int]
    has_memorized: bool


class StoredMetadata(RunIdentity):
    task: str | None  # a digest of the examples
    hyperparameters: Hyperparameters  # as the settings made them
    peak_grad_norm: float
    ms_per_step: list[float]


class CheckpointHistory(StoredHistory, StoredMetadata):
    norms: dict[str, float]  # of the latest update, by parameter group


class OptimizerOptions(TypedDict):
    state_dict: dict[str, object]  # without "state"
    attributes: dict[str, object]


class StoredPairs(TypedDict):
    index: Tensor
    answers: Tensor


class Checkpoint(TypedDict):
    format: NotRequired[int]
    config: StoredConfig
    step: int
    model: dict[str, object]
    buffers_before_forward: dict[str, Tensor] | None  # None until this step's forward pass is made
    optimizers: list[dict[object, object]]  # the "state" of each optimizer's state_dict
    optimizer_options: list[OptimizerOptions | None]
    history: CheckpointHistory
    output: NotRequired[Tensor]  # the logits of a few test pairs
    next_fingerprint: NotRequired[Fingerprint]  # of the steps that follow this checkpoint
    data: NotRequired[dict[str, StoredPairs]]  # a task from format 2 that no setting makes
    rows_left_out: NotRequired[int]  # the number of log rows that only run.json has


# ---------------------------------------------------------------------------------- fourier.json


class Scores(TypedDict):
    accuracy: float
    test_acc: float
    alone: float
    alone_held_out: float
    leak_free: float


class Spectrum(TypedDict):
    effective_pairs: float
    participation_ratio: float
    family_effective_pairs: float
    family_participation_ratio: float
    top_five_share: float
    strongest_pair_share: float
    task_pairs_in_top_20: int
    top_20: list[list[float]]  # k, l and share


class RandomSubsets(TypedDict):
    pairs: int
    scores: list[float]


class FamilyTests(TypedDict):
    relocate: list[float]
    relocate_in_full_state: list[float]
    scramble_pairs: list[float]
    scramble_pairs_in_full_state: list[float]
    scramble_channels: list[float]
    scramble_channels_in_full_state: list[float]
    pairs_needed: int | None
    power_needed: float | None
    pairs_needed_bound: int | None
    top_five: list[int]
    top_five_alone: float
    top_five_alone_held_out: float
    random_subset_50: RandomSubsets
    random_subset_75: RandomSubsets
    random_subset_90: RandomSubsets


class Margins(TypedDict):
    mean: float
    on_correct: float
    on_wrong: float
    positive: float


class Masking(TypedDict):
    margins: dict[str, Margins]  # "full", "task" and "remainder"
    alpha: list[float]
    alpha_accuracy: list[float]
    alpha_needed: float | None


class Analysis(Scores, Spectrum):
    label: str
    leak_free_label: str
    families: dict[str, dict[str, float]]
    inside: FamilyTests
    masking: Masking


type PatchScores = dict[str, dict[str, float]]  # the patched part -> the readout -> accuracy


class ModelComparison(TypedDict):
    step: int
    jaccard: float
    power_cosine: float
    readout_cosine: float
    this_state_other_readout: Scores
    other_state_this_readout: Scores
    swap: dict[str, float]
    basis_error: NotRequired[float]
    losses_on_the_way: NotRequired[dict[str, float]]
    patch_into_this: dict[str, PatchScores]  # by stage
    patch_into_other: dict[str, PatchScores]


class FourierEntry(Analysis):
    step: int
    config: StoredConfig
    control: str  # what `leak_free` holds: UNSEEN_CONTROL or AUTHORS_CONTROL
    custom: NotRequired[Customizations]
    refit: NotRequired[float]
    stages: NotRequired[dict[str, dict[str, float]]]
    direct_readout: NotRequired[list[Scores]]
    against: NotRequired[ModelComparison]


class FourierReport(TypedDict):
    format: NotRequired[int]
    seed: int
    checkpoints: list[FourierEntry]


# ------------------------------------------------------------------------------------- story.npz


class Frames(TypedDict):
    """The arrays of an animation. animation.py reads them, and checks their shapes."""

    step: np.ndarray  # (frames,)
    grid: np.ndarray  # (frames, p, p): 0 incorrect, 1 correct (train), 2 correct (test)
    neurons: np.ndarray  # (frames, 4, p, p), from 0 to 31
    points: np.ndarray  # (frames, test pairs, 2): the projected final residuals, times 50
    phases: np.ndarray  # (test pairs,)
    held_out: np.ndarray  # (p * p,)
    events: np.ndarray  # (3,): the steps of memorization, grokking and the first collapse, or NaN
    log: np.ndarray  # (3, evaluations): step, training accuracy and test accuracy


# ----------------------------------------------------------------- branch.json and close_up.json


class ArmRow(TypedDict):
    folder: str
    last_step: int
    first_collapse: int | None
    diverged_step: int | None
    grokked: NotRequired[bool]
    early_collapse: NotRequired[int | None]  # the first collapse before grokking
    min_test_acc: float
    final_test_acc: float
    max_non_hidden_grad_norm: float


class BranchTable(TypedDict):
    format: NotRequired[int]
    fork: Fork
    arms: dict[str, ArmRow]  # keyed by the arm as it was typed


class Elasticity(TypedDict):
    slope: float
    r2: float


class CloseUp(TypedDict):
    format: NotRequired[int]
    fork_step: int
    collapse_step: int | None
    elasticities: dict[str, Elasticity | None]
    window: list[int] | None
    sizes: dict[str, int]
    reference_step: int | None
    control: str  # what spectra["leak_free"] holds
    swap: dict[str, float] | None
    steps: Columns
    spectra: Columns


# ---------------------------------------------------------------- the trials behind docs/why.md


class TrialSpecification(TypedDict):
    settings: dict[str, object]
    begins: str
    changes: dict[str, object]


class TrialRecord(TypedDict):
    format: NotRequired[int]
    trial: TrialSpecification
    config: StoredConfig
    code: CodeVersions
    custom: Customizations
    env: Environment
    summary: Summary
    first_step: int
    last_step: int
    final_test_acc: float
    levels: Column
    approach: Columns
    highs: dict[str, list[list[float]]]


# -------------------------------------------------------------------------------- rows and columns


def to_columns(rows: Sequence[Mapping[str, object]]) -> Columns:
    """Transpose rows. Floats keep float32's eight digits, except accuracies, which stay exact."""

    def round_value(name: str, value: object) -> Any:
        if isinstance(value, float) and not name.endswith("_acc"):
            return float(f"{value:.8g}")
        return value

    names = dict.fromkeys(name for row in reversed(rows) for name in row)  # early rows may lack one
    return {name: [round_value(name, row.get(name)) for row in rows] for name in names}


def to_rows(log: Log) -> list[LogRow]:
    columns = cast(Columns, log)
    rows = zip(*columns.values(), strict=True)
    return [cast(LogRow, dict(zip(columns, row, strict=True))) for row in rows]


def get_column(table: Log | Columns, name: str) -> np.ndarray:
    """Return a column as floats, with NaN for null and for a column that `table` lacks."""
    columns = cast(Columns, table)
    return np.array(columns.get(name, [None] * len(columns["step"])), dtype=float)


# ------------------------------------------------------------------------------------- migrations

# Each migration edits decoded content in place, before it is validated.

type Content = dict[str, Any]

UNRECORDED = "unrecorded"  # the code version of a file of format 1 or 2
AUTHORS_CONTROL = "authors"  # averages over held-out pairs, as reports up to format 3 did
UNSEEN_CONTROL = "unseen"  # also excludes the mirrors (b, a) of training pairs

# The settings that format 3 added, at the values that all earlier runs had.
ADDED_SETTINGS = {
    "beta1": 0.9,
    "eps": 1e-8,
    "amsgrad": False,
    "label_smoothing": 0.0,
    "momentum": 0.95,
    "ns_steps": 5,
    "warmup": 0,
    "decay_steps": 0,
    "batch_size": 0,
    "clip": 0.0,
    "tag": "",
}


def get_section(content: Content, key: str) -> Content:
    """Return the dict at `key`, or an empty one: validation reports a missing or wrong value."""
    section = content.get(key)
    return section if isinstance(section, dict) else {}


def add_defaults(content: Content, **defaults: object) -> None:
    content.update({key: value for key, value in defaults.items() if key not in content})


def migrate_config(content: Content) -> None:
    add_defaults(get_section(content, "config"), **ADDED_SETTINGS)


def migrate_fork(content: Content) -> None:
    fork = get_section(content, "fork")
    if isinstance(fork.get("parent"), str):  # format 2 had the checkpoint interval in a run's name
        fork["parent"] = re.sub(r"_checkpoint-every=\d+", "", fork["parent"])


def migrate_edits(content: Content, origin: Content) -> None:
    """Format 2 listed the edited functions in `origin`, outside `custom`."""
    if edited := origin.pop("edited", None):
        content["custom"] = get_section(content, "custom") | {"edited": edited}


def migrate_identity(content: Content, origin: Content) -> None:
    add_defaults(content, code={"train.py": [UNRECORDED]}, custom={})
    add_defaults(content, first_losses=[], fingerprint=None, manual_origin=None)
    migrate_edits(content, origin)
    migrate_fork(content)


def migrate_run(content: Content) -> None:
    migrate_config(content)
    migrate_identity(content, content)
    add_defaults(get_section(content, "summary"), early_collapses=None)


def migrate_checkpoint(content: Content) -> None:
    migrate_config(content)
    history = get_section(content, "history")
    origin = get_section(history, "origin")  # format 2
    history.pop("origin", None)
    migrate_identity(history, origin)
    hyperparameters = get_section(get_section(origin, "optimizers"), "options")
    add_defaults(history, task=origin.get("task"), hyperparameters=hyperparameters)
    has_memorized = history.get("memorized_step") is not None
    streak_start = get_section(history, "streak_start")
    has_memorized |= "memorized" in streak_start
    if "well" in streak_start:  # its name up to format 4
        streak_start["recovered"] = streak_start.pop("well")
    add_defaults(history, peak_grad_norm=0.0, early_collapses=None, has_memorized=has_memorized)
    # Formats 3 and 4 hold only the buffers from after the forward pass, and resume from them.
    is_after_forward = history.pop("forwarded_step", -1) == content.get("step")
    add_defaults(content, buffers_before_forward={} if is_after_forward else None)
    if isinstance(content.get("optimizers"), list):
        add_defaults(content, optimizer_options=[None] * len(content["optimizers"]))


def get_control(content: Content) -> str:
    return UNSEEN_CONTROL if content["format"] >= 4 else AUTHORS_CONTROL


def migrate_fourier_report(content: Content) -> None:
    match content:
        case {"checkpoints": list(entries)}:
            for entry in filter(lambda entry: isinstance(entry, dict), entries):
                migrate_config(entry)
                migrate_edits(entry, entry)
                add_defaults(entry, control=get_control(content))


# ----------------------------------------------------------------------------------------- reading


def read_run(path: Path) -> RunRecord:
    content = storage.load_json(path)
    migrate_run(content)
    run = validate_record(content, RunRecord, path)
    row_count = max(1, len(run["log"]["step"]))
    for name, column in run["log"].items():
        if not isinstance(column, list) or len(column) != row_count:
            raise CorruptFileError(f"{path} is corrupt: log.{name} must list {row_count} values")
    run["log"].setdefault("readout_sharpness", [None] * row_count)  # format 1 lacks it
    return run


def read_run_if_valid(path: Path) -> RunRecord | None:
    try:
        return read_run(path)
    except FileNotFoundError, CorruptFileError:
        return None


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint, and complete its log from the run.json in the same directory."""
    content = storage.load_checkpoint(path)
    migrate_checkpoint(content)
    checkpoint = validate_record(content, Checkpoint, path)
    row_count = checkpoint.get("rows_left_out")
    if row_count and (run := read_run_if_valid(path.with_name("run.json"))):
        rows = to_rows(run["log"])
        last_row = checkpoint["history"]["log"][-1]
        keys = [(row["step"], row["test_acc"]) for row in rows[row_count : row_count + 1]]
        if keys == [(last_row["step"], last_row["test_acc"])]:
            checkpoint["history"]["log"] = [*rows[:row_count], last_row]
            del checkpoint["rows_left_out"]
    return checkpoint


def read_fourier_report(path: Path) -> FourierReport:
    content = storage.load_json(path)
    migrate_fourier_report(content)
    return validate_record(content, FourierReport, path)


def read_branch_table(path: Path) -> BranchTable:
    content = storage.load_json(path)
    migrate_fork(content)
    return validate_record(content, BranchTable, path)


def read_close_up(path: Path) -> CloseUp:
    content = storage.load_json(path)
    add_defaults(content, swap=None, control=get_control(content))
    return validate_record(content, CloseUp, path)


def read_trial(path: Path) -> TrialRecord:
    content = storage.load_json(path)
    migrate_run(content)
    return validate_record(content, TrialRecord, path)
