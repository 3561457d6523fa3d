"""Train one trial, and replay the steps before each of its collapses to measure them."""

import copy
import functools
import itertools
from collections import deque
from statistics import median

import branch
import train
from grok_collapse import metrics, schemas
from grok_collapse.schemas import TrialRecord

from ..plan import STEP_SCALE
from .collapse_timing import compute_running_maxima
from .stability_edge import LEVEL_WINDOW
from .trials import FORK_DELAY, Trial

SNAPSHOT_INTERVAL = 50  # steps; it must exceed LEVEL_WINDOW
STORED_COLUMNS = (
    *("step", "train_acc", "train_loss64"),
    *("mean_residual_norm", "logit_grad_error", "readout_sharpness"),
    *(f"{group}_alone_loss" for group in metrics.GROUPS),
    "embed_sharpness",
)


@functools.lru_cache(1)  # consecutive trials fork the same parent
def train_parent(config: train.Config) -> train.State:
    """Train until FORK_DELAY after grokking, or to the last step."""
    delay = FORK_DELAY // STEP_SCALE[config.preset]
    for state in train.loop(train.start(config)):
        if state.history.grok_step and state.step >= state.history.grok_step + delay:
            break
    return state


def start_trial(trial: Trial) -> train.State:
    config = train.configure(**trial.settings)
    if trial.begins == "start":
        return train.start(config)
    parent = branch.load_demo() if trial.begins == "shipped" else train_parent(config)
    return branch.fork(parent, config.steps - parent.step, **trial.changes)


def replay_to_collapse(snapshot: train.State, collapse_step: int) -> list[branch.Row]:
    """Return a row for each step from the start of LEVEL_WINDOW to `collapse_step`."""
    first_step = max(snapshot.step, collapse_step - max(LEVEL_WINDOW))
    rows = branch.replay_steps(copy.deepcopy(snapshot), collapse_step, first_step)
    return list(itertools.islice(rows, collapse_step - first_step + 1))


def compute_level(rows: list[branch.Row], collapse_step: int) -> float | None:
    """Return the median sharpness over LEVEL_WINDOW, or None if a step of it is missing."""
    by_step = {row["step"]: row["readout_sharpness"] for row in rows}
    window = [by_step.get(collapse_step - offset) for offset in LEVEL_WINDOW]
    values = [value for value in window if value is not None]
    return median(values) if len(values) == len(window) else None


def round_value[T](value: T) -> T | float:
    """Keep four significant digits of a float, since hundreds of these files are shipped."""
    return float(f"{value:.4g}") if isinstance(value, float) else value


def run_trial(trial: Trial) -> TrialRecord:
    state = start_trial(trial)
    first_step = state.step
    snapshots = deque[train.State](maxlen=2)  # the older one is 50 to 100 steps back
    replays: dict[int, list[branch.Row]] = {}  # by collapse step
    for _ in train.loop(state):
        if state.history.grok_step is None:
            continue
        if state.step % SNAPSHOT_INTERVAL == 0 or not snapshots:
            snapshots.append(copy.deepcopy(state))
        if len(state.history.get_events()["collapses"]) > len(replays):
            replays[state.step] = replay_to_collapse(snapshots[0], state.step)

    run = train.record(state)
    approach = [
        {name: round_value(row.get(name)) for name in STORED_COLUMNS}
        for row in next(iter(replays.values()), [])
    ]
    maxima = {
        column: [[step, round_value(value)] for step, value in compute_running_maxima(run, column)]
        for column in ("readout_sharpness", "logit_grad_error")
    }
    return {
        "trial": {"settings": trial.settings, "begins": trial.begins, "changes": trial.changes},
        "config": run["config"],
        "code": run["code"],
        "custom": run["custom"],
        "env": run["env"],
        "summary": run["summary"],
        "first_step": first_step,
        "last_step": state.step,
        "final_test_acc": float(schemas.get_column(run["log"], "test_acc")[-1]),
        "levels": [compute_level(rows, step) for step, rows in replays.items()],
        "approach": schemas.to_columns(approach),
        "highs": maxima,
    }
