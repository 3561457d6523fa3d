"""The registry of tables and figures, with the result files that each one reads."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

from matplotlib.figure import Figure

from . import figures, plan, published
from .formatting import Table
from .results import DEPTH_4, M0, MUON, STABLE_MUON, Results
from .studies import tables as study_tables
from .tables import checkpoints, controls, forks, frozen_pairs, runs


class Input(NamedTuple):
    labels: str  # a glob over the labels of plan.py
    files: str = "/run.json"  # a glob over the rest of the path, after the run's name


@dataclass(frozen=True)
class Artifact:
    title: str
    inputs: Sequence[Input]

    @property
    def name(self) -> str:
        """What `--only` takes, such as "table 5"."""
        return self.title.partition(":")[0].lower()

    @property
    def file_stem(self) -> str:
        return self.name.replace(" ", "_")


@dataclass(frozen=True)
class TableArtifact(Artifact):
    build: Callable[[Results], list[Table]]


@dataclass(frozen=True)
class FigureArtifact(Artifact):
    draw: Callable[[Results], Figure]


def define_run_table(
    title: str, patterns: Sequence[str], note: str = "", event: runs.Event | None = None
) -> TableArtifact:
    """Define a table with one row for each run that matches `patterns`."""
    build = partial(runs.build_run_table, patterns=patterns, note=note, event=event)
    return TableArtifact(title, [Input(pattern) for pattern in patterns], build)


def list_runs(*patterns: str) -> list[Input]:
    return [Input(pattern) for pattern in patterns]


def list_reports(*patterns: str) -> list[Input]:
    return [Input(pattern, "/fourier.json") for pattern in patterns]


CLOSE_UP = Input(M0, "_collapse/control/close_up.json")
PAIR_TRAJECTORIES = [Input(label, "*/trajectory.json") for label in (DEPTH_4, MUON, STABLE_MUON)]

TABLES = [
    TableArtifact("Table 1: parameter groups", [], runs.build_parameter_groups),
    TableArtifact(
        "Table 2: configurations", list_runs(*published.CONFIGURATIONS), runs.build_configurations
    ),
    TableArtifact("Table 3: definitions", [], runs.build_definitions),
    define_run_table(
        "Table 4: the AdamW sweep",
        ["adamw-sweep/*"],
        "By the paper's learning rate and weight decay.",
    ),
    define_run_table(
        "Table 5: the Muon sweep", ["muon-sweep/*"], "By the hidden learning rate and weight decay."
    ),
    define_run_table(
        "Table 6: modulus, training fraction and width",
        ["variants/*"],
        "A1 against M1. The authors' variants are p = 97, 20% and width 64.",
    ),
    TableArtifact("Table 7: one collapse, close up", [CLOSE_UP], forks.build_close_up),
    TableArtifact("Table 8: freezing branches", [Input(M0, "*/branch.json")], forks.build_branches),
    define_run_table(
        "Table 9: Muon without Newton-Schulz",
        ["no-ns/*"],
        "Beside the authors' CPU runs. A run ends before its horizon if its loss is not finite,"
        " and a collapse a few steps earlier is the start of the same divergence.",
        event="diverged_step",
    ),
    define_run_table(
        "Table 10: Stable Muon",
        ["readout/frozen with*", STABLE_MUON, "variants/*stable-muon"],
        "The published freeze steps are the actual ones, 100 before those that the paper prints."
        " The published minima are over 100,000 steps.",
        event="freeze_step",
    ),
    TableArtifact("Table 11: mode families", [], checkpoints.build_mode_counts),
    TableArtifact(
        "Table 12: interventions inside the family",
        list_reports("seeds/*"),
        checkpoints.build_interventions,
    ),
    TableArtifact(
        "Table 13: sufficiency and necessity", list_reports("seeds/*"), checkpoints.build_families
    ),
    TableArtifact(
        "Table 14: addition and subtraction",
        list_reports(*checkpoints.OPERATION_RUNS.values()),
        checkpoints.build_operations,
    ),
    TableArtifact(
        "Table 15: dispersion", list_reports(*published.DISPERSION), checkpoints.build_dispersion
    ),
    TableArtifact(
        "Table 16: circuit failure and masking",
        [*PAIR_TRAJECTORIES, Input(DEPTH_4, "/pair*.json"), Input(MUON, "/pair.json")],
        frozen_pairs.build_pairs,
    ),
    TableArtifact("Table 17: margins", PAIR_TRAJECTORIES, frozen_pairs.build_margins),
    define_run_table("The readout sweeps", ["readout/*"], "M1, by the paper's readout settings."),
    TableArtifact("Five seeds", list_reports("seeds/*"), checkpoints.build_five_seeds),
    define_run_table("Five seeds of AdamW at rate 1e-2", ["hot-adamw/*"], "By seed."),
    define_run_table(
        "More seeds at the other modulus", ["modulus/*"], "Not in the paper.", event="freeze_step"
    ),
    define_run_table(
        "Depth 2",
        ["depth2/*"],
        "By step 100,000 the authors' AdamW is the less stable: it has 556 evaluations below 95%,"
        " against Muon's 145 and Stable Muon's 0.",
        event="freeze_step",
    ),
    define_run_table("Depth 4", ["depth4/*"], "Muon's frozen forks are in Table 16."),
    TableArtifact("Timing", list_runs(*runs.TIMED_RUNS), runs.build_timing),
    TableArtifact("Stages", list_reports(*published.DIRECT_READOUT), checkpoints.build_stages),
    define_run_table(
        "Subtraction and RMS normalization",
        ["subtraction/*", "rms*"],
        "The published collapse steps, where known, are in claims.md.",
    ),
    TableArtifact(
        "Before grokking",
        [Input("trajectory/A1", "/trajectory.json")],
        checkpoints.build_trajectory,
    ),
    TableArtifact(
        "The failing update",
        [Input("seeds/muon *", "_collapse/control/fourier.json")],
        forks.build_swaps,
    ),
    TableArtifact(
        "Controls",
        [
            *list_reports("seeds/*", "no-ns/*"),
            Input("seeds/muon *", "_*/control/fourier.json"),
        ],
        controls.build_controls,
    ),
    TableArtifact("The clock", list_runs("clock/*"), study_tables.build_timing_table),
    TableArtifact(
        "An early warning",
        list_runs(*study_tables.ALARM_RUNS),
        study_tables.build_error_alarm_table,
    ),
]
FIGURES = [
    FigureArtifact("Headline", list_runs(MUON, STABLE_MUON), figures.draw_headline),
    FigureArtifact("Figure 1", [CLOSE_UP], figures.draw_figure_1),
    FigureArtifact("Figure 2", [CLOSE_UP], figures.draw_figure_2),
    FigureArtifact("Figure 3", list_runs("seeds/*muon *"), figures.draw_figure_3),
    FigureArtifact("Figure 4", list_reports(*figures.MODE_RUNS), figures.draw_figure_4),
    FigureArtifact(
        "Figure 5", [*list_reports("*"), Input("*", "/trajectory.json")], figures.draw_figure_5
    ),
    FigureArtifact("Figure depth", list_reports("depth?/*"), figures.draw_depth),
    FigureArtifact(
        "Figure twins",
        [Input(DEPTH_4, "*/run.json"), Input("depth4/adamw")],
        figures.draw_frozen_forks,
    ),
]
ARTIFACT_NAMES = "table 1 to 17, figure 1 to 5, or another heading of figures/tables.md"


def join_names(words: Sequence[str]) -> list[str]:
    """Rejoin a name that the shell split: ["table", "5", "seeds"] -> ["table 5", "seeds"]."""
    return re.sub(r"(?i)\b(table|figure|fig\.?)\n(?=\d)", r"\1 ", "\n".join(words)).splitlines()


def find_artifact(name: str) -> TableArtifact | FigureArtifact | None:
    """Look up a name or a title, ignoring case and punctuation: "TABLE_5" and "fig. 3" match."""

    def normalize_name(text: str) -> str:
        letters = re.sub(r"[\W_]", "", text.partition(":")[0].lower())
        return re.sub(r"^fig(?=\d)", "figure", letters)

    artifacts: list[TableArtifact | FigureArtifact] = [*TABLES, *FIGURES]
    by_name = {normalize_name(artifact.name): artifact for artifact in artifacts}
    return by_name.get(normalize_name(name))


def list_input_files(artifact: Artifact, size: str) -> set[str]:
    """Expand the artifact's inputs into files of the plan."""
    files: set[str] = set()
    for label_pattern, file_pattern in artifact.inputs:
        for label, experiment in plan.list_experiments(size).items():
            if fnmatchcase(label, label_pattern):
                outputs = [*job.outputs for job in experiment.jobs]
                pattern = experiment.name + file_pattern
                files.update(file for file in outputs if fnmatchcase(file, pattern))
    return files


def list_required_jobs(artifact: Artifact, size: str) -> list[plan.Job]:
    jobs = plan.list_jobs(plan.list_experiments(size).values())
    return plan.select_jobs(jobs, list_input_files(artifact, size))
