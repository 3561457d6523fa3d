"""The list of experiments at either size, as jobs that call train.py, branch.py and fourier.py.

A file is named by its path under runs/SIZE or results/SIZE, such as "muon_seed0/run.json". A fork
is in a directory beside its parent's, such as "muon_seed0_collapse/control".
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import branch
import train
from grok_collapse.sweep import format_flags

type Settings = dict[str, Any]  # keyword arguments of train.configure

SEEDS = range(5)
STEP_SCALE = {"paper": 1, "small": 4}  # a small step stands for four, and AdamW's rates are 4x
FULL_HORIZON = 100_000  # the paper's, except at depth 4
DEPTH_4_HORIZON = 300_000
STEP_SECONDS = 0.058  # of the default run with its evaluations, on the CPU of docs/speed.md

OPTIMIZERS = ("muon", "stable-muon", "adamw")
ADAMW_SWEEP = [(lr, wd) for lr in (3e-4, 1e-3, 3e-3, 1e-2) for wd in (0.1, 1, 3)]
ADAMW_SWEEP.remove((3e-3, 3))  # the paper has eleven of the twelve
MUON_SWEEP = [(lr, wd) for lr in (0.03, 0.01, 0.003) for wd in (0.03, 0.1, 0.3)]
VARIANTS: dict[str, dict[str, Settings]] = {
    "modulus": {"paper": {"p": 97}, "small": {"p": 37}},
    "fraction": {"paper": {"train_frac": 0.2}, "small": {"train_frac": 0.4}},
    "width": {"paper": {"d_model": 64}, "small": {"d_model": 24}},
}
BETA2 = {"paper": (0.997, 0.998, 0.999, 0.9993), "small": (0.99, 0.995, 0.996, 0.998, 0.999)}

FROZEN_ARM = "freeze=token,position,readout"  # the arm that is Stable Muon
FREEZES = ("hidden", "token,position,readout", "token", "position", "readout", "token,position")
FREEZING_ARMS: dict[str, Settings] = {  # an arm of branch.py -> the settings that it changes
    "control": {},
    **{f"freeze={parts}": {"freeze": parts} for parts in FREEZES},
}
COLLAPSE_ARMS = FREEZING_ARMS | {
    "loss=accurate": {"loss": "accurate"},
    "loss=zero-sum": {"loss": "zero-sum"},
}
ARMS = COLLAPSE_ARMS | {"lr=0.003": {"lr": 0.003}}
COLLAPSE_FORKS = {"_collapse": 1, "_second": 2}  # a fork's directory suffix -> its collapse number
ARM_STEPS = 2000  # the length of the authors' arms
HIDDEN_ARM = "freeze=hidden"
HIDDEN_ARM_STEPS = 6000  # longer, because this freeze may only delay the collapse
DEMO_STEP = 16_220  # of branch.py's shipped state
HEALTHY_FORK = "_healthy/control"  # the suffix of the one update after it
M0_LABELS = ["close-up/M0", *(f"close-up/M0, seed {seed}" for seed in SEEDS[1:])]  # by seed

# Without --full, these runs end at this step, by which their claims are decided.
SHIPPED_HORIZONS = {
    "paper": {
        "close-up/M0": 46_000,
        "clock/0.9993, seed 0": 22_000,
        "muon-sweep/0.003, 0.1": 35_000,
        "muon-sweep/0.003, 0.3": 45_000,
        "no-ns/1, 0.003, float64": FULL_HORIZON,
        "hot-adamw/1": 30_000,
        "hot-adamw/2": 30_000,
        "depth4/adamw": 40_000,  # the exception: our run ended here, which decides nothing
    },
    "small": {
        f"clock/0.999, seed {seed}": steps
        for seed, steps in enumerate((16_000, 15_000, 16_000, 17_000, 15_000))
    },
}
# The two frozen forks of the depth-4 run: directory suffix -> first step and last step.
FROZEN_FORKS = {
    "paper": {"_twin1": (55_000, 89_000), "_twin2": (108_000, 137_000)},
    "small": {"_twin1": (1500, 2750), "_twin2": (2750, 4000)},
}
FROZEN_FORK_STEPS = 174_000  # the length of the authors' frozen fork, and of ours under --full


@dataclass(frozen=True)
class Job:
    """One command, with the files that it writes and those of earlier jobs that it reads."""

    name: str  # of its run, or of its group of trials
    arguments: tuple[str, ...]  # of `python`
    outputs: tuple[str, ...]
    inputs: tuple[str, ...] = ()
    config: train.Config | None = None  # of its run; trials have no single one
    arm: str | None = None  # the key of ARMS, if the outputs describe a fork
    steps: int = 0  # that it trains
    collapsed_run: str | None = None  # a run.json that must have a collapse for the job to run
    collapse_number: int = 1  # the collapse that it must have


@dataclass
class Experiment:
    """A training run, with the forks and analyses of it."""

    name: str  # of its directory
    config: train.Config
    jobs: list[Job]  # the training job is first

    @property
    def directory(self) -> str:
        return f"runs/{self.config.preset}/{self.name}"

    def add_job(
        self,
        arguments: Sequence[str],
        outputs: Sequence[str],
        inputs: Sequence[str] = (),
        arm: str | None = None,
        steps: int = 0,
        collapsed_run: str | None = None,
        collapse_number: int = 1,
    ) -> None:
        job = Job(
            name=self.name,
            arguments=tuple(arguments),
            outputs=tuple(outputs),
            inputs=(f"{self.name}/run.json", *inputs),
            config=self.config,
            arm=arm,
            steps=steps,
            collapsed_run=collapsed_run,
            collapse_number=collapse_number,
        )
        self.jobs.append(job)

    def add_analysis(self, *flags: str) -> None:
        self.add_job(["fourier.py", self.directory, *flags], [f"{self.name}/fourier.json"])

    def add_trajectory(self, fork: str = "", arm: str | None = None) -> None:
        """Analyse every checkpoint of the run, or of `arm` in its fork with the suffix `fork`."""
        suffix = f"{fork}/{arm}" if arm else ""
        directory = self.directory + suffix
        arguments = ["fourier.py", directory, "--all", "--out", f"{directory}/trajectory.json"]
        name = self.name + suffix
        self.add_job(arguments, [f"{name}/trajectory.json"], [f"{name}/run.json"], arm)

    def add_comparison(self, frozen_name: str, step: int, output_file: str) -> None:
        """Compare the run's checkpoint at `step` with that of the run `frozen_name`."""
        checkpoint = f"step_{step:06d}.pt"
        arguments = ["fourier.py", f"{self.directory}/{checkpoint}"]
        arguments += ["--against", f"runs/{self.config.preset}/{frozen_name}/{checkpoint}"]
        arguments += ["--out", f"{self.directory}/{output_file}"]
        self.add_job(arguments, [f"{self.name}/{output_file}"], [f"{frozen_name}/run.json"])

    def add_fork(
        self, suffix: str, arm: str, fork_step: int | None, steps: int, close_up: bool = False
    ) -> None:
        """Fork at `fork_step`, or if it is None, shortly before the collapse of COLLAPSE_FORKS.

        Each arm is its own job, so that a table runs only the arms that it reads.
        """
        source = self.directory
        collapsed_run = None
        collapse_number = 1
        flags = ["--steps", str(steps), "--out", self.directory + suffix, "--arms", arm]
        if fork_step is None:
            flags += ["--eval-every", "10"]
            collapsed_run = f"{self.name}/run.json"
            collapse_number = COLLAPSE_FORKS[suffix]
            if collapse_number > 1:
                flags += ["--collapse", str(collapse_number)]
        else:
            source += f"/step_{fork_step:06d}.pt"
        outputs = [f"{self.name}{suffix}/{arm}/run.json", f"{self.name}{suffix}/branch.json"]
        if close_up:
            flags.append("--close-up")
            outputs.append(f"{self.name}{suffix}/{arm}/close_up.json")
            steps *= 2  # a close-up replays the arm
        arguments = ["branch.py", source, *flags]
        self.add_job(
            arguments,
            outputs,
            arm=arm,
            steps=steps,
            collapsed_run=collapsed_run,
            collapse_number=collapse_number,
        )

    def add_collapse_analyses(self) -> None:
        """Analyse the failing update, and the state of lowest accuracy, from the close-up."""
        directory = f"{self.directory}_collapse/control"
        name = f"{self.name}_collapse/control"
        update = [f"{directory}/after_fall.pt", "--against", f"{directory}/before_fall.pt"]
        lowest = [f"{directory}/lowest.pt", "--out", f"{directory}/lowest.json"]
        for file, arguments in (("fourier.json", update), ("lowest.json", lowest)):
            self.add_job(
                ["fourier.py", *arguments, "--refit"],
                outputs=[f"{name}/{file}"],
                inputs=[f"{name}/close_up.json"],
                arm="control",
                collapsed_run=f"{name}/run.json",
            )

    def add_healthy_update(self) -> None:
        """The control for the failing update: one update of the shipped state, which is healthy.
        It reads no run, so it is a chain of its own."""
        arm_name = self.name + HEALTHY_FORK
        name, _, arm = arm_name.partition("/")
        fork = ("branch.py", "--steps", "1", "--out", f"runs/paper/{name}", "--arms", arm)
        fork_outputs = (f"{arm_name}/run.json", f"{name}/branch.json")
        self.jobs.append(Job(name, fork, fork_outputs, (), self.config, arm, steps=1))
        after = f"{self.directory}{HEALTHY_FORK}/step_{DEMO_STEP + 1:06d}.pt"
        analysis = ("fourier.py", after, "--against", str(branch.DEMO))
        outputs = (f"{arm_name}/fourier.json",)
        self.jobs.append(Job(name, analysis, outputs, fork_outputs[:1], self.config, arm))


@dataclass
class Plan:
    """The experiments of one size, while they are being listed."""

    size: str
    full: bool
    device: str
    experiments: dict[str, Experiment] = field(default_factory=dict)

    @property
    def scale(self) -> int:
        return STEP_SCALE[self.size]

    @property
    def long_horizon(self) -> int:
        return self.select_horizon(30_000 if self.size == "small" else FULL_HORIZON)

    @property
    def extra_data(self) -> Settings:
        """At small size, subtraction and deeper models need more data to grok."""
        return {"train_frac": 0.7} if self.size == "small" else {}

    def select_horizon(self, shipped: int, published: int = FULL_HORIZON) -> int:
        return published if self.full else shipped

    def add_run(self, label: str, paper_steps: int, **settings: Any) -> Experiment:
        """Add an experiment. Labels with equal settings share the training job of the first."""
        config = train.configure(preset=self.size, **settings)
        experiment = Experiment(train.run_name(config), config, [])
        steps = paper_steps // self.scale
        if not self.full:
            steps = SHIPPED_HORIZONS[self.size].get(label, steps)
        arguments = ["train.py", *format_flags({"preset": self.size, **settings, "steps": steps})]
        if self.device != "cpu" and not (self.device == "mps" and config.dtype == "float64"):
            # MPS has no float64. Without --out, the directory's name would include the device.
            arguments += ["--device", self.device, "--out", experiment.directory]
        outputs = (f"{experiment.name}/run.json",)
        training = Job(experiment.name, tuple(arguments), outputs, config=config, steps=steps)
        shared = [other.jobs[0] for other in self.experiments.values() if other.config == config]
        experiment.jobs.append(shared[0] if shared else training)
        self.experiments[label] = experiment
        return experiment


# ---------------------------------------------------------------------------------- the experiments


def add_seeds(plan: Plan) -> None:
    horizon = plan.long_horizon
    last_step = horizon // plan.scale
    fork_step = 2500 if plan.size == "small" else 6000  # a checkpoint soon after Muon groks
    slower_last_step = plan.select_horizon(30_000) // plan.scale
    for seed in SEEDS:
        muon = plan.add_run(f"seeds/muon {seed}", horizon, opt="muon", seed=seed)
        muon.add_analysis()
        muon.add_fork("_early", "loss=accurate", fork_step, last_step - fork_step)
        muon.add_fork("_slower", "lr=0.003", fork_step, slower_last_step - fork_step)
        for arm in COLLAPSE_ARMS if seed == 0 else ["control"]:
            if arm != "loss=zero-sum":
                muon.add_fork("_collapse", arm, None, ARM_STEPS // plan.scale, arm == "control")
        muon.add_collapse_analyses()
        muon.add_fork("_collapse", "loss=zero-sum", None, 5000 // plan.scale)  # as in the revision

        frozen = plan.add_run(f"seeds/stable-muon {seed}", horizon, opt="stable-muon", seed=seed)
        frozen.add_analysis()
        if seed == 0 and plan.size == "paper":
            muon.add_healthy_update()
        if seed == 0:  # the two are bit-identical until the freeze, so they are a forked pair
            muon.add_trajectory()
            frozen.add_trajectory()
            muon.add_comparison(frozen.name, last_step, "pair.json")
        plan.add_run(f"seeds/adamw {seed}", horizon, opt="adamw", seed=seed).add_analysis()


def add_subtraction(plan: Plan) -> None:
    horizon = plan.long_horizon
    task: Settings = {"op": "sub", **plan.extra_data}
    decay = {"wd": 1} if plan.size == "small" else {}
    plan.add_run("subtraction/muon", horizon, opt="muon", **task).add_analysis()
    plan.add_run("subtraction/adamw", horizon, opt="adamw", **task, **decay).add_analysis()
    plan.add_run("subtraction/accurate", horizon, opt="muon", loss="accurate", **task)


def add_ablation(plan: Plan) -> None:
    """Muon without the Newton-Schulz iteration."""
    horizon = plan.select_horizon(40_000)
    opt = "muon-no-ns"
    plan.add_run("no-ns/0.3, 0.01", horizon, opt=opt).add_analysis()
    plan.add_run("no-ns/1, 0.003", horizon, opt=opt, lr=1, wd=0.003).add_analysis()
    plan.add_run("no-ns/0.3, 0.01, float64", horizon, opt=opt, dtype="float64")
    plan.add_run("no-ns/1, 0.003, float64", horizon, opt=opt, lr=1, wd=0.003, dtype="float64")


def add_close_ups(plan: Plan) -> None:
    """M0 is forked at its first two collapses. The paper's close-up is of the second."""
    settings: Settings = {"opt": "muon", "lr": 0.01, "readout_lr": 1e-3 * plan.scale}
    for seed, label in enumerate(M0_LABELS):
        m0 = plan.add_run(label, 60_000, seed=seed, **settings)
        for suffix in COLLAPSE_FORKS:
            for arm in COLLAPSE_ARMS if seed == 0 else FREEZING_ARMS:
                steps = HIDDEN_ARM_STEPS if arm == HIDDEN_ARM else ARM_STEPS
                measures_displacement = (seed, suffix, arm) == (0, "_collapse", FROZEN_ARM)
                close_up = arm == "control" or measures_displacement
                m0.add_fork(suffix, arm, None, steps // plan.scale, close_up)
        if seed == 0:
            m0.add_collapse_analyses()
    a1 = plan.add_run("trajectory/A1", max(plan.long_horizon, 60_000), opt="adamw", wd=1)
    a1.add_trajectory()


def add_beta2_sweep(plan: Plan) -> None:
    """The runs of studies/collapse_timing.py: 30 time constants of Adam's second moment each."""
    default_beta2 = train.configure(preset=plan.size).beta2
    for beta2 in BETA2[plan.size]:
        horizon = 1000 * round(30 / (1 - beta2) / 1000) * plan.scale
        # At paper size, only the default has five seeds: they are those of add_seeds.
        for seed in SEEDS if plan.size == "small" or beta2 == default_beta2 else [0]:
            plan.add_run(f"clock/{beta2}, seed {seed}", horizon, opt="muon", beta2=beta2, seed=seed)


def add_optimizer_sweeps(plan: Plan) -> None:
    for lr, wd in ADAMW_SWEEP:
        label = f"adamw-sweep/{lr}, {wd}"
        plan.add_run(label, plan.long_horizon, opt="adamw", lr=lr * plan.scale, wd=wd)
    for lr, wd in MUON_SWEEP:
        label = f"muon-sweep/{lr}, {wd}"
        plan.add_run(label, plan.select_horizon(30_000), opt="muon", lr=lr, wd=wd)


def add_variants(plan: Plan) -> None:
    horizon = plan.long_horizon
    for variant, by_size in VARIANTS.items():
        label = f"variants/{variant}"
        settings = by_size[plan.size]
        plan.add_run(f"{label}, adamw", horizon, opt="adamw", wd=1, **settings).add_analysis()
        plan.add_run(f"{label}, muon", horizon, opt="muon", lr=0.01, **settings).add_analysis()
        plan.add_run(f"{label}, stable-muon", horizon, opt="stable-muon", lr=0.01, **settings)

    horizon = plan.select_horizon(30_000)
    modulus = VARIANTS["modulus"][plan.size]  # the only variant in which the freeze has failed
    for seed in SEEDS[1:]:
        for opt in ("muon", "stable-muon"):
            plan.add_run(f"modulus/{opt} {seed}", horizon, opt=opt, lr=0.01, seed=seed, **modulus)


def add_readout_sweeps(plan: Plan) -> None:
    horizon = plan.select_horizon(30_000)
    for lr in (1e-4, 2.5e-4, 5e-4):
        plan.add_run(f"readout/lr {lr}", horizon, opt="muon", lr=0.01, readout_lr=lr * plan.scale)
    for wd in (0, 0.1, 0.5):
        plan.add_run(f"readout/wd {wd}", horizon, opt="muon", lr=0.01, readout_wd=wd)

    horizon = plan.long_horizon
    settings: Settings = {"lr": 0.01}
    if plan.size == "paper":  # small runs grok relatively later
        settings["freeze_at"] = 8000
    plan.add_run("readout/frozen alone", horizon, opt="muon", freeze="readout", **settings)
    plan.add_run("readout/frozen with the embeddings", horizon, opt="stable-muon", **settings)


def add_rms_normalization(plan: Plan) -> None:
    for loss in ("stock", "accurate"):
        plan.add_run(f"rms/{loss}", plan.select_horizon(30_000), opt="muon", norm="rms", loss=loss)
    horizon = plan.select_horizon(20_000, published=50_000)
    for seed in SEEDS[1:]:
        label = f"rms-seeds/{seed}"
        plan.add_run(label, horizon, opt="muon", norm="rms", loss="accurate", seed=seed)


def add_high_rate_adamw(plan: Plan) -> None:
    horizon = plan.select_horizon(10_000)
    lr = 1e-2 * plan.scale
    for seed in SEEDS:
        plan.add_run(f"hot-adamw/{seed}", horizon, opt="adamw", lr=lr, wd=1, seed=seed)


def add_depths(plan: Plan) -> None:
    # All the stages are expensive, and any one stage also gives the direct readout.
    horizon = plan.select_horizon(10_000)
    for opt in OPTIMIZERS:
        run = plan.add_run(f"depth2/{opt}", horizon, opt=opt, depth=2, **plan.extra_data)
        run.add_analysis("--stages", *([] if opt == "muon" else ["final"]))

    horizon = plan.select_horizon(16_000 if plan.size == "small" else 150_000, DEPTH_4_HORIZON)
    rate = {"lr": 0.01} if plan.size == "small" else {}
    muon = plan.add_run("depth4/muon", horizon, opt="muon", depth=4, **plan.extra_data, **rate)
    muon.add_analysis("--stages")
    adamw = plan.add_run("depth4/adamw", horizon, opt="adamw", depth=4, **plan.extra_data)
    adamw.add_analysis("--stages", "final")

    muon.add_trajectory()
    for suffix, (fork_step, last_step) in FROZEN_FORKS[plan.size].items():
        if plan.full:
            last_step = fork_step + FROZEN_FORK_STEPS // plan.scale
        muon.add_fork(suffix, FROZEN_ARM, fork_step, last_step - fork_step)
        muon.add_trajectory(suffix, FROZEN_ARM)
        muon.add_comparison(f"{muon.name}{suffix}/{FROZEN_ARM}", last_step, f"pair{suffix}.json")


@functools.cache
def list_experiments(
    size: str, full: bool = False, device: str = "cpu"
) -> Mapping[str, Experiment]:
    """Return label -> experiment, most important first.

    A label is GROUP/DETAIL, with the paper's learning rates at either size. The horizons are those
    of the shipped results, or the paper's if `full`.
    """
    plan = Plan(size, full, device)
    add_seeds(plan)
    add_subtraction(plan)
    add_ablation(plan)
    add_close_ups(plan)
    add_beta2_sweep(plan)
    add_optimizer_sweeps(plan)
    add_variants(plan)
    add_readout_sweeps(plan)
    add_rms_normalization(plan)
    add_high_rate_adamw(plan)
    add_depths(plan)
    return plan.experiments


# ----------------------------------------------------------------------------------- selecting jobs


def list_jobs(experiments: Iterable[Experiment]) -> list[Job]:
    """Return the experiments' jobs, with a shared job once."""
    return list(dict.fromkeys(job for experiment in experiments for job in experiment.jobs))


def select_jobs(jobs: Sequence[Job], files: Iterable[str]) -> list[Job]:
    """Return the jobs that write `files` and their dependencies, each after its dependencies."""
    writers = {file: job for job in jobs for file in job.outputs}
    selected: dict[Job, None] = {}  # an ordered set

    def select_job(job: Job) -> None:
        for file in job.inputs:
            select_job(writers[file])
        selected[job] = None

    requested = set(files)
    for job in jobs:
        if requested.intersection(job.outputs):
            select_job(job)
    return list(selected)


def estimate_step_cost(config: train.Config) -> float:
    """Return the time of one step relative to the default run's, from a fit to measurements."""
    width = config.d_model / 128
    blocks = config.train_size / 3830 * (2.5 * config.depth - 1.75) + 0.25 * config.depth * width
    cost = 0.04 + blocks * width**2
    return 3 * cost if config.dtype == "float64" else cost


def estimate_core_hours(jobs: Iterable[Job], step_seconds: float = STEP_SECONDS) -> float:
    default_steps = sum(job.steps * estimate_step_cost(job.config) for job in jobs if job.config)
    return default_steps * step_seconds / 3600
