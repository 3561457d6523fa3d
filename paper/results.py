"""The result files of one size, looked up by the labels of plan.py."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal, cast

import fourier
from grok_collapse.outcomes import SOLVED_ACCURACY, list_all_collapses
from grok_collapse.schemas import (
    AUTHORS_CONTROL,
    UNSEEN_CONTROL,
    BranchTable,
    CloseUp,
    Columns,
    FourierEntry,
    FourierReport,
    Log,
    RunRecord,
    TrialRecord,
)

from .plan import STEP_SCALE, list_experiments

type Record = RunRecord | FourierReport | BranchTable | CloseUp | TrialRecord
type StepValues = dict[str, float]  # one row of a log or a close-up

MUON = "seeds/muon 0"
STABLE_MUON = "seeds/stable-muon 0"
ADAMW = "seeds/adamw 0"
M0 = "close-up/M0"
DEPTH_4 = "depth4/muon"
# The runs that are claimed never to go below 95%.
CLAIMED_STABLE = (
    "*stable-muon*",
    "readout/frozen with*",
    "subtraction/accurate",
    "subtraction/adamw",
)
COLLAPSE_CONTROL = "_collapse/control"  # the suffix of the arm that replays a first collapse
# A report's `leak_free` holds one of two controls, and every page names which.
CONTROL_NAMES = {AUTHORS_CONTROL: "authors' control", UNSEEN_CONTROL: "leak-free"}


class MissingResultError(Exception):
    """A table cell, figure or claim needs a result that does not exist."""

    def get_reason(self) -> str:
        return "not run"


class EventNotObservedError(MissingResultError):
    """The runs exist, but the event to be measured did not occur. The message names it."""

    def get_reason(self) -> str:
        return str(self)


def require_value[T](value: T | None) -> T:
    """Return an optional part of a record, such as one that only a flag of fourier.py adds."""
    if value is None:
        raise MissingResultError
    return value


def index_by_step(table: Log | Columns) -> dict[int, StepValues]:
    """Transpose columns into step -> row, with NaN for null."""
    columns = cast(Columns, table)
    rows = {}
    for values in zip(*columns.values(), strict=True):
        numbers = (math.nan if value is None else value for value in values)
        row = dict(zip(columns, numbers, strict=True))
        rows[int(row["step"])] = row
    return rows


# ----------------------------------------------------------------------------------------- outcomes


@dataclass
class Outcome:
    """The events of a run up to the step `horizon`."""

    horizon: int
    grok_step: int | None
    diverged_step: int | None
    collapse_steps: list[int]
    unsolved_steps: list[int]  # the evaluations after grokking with test accuracy below 95%
    min_test_acc: float | None  # of the evaluations after grokking

    @property
    def has_grokked(self) -> bool:
        return self.grok_step is not None

    @property
    def has_diverged(self) -> bool:
        return self.diverged_step is not None

    @property
    def has_collapsed(self) -> bool:
        return bool(self.collapse_steps)

    @property
    def is_unstable(self) -> bool:
        """In the paper's sense, which considers evaluations only."""
        return bool(self.unsolved_steps)


def compute_outcome(run: RunRecord, horizon: int | None = None) -> Outcome:
    """Summarize `run`, truncated at `horizon` so that it can be compared with a shorter run."""
    summary = run["summary"]
    log = run["log"]
    # A run that diverged is complete, so it counts as reaching its configured last step.
    last_step = run["config"]["steps"] if summary["diverged_step"] else log["step"][-1]
    last_step = min(last_step, horizon or last_step)

    def truncate_step(step: int | None) -> int | None:
        return step if step is not None and step <= last_step else None

    grok_step = truncate_step(summary["grok_step"])
    accuracies = {}
    if grok_step is not None:
        for step, accuracy in zip(log["step"], log["test_acc"], strict=True):
            is_finite = accuracy is not None and step != summary["diverged_step"]
            if is_finite and grok_step <= step <= last_step:
                accuracies[step] = cast(float, accuracy)
    collapses = summary["collapses"]
    if run["fork"]:  # an arm's collapse counts even if it keeps grokking from being confirmed
        collapses = list_all_collapses(summary)
    collapse_steps = [collapse["step"] for collapse in collapses]
    return Outcome(
        horizon=last_step,
        grok_step=grok_step,
        diverged_step=truncate_step(summary["diverged_step"]),
        collapse_steps=[step for step in collapse_steps if step <= last_step],
        unsolved_steps=[step for step, value in accuracies.items() if value < SOLVED_ACCURACY],
        min_test_acc=min(accuracies.values(), default=None),
    )


def describe_horizons(outcomes: Sequence[Outcome]) -> str:
    """Return text such as "30,000 or 100,000"."""
    horizons = [f"{horizon:,}" for horizon in sorted({outcome.horizon for outcome in outcomes})]
    text = " or ".join(horizons) if len(horizons) <= 2 else f"{horizons[0]}-{horizons[-1]}"
    if any(outcome.has_diverged for outcome in outcomes):
        text += " or divergence"
    return text


# ---------------------------------------------------------------------------------- Fourier entries


def get_task_family(entry: FourierEntry) -> dict[str, float]:
    return entry["families"][fourier.TASK_FAMILY[entry["config"]["op"]]]


def get_edit_scores(entry: FourierEntry, edit: str) -> list[float]:
    """Return the accuracy in each draw of a random edit, such as "relocate"."""
    return cast(dict[str, list[float]], entry["inside"])[edit]


def get_basis_error(entry: FourierEntry) -> float:
    return require_value(require_value(entry.get("against")).get("basis_error"))


def group_control_scores(entries: Iterable[FourierEntry]) -> dict[str, list[float]]:
    """Return a control's name -> its scores. Scores of different controls are never pooled."""
    scores: dict[str, list[float]] = {}
    for entry in entries:
        scores.setdefault(CONTROL_NAMES[entry["control"]], []).append(entry["leak_free"])
    return scores


def sample_entries(entries: Sequence[FourierEntry]) -> list[FourierEntry]:
    """Return the paper's sample of one run: its first, worst, best and last checkpoint."""
    ranked = sorted(entries, key=lambda entry: entry["accuracy"])
    sample = (entries[0], ranked[0], ranked[-1], entries[-1])
    return list({entry["step"]: entry for entry in sample}.values())


# ------------------------------------------------------------------------------------------ lookups


class Results:
    """A `suffix` selects a fork of the run `label`, as "_collapse/control" does. A pattern is a
    glob over labels. A lookup of a file that does not exist raises MissingResultError."""

    def __init__(self, size: str, files: dict[str, Record], small: Results | None = None) -> None:
        self.size = size
        self.files = files  # by the paths of plan.py
        self.small = small or self  # the alarm's threshold is calibrated on the small runs
        self.names = {label: run.name for label, run in list_experiments(size).items()}
        # The directory of each run that was looked up -> the horizon it was truncated at, if any.
        # A claim reports these as the runs behind its verdict.
        self.evidence: dict[str, int | None] = {}

    def scale_steps(self, paper_steps: int) -> int:
        return paper_steps // STEP_SCALE[self.size]

    def find_labels(self, *patterns: str) -> list[str]:
        return [
            label for pattern in patterns for label in self.names if fnmatchcase(label, pattern)
        ]

    def has_file(self, label: str, suffix: str = "", file: str = "run.json") -> bool:
        return f"{self.names[label]}{suffix}/{file}" in self.files

    def find_available(self, pattern: str, suffix: str = "", file: str = "run.json") -> list[str]:
        """Return the labels that match `pattern` and have `file`. There must be at least one."""
        labels = [k for k in self.find_labels(pattern) if self.has_file(k, suffix, file)]
        if not labels:
            raise MissingResultError(pattern)
        return labels

    def get_file(self, label: str, suffix: str, file: str, is_evidence: bool = True) -> Record:
        if not self.has_file(label, suffix, file):
            raise MissingResultError(label)
        directory = self.names[label] + suffix
        if is_evidence:
            self.evidence.setdefault(directory, None)
        return self.files[f"{directory}/{file}"]

    def get_run(self, label: str, suffix: str = "", is_evidence: bool = True) -> RunRecord:
        return cast(RunRecord, self.get_file(label, suffix, "run.json", is_evidence))

    def get_entries(
        self, label: str, suffix: str = "", file: str = "fourier.json", is_evidence: bool = True
    ) -> list[FourierEntry]:
        return cast(FourierReport, self.get_file(label, suffix, file, is_evidence))["checkpoints"]

    def get_trajectory(self, label: str, suffix: str = "") -> list[FourierEntry]:
        return self.get_entries(label, suffix, "trajectory.json")

    def get_close_up(self, label: str, suffix: str = COLLAPSE_CONTROL) -> CloseUp:
        return cast(CloseUp, self.get_file(label, suffix, "close_up.json"))

    def get_branch_table(self, label: str, suffix: str) -> BranchTable:
        return cast(BranchTable, self.get_file(label, suffix, "branch.json"))

    def get_runs(self, pattern: str, suffix: str = "") -> dict[str, RunRecord]:
        labels = self.find_available(pattern, suffix)
        return {label: self.get_run(label, suffix) for label in labels}

    def get_outcome(self, label: str, suffix: str = "", is_evidence: bool = True) -> Outcome:
        return compute_outcome(self.get_run(label, suffix, is_evidence))

    def get_outcomes(self, pattern: str, suffix: str = "") -> dict[str, Outcome]:
        runs = self.get_runs(pattern, suffix)
        return {label: compute_outcome(run) for label, run in runs.items()}

    def get_comparable_outcomes(self, *labels: str) -> list[Outcome]:
        """Truncate the runs at the horizon of the shortest. The CLAIMED_STABLE runs are not
        truncated: a failure counts against them at any step."""
        shortest = min(self.get_outcome(label).horizon for label in labels)
        claimed_stable = self.find_labels(*CLAIMED_STABLE)
        outcomes = []
        for label in labels:
            horizon = None if label in claimed_stable else shortest
            self.evidence[self.names[label]] = horizon
            outcomes.append(compute_outcome(self.get_run(label), horizon))
        return outcomes

    def get_solved_entries(
        self,
        *patterns: str,
        sampled: bool = False,
        required_key: Literal["stages", "direct_readout"] | None = None,
    ) -> list[FourierEntry]:
        """Return the analysed checkpoints with a full-grid accuracy of 95% or more.

        With `sampled`, a run gives at most four. With `required_key`, only the checkpoints that
        have that key count, and only their runs are evidence.
        """
        solved_entries = []
        has_entries = False
        for label in self.find_labels(*patterns):
            if not self.has_file(label, file="fourier.json"):
                continue
            entries = self.get_entries(label, is_evidence=required_key is None)
            if required_key:
                entries = [entry for entry in entries if required_key in entry]
            has_entries |= bool(entries)
            solved = [entry for entry in entries if entry["accuracy"] >= SOLVED_ACCURACY]
            if solved:
                self.evidence.setdefault(self.names[label], None)
                solved_entries += sample_entries(solved) if sampled else solved
        if not has_entries:
            raise MissingResultError(patterns)
        if not solved_entries:
            raise EventNotObservedError("never solved")
        return solved_entries

    def get_close_up_label(self) -> str:
        """The paper's close-ups are of M0. If that has none, use the default Muon run."""
        for label in (M0, MUON):
            if self.has_file(label, COLLAPSE_CONTROL, "close_up.json"):
                return label
        raise MissingResultError(M0)

    def get_evidence_outcomes(self) -> list[Outcome]:
        return [
            compute_outcome(cast(RunRecord, self.files[f"{directory}/run.json"]), horizon)
            for directory, horizon in self.evidence.items()
            if f"{directory}/run.json" in self.files
        ]

    def list_runs(self) -> list[RunRecord]:
        """Return every run and fork."""
        return [cast(RunRecord, record) for record in self.files.values() if "log" in record]

    def list_entries(self) -> list[FourierEntry]:
        """Return every analysed checkpoint once, although a forked pair shares some."""
        entries: dict[tuple[int, float], FourierEntry] = {}
        for record in self.files.values():
            for entry in cast(FourierReport, record).get("checkpoints", ()):
                entries.setdefault((entry["step"], entry["effective_pairs"]), entry)
        return list(entries.values())
