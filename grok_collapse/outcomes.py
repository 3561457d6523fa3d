"""Summaries of a run's log and events, as every table and figure states them."""

import copy
import statistics
from collections.abc import Iterable, Sequence

from .schemas import Collapse, Events, LogRow, RunRecord, Summary, TrialRecord

SOLVED_ACCURACY = 0.95  # the paper's threshold for grokking, and for a model that solves the task


def count_unsolved(accuracies: Iterable[float]) -> int:
    """Count the accuracies below 95%."""
    return sum(accuracy < SOLVED_ACCURACY for accuracy in accuracies)


def summarize_run(events: Events, rows: Sequence[LogRow], ms_per_step: Sequence[float]) -> Summary:
    grok_step = events["grok_step"]
    accuracies = [
        row["test_acc"]
        for row in rows
        if grok_step is not None and grok_step <= row["step"] != events["diverged_step"]
    ]
    return {
        **copy.deepcopy(events),
        "below_95": count_unsolved(accuracies),
        "min_test_acc": min(accuracies, default=None),
        "ms_per_step": round(statistics.median(ms_per_step), 3) if ms_per_step else None,
    }


def list_all_collapses(events: Events) -> list[Collapse]:
    """Return the collapses before and after grokking, in the order of their steps."""
    return [*(events["early_collapses"] or []), *events["collapses"]]


def get_first_collapse_step(run: RunRecord | TrialRecord) -> int | None:
    """Return the step of the first collapse after grokking, or None."""
    return min((collapse["step"] for collapse in run["summary"]["collapses"]), default=None)


def is_unsolved_at_end(run: RunRecord) -> bool:
    """Return whether a run that grokked ends with an accuracy below 95%, as in a collapse."""
    if run["summary"]["grok_step"] is None or run["summary"]["diverged_step"] is not None:
        return False
    log = run["log"]
    return min(log["train_acc"][-1] or 0, log["test_acc"][-1] or 0) < SOLVED_ACCURACY


def describe_collapse_count(count: int) -> str:
    return {1: "collapses", 2: "collapses twice"}.get(count, f"collapses {count} times")


def describe_outcome(run: RunRecord) -> str:
    """Return a phrase such as "memorizes, groks and collapses twice"."""
    summary = run["summary"]
    has_grokked = summary["grok_step"] is not None
    phrases = []
    if summary["memorized_step"] is not None and not run["fork"]:
        phrases.append("memorizes")
    if summary["early_collapses"]:
        phrase = describe_collapse_count(len(summary["early_collapses"]))
        phrases.append(f"{phrase} before grokking" if has_grokked else phrase)
    if has_grokked and not run["fork"]:
        phrases.append("groks")
    if summary["collapses"]:
        phrases.append(describe_collapse_count(len(summary["collapses"])))

    if summary["diverged_step"] is not None:
        phrases.append("diverges")
    elif not has_grokked:
        phrases.append(f"does not grok by step {run['log']['step'][-1]:,}")
    elif is_unsolved_at_end(run):
        phrases.append("ends below 95%")
    elif not summary["collapses"]:
        phrases.append(f"does not collapse after grokking, by step {run['log']['step'][-1]:,}")
    *first_phrases, last_phrase = phrases
    return f"{', '.join(first_phrases)} and {last_phrase}" if first_phrases else last_phrase
