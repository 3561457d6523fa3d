"""Synthetic results in which every claim holds, generated from the arguments of the plan's jobs."""

import functools
import re
from fnmatch import fnmatchcase

from paper import experiments, loading, plan
from paper.results import Results

NAMES = Results("paper", {}).names
LABELS = {name: label for label, name in reversed(NAMES.items())}

SCENARIOS = {  # the first matching pattern applies; other runs have the defaults of make_run
    "*stable-muon*": dict(unsolved_count=0),
    "readout/frozen with*": dict(unsolved_count=0),
    "subtraction/a*": dict(unsolved_count=0),
    "seeds/adamw 0": dict(grok_step=12_000, unsolved_count=0, ms_per_step=30),
    "adamw-sweep/0.0003*": dict(grok_step=None),
    "adamw-sweep/0.003, 1": dict(grok_step=9000, unsolved_count=1),
    "adamw-sweep/0.01, 1": dict(grok_step=9000, unsolved_count=2),
    "hot-adamw/*": dict(grok_step=None),
    "depth4/adamw": dict(grok_step=None),
    "*adamw*": dict(grok_step=9000, unsolved_count=0),
    "trajectory/*": dict(grok_step=37_000, unsolved_count=0),
    "no-ns/*": dict(unsolved_count=0, diverged_step=25_000),
    "close-up/*": dict(collapse_step=30_995),
}


def make_run(
    steps,
    first_step=0,
    grok_step=5400,
    unsolved_count=3,
    collapse_step=16_995,
    diverged_step=None,
    ms_per_step=50,
    memorized_step=200,
):
    """Return a run that is evaluated every 500 steps. The `unsolved_count` evaluations that follow
    its one collapse are below 95%."""
    grid = list(range(first_step, (diverged_step or steps) + 1, 500))
    unsolved = [step for step in grid if step > collapse_step][: unsolved_count if grok_step else 0]
    test_acc = [
        0.01 if not grok_step or step < grok_step else 0.2 if step in unsolved else 1.0
        for step in grid
    ]
    log = {
        "step": grid,
        "test_acc": test_acc,
        "train_acc": [0.25 if step in unsolved else 1.0 for step in grid],
        "test_loss": [1 - accuracy for accuracy in test_acc],
        "mean_residual_norm": [1000 if step <= 15_000 else 9000 for step in grid],
        "hidden_weight_norm": [11 if step <= 5000 else 6 for step in grid],
        "logit_grad_error": [0.2] * len(grid),
    }
    summary = dict(memorized_step=memorized_step, grok_step=grok_step, freeze_step=7400)
    summary |= dict(diverged_step=diverged_step, ms_per_step=ms_per_step, early_collapses=[])
    summary["collapses"] = [{"step": collapse_step}] if unsolved else []
    return dict(
        config={"steps": steps}, env={"cpu_capability": "AVX2"}, fork=None, summary=summary, log=log
    )


def make_listed_run(label, steps, **changes):
    scenario = next((v for pattern, v in SCENARIOS.items() if fnmatchcase(label, pattern)), {})
    timing = {"ms_per_step": 45} if "stable" in label else {}
    run = make_run(steps, **scenario | timing | changes)
    if label.startswith("close-up/") and steps > 45_000:
        run["summary"]["collapses"].append({"step": 44_995})
    return run


def make_entry(config, step, label="healthy", accuracy=1.0):
    """Return one analysed checkpoint."""
    is_muon = config.opt in ("muon", "stable-muon")
    task, other = ("addition", "subtraction")[:: 1 if config.op == "add" else -1]
    families = {task: dict(alone=1.0, removed=0.02, share=0.3)}
    families[other] = dict(alone=0.01, removed=1.0, share=0.05 if is_muon else 0.001)
    inside = dict.fromkeys(("relocate", "scramble_pairs", "scramble_channels"), [0.02])
    inside |= {f"random_subset_{n}": {"scores": [1.0 if is_muon else 0.02]} for n in (50, 75, 90)}
    crossed = dict(alone=0.01, leak_free=0.01)
    against = dict(this_state_other_readout=crossed, other_state_this_readout=crossed)
    against |= dict(readout_cosine=0.0, basis_error=0.1)
    against["swap"] = dict(W1_h0=0.3, W0_h1=0.9, mean_part=0.3, centred_part=0.9)
    against["losses_on_the_way"] = {"0": 2e-7, "0.001": 1e-7, "0.01": 1.0}
    against["patch_into_this"] = {"last": {"family": dict(donor_readout=1.0, own_readout=0.05)}}
    margins = {"task": {"positive": 1.0}, "remainder": {"mean": -6.0}}
    return {
        **dict(step=step, config=vars(config), label=label, accuracy=accuracy, test_acc=accuracy),
        **dict(alone=1.0, alone_held_out=1.0, leak_free=accuracy, refit=0.99, against=against),
        **dict.fromkeys(("effective_pairs", "family_participation_ratio"), 300 if is_muon else 4),
        "control": "unseen",
        "families": families,
        "inside": inside | {"pairs_needed_bound": 12 if is_muon else 3},
        "masking": {"alpha_needed": 2.5, "margins": margins},
        "stages": {"attn_write": {"scramble_pairs": 1.0}, "mlp_act": {"scramble_pairs": 0.0}},
        "direct_readout": [{"accuracy": 0.05}, {"accuracy": 1.0}],
    }


def make_trajectory(config, first_step, last_step, is_frozen):
    states = {3000: ("masked", 0.003), 7000: ("healthy", 1.0), 9000: ("failed", 0.01)}
    states |= {55_000: ("masked", 0.9), 60_000: ("failed", 0.01), 120_000: ("failed", 0.01)}
    states = {step: state for step, state in states.items() if first_step < step < last_step}
    states[last_step] = ("masked", 0.4)
    return [make_entry(config, step, *(() if is_frozen else states[step])) for step in states]


def make_close_up(fork_step, collapse_step):
    """Its rows are the window's start, the last sample, the collapse, and the next sample."""
    grid = [fork_step + 10, collapse_step - 5, collapse_step, collapse_step + 5]
    steps = dict(step=grid, train_loss=[1.9e-7, 1.5e-7, 50, 5], hidden_driven=[0.15] * 4)
    steps |= dict(hidden_decay=[0.148] * 4, hidden_net=[0.05] * 4, hidden_displacement=[16] * 4)
    steps |= dict(readout_driven=[1, 2, 2, 2], readout_decay=[1.5] * 4)
    for group in ("embed", "readout"):
        steps |= {f"{group}_net": [0.001, 0.005, 1, 1], f"{group}_displacement": [1] * 4}
    spectra = dict(step=grid, jaccard=[1] * 4, power_cosine=[0.99] * 4, leak_free=[1, 1, 0, 0])
    slopes = dict(hidden=-0.03, embed=1.5, readout=1.5)
    return {
        **dict(fork_step=fork_step, collapse_step=collapse_step, reference_step=grid[1]),
        **dict(window=grid[:2], control="unseen", steps=steps),
        "spectra": spectra | {"family_margin": [18, 18, -60, -40]},
        "elasticities": {group: {"slope": slope} for group, slope in slopes.items()},
        "sizes": dict(hidden=2, embed=1, readout=1),
    }


def get_flag(job, flag):
    return job.arguments[job.arguments.index(flag) + 1]


def get_checkpoint_step(path, default):
    match = re.search(r"/step_(\d+)\.pt$", path)
    return int(match[1]) if match else default


def simulate_analysis(job, files):
    source = job.arguments[1].removeprefix("runs/paper/")
    run = files.get(f"{source}/run.json", files[job.inputs[0]])
    last_step = run["config"]["steps"]
    if "--all" in job.arguments:
        is_frozen = "freeze" in source or job.config.opt == "stable-muon"
        return make_trajectory(job.config, run["log"]["step"][0], last_step, is_frozen)
    accuracy = 0.3 if "_collapse" in source else 1.0
    entries = [make_entry(job.config, get_checkpoint_step(source, last_step), accuracy=accuracy)]
    if job.outputs[0] == "muon_seed0/fourier.json":  # at its end, every random subset fails
        entries[0]["inside"] |= {f"random_subset_{n}": {"scores": [0.03]} for n in (50, 75, 90)}
        entries.insert(0, make_entry(job.config, 6000))
    return entries * (6 if "--stages" in job.arguments else 1)


def simulate_fork(job, files):
    if not job.inputs:  # one update of the shipped state
        return {job.outputs[0]: make_run(plan.DEMO_STEP + 1, plan.DEMO_STEP, unsolved_count=0)}
    collapse_step = files[job.inputs[0]]["summary"]["collapses"][job.collapse_number - 1]["step"]
    fork_step = get_checkpoint_step(job.arguments[1], collapse_step - 995)
    collapse_step = max(collapse_step, fork_step + 995)
    arm = get_flag(job, "--arms")
    collapsing_arms = ("control", "lr=0.003", "freeze=token", "freeze=position")
    unsolved_count = 3 if arm in (*collapsing_arms, "freeze=token,position") else 0
    last_step = fork_step + int(get_flag(job, "--steps"))
    run = make_run(last_step, fork_step, unsolved_count=unsolved_count, collapse_step=collapse_step)
    run["summary"]["freeze_step"] = fork_step
    outputs = {job.outputs[0]: run}
    if "--close-up" in job.arguments:
        close_up = make_close_up(fork_step, collapse_step)
        if arm != "control":
            steps = [fork_step + 700, fork_step + 2000]
            close_up["steps"] = dict(step=steps, hidden_displacement=[23.52, 45.87])
        outputs[job.outputs[-1]] = close_up
    return outputs


def simulate_job(job, files):
    """Return path -> content of what `job` would write, given the `files` of earlier jobs."""
    if job.arguments[0] == "train.py":
        return {job.outputs[0]: make_listed_run(LABELS[job.name], int(get_flag(job, "--steps")))}
    if job.arguments[0] == "fourier.py":
        return {job.outputs[0]: {"checkpoints": simulate_analysis(job, files)}}
    return simulate_fork(job, files)


@functools.cache
def simulate_plan(full):
    """Return job -> its files, for every job at paper size except the trials."""
    files = {}
    files_by_job = {}
    for job in experiments.select_jobs("paper", full=full):
        if job.config:
            files_by_job[job] = simulate_job(job, files)
            files |= files_by_job[job]
    return files_by_job


@functools.cache
def simulate_command(command):
    """Return the files that a `python -m paper.experiments paper ... --only ...` would write."""
    full = "--full" in command
    jobs = experiments.select_jobs("paper", command.partition("--only")[2].split(), full)
    return {**simulate_plan(full)[job] for job in jobs}


def make_short_run(steps, grok_step=5400, unsolved_step=None):
    """Return a run that is evaluated every 100 steps, and collapses just before `unsolved_step`."""
    grid = list(range(0, steps + 1, 100))
    test_acc = [
        0.1 if step < grok_step else 0.8 if step == unsolved_step else 0.99 for step in grid
    ]
    collapses = [{"step": unsolved_step - 1}] if unsolved_step else []
    return {
        "fork": None,
        "summary": {"grok_step": grok_step, "diverged_step": None, "collapses": collapses},
        "log": {"step": grid, "test_acc": test_acc, "train_acc": [1] * len(grid)},
    }


@functools.cache
def load_shipped_results():
    return loading.load_results(loading.SHIPPED_DIRECTORY)
