"""Find runs, and group those that are seeds of one experiment."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from . import identity, schemas
from .cli import UsageError
from .config import GROUP_RATES, format_value, to_flag
from .schemas import Customizations, Fingerprint, Fork, RunRecord

type Settings = dict[str, object]

# A label omits a setting that has the value which disables it.
DISABLED_VALUES: Settings = {"loss": "stock", "norm": "none", "freeze": [], "amsgrad": False}
DISABLED_VALUES |= dict.fromkeys(
    ("warmup", "decay_steps", "batch_size", "clip", "label_smoothing"), 0
)
DEFAULT_LABEL = "default"


@dataclass
class Run:
    directory: Path
    record: RunRecord
    settings: Settings  # its config without the length, and its code, origin and customizations
    factors: Settings  # the settings on which the seeds of one experiment must agree

    @property
    def seed(self) -> int:
        return self.record["config"]["seed"]


@dataclass
class Group:
    label: str
    factors: Settings  # only those that differ between groups
    runs: list[Run]


def group_by[T, K: Hashable](items: Iterable[T], get_key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return groups


def to_key(value: object) -> str | None:
    """Make a setting hashable. 1 and 1.0 have one key, and None and the text 'none' have two."""
    return None if value is None else format_value(value)


def get_factor_key(run: Run) -> Hashable:
    return frozenset((name, to_key(value)) for name, value in run.factors.items())


def get_sort_key(value: object) -> tuple[float, str]:
    """Order None first, then text, then numbers."""
    if isinstance(value, int | float):
        return value, ""
    return -1, to_key(value) or ""


# ------------------------------------------------------------------------------------------ loading


def find_run_files(root: Path) -> Iterator[Path]:
    """Yield each run.json under `root`, following symbolic links but not their cycles."""
    if root.name == "run.json" and root.is_file():
        yield root
    visited = set()
    for directory, subdirectory_names, file_names in os.walk(root, followlinks=True):
        subdirectory_names.sort()
        real_path = os.path.realpath(directory)
        if real_path in visited:
            subdirectory_names.clear()
        elif "run.json" in file_names:
            yield Path(directory, "run.json")
        visited.add(real_path)


def get_fork_chain(record: RunRecord) -> list[Fork]:
    """Return the run's fork, then its parent's, and so on."""
    chain = []
    fork = record["fork"]
    while fork:
        chain.append(fork)
        fork = fork.get("parent_fork")
    return chain


def describe_origin(chain: Sequence[Fork], with_steps: bool) -> str | None:
    """Name the runs that a fork descends from, without their seed."""
    if not chain:
        return None
    parent = re.sub(r"_seed\d+$", "", chain[0].get("parent", schemas.UNRECORDED))
    if len(chain) == 1:
        return parent
    step = f" at {chain[1]['step']}" if with_steps else ""
    return f"{parent} (from {describe_origin(chain[1:], with_steps)}{step})"


def describe_customizations(custom: Customizations) -> str | None:
    """Describe what the user changed outside the settings, enough to distinguish two runs."""
    parts = [f"{key}={format_value(value)}" for key, value in custom.get("options", {}).items()]
    for key, value in sorted(custom.items()):
        if key == "model":
            value = [f"{number:.5g}" for number in custom["model"]]  # CPUs round differently
        if key != "options":
            parts.append(f"{key} {identity.hash_text(str(value))[:4]}")
    return "; ".join(parts) or None


def load_run(path: Path) -> Run:
    record = schemas.read_run(path)
    chain = get_fork_chain(record)
    settings: Settings = dict(record["config"])
    del settings["steps"], settings["checkpoint_every"]
    settings |= {
        "tag": record["config"]["tag"] or None,
        "code": None,
        "forked_at": chain[0]["step"] if chain else None,
        "forked_from": describe_origin(chain, with_steps=True),
        "changed": describe_customizations(record["custom"]),
    }
    # Each seed is usually forked before its own collapse, so an arm's seeds differ in these steps.
    factors = settings | {"forked_from": describe_origin(chain, with_steps=False)}
    if chain and factors.get("freeze_at") == chain[0]["step"]:
        factors["freeze_at"] = "fork"
    factors |= {"seed": None, "forked_at": None, "device": None}
    return Run(path.parent, record, settings, factors)


def load_runs(roots: Iterable[Path]) -> list[Run]:
    """Load each run under `roots` once, and complete the settings that depend on the others."""
    paths: dict[Path, Path] = {}
    for root in roots:
        run_files = list(find_run_files(root))
        if not run_files:
            raise UsageError(f"there is no run in {root}: it has no run.json at any depth")
        for path in run_files:
            paths.setdefault(path.resolve(), path)
    if not paths:
        raise UsageError("folders is empty, expected at least one directory")
    runs = [load_run(path) for path in paths.values()]
    for peers in group_by(runs, lambda run: run.settings["tag"]).values():
        label_source_differences(peers)
    for peers in group_by(runs, get_fingerprint_key).values():
        label_fingerprint_differences(peers)
    separate_repeated_seeds(runs)
    return runs


# ----------------------------------------------------------------------------------------- identity


def add_code_label(run: Run, label: str) -> None:
    if run.settings["code"]:
        label = f"{run.settings['code']} {label}"
    run.settings["code"] = label
    run.factors["code"] = label


def label_source_differences(runs: Sequence[Run]) -> None:
    """Label runs that share a tag with the digests of the sources on which they differ."""
    versions = defaultdict(set)
    for run in runs:
        for name, digests in run.record["code"].items():
            versions[name].add(tuple(digests))
    for run in runs:
        for name, digests in sorted(run.record["code"].items()):
            if len(versions[name]) > 1:
                add_code_label(run, "+".join(digests))


def get_fingerprint_key(run: Run) -> Hashable:
    """Runs with one key must have equal fingerprints. A freeze step is not always a factor, but
    one within the fingerprint's steps changes it."""
    freeze_step = run.settings.get("freeze_at")
    if isinstance(freeze_step, int):
        freeze_step = min(freeze_step, identity.FINGERPRINT_STEP_COUNT)
    return get_factor_key(run), freeze_step


def label_fingerprint_differences(runs: Sequence[Run]) -> None:
    """Label runs that agree in every setting, if their training steps compute different results."""
    # Equality within a tolerance is not transitive, so a fingerprint must match its whole cluster.
    clusters: list[list[Fingerprint]] = []
    labels = []
    for run in runs:
        fingerprint = run.record["fingerprint"]
        if fingerprint is None:
            continue
        for cluster in clusters:
            if all(identity.are_fingerprints_equal(fingerprint, other) for other in cluster):
                break
        else:
            cluster = []
            clusters.append(cluster)
        if all(fingerprint["env"] != other["env"] for other in cluster):
            cluster.append(fingerprint)
        labels.append((run, cluster[0]["weights_sha256"][:8]))
    if len(clusters) > 1:
        for run, label in labels:
            add_code_label(run, label)


def separate_repeated_seeds(runs: Sequence[Run]) -> None:
    """Make the fork step a factor if one parent was forked at several, and the device if one run
    was made on several. They are then what the user is comparing."""

    def get_fork_steps(run: Run) -> object:
        steps = [fork["step"] for fork in get_fork_chain(run.record)]
        return steps[::-1] if len(steps) > 1 else run.settings["forked_at"]

    siblings = group_by(runs, lambda run: (run.factors["forked_from"], run.seed))
    if any(len({to_key(get_fork_steps(r)) for r in peers}) > 1 for peers in siblings.values()):
        for run in runs:
            run.factors["forked_at"] = get_fork_steps(run)
    replicas = group_by(runs, lambda run: (get_factor_key(run), run.seed))
    if any(len({run.settings["device"] for run in peers}) > 1 for peers in replicas.values()):
        for run in runs:
            run.factors["device"] = run.settings["device"]


# ------------------------------------------------------------------------------------------- groups


def find_differing_names(all_settings: Sequence[Settings]) -> list[str]:
    """Return the settings, other than the seed, that do not have one value throughout."""
    values: dict[str, set[str | None]] = {
        name: set() for settings in all_settings for name in settings if name != "seed"
    }
    for settings in all_settings:
        for name in values:
            if not (name in GROUP_RATES and settings["opt"] == "adamw"):  # those follow lr and wd
                values[name].add(to_key(settings.get(name)))
    return [name for name in values if len(values[name]) > 1]


def is_enabled(name: str, value: object) -> bool:
    return value is not None and value != DISABLED_VALUES.get(name)


def format_label(factors: Settings) -> str:
    assignments = [
        f"{to_flag(name)}={format_value(value)}"
        for name, value in factors.items()
        if is_enabled(name, value)
    ]
    return ", ".join(assignments) or DEFAULT_LABEL


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """Return the groups in the order of their factors' values, and their runs in seed order."""
    names = find_differing_names([run.factors for run in runs]) or ["opt"]

    def get_run_order(run: Run) -> tuple[list[tuple[bool, tuple[float, str]]], int]:
        items = [(name, run.factors.get(name)) for name in names]
        return [(is_enabled(name, value), get_sort_key(value)) for name, value in items], run.seed

    groups: dict[str, Group] = {}
    for run in sorted(runs, key=get_run_order):
        factors = {name: run.factors.get(name) for name in names}
        label = format_label(factors)
        groups.setdefault(label, Group(label, factors, [])).runs.append(run)
    return list(groups.values())


def has_repeated_seed(group: Group) -> bool:
    return len({run.seed for run in group.runs}) < len(group.runs)


# ----------------------------------------------------------------------------------------- baseline


def has_default_factors(group: Group) -> bool:
    """A run's default directory name lists the settings that differ from their defaults."""
    pattern = "|".join(f"_{re.escape(to_flag(name))}=" for name in group.factors)
    names = [run.directory.name for run in group.runs]
    return any(re.search(r"_seed\d+$", name) and not re.search(pattern, name) for name in names)


def find_default_baseline(groups: Sequence[Group]) -> Group:
    """Return branch.py's control or the default settings, whichever has more runs. Without either,
    return the first group."""
    controls = [g for g in groups if any(run.directory.name == "control" for run in g.runs)]
    defaults = [g for g in groups if g.label == DEFAULT_LABEL or has_default_factors(g)]
    defaults.sort(key=lambda group: group.runs[0].settings["opt"] != "muon")
    return max([*controls, *defaults], key=lambda group: len(group.runs), default=groups[0])


def has_assignment(group: Group, assignment: str) -> bool:
    """Return whether a group has a factor such as 'embed-lr=1e-3'."""
    name, _, text = assignment.partition("=")
    name = name.replace("-", "_")
    if name not in group.factors:
        return False
    value = group.factors[name]
    if isinstance(value, float):
        try:
            return float(text) == value
        except ValueError:
            return False
    return format_value(value) == text


def find_baseline(groups: Sequence[Group], baseline: str) -> Group:
    """Return the one group that `baseline` names: by its label, by some of its factors, or by the
    name or path of a run's directory."""
    assignments = re.split(r"[,\s]+(?=[\w-]+=)", baseline.strip())
    matches = (
        [group for group in groups if group.label == baseline]
        or [g for g in groups if all(has_assignment(g, text) for text in assignments)]
        or [g for g in groups if any(run.directory.name == baseline for run in g.runs)]
        or [g for g in groups if any(run.directory == Path(baseline) for run in g.runs)]
    )
    if len(matches) != 1:
        labels = [repr(group.label) for group in matches or groups]
        raise UsageError(
            f"--baseline {baseline!r} matches {len(matches)} groups, expected one,"
            f" such as {' or '.join(labels[:4])}"
        )
    return matches[0]
