"""A reader's edits of train.py are what trains, resumes, forks and is analysed."""

import copy
import math
import re
import textwrap
from pathlib import Path

import pytest
import torch

import branch
import fourier
import grok_collapse
import train
from grok_collapse import (
    identity,
)
from tests.helpers import (
    ROOT,
    TINY,
    TINY_FLAGS,
    are_weights_equal,
    assert_same_run,
    import_edited_train,
    read_json,
    skip_curves,
    start_tiny,
    train_to_end,
)

EDITS = {
    "activation": ("F.relu(", "F.gelu("),
    "layer norm": ("return nn.Identity()", "return nn.LayerNorm(config.d_model)"),
    "bias": ("Linear(d, p, bias=False)", "Linear(d, p)"),
    "scale": (" / math.sqrt(q.shape[-1])", ""),
    "heads": ("HEADS = 4", "HEADS = 2"),
    "layer": ("self.norm = make_norm(config)", "self.norm = nn.Linear(d, d)"),
    "capped": ("return self.readout(final)", "return 3 * (self.readout(final) / 3).tanh()"),
    "dropout": ("self.mlp_out(neurons)", "self.mlp_out(F.dropout(neurons, 0.5, self.training))"),
    "buffers": ("self.norm = make_norm(config)", "self.norm = nn.BatchNorm1d(d)"),
}


@skip_curves
@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_model_is_what_trains_resumes_forks_and_is_analysed(
    edit, run_command, monkeypatch
):
    edited_train = import_edited_train(Path.cwd(), *EDITS[edit])
    flags = f"{TINY_FLAGS} --steps"
    run_command(train, f"{flags} 10 --out stock")
    run_command(edited_train, f"{flags} 20 --out stock", error="other code")
    assert "note" not in run_command(edited_train, f"{flags} 13 --out o")
    run_command(train, f"{flags} 20 --out o", error="other code")
    if edit != "dropout":  # in eval mode, that is the same model
        run_command(fourier, "o", error="other code")
        with pytest.raises(ValueError, match="other code"):
            edited_train.load("stock/step_000010.pt")
    run_command(edited_train, f"{flags} 20 --out o")
    run_command(edited_train, f"{flags} 20 --out whole")
    assert_same_run("o", "whole", edited_train)
    assert (
        read_json("o/run.json")["log"]["test_loss"][2]
        != read_json("stock/run.json")["log"]["test_loss"][2]
    )

    state = edited_train.load("o/step_000020.pt")
    monkeypatch.setattr(branch, "train", edited_train)
    for arm in edited_train.loop(branch.fork(edited_train.load("o/step_000010.pt"), 10)):
        assert arm.train_acc == edited_train.evaluate(arm)["train_acc"]  # the rules read eval mode
    assert are_weights_equal(arm, state) and all(
        map(torch.equal, state.model.buffers(), arm.model.buffers(), strict=True)
    )

    captured = {}
    interface = fourier.interface(state)
    logits = state.model.eval()(state.grid.tokens, captured.setdefault)
    assert torch.allclose(state.model(state.grid), logits, atol=1e-5)
    assert torch.allclose(interface.logits(interface.final).flatten(0, 1), logits, atol=1e-5)
    logged = read_json("o/run.json")["log"]["mean_residual_norm"][-1]
    assert logged == pytest.approx(captured["final"].mean(0).norm().item(), 1e-5)
    accuracy = train.compute_accuracy(logits, state.grid.answers)
    assert fourier.score_direct_readout(state)[-1]["accuracy"] == accuracy
    assert fourier.masking(interface)["alpha_accuracy"][20] == accuracy  # at alpha = 1


DOUBLE = "return self.readout(final)", "return self.readout(final).double()"


@skip_curves
@pytest.mark.parametrize(
    "edit",
    [
        DOUBLE,  # it changes only the rounding, which is the experiment
        ("weight.grad = None", "weight.grad.zero_()"),  # it acts only later
        ("lambda a, b: a + b", "lambda a, b: a + 2 * b"),
    ],
)
def test_changed_code_is_another_experiment_unless_resume_is_given(run_command, edit):
    flags = f"{TINY_FLAGS} --out runs/o --steps"
    run_command(import_edited_train(Path.cwd(), *edit), f"{flags} 10")
    run_command(train, f"{flags} 20", error="give --resume")
    run_command(train, f"{TINY_FLAGS} --steps 10 --seed 1 --out runs/stock")
    rows = grok_collapse.compare("runs", "compared")
    assert (
        rows[0]["code"] != rows[1]["code"]
        and len(Path("compared/groups.csv").read_text().splitlines()) == 3
    )
    assert "resuming at step 10" in run_command(train, f"{flags} 20 --resume")
    assert "resuming at step 20" in run_command(train, f"{flags} 25")
    run = read_json("runs/o/run.json")
    assert len(run["code"]["train.py"]) == 2 and run["custom"] == {"code_changed_at": [10]}
    assert len(list(Path("runs/o/source").glob("train_*"))) == 2


@skip_curves
def test_comments_are_no_change_and_the_source_is_that_which_was_imported(run_command):
    run_command(train, f"{TINY_FLAGS} --steps 10 --out o")
    edited_train = import_edited_train(
        Path.cwd(), "# (rows, positions, 4d)", "# a note to myself\n"
    )
    Path("edited.py").write_text("saved after the import")
    assert "resuming" in run_command(edited_train, f"{TINY_FLAGS} --steps 20 --out o")
    assert identity.hash_source('x = "#1"') != identity.hash_source('x = "#2"')


def test_a_print_or_a_stored_activation_runs_and_changes_no_weight(tmp_path, capsys):
    look = "    return value\n", "    print(stage)\n    return value\n"
    keep = (
        "        return heads.flatten(1)",
        "        self.seen = mixed = heads\n        return mixed.flatten(1)",
    )
    edited_train = import_edited_train(tmp_path, *look, *keep)
    *_, state = edited_train.loop(edited_train.start(edited_train.configure(**TINY, steps=3)))
    assert (
        are_weights_equal(state, train_to_end(start_tiny(steps=3)))
        and "mlp_act" in capsys.readouterr().out
    )
    assert copy.deepcopy(state).model.blocks[0].seen.shape == (29, 4, 2)


def test_a_line_replaced_in_a_running_program_takes_effect(monkeypatch):
    state = train_to_end(start_tiny(steps=1))
    forward = train.Model.forward
    monkeypatch.setattr(
        train.Model, "forward", lambda *arguments: 0 * forward(*arguments)
    )  # as autoreload
    train.step(state)
    assert state.train_loss == pytest.approx(math.log(7))


def test_the_width_is_checked_against_a_readers_number_of_heads(run_command):
    edited_train = import_edited_train(Path.cwd(), "HEADS = 4", "HEADS = 3")
    run_command(edited_train, f"{TINY_FLAGS} --steps 1", error="a multiple of the 3 heads, not 8")
    run_command(edited_train, "--steps 1", error="a multiple of the 3 heads, not 128")
    assert "starting" in run_command(edited_train, "--p 7 --d-model 6 --steps 1")


def test_a_setting_that_a_reader_adds_is_a_flag(run_command):
    edited_train = import_edited_train(
        Path.cwd(), "    depth: int =", "    warm_up: int = 3\n    depth: int ="
    )
    run_command(edited_train, f"{TINY_FLAGS} --steps 0 --warm-up 4")
    (directory,) = Path("runs/paper").iterdir()
    assert (
        "warm-up=4" in directory.name
        and read_json(directory / "run.json")["config"]["warm_up"] == 4
    )
    run_command(fourier, "", directory, error="a setting 'warm_up'")


@pytest.mark.parametrize(
    "keep", ["self.gain = config.gain", "self.register_buffer('gain', torch.tensor(config.gain))"]
)
def test_a_setting_of_the_model_applies_as_an_arm(keep, tmp_path, monkeypatch):
    line = "    depth: int =", '    gain: float = setting(1.0, "", arm=True)\n    depth: int ='
    kept = "        self.token = ", f"        {keep}\n        self.token = "
    edited_train = import_edited_train(
        tmp_path, *line, *kept, DOUBLE[0], "return self.gain * self.readout(final)"
    )
    monkeypatch.setattr(branch, "train", edited_train)
    arm = next(
        edited_train.loop(
            branch.fork(edited_train.start(edited_train.configure(**TINY)), 1, gain=0)
        )
    )
    assert arm.train_loss == pytest.approx(math.log(7))


def test_a_minibatch_written_into_the_training_pass_trains(tmp_path):
    edited_train = import_edited_train(
        tmp_path, "batch = state.train_set", "batch = state.train_set[torch.randint(29, (20,))]"
    )
    *_, state = edited_train.loop(
        edited_train.start(edited_train.configure(**TINY | {"d_model": 32, "steps": 80}))
    )
    assert state.train_acc == state.history.log[-1]["train_acc"] > 0.9


@skip_curves
def test_a_column_of_lists_opens_again(run_command):
    edited_train = import_edited_train(
        Path.cwd(),
        '        "step": state.step,\n',
        '        "step": state.step,\n        "mine": torch.tensor([1, state.step]),\n',
    )
    for steps in (10, 20):
        run_command(edited_train, f"{TINY_FLAGS} --steps {steps} --out o")
    assert read_json("o/run.json")["log"]["mine"][-1] == [1, 20]
    assert grok_collapse.compare("o", "o")[0]["horizon"] == 20


def test_a_freeze_of_a_readout_that_nothing_uses_is_rejected(tmp_path):
    edited_train = import_edited_train(
        tmp_path, DOUBLE[0], "return F.linear(final, self.token.weight[:-1])"
    )
    with pytest.raises(ValueError, match="--freeze has no effect"):
        edited_train.start(edited_train.configure(**TINY, freeze="readout"))


BATCH_NORM = """class BatchNorm(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.flatten(0, -2)).view_as(x)


def make_norm("""
EMBEDDINGS = "self.token(tokens) + self.position(positions)"
TEXTBOOK_EDITS = {
    "dropout": (EMBEDDINGS, f"F.dropout({EMBEDDINGS}, 0.1, self.training)"),
    "rare dropout": (EMBEDDINGS, f"F.dropout({EMBEDDINGS}, 1e-6, self.training)"),
    "batch norm": ("def make_norm(", BATCH_NORM, "nn.Identity()", "BatchNorm(config.d_model)"),
    "pooling": ("x[:, -1]", "x.mean(1)"),
    "skip connection": ("x[:, -1]", "x[:, -1] + self.token(tokens).mean(1)"),
    "positions": (
        "self.attn_norm(x)",
        "self.attn_norm(x) + torch.arange(x.shape[1])[:, None] / 99",
    ),
    "zero-initialized gate": (
        "        self.token = ",
        "        self.gate = nn.Parameter(torch.zeros(1))\n        self.token = ",
        "x[:, -1]",
        "x[:, -1] + self.gate * x[:, 0]",
    ),
}


@pytest.mark.parametrize("edit", TEXTBOOK_EDITS)
def test_an_edit_that_needs_every_example_trains_the_textbook_model(edit, tmp_path):
    script = import_edited_train(tmp_path, *TEXTBOOK_EDITS[edit])
    default, textbook = (
        train_to_end(script.start(script.configure(**TINY, depth=2, steps=6, **flag)), script)
        for flag in ({}, {"forward": "textbook"})
    )
    assert are_weights_equal(default, textbook)
    assert script.record(default)["forward"] == "textbook"


@pytest.mark.parametrize("edit", ["activation", "layer norm", "bias", "heads", "capped"])
def test_an_edit_that_treats_each_row_alone_keeps_the_fast_pass(edit, tmp_path):
    script = import_edited_train(tmp_path, *EDITS[edit])
    assert script.record(script.start(script.configure(**TINY, depth=2)))["forward"] == "fast"


@skip_curves
def test_spectral_norm_resumes_and_forks_exactly(run_command, monkeypatch):
    layer = "Linear(d, 4 * d, bias=False)"
    script = import_edited_train(
        Path.cwd(), layer, f"nn.utils.parametrizations.spectral_norm({layer})"
    )
    for flags in ("13 --out o", "20 --out o", "20 --out whole"):
        run_command(script, f"{TINY_FLAGS} --steps {flags}")
    assert_same_run("o", "whole", script)
    monkeypatch.setattr(branch, "train", script)
    arm = train_to_end(branch.fork(script.load("o/step_000010.pt"), 10), script)
    assert are_weights_equal(arm, script.load("whole/step_000020.pt"))


def test_the_documented_tied_readout_freezes_and_has_no_learning_rate_of_its_own(tmp_path):
    page = (ROOT / "docs/editing.md").read_text()
    tie, _, slicing = re.search(r"```python\n(.*?)```", page, re.S)[1].partition("\n\n")
    line = "        self.blocks.extend("
    edits = [line, textwrap.indent(tie, " " * 8) + "\n" + line]
    script = import_edited_train(tmp_path, *edits)
    with pytest.raises(ValueError, match=r"logits must be \(N, p\) = \(2, 7\), not \(2, 8\)"):
        script.start(script.configure(**TINY))

    script = import_edited_train(tmp_path, *edits, DOUBLE[0], slicing.splitlines()[-1])
    state = script.start(script.configure(**TINY, freeze="readout", freeze_at=0))
    before = state.model.token.weight.detach().clone()
    script.step(state)
    assert torch.equal(before, state.model.readout.weight)
    assert fourier.interface(state).readout.shape == (7, 8)
    with pytest.raises(ValueError, match="--readout-lr has no effect"):
        script.start(script.configure(**TINY, readout_lr=0.1))
