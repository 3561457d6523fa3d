"""What triggers the collapse? Four predictions, and the quantities that test them.

The hypothesis: the readout's sharpness grows to Adam's edge of stability, and then the model
collapses. A diverging sharpness crosses every value, so the test uses the *level*: the median
sharpness over the steps 30 to 10 before a collapse.

The predictions were fixed before any of the runs in trials.py. Prototypes had covered the default
small run on three seeds (0.62 to 0.68 of the edge), one small seed at beta1 = 0.7 (0.65), the
shipped state at beta1 = 0.9 (0.87), and coarse samples under RMS normalization and at depth 2,
where the readout seemed far from its edge. No other setting had been measured.

1. For each setting, the median over seeds of first level / edge is within RATIO_RANGE.
2. Across the values of beta1, the slope of log level on log edge is within SLOPE_RANGE.
3. An alarm at ALARM_FRACTION of the edge, at an evaluation after grokking, precedes the first
   collapse.
4. With the readout's learning rate reduced so that its sharpness stays below LIMIT_FRACTION of the
   edge, no seed collapses at depth 1, although the loss's gradient keeps its rounding error.
"""

from collections.abc import Iterable, Sequence
from statistics import median

import numpy as np

from grok_collapse.diagnostics import adam_edge
from grok_collapse.schemas import TrialRecord

from ..results import Results
from .trials import find_records, list_trials

LEVEL_WINDOW = range(10, 31)  # steps before the collapse
RATIO_RANGE = (1 / 3, 3)
SLOPE_RANGE = (0.7, 1.3)
ALARM_FRACTION = 0.1
LIMIT_FRACTION = 0.25


def get_edge(record: TrialRecord) -> float:
    return adam_edge(record["config"]["beta1"])


def get_first_levels(records: Iterable[TrialRecord]) -> list[float]:
    """Return the level before the first collapse, for each trial that has one."""
    levels = [record["levels"][0] for record in records if record["levels"]]
    return [level for level in levels if level is not None]


def has_immediate_collapse(record: TrialRecord) -> bool:
    """Return whether it collapses too soon after its fork, or after grokking, to have a level."""
    return bool(record["levels"]) and len(record["approach"]["step"]) <= max(LEVEL_WINDOW)


def is_ratio_in_range(records: Sequence[TrialRecord]) -> bool:
    """Test prediction 1 on the trials of one setting, of which at least one has a first level."""
    low, high = RATIO_RANGE
    return low <= median(get_first_levels(records)) / get_edge(records[0]) <= high


def fit_slope(groups: Iterable[Sequence[TrialRecord]]) -> float | None:
    """Return prediction 2's slope over the groups' medians, or None with fewer than three edges."""
    groups = [records for records in groups if get_first_levels(records)]
    edges = [get_edge(records[0]) for records in groups]
    if len(set(edges)) < 3:
        return None
    levels = [median(get_first_levels(records)) for records in groups]
    return float(np.polyfit(np.log(edges), np.log(levels), 1)[0])


def group_by_setting(*sizes: Results) -> dict[str, list[TrialRecord]]:
    """Return "SIZE: SETTING" -> its finished trials, for every listed setting."""
    groups: dict[str, list[TrialRecord]] = {}
    for results in sizes:
        paths = [name.split("/") for name in list_trials(results.size) if name.startswith("edge/")]
        for _, setting, detail in sorted(paths):
            label = setting
            if results.size == "paper":
                label = f"shipped state, {detail}" if setting == "shipped" else "from step 0"
            records = find_records(results, f"edge/{setting}/", f"/{detail}")
            groups.setdefault(f"{results.size}: {label}", []).extend(records)
    return groups
