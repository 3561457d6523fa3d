"""A user's own optimizers, losses, tasks and metrics, and changes made to a state by hand."""

import collections
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import branch
import fourier
import grok_collapse
import train
from muon import Muon
from tests.helpers import (
    ROOT,
    TINY_FLAGS,
    are_weights_equal,
    assert_same_run,
    import_edited_train,
    read_files,
    read_json,
    skip_curves,
    start_tiny,
    train_to_end,
)


class StatefulOptimizer(torch.optim.Optimizer):
    """It keeps things everywhere that an optimizer can, and it draws random numbers."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "seen": 0, "cap": math.inf, "squash": lambda x: x})
        self._calls = 0

    @torch.no_grad()
    def step(self):
        self._calls += 1
        for group in self.param_groups:
            group["seen"] = np.int64(group["seen"] + 1)
            for w in group["params"]:
                total = self.state[w].setdefault("total", torch.zeros_like(w, dtype=torch.float64))
                recent = self.state[w].setdefault("recent", collections.deque(maxlen=3))
                recent.append(group["squash"](w.grad.clone()))
                total += sum(recent) / 3 + 1e-3 * torch.randn_like(w)
                w -= group["lr"] * total / (self._calls + group["seen"]) ** 0.5


@skip_curves
def test_entries_reach_flags_names_records_resuming_and_arms(run_command):
    train.OPERATIONS["My_Op"] = lambda a, b: a * a - b
    train.LOSSES["brier"] = lambda z, y: (z.softmax(-1) - F.one_hot(y, 7)).square().mean()
    train.OPTIMIZERS["odd"] = lambda model, config: [
        StatefulOptimizer(model.parameters(), config.lr)
    ]
    text = grok_collapse.flags.TrainParser(None, train.configure).format_help()
    assert all(name in text for name in ("|My_Op", "|brier", "|odd"))
    flags = f"{TINY_FLAGS} --op my-op --loss Brier --opt odd --lr 0.5 --steps"
    run_command(train, f"{flags} 13")
    (directory,) = Path("runs/paper").iterdir()
    assert directory.name.startswith("odd_p=7_op=My_Op_") and "_loss=brier_" in directory.name
    run_command(train, f"{flags} 20")
    run_command(train, f"{flags} 20 --out whole")
    assert_same_run("whole", directory)
    assert read_json("whole/run.json")["custom"] == {}

    arm_texts = "control lr=0.1 loss=stock opt=muon"
    run_command(
        branch, f"whole/step_000010.pt --steps 10 --out o --close-up control --arms {arm_texts}"
    )
    ends = [train.load(f"o/{arm}/step_000020.pt") for arm in arm_texts.split()]
    whole = train.load("whole/step_000020.pt")
    assert [are_weights_equal(end, whole) for end in ends] == [True, False, False, False]
    assert (ends[1].optimizers[0]._calls, ends[1].optimizers[0].param_groups[0]["lr"]) == (20, 0.1)
    assert torch.equal(whole.grid.answers, (whole.grid.a**2 - whole.grid.b) % 7)

    run_command(fourier, "whole", error="cannot analyse")
    run_command(train, f"{flags} 20 --beta2 0.9", error="--beta2 has no effect")
    run_command(branch, "whole/step_000010.pt --arms wd=1", error="--wd has no effect")
    del train.LOSSES["brier"]
    run_command(branch, "whole/step_000010.pt", error="train.LOSSES['brier']")


class Lookahead(torch.optim.SGD):
    """It keeps slow weights in a list, and first reads them at its fifth step."""

    @torch.no_grad()
    def step(self):
        weights = self.param_groups[0]["params"]
        self._t = getattr(self, "_t", 0) + 1
        self.slow = getattr(self, "slow", [weight.clone() for weight in weights])
        super().step()
        for weight, slow in zip(weights, self.slow, strict=True) if self._t % 5 == 0 else ():
            weight.copy_(slow.lerp_(weight, 0.5))


class IteratorOptimizer(torch.optim.SGD):
    """It counts its steps in an iterator, which no checkpoint holds."""

    def step(self):
        self.count = getattr(self, "count", iter(range(1, 99)))
        for _ in range(next(self.count)):
            super().step()


class WrapperOptimizer(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params := list(params), {})
        self.inner = torch.optim.AdamW(params)

    def step(self):
        self.inner.step()


class CosineOptimizer(torch.optim.SGD):
    """A cosine over `horizon()` steps, from the learning rate that it first saw."""

    def __init__(self, params, lr, horizon):
        super().__init__(params, lr)
        self.horizon = horizon
        self._t = 0

    def step(self):
        self._t += 1
        for group in self.param_groups:
            first = group.setdefault("initial_lr", group["lr"])
            group["lr"] = first * math.cos(self._t / self.horizon())
        super().step()


def make_scheduled_sgd(model, config):
    sgd = torch.optim.SGD(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(sgd, [20])
    sgd.register_step_post_hook(lambda *_: scheduler.step())
    return [sgd]


def make_muon_with_readout(model, config, **options):
    return [
        Muon(model.matrices() + model.weights("readout")),
        train.adamw(model, config, **options),
    ]


@pytest.mark.filterwarnings("ignore:.*lr_scheduler")
@pytest.mark.parametrize(
    "name, entry, message",
    [
        ("op", lambda a, b: a / 2, "an integer for each pair"),
        ("op", lambda a, b: torch.eye(3).long()[a, b], "fails at p = 7"),
        ("loss", lambda z, y: F.cross_entropy(z, y, reduction="none"), "the mean"),
        ("opt", lambda model, config: torch.optim.SGD(model.parameters()), "a list"),
        ("opt", make_scheduled_sgd, "cannot be saved"),
        ("opt", lambda model, config: [IteratorOptimizer(model.parameters())], "cannot be saved"),
        ("opt", lambda model, config: [WrapperOptimizer(model.parameters())], "cannot be saved"),
        ("opt", lambda model, config: [Muon(model.matrices())], "token.weight 0 optimizers"),
        ("opt", make_muon_with_readout, "readout.weight 2 optimizers"),
    ],
)
def test_a_bad_entry_gets_one_line(run_command, name, entry, message):
    {"op": train.OPERATIONS, "loss": train.LOSSES, "opt": train.OPTIMIZERS}[name]["bad"] = entry
    run_command(train, f"{TINY_FLAGS} --{name} bad", error=message)


@skip_curves
def test_an_optimizers_lists_and_counters_resume(tmp_path):
    train.OPTIMIZERS["lookahead"] = lambda model, c: [Lookahead(model.parameters(), c.lr)]
    train.run(start_tiny(opt="lookahead", steps=13), tmp_path)
    train.run(resumed := start_tiny(opt="lookahead", steps=20), tmp_path)
    assert are_weights_equal(resumed, train_to_end(start_tiny(opt="lookahead", steps=20)))


@skip_curves
def test_a_constant_that_an_entry_reads_is_part_of_its_code(run_command):
    def register_optimizer(decay):
        train.OPTIMIZERS["mine"] = lambda m, c: [
            torch.optim.AdamW(m.parameters(), weight_decay=decay)
        ]

    register_optimizer(0.1)
    train.run(start_tiny(opt="mine", steps=5), "runs/a")
    register_optimizer(0.2)
    with pytest.raises(ValueError, match="computes other weights"):
        train.run(start_tiny(opt="mine", steps=9), "runs/a")
    train.run(start_tiny(opt="mine", steps=5, seed=1), "runs/b")
    assert len({row["code"] for row in grok_collapse.compare("runs", "compared")}) == 2


@skip_curves
def test_an_edit_of_an_optimizers_options_reaches_resumes_and_forks(run_command):
    run_command(train, f"{TINY_FLAGS} --steps 10 --out o")
    edited_train = import_edited_train(
        Path.cwd(), "betas = config.beta1, config.beta2", "betas = 0.5, 0.9"
    )
    assert edited_train.load("o/step_000010.pt").optimizers[1].param_groups[0]["betas"] == (
        0.5,
        0.9,
    )
    assert "nothing is trained" in run_command(
        edited_train, f"{TINY_FLAGS} --steps 10 --out o --resume"
    )
    run_command(edited_train, f"{TINY_FLAGS} --steps 20 --out o --resume")
    assert not are_weights_equal(
        edited_train.load("o/step_000020.pt"), train_to_end(start_tiny(steps=20))
    )
    assert read_json("o/run.json")["custom"] == {"code_changed_at": [10]}


@skip_curves
def test_a_schedule_over_the_runs_length_does_not_extend(run_command):
    edited_train = import_edited_train(
        Path.cwd(), "            return 1.0", "            return 1 - step / (self.steps + 1)"
    )
    run_command(edited_train, f"{TINY_FLAGS} --steps 30 --out o")
    run_command(edited_train, f"{TINY_FLAGS} --steps 60 --out o", error="computes other weights")


@skip_curves
def test_a_table_of_forks_holds_arms_of_one_code(run_command, monkeypatch):
    run_command(train, f"{TINY_FLAGS} --steps 10 --out a")
    run_command(branch, "a/step_000010.pt --steps 1 --arms control --out o")
    monkeypatch.setattr(
        branch, "train", import_edited_train(Path.cwd(), "loss.backward()", "(-loss).backward()")
    )
    run_command(
        branch, "a/step_000010.pt --steps 1 --arms loss=accurate --out o", error="other code"
    )


def test_a_part_can_be_left_out_of_adamw():
    train.OPTIMIZERS["mine"] = lambda m, c: make_muon_with_readout(m, c, leave_out="readout")
    muon, adamw = train_to_end(start_tiny(opt="mine", steps=1)).optimizers
    assert (len(muon.state), len(adamw.state)) == (5, 2)


def test_an_optimizers_own_schedule_is_kept_by_a_fork_or_rejected():
    train.OPTIMIZERS["fixed"] = lambda m, c: [CosineOptimizer(m.parameters(), c.lr, lambda: 20)]
    train.OPTIMIZERS["moving"] = lambda m, c: [
        CosineOptimizer(m.parameters(), c.lr, lambda: c.steps)
    ]
    fixed, moving = (start_tiny(opt=opt, steps=20) for opt in ("fixed", "moving"))
    for _ in range(10):
        train.step(fixed), train.step(moving)
    with pytest.raises(ValueError, match="no schedule from config.steps"):
        branch.fork(moving, 50)
    for lr in (0, 1):  # its `initial_lr` would overrule them
        with pytest.raises(ValueError, match="--lr has no effect"):
            branch.fork(fixed, 10, lr=lr)
    assert are_weights_equal(train_to_end(branch.fork(fixed, 10)), train_to_end(fixed))


MANUAL_CHANGES = {
    "optimizers": lambda s: setattr(s, "optimizers", [torch.optim.NAdam(s.model.parameters())]),
    "requires_grad": lambda s: s.model.readout.requires_grad_(False),
    "gradient hook": lambda s: s.model.token.weight.register_hook(torch.zeros_like),
    "forward hook": lambda s: s.model.token.register_forward_hook(lambda _, __, out: 2 * out),
    "training answers": lambda s: s.train_set.answers.zero_(),
    "test answers": lambda s: s.test_set.answers.zero_(),
}


@pytest.mark.parametrize("change", MANUAL_CHANGES)
def test_what_the_settings_cannot_rebuild_trains_but_is_neither_saved_nor_forked(change, tmp_path):
    MANUAL_CHANGES[change](state := start_tiny(steps=5))
    for copy_state in (lambda: train.run(state, tmp_path), lambda: branch.fork(state, 1)):
        with pytest.raises(ValueError, match="cannot be saved or forked"):
            copy_state()
    assert state.step == 0 and not read_files(tmp_path)
    run, stock = (train.record(train_to_end(item)) for item in (state, start_tiny(steps=5)))
    assert run["log"]["test_loss"] != stock["log"]["test_loss"]
    if change == "optimizers":
        assert (run["config"]["opt"], run["optimizers"]) == ("custom", ["NAdam"])


def start_with_edited_options(steps):
    state = start_tiny(steps=steps)
    state.optimizers[1].param_groups[1]["eps"] = 0.1
    return state


@skip_curves
def test_edited_param_groups_are_kept_and_not_named_after_a_built_in(tmp_path):
    whole = train_to_end(start_with_edited_options(20))
    train.run(start_with_edited_options(13), tmp_path)
    assert (
        train.run(resumed := start_with_edited_options(20), tmp_path)["config"]["opt"] == "custom"
    )
    loaded = train.load(tmp_path / "step_000010.pt")
    assert are_weights_equal(resumed, whole) and are_weights_equal(
        train_to_end(branch.fork(loaded, 10)), whole
    )
    slower = branch.fork(loaded, 1, readout_lr=0).optimizers[1].param_groups[1]
    assert (slower["lr"], slower["eps"]) == (0, 0.1)
    with pytest.raises(ValueError, match="another run"):
        train.run(start_tiny(steps=30), tmp_path)
    assert train.record(whole)["custom"] == {"options": {"1.1.eps": 0.1}}
    loaded.optimizers[0].param_groups[0]["lr"] = 0.3  # in mid-run
    assert train.record(train_to_end(loaded))["custom"]["options"]["0.0.lr"] == 0.3


@skip_curves
def test_a_change_that_no_source_shows_is_found_by_the_fingerprint(tmp_path, monkeypatch):
    train.run(start_tiny(steps=5), tmp_path)
    monkeypatch.setattr("muon.newton_schulz", lambda matrix, _: matrix.sign())
    with pytest.raises(ValueError, match="computes other weights"):
        train.run(start_tiny(steps=9), tmp_path)
    assert train.run(start_tiny(steps=9), tmp_path, resume=True)["custom"] == {
        "code_changed_at": [5]
    }


def test_what_no_file_can_hold_is_rejected_before_any_step(tmp_path):
    state = start_tiny()
    state.optimizers[0].state["mine"] = Path()
    with pytest.raises(ValueError, match="only tensors and plain values"):
        train.run(state, tmp_path)
    assert state.step == 0


def test_an_entry_that_changes_its_model_does_so_once():
    def halve_readout(model, config):
        model.readout.weight.data /= 2
        return train.OPTIMIZERS["muon"](model, config)

    train.OPTIMIZERS["halving"] = halve_readout
    arm = branch.fork(start_tiny(opt="halving", lr=0.02), 1, lr=0.01)
    assert torch.equal(2 * arm.model.readout.weight, start_tiny().model.readout.weight)


def test_a_collapse_under_the_callers_own_loss_is_recorded():
    state = train_to_end(start_tiny(steps=30))
    state.history.grok_step = 0  # as if it had
    for _ in range(30):
        train.step(state, -F.cross_entropy(state.model(state.train_set), state.train_set.answers))
    run = train.record(state)
    assert run["summary"]["collapses"][0]["min_train_acc"] < 0.3
    assert (run["config"]["loss"], run["custom"]["loss"]) == ("custom", [30, 60])
    assert (
        run["log"]["step"] == list(range(0, 61, 5)) and run["log"]["logit_grad_error"][-1] is None
    )
    with pytest.raises(ValueError, match="cannot repeat"):
        branch.fork(state, 1)


def test_a_notebooks_backend_and_a_users_own_train_py_change_nothing(tmp_path):
    (tmp_path / "train.py").write_text("mine = True")
    code = "import train as own; from grok_collapse import branch, train; import train as again;"
    code += "assert again is own and own.mine and branch.train is train and train.HEADS == 4"
    env = os.environ | {"PYTHONPATH": str(ROOT), "MPLBACKEND": "not_installed"}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=env, check=True)


class ScaledOptimizer(torch.optim.SGD):
    """It reads an attribute of each parameter, and keeps its own under a name like PyTorch's."""

    @torch.no_grad()
    def step(self):
        self.state_count = getattr(self, "state_count", 0) + 1
        for weight in self.param_groups[0]["params"]:
            weight -= 0.01 * weight.lr_mul * (1 + (self.state_count > 15)) * weight.grad


@skip_curves
def test_attributes_of_parameters_and_optimizers_resume_and_fork(tmp_path):
    def make_optimizers(model, config):
        for index, weight in enumerate(model.parameters()):
            weight.lr_mul = 1 + index
        return [ScaledOptimizer(model.parameters())]

    train.OPTIMIZERS["scaled"] = make_optimizers
    expected = train_to_end(start_tiny(opt="scaled", steps=20))
    train.run(start_tiny(opt="scaled", steps=13), tmp_path)
    train.run(resumed := start_tiny(opt="scaled", steps=20), tmp_path)
    forked = train_to_end(branch.fork(train.load(tmp_path / "step_000010.pt"), 10))
    assert are_weights_equal(resumed, expected) and are_weights_equal(forked, expected)


@skip_curves
def test_a_metric_adds_a_column_and_changes_neither_the_weights_nor_the_identity(tmp_path):
    train.run(start_tiny(steps=10, batch_size=9), tmp_path)
    train.METRICS["readout_max"] = lambda state: state.model.readout.weight.max()
    train.METRICS["noise"] = lambda state: (torch.rand(1), state.model.training)
    run = train.run(state := start_tiny(steps=20, batch_size=9), tmp_path)
    assert run["log"]["readout_max"][:3] == [None] * 3 and run["custom"] == {}
    assert run["log"]["readout_max"][-1] == pytest.approx(state.model.readout.weight.max().item())
    assert not run["log"]["noise"][-1][1]
    train.METRICS.clear()
    assert are_weights_equal(state, train_to_end(start_tiny(steps=20, batch_size=9)))
    train.METRICS["test_acc"] = lambda state: 1
    with pytest.raises(ValueError, match="built-in column"):
        train.evaluate(state)


def train_by_hand(step_count, lr=None, penalty=0.0):
    state = start_tiny(steps=12)
    for _ in range(step_count):
        loss = F.cross_entropy(state.model(state.train_set), state.train_set.answers)
        train.step(state, loss + penalty * state.model.readout.weight.norm() if penalty else None)
    if lr:
        state.optimizers[0].param_groups[0]["lr"] = lr
    return state


@skip_curves
@pytest.mark.parametrize(
    "first, second",
    [((3, 0.001), (6, 0.001)), ((6, 0.001), (0, 0.001)), ((3, None, 0.1), (3, None, 1))],
)
def test_states_that_were_trained_differently_by_hand_share_no_directory(first, second, tmp_path):
    run = train.run(train_by_hand(*first), tmp_path)
    assert train.run(train_by_hand(*first), tmp_path)["log"] == run["log"]
    with pytest.raises(ValueError, match="holds another run"):
        train.run(train_by_hand(*second), tmp_path)


def test_an_edit_of_param_groups_between_two_steps_is_recorded():
    state = train_by_hand(2, lr=0.001)
    train.step(state)
    run = train.record(state)
    assert (run["config"]["opt"], run["custom"]) == ("custom", {"options": {"0.0.lr": 0.001}})
