"""The list of trials: runs that are so many that each keeps a summary and no checkpoint."""

import functools
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import cast

import train
from grok_collapse.config import format_assignments
from grok_collapse.schemas import TrialRecord

from ..plan import SEEDS, Job, Settings
from ..results import Results

DIRECTORY = "why"  # under runs/SIZE and results/SIZE
FORK_DELAY = 2000  # paper steps after grokking, as for the freeze

# Settings, and a horizon by which the control collapses on most seeds.
EDGE_SETTINGS: list[tuple[Settings, int]] = [
    *(({"beta1": beta1}, 7500) for beta1 in (0.9, 0.5, 0.95, 0, 0.8)),
    *(({"readout_lr": lr}, 7500) for lr in (2.5e-4, 4e-3)),
    ({"beta2": 0.99}, 3000),
    ({"beta2": 0.998}, 10_000),
    *(({"eps": eps}, 7500) for eps in (1e-9, 1e-7)),
    ({"op": "sub", "train_frac": 0.7}, 7500),
    ({"opt": "adamw"}, 7500),
]
# The models on which each mitigation is tested, with horizons past the controls' first collapses.
MODELS: dict[str, dict[str, Settings]] = {
    "small": {
        "depth1": {"steps": 7500},
        "rms": {"steps": 7500, "norm": "rms"},
        "depth2": {"steps": 2500, "depth": 2, "train_frac": 0.7},
    },
    "paper": {
        "depth1": {"steps": 20_000},
        "rms": {"steps": 25_000, "norm": "rms"},
        "depth2": {"steps": 8000, "depth": 2},
    },
}
CONTROL = "nothing"  # in a trial's name: no mitigation, and no changed setting
MITIGATIONS: dict[str, Settings] = {
    CONTROL: {},
    "freeze": {"freeze": "token,position,readout"},
    "freeze-readout": {"freeze": "readout"},
    "accurate": {"loss": "accurate"},
    "zero-sum": {"loss": "zero-sum"},
    "stablemax": {"loss": "stablemax"},
    "amsgrad": {"amsgrad": True},
    "eps": {"eps": 1e-5},
    "smoothing": {"label_smoothing": 1e-3},
    "no-embed-decay": {"embed_wd": 0},
    "orthogonal": {"opt": "orthogonal"},
    "rate-cut": {"opt": "rate-cut"},
}
# Repeated at paper size: the three with the fewest collapses among the small forks.
BEST_MITIGATIONS = ("freeze", "amsgrad", "no-embed-decay")
# From step 0 at depth 1. The second cosine schedule ends after the horizon.
FOLLOW_UPS: dict[str, Settings] = {
    CONTROL: {},
    "decay-steps=7500": {"decay_steps": 7500},
    "decay-steps=15000": {"decay_steps": 15_000},
    "clip=1": {"clip": 1},
    "batch-size=256": {"batch_size": 256},
}


@dataclass
class Trial:
    """The field names are keys of the stored file."""

    settings: Settings  # of the run from step 0
    begins: str = "start"  # or "grokked": a fork of that run; or "shipped": a fork of demo.pt
    changes: Settings = field(default_factory=dict)  # applied at the fork

    @functools.cached_property
    def file(self) -> str:
        """Its path, made from its settings so that a trial that two studies share runs once."""
        defaults = asdict(train.configure(preset=self.settings["preset"]))
        non_default = {
            name: value
            for name, value in sorted(self.settings.items())
            if name == "seed" or value != defaults[name]
        }
        parts = format_assignments(non_default)
        if self.begins != "start":
            parts += [self.begins, *format_assignments(self.changes)]
        return f"{DIRECTORY}/{'_'.join(parts)}.json"

    def resolve_settings(self) -> Settings:
        """Return all its final settings. The optimizers of mitigations.py have Muon's defaults."""
        settings = self.settings | self.changes
        opt = settings.pop("opt", "muon")
        built_in_opt = opt if opt in train.OPTIMIZERS else "muon"
        return asdict(train.configure(built_in_opt, **settings)) | {"opt": opt}


def list_paper_trials() -> dict[str, Trial]:
    trials = {}
    base: Settings = {"preset": "paper", "seed": 0}
    for beta1 in (0.9, 0.8, 0.5, 0.95):
        trial = Trial(base | {"steps": 17_500}, "shipped", {"beta1": beta1})
        trials[f"edge/shipped/beta1={beta1}"] = trial
    for seed in SEEDS:
        trials[f"edge/seed{seed}/start"] = Trial(base | {"seed": seed, "steps": 20_000})
    for model, settings in MODELS["paper"].items():
        for name in (CONTROL, *BEST_MITIGATIONS):
            trial = Trial(base | settings, "grokked", MITIGATIONS[name])
            trials[f"cures/{model}-seed0/{name}-grokked"] = trial
    trials[f"cures/depth1-seed0/{CONTROL}-grokked"] = trials["edge/seed0/start"]  # the same run
    return trials


def list_small_trials() -> dict[str, Trial]:
    trials = {}
    for seed in SEEDS:
        for settings, steps in EDGE_SETTINGS:
            name = f"edge/{format_assignments(settings)[0]}/seed{seed}"
            trials[name] = Trial({"preset": "small", "seed": seed, "steps": steps} | settings)
    for model, settings in MODELS["small"].items():
        for seed in SEEDS:
            base = {"preset": "small", "seed": seed} | settings
            for mitigation, changes in MITIGATIONS.items():
                freeze_step = {"freeze_at": 0} if "freeze" in changes else {}
                start = Trial(base | changes | freeze_step)
                name = f"cures/{model}-seed{seed}/{mitigation}"
                trials[f"{name}-grokked"] = Trial(base, "grokked", changes) if changes else start
                trials[f"{name}-start"] = start
    for seed in SEEDS:
        for name, changes in FOLLOW_UPS.items():
            settings = {"preset": "small", "seed": seed, "steps": 7500} | changes
            trials[f"follow-ups/{name}/seed{seed}"] = Trial(settings)
    return trials


@functools.cache
def list_trials(size: str) -> Mapping[str, Trial]:
    """Return GROUP/JOB/DETAIL -> trial. One process runs all the trials of a job."""
    return list_paper_trials() if size == "paper" else list_small_trials()


def list_trial_jobs(size: str) -> dict[str, Job]:
    """Return GROUP/JOB -> the job that runs those trials."""
    outputs: dict[str, list[str]] = {}
    for name, trial in list_trials(size).items():
        outputs.setdefault(name.rpartition("/")[0], []).append(trial.file)
    return {
        prefix: Job(
            name=prefix.replace("/", "_"),
            arguments=("-m", "paper.studies", size, f"{prefix}/"),
            outputs=tuple(dict.fromkeys(files)),
        )
        for prefix, files in outputs.items()
    }


def find_records(results: Results, prefix: str = "", suffix: str = "") -> list[TrialRecord]:
    """Return the finished trials whose names have `prefix` and `suffix`, a shared trial once."""
    files = dict.fromkeys(
        trial.file
        for name, trial in list_trials(results.size).items()
        if name.startswith(prefix) and name.endswith(suffix)
    )
    return [cast(TrialRecord, results.files[file]) for file in files if file in results.files]
