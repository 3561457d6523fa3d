"""Forked pairs: a control run, and a copy of it whose embeddings and readout are frozen."""

import math
from dataclasses import dataclass

from grok_collapse.schemas import FourierEntry, ModelComparison

from .plan import FROZEN_ARM, FROZEN_FORKS
from .results import (
    DEPTH_4,
    MUON,
    STABLE_MUON,
    EventNotObservedError,
    Results,
    index_by_step,
    require_value,
)


@dataclass(frozen=True)
class Pair:
    control_label: str
    frozen_label: str
    fork: str = ""  # the directory suffix, if branch.py made the frozen run

    @property
    def frozen_suffix(self) -> str:
        return f"{self.fork}/{FROZEN_ARM}" if self.fork else ""


DEPTH_4_PAIRS = tuple(Pair(DEPTH_4, DEPTH_4, fork) for fork in FROZEN_FORKS["paper"])
PAIRS = (*DEPTH_4_PAIRS, Pair(MUON, STABLE_MUON))


def get_fork_step(results: Results, pair: Pair) -> int:
    """Return the step of the freeze, after checking that the two logs agree up to it."""
    control = results.get_run(pair.control_label)
    frozen = results.get_run(pair.frozen_label, pair.frozen_suffix)
    fork_step = frozen["summary"]["freeze_step"]
    if fork_step is None:  # the run has not grokked, so no freeze is scheduled
        raise EventNotObservedError("no fork")
    control_log = index_by_step(control["log"])
    for step, row in index_by_step(frozen["log"]).items():
        if step <= fork_step and step in control_log:
            if not math.isclose(row["test_loss"], control_log[step]["test_loss"], rel_tol=1e-3):
                raise EventNotObservedError("the two runs differ before the freeze")
    return fork_step


def get_trajectories(results: Results, pair: Pair) -> tuple[list[FourierEntry], list[FourierEntry]]:
    """Return the control's and the frozen run's checkpoints, from the last one that they share to
    the end of the shorter run. The control may lack some steps."""
    fork_step = get_fork_step(results, pair)
    control = results.get_trajectory(pair.control_label)
    frozen = results.get_trajectory(pair.frozen_label, pair.frozen_suffix)
    shared = [entry for entry in control if entry["step"] <= fork_step][-1:]
    last_step = min(control[-1]["step"], frozen[-1]["step"])
    if not shared or last_step <= fork_step:
        raise EventNotObservedError("no checkpoint after the freeze")
    return (
        shared + [entry for entry in control if fork_step < entry["step"] <= last_step],
        shared + [entry for entry in frozen if fork_step < entry["step"] <= last_step],
    )


def get_test_accuracies(results: Results, pair: Pair) -> dict[str, list[float]]:
    """Return the "control" and "frozen" test accuracies at the shared steps after the fork."""
    fork_step = get_fork_step(results, pair)
    control = index_by_step(results.get_run(pair.control_label)["log"])
    frozen = index_by_step(results.get_run(pair.frozen_label, pair.frozen_suffix)["log"])
    steps = sorted(step for step in control.keys() & frozen.keys() if step > fork_step)
    if not steps:
        raise EventNotObservedError("no evaluation after the freeze")
    return {
        "control": [control[step]["test_acc"] for step in steps],
        "frozen": [frozen[step]["test_acc"] for step in steps],
    }


def get_final_comparison(results: Results, pair: Pair) -> tuple[ModelComparison, int]:
    """Return the comparison of the pair's last checkpoints, and their step."""
    fork_step = get_fork_step(results, pair)
    entry = results.get_entries(pair.control_label, file=f"pair{pair.fork}.json")[0]
    if entry["step"] <= fork_step:
        raise EventNotObservedError("no checkpoint after the freeze")
    return require_value(entry.get("against")), entry["step"]


def get_patch_scores(comparison: ModelComparison) -> dict[str, float]:
    """Return the accuracy under each readout, with the frozen run's task family patched into the
    control's last MLP write."""
    return list(comparison["patch_into_this"].values())[-1]["family"]
