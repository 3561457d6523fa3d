"""Fork one training state in memory, change one setting in each copy, and see which collapse.

    python branch.py                          the demo: a paper-size state just before a collapse
    python branch.py runs/small/muon_seed0 --steps 500 --arms control freeze=readout loss=accurate

An arm is `control`, or settings of train.py joined by +, such as freeze=token,position+lr=0.003.
Given a run's directory, it forks at the last checkpoint safely before the first collapse. Given
several runs, it gives each the same arms, and compares them.
"""

if __name__ == "__main__":  # OpenMP reads its settings when PyTorch is imported
    from grok_collapse.cli import configure_process

    configure_process()

import argparse
import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import vector_to_parameters

import fourier
import train
from grok_collapse import (
    arms,
    cli,
    fork_directory,
    metrics,
    run_directory,
    runtime,
    schemas,
    serialization,
    storage,
    sweep,
    verification,
)
from grok_collapse.cli import UsageError
from grok_collapse.config import (
    FREEZE_SETTINGS,
    GROUP_RATES,
    INTERVAL_SETTINGS,
    override_config,
    to_flag,
)
from grok_collapse.metrics import GROUPS

DEMO = Path(storage.__file__).with_name("demo.pt")
DEMO_ARMS = ["control", "freeze=readout", "loss=accurate"]
DEMO_STEPS = 400

# ----------------------------------------------------------------------------------------- forking


def fork(parent: train.State, steps: int, **changes: Any) -> train.State:
    """Return an independent copy of `parent` on the CPU, set to run `steps` more under `changes`.

    It keeps the step number and the memorized, grok and freeze steps. Its log and its collapses
    start empty. A new `freeze` replaces the parent's, from the fork unless `freeze_at` says when.
    """
    config = make_fork_config(parent, steps, changes)
    train.verify_restorable(parent, replace(parent.config, steps=config.steps))
    verification.verify_optimizer_settings(
        config,
        apply_optimizer_defaults(config.opt, parent.config),
        lambda trial_config: train.advance_trial(build_fork(parent, trial_config, changes), 1),
    )
    if "freeze" in changes:
        verification.verify_freeze(config, train.run_trial)
    return build_fork(parent, config, changes)


def apply_optimizer_defaults(opt: str, config: train.Config) -> train.Config:
    """Switch `config` to the optimizer `opt`, with its own defaults, as at step 0."""
    old_defaults = asdict(train.configure(config.opt, config.preset))
    new_defaults = asdict(train.configure(opt, config.preset))
    names = {name for name in new_defaults if new_defaults[name] != old_defaults[name]}
    if train.OPTIMIZERS[opt] is not train.OPTIMIZERS[config.opt]:  # Stable Muon's is Muon's
        names |= {"lr", "wd"}
        if "adamw" in (opt, config.opt):
            names |= set(GROUP_RATES)
    return replace(config, **{name: new_defaults[name] for name in names})


def make_fork_config(parent: train.State, steps: int, changes: Mapping[str, Any]) -> train.Config:
    if fixed := changes.keys() - {*arms.get_arm_settings(parent.config), *INTERVAL_SETTINGS}:
        raise UsageError(f"{to_flag(min(fixed))} cannot change mid-run")
    if parent.metadata.has_custom_loss(parent.step) and "loss" not in changes:
        raise UsageError(
            "the parent's latest update used a loss that a fork cannot repeat:"
            " put it in train.LOSSES, and give the fork loss=NAME"
        )
    opt = train.configure(changes.get("opt", parent.config.opt)).opt
    config = apply_optimizer_defaults(opt, parent.config)
    if changes.keys() & FREEZE_SETTINGS:
        if "freeze" not in changes and parent.history.freeze_step is not None:
            raise UsageError(f"the parent already froze at step {parent.history.freeze_step}")
        is_timed = changes.keys() & {"freeze_at", "freeze_delay"}
        config = replace(config, freeze_at=None if is_timed else parent.step)
    config = override_config(config, steps=parent.step + steps, device="cpu", **changes)

    before_fork = f"before the fork at step {parent.step}"
    if changes.get("freeze_at") is not None and changes["freeze_at"] < parent.step:
        raise UsageError(f"freeze-at={changes['freeze_at']} is {before_fork}")
    if changes.get("warmup") and config.warmup <= parent.step and not config.decay_steps:
        raise UsageError(f"warmup={config.warmup} counts from step 0, so it ends {before_fork}")
    if changes.keys() - INTERVAL_SETTINGS and not config.get_lr_multiplier(parent.step):
        raise UsageError(f"its learning rates are all 0 from step {config.decay_steps}")
    return config


def get_origin(parent: train.State) -> schemas.Fork:
    return {
        "step": parent.step,
        "weights_sha256": serialization.hash_tensors(parent.model.state_dict().values()),
        "parent": train.run_name(parent.config),
        "parent_fork": parent.metadata.fork,
    }


def build_fork(
    parent: train.State, config: train.Config, changes: Mapping[str, Any]
) -> train.State:
    """Build a state from `config`, and restore the parent except for what `config` changes."""
    state = train.build_state(config)
    checkpoint = parent.state_dict()

    # A buffer that is computed from a changed setting keeps its new value.
    baseline = train.build_state(replace(parent.config, device="cpu")).model.state_dict()
    for name, buffer in state.model.named_buffers():
        if not buffer.equal(baseline.get(name, buffer)):
            checkpoint["model"][name] = buffer.clone()
            (checkpoint["buffers_before_forward"] or {}).pop(name, None)

    history = checkpoint["history"]
    layouts = [serialization.get_layout(s.model, s.optimizers) for s in (parent, state)]
    if layouts[0] != layouts[1]:  # a new optimizer starts with its own options
        copy_moments(parent, state)
        checkpoint["optimizers"] = [serialization.serialize_moments(o) for o in state.optimizers]
        checkpoint["optimizer_options"] = [None] * len(state.optimizers)
        history["hyperparameters"] = {}
        history["custom"].pop("options", None)
    if changes.keys() & FREEZE_SETTINGS or config.freeze != parent.config.freeze:
        history["freeze_step"] = None
    if "loss" in changes:
        history["custom"].pop("loss", None)
    history.update({"log": [], "collapses": [], "early_collapses": [], "fork": get_origin(parent)})
    history.update({"ms_per_step": [], "peak_grad_norm": 0.0})
    history.update({"first_losses": [], "fingerprint": None, "env": runtime.get_environment()})
    state.load_state_dict(checkpoint)
    update_amsgrad_moments(state)
    return state


def copy_moments(parent: train.State, state: train.State) -> None:
    """A weight keeps its moments if its new optimizer is of the same class as its old one."""
    parent_weights: dict[Tensor, Tensor]
    parent_weights = dict(zip(state.model.parameters(), parent.model.parameters(), strict=True))
    for new in state.optimizers:
        for old in parent.optimizers:
            if isinstance(new, type(old)) or isinstance(old, type(new)):
                for weight in serialization.get_parameters(new):
                    if moments := old.state.get(parent_weights[weight]):
                        new.state[weight] = moments


def update_amsgrad_moments(state: train.State) -> None:
    """If an arm switches amsgrad on, its maximum starts from the current second moment."""
    for optimizer in state.optimizers:
        for group in optimizer.param_groups:
            for moments in filter(None, map(optimizer.state.get, group["params"])):
                if group.get("amsgrad"):
                    moments.setdefault("max_exp_avg_sq", moments["exp_avg_sq"].clone())
                else:
                    moments.pop("max_exp_avg_sq", None)


def load_demo() -> train.State:
    """Return the shipped state: the paper's run at step 16,220, some 300 before it collapses."""
    return train.load(DEMO)


# ------------------------------------------------------------------------------ step-by-step replay

type GroupWeights = dict[str, Tensor]  # each group's weights as one float64 vector
type Row = dict[str, float | None]


def get_group_weights(state: train.State) -> GroupWeights:
    return {group: metrics.flatten_weights(state.model, group).double() for group in GROUPS}


def decompose_update(state: train.State, previous: GroupWeights, initial: GroupWeights) -> Row:
    """Return the norms of each group's latest update. As vectors, net = driven + decay."""
    decay_fractions: dict[Tensor, float] = {}  # of each weight, in one step
    for optimizer in state.optimizers:
        for param_group in optimizer.param_groups:
            lr = param_group.get("lr", 0) * state.latest_lr_multiplier
            for weight in param_group["params"]:
                if weight.grad is not None:
                    decay_fractions[weight] = lr * param_group.get("weight_decay", 0)
    row: Row = {}
    norms = state.get_update_norms()
    for group, current in get_group_weights(state).items():
        fractions = [
            torch.full_like(weight, decay_fractions.get(weight, 0), dtype=torch.float64)
            for weight in state.model.weights(*GROUPS[group])
        ]
        net = previous[group] - current
        decay = metrics.flatten_tensors(fractions) * previous[group]
        row[f"{group}_grad_norm"] = norms[f"{group}_grad_norm"]
        row[f"{group}_driven"] = (net - decay).norm().item()
        row[f"{group}_decay"] = decay.norm().item()
        row[f"{group}_net"] = net.norm().item()
        row[f"{group}_displacement"] = current.dist(initial[group]).item()
    row["non_hidden_grad_norm"] = math.hypot(norms["embed_grad_norm"], norms["readout_grad_norm"])
    return row


def compute_group_update_losses(state: train.State, previous: GroupWeights) -> Row:
    """Return the training loss if only one group had taken its latest update, for each group."""
    model = serialization.copy_model(state.model)
    current = get_group_weights(state)
    row: Row = {}
    for updated_group in GROUPS:
        for group, parts in GROUPS.items():
            values = current[group] if group == updated_group else previous[group]
            vector_to_parameters(
                values.to(getattr(torch, state.config.dtype)), model.weights(*parts)
            )
        logits = model.predict(state.train_set).double()
        loss = train.compute_accurate_loss(logits, state.train_set.answers)
        row[f"{updated_group}_alone_loss"] = loss.item()
    return row


def compute_embedding_sharpness(state: train.State, rounds: int = 8) -> float | None:
    parts = [part for part in GROUPS["embed"] if train.is_sharpness_defined(state, part)]
    return metrics.compute_embedding_sharpness(
        state.model, parts, state.optimizers, state.train_set, state.latest_lr_multiplier, rounds
    )


def replay_steps(
    state: train.State, collapse_step: int | None, first_step: int = 0
) -> Iterator[Row]:
    """Train `state` on, and yield a row of measurements at each step from `first_step`. The row of
    the state's own step has no columns about the update. A replay on the CPU is exact, so the
    costly columns are computed only near `collapse_step`, which an earlier run has found."""
    initial = get_group_weights(state)
    previous = None
    for _ in train.loop(state):
        if state.step >= first_step:
            row: Row = {"step": state.step, "train_acc": state.train_acc}
            row["train_loss"] = state.train_loss
            outputs = metrics.compute_outputs(state.model, state.train_set)
            row |= train.compute_warning_signs(state, outputs)
            if previous:
                row |= decompose_update(state, previous, initial)
                if collapse_step and collapse_step - state.step in (*range(10), 10, 20, 30):
                    row |= compute_group_update_losses(state, previous)
                    row["embed_sharpness"] = compute_embedding_sharpness(state)
            yield row
        previous = get_group_weights(state)


# ---------------------------------------------------------------------------------------- close-up


def fit_elasticity(grad_norms: np.ndarray, step_norms: np.ndarray) -> schemas.Elasticity | None:
    """Fit log step norm to log gradient norm. The slope is 0 if the step ignores the gradient's
    size, and 1 if it is proportional to it."""
    values = np.concatenate([grad_norms, step_norms])
    if len(set(grad_norms)) < 3 or not all(0 < value < math.inf for value in values):
        return None  # a frozen group, or too short a window
    x = np.log(grad_norms)
    y = np.log(step_norms)
    slope, intercept = np.polyfit(x, y, 1)
    r2 = 1 - np.var(y - slope * x - intercept) / np.var(y) if np.ptp(y) else 1
    return {"slope": float(slope), "r2": float(r2)}


def select_quiet_window(rows: list[Row]) -> list[Row]:
    """Select from ten steps after the fork to the last step before the loss has grown tenfold."""
    losses = np.array([row["train_loss"] for row in rows[9:]], dtype=float)
    is_quiet = np.logical_and.accumulate(losses <= 10 * losses[:1])
    return rows[9 : 9 + is_quiet.sum()]


def fit_elasticities(window: list[Row]) -> dict[str, schemas.Elasticity | None]:
    """As in the paper, both of AdamW's groups are fitted to their joint gradient norm."""
    elasticities = {}
    for group in GROUPS:
        column = "hidden_grad_norm" if group == "hidden" else "non_hidden_grad_norm"
        grad_norms = np.array([row[column] for row in window], dtype=float)
        step_norms = np.array([row[f"{group}_driven"] for row in window], dtype=float)
        elasticities[group] = fit_elasticity(grad_norms, step_norms)
    return elasticities


def compute_spectral_row(
    this: fourier.Interface, reference: fourier.Interface
) -> dict[str, object]:
    """The paper's Figure 1: held-out scores beside the standard progress measures."""
    family = fourier.TASK_FAMILY[this.op]
    logits = this.logits(fourier.keep(this.final, family))
    in_family = fourier.get_family_masks(len(logits))[family]  # (p, p)
    return {
        **this.scores(this.final),
        "family_margin": fourier.compute_margins(logits, this.op)[this.held_out].mean().item(),
        "family_share": fourier.shares(this.final)[in_family].sum().item(),
        **fourier.compute_similarity(this, reference),
        "new_state_old_readout": reference.score(this.final, True),
        "old_state_new_readout": this.score(reference.final, True),
    }


def run_close_up(state: train.State, collapse_step: int | None, directory: Path) -> schemas.CloseUp:
    """Replay a new fork until 300 steps after `collapse_step`, and save the states around it."""
    fork_step = state.step
    rows = []
    interfaces = {}  # by step
    sampled_steps = []  # every tenth step near the collapse, and the collapse itself
    reference_step = None  # the last of those with a healthy model
    lowest_accuracy = 1.0
    for row in replay_steps(state, collapse_step):
        if state.step > fork_step:
            rows.append(row)
        steps_left = math.inf if collapse_step is None else collapse_step - state.step

        if steps_left == 1:
            storage.write_checkpoint(directory / "before_fall.pt", state.state_dict())
        if steps_left == 0:
            storage.write_checkpoint(directory / "after_fall.pt", state.state_dict())
        if steps_left <= 0 and state.train_acc < lowest_accuracy:
            lowest_accuracy = state.train_acc
            storage.write_checkpoint(directory / "lowest.pt", state.state_dict())

        is_sampled = steps_left == 0 or (steps_left <= 50 and state.step % 10 == 0)
        if is_sampled or steps_left == 1:
            with suppress(UsageError):  # not every task and modulus has Fourier families
                interfaces[state.step] = fourier.interface(state)
        if is_sampled and state.step in interfaces:
            sampled_steps.append(state.step)
            if steps_left > 0 and state.train_acc >= train.RECOVERED_ACCURACY:
                reference_step = state.step
        if steps_left <= -fork_directory.CLOSE_UP_STEPS_AFTER:
            break

    spectra = []
    if reference_step is not None:
        reference = interfaces[reference_step]
        spectra = [
            {"step": s} | compute_spectral_row(interfaces[s], reference) for s in sampled_steps
        ]
    swap = None
    if collapse_step and {collapse_step, collapse_step - 1} <= interfaces.keys():
        swap = fourier.compute_swap_table(interfaces[collapse_step], interfaces[collapse_step - 1])
    window = select_quiet_window(rows)
    return {
        "fork_step": fork_step,
        "collapse_step": collapse_step,
        "elasticities": fit_elasticities(window),
        "window": [fork_step + 10, fork_step + 9 + len(window)] if window else None,
        "sizes": {group: len(weights) for group, weights in get_group_weights(state).items()},
        "reference_step": reference_step,
        "control": schemas.UNSEEN_CONTROL,
        "swap": swap,
        "steps": schemas.to_columns(rows),
        "spectra": schemas.to_columns(spectra),
    }


# ------------------------------------------------------------------------------------ command line


class Arm(NamedTuple):
    text: str  # as it was typed
    name: str  # of its directory
    state: train.State
    has_close_up: bool


def make_parser() -> cli.Parser:
    parser = cli.Parser(__doc__)
    add = parser.add_argument
    add("sources", nargs="*", type=cli.parse_path, metavar="CHECKPOINT_OR_RUN", help="(the demo)")

    add = parser.add_argument_group("arms").add_argument
    arm_list: dict[str, Any] = {"action": cli.ExtendAction, "metavar": "ARM"}
    add("--arms", nargs="+", default=DEMO_ARMS, help=f"({' '.join(DEMO_ARMS)})", **arm_list)
    add("--close-up", nargs="*", help="then replay these arms, or all, step by step", **arm_list)
    add(
        "--collapse", type=cli.parse_count, metavar="N", help="fork before a run's Nth collapse (1)"
    )
    add("--steps", type=cli.parse_non_negative_int, metavar="N", help="per arm (2000; demo 400)")
    add("--eval-every", type=cli.parse_int, metavar="N", help="(the parent's; demo 20)")
    add("--checkpoint-every", type=cli.parse_int, metavar="N", help="(the parent's)")

    add = parser.add_argument_group("execution").add_argument
    add("--out", type=cli.parse_path, metavar="DIR", help="(runs/PRESET/NAME_forkSTEP; runs/demo)")
    add("--resume", action="store_true", help="continue the arms even though the code has changed")
    add("--threads", type=cli.parse_count, metavar="N", help="per run (1 if small, else all)")
    add("--jobs", type=cli.parse_count, metavar="N", help="runs at a time (one per core)")
    return parser


def load_parent(source: Path, collapse_number: int | None) -> train.State:
    if source.is_dir():
        source = fork_directory.find_fork_checkpoint(source, collapse_number or 1)
    elif collapse_number:
        raise UsageError(f"--collapse needs a run's directory, and {source} is not one")
    parent = train.load(source)
    if parent.history.diverged_step is not None:
        raise UsageError(f"{source} has diverged: fork an earlier checkpoint")
    return parent


def get_default_directory(parent: train.State) -> Path:
    return Path("runs", parent.config.preset, f"{train.run_name(parent.config)}_fork{parent.step}")


def plan_arms(parent: train.State, args: argparse.Namespace) -> list[Arm]:
    """Make every arm's fork, so that an invalid one is rejected before any is trained."""
    intervals = {
        name: vars(args)[name] for name in INTERVAL_SETTINGS if vars(args)[name] is not None
    }
    forks = {}
    for text in arms.join_arm_words(args.arms):
        try:
            name = arms.get_directory_name(text, parent.config)
            if name in forks:
                raise UsageError("it is given twice")
            changes = arms.parse_arm(text, parent.config)
            forks[name] = text, fork(parent, args.steps, **intervals, **changes)
        except UsageError as error:
            raise UsageError(f"arm {text!r}: {error}") from None
    close_ups = arms.select_close_ups(args.close_up, parent.config, list(forks))
    return [Arm(text, name, state, name in close_ups) for name, (text, state) in forks.items()]


def run_arms(parent: train.State, args: argparse.Namespace, output_directory: Path) -> None:
    planned_arms = plan_arms(parent, args)
    with storage.lock_directory(output_directory):
        table = fork_directory.read_table(output_directory, get_origin(parent))
        for arm in planned_arms:
            train.verify_and_identify_run(arm.state)
            directory = output_directory / arm.name
            current = arm.state.state_dict()
            progress = run_directory.find_progress(
                directory, arm.state.config, current, train.run_trial, args.resume
            )
            fork_directory.validate_arm(directory, progress, current, arm.has_close_up, args.resume)

        for arm in planned_arms:
            directory = output_directory / arm.name
            if unfrozen := sorted(set(parent.frozen_parts) - set(arm.state.config.freeze)):
                print(f"note: {arm.text} unfreezes the parent's {', '.join(unfrozen)}")
            replay_state = copy.deepcopy(arm.state)
            fork_directory.remove_stale_close_up(directory, arm.state.config.steps)
            run = train.run(arm.state, directory, args.resume)
            row = fork_directory.add_row(table, arm.text, run, directory)
            if arm.has_close_up and not (directory / "close_up.json").exists():
                print(f"{directory}: replaying for the close-up")
                close_up = run_close_up(replay_state, row["first_collapse"], directory)
                storage.write_json(directory / "close_up.json", close_up)
            if arm.has_close_up:
                fork_directory.report_close_up(
                    directory, run["config"]["beta1"], parent.history.log
                )
        fork_directory.report_table(table, output_directory)


def run_arms_of_each(args: argparse.Namespace) -> None:
    """Give several runs the same arms, with a worker process for each run."""
    options = {name: vars(args)[name] for name in ("steps", "collapse", *INTERVAL_SETTINGS)}
    options |= {"threads": args.threads or 1, "resume": args.resume or None}
    flags = ["--arms", *args.arms, *sweep.format_flags(options)]
    if args.close_up is not None:
        flags += ["--close-up", *args.close_up]
    commands = {}
    for source in dict.fromkeys(args.sources):
        parent = load_parent(source, args.collapse)
        plan_arms(parent, args)
        directory = get_default_directory(parent)
        if args.out:
            directory = args.out / directory.name
        if directory in commands:
            raise UsageError(f"{source} and an earlier run would both be forked into {directory}")
        commands[directory] = [*sweep.get_program(), str(source), *flags, f"--out={directory}"]
    print(f"{len(commands)} runs to fork")
    sweep.run_and_compare(commands, args)


def main() -> None:
    args = make_parser().parse_args()
    runtime.flush_subnormals()
    runtime.set_thread_count(args.threads)
    if not args.sources:
        args.sources = [DEMO]
        args.out = args.out or Path("runs", "demo")
        args.steps = DEMO_STEPS if args.steps is None else args.steps
        args.eval_every = 20 if args.eval_every is None else args.eval_every
    if args.steps is None:
        args.steps = 2000
    if len(args.sources) > 1:
        run_arms_of_each(args)
    else:
        parent = load_parent(args.sources[0], args.collapse)
        runtime.set_thread_count(args.threads, parent.config)
        run_arms(parent, args, args.out or get_default_directory(parent))


if __name__ == "__main__":
    cli.run_main(main)
