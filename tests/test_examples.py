"""The scripts in examples/."""

import importlib
import math
import re
import sys
from pathlib import Path

import pytest
import torch

import train
from examples import one_file
from tests.helpers import read_json, skip_curves, start_tiny


def import_example(name):
    """Run the module again, since each test starts with only the built-in registry entries."""
    return importlib.reload(importlib.import_module(f"examples.{name}"))


@pytest.mark.parametrize(
    "preset, loss", [("small", "stock"), ("small", "accurate"), ("paper", "stock")]
)
def test_one_file_has_the_settings_and_first_losses_of_train_py(preset, loss):
    config = one_file.SMALL if preset == "small" else one_file.Config()
    expected_config = train.configure(preset=preset)
    assert config._asdict() == {name: getattr(expected_config, name) for name in config._fields}

    log = one_file.train(config._replace(steps=3), False, accurate=loss == "accurate", seed=0)
    state = train.build_state(train.configure(preset=preset, steps=3, loss=loss))
    expected_losses = [state.train_loss for _ in train.loop(state)]
    assert [row[1] for row in log] == pytest.approx(expected_losses, 1e-4)


def test_one_file_accurate_loss_resolves_a_saturated_softmax():
    loss = one_file.accurate_loss(torch.tensor([[20.0, 0, 0]]), torch.tensor([0]))
    assert loss.item() == pytest.approx(2 * math.exp(-20), rel=1e-5, abs=0)


@pytest.mark.parametrize("accurate", [False, True])
def test_one_file_reads_from_the_device_once_per_step(accurate, monkeypatch):
    reads = []

    def record_read(tensor):
        reads.append(tensor)
        return [0.5] * len(tensor)

    monkeypatch.setattr(torch.Tensor, "tolist", record_read)  # any other read of "meta" raises
    one_file.train(one_file.SMALL._replace(steps=2), False, accurate, seed=0, device="meta")
    assert [tensor.device.type for tensor in reads] == ["meta"] * 3


def test_one_file_runs_in_a_notebook_cell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    monkeypatch.setattr(sys, "argv", ["ipykernel_launcher.py", "-f", "kernel.json"])
    code = Path(one_file.__file__).read_text().replace("steps=6000", "steps=2")
    exec(code, {"__name__": "__main__"})
    assert Path("one_file.png").exists()
    assert sys.float_info.min / 2 > 0  # it leaves the kernel's subnormal numbers enabled


def test_lion_example_follows_the_published_update():
    import_example("lion")
    state = start_tiny(opt="lion", lr=0.01, wd=2)
    weight = state.model.blocks[0].mlp_out.weight
    expected = weight.detach().clone()
    momentum = 0
    for _ in range(3):
        train.step(state)
        expected = 0.98 * expected - 0.01 * (0.9 * momentum + 0.1 * weight.grad).sign()
        momentum = 0.99 * momentum + 0.01 * weight.grad
    assert torch.allclose(weight, expected, atol=1e-6)


def test_s5_example_is_a_non_commutative_group(run_command):
    import_example("s5")
    table = start_tiny(op="s5", p=120).grid.answers.view(120, 120)
    assert torch.equal(table[0], torch.arange(120))  # the identity
    assert torch.equal(table[table], table[:, table])  # associativity
    assert (table == table.T).sum() == 120 * 7  # the order times the number of conjugacy classes
    run_command(train, "--op s5", error="needs --p 120, not 113")


@skip_curves
def test_mitigation_example_forks_the_shipped_state_with_an_exact_gradient(tmp_path):
    import_example("own_cure").main(steps=0, output_directory=tmp_path)
    stock_log = read_json(tmp_path / "stock/run.json")["log"]
    float64_log = read_json(tmp_path / "float64/run.json")["log"]
    assert stock_log["step"] == [16_220]
    assert stock_log["logit_grad_error"][0] > 0.05
    assert float64_log["logit_grad_error"][0] < 1e-6


def test_diagnostics_example_starts_at_the_loss_of_a_uniform_prediction(capsys):
    import_example("mlp_diagnostics").main(steps=2)
    assert "step 0: loss 2.3e+00, gradient error 0%" in capsys.readouterr().out  # ln 10 = 2.3


def test_fourier_example_finds_no_circuit_in_a_memorizing_mlp(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    import_example("mlp_fourier").main(steps=60)
    scores = re.search(r"family alone (\d+)%, leak-free (\d+)%", capsys.readouterr().out)
    assert int(scores[2]) < 20 < int(scores[1])
    assert Path("runs/mlp_fourier.png").exists()
