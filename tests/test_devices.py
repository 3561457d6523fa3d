"""Devices other than the CPU. The tests marked `requires_gpu` are skipped without one."""

import dataclasses

import pytest
import torch

import branch
import fourier
import train
from grok_collapse import (
    runtime,
)
from tests.helpers import TINY, TINY_FLAGS, read_json, start_tiny, train_to_end

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@requires_gpu
@pytest.mark.parametrize(
    "changes",
    [{}, {"opt": "adamw", "depth": 2}, {"opt": "stable-muon", "freeze_at": 5, "batch_size": 9}],
)
def test_a_gpu_takes_the_steps_that_the_cpu_does(changes):
    changes |= dict(dtype="float64", steps=20)
    cpu, gpu = (train_to_end(start_tiny(device=device, **changes)) for device in ("cpu", "cuda"))
    assert all(weight.is_cuda for weight in gpu.model.parameters())
    for name in ("train_loss", "test_loss", "test_acc", "readout_weight_norm"):
        actual, expected = ([row[name] for row in item.history.log] for item in (gpu, cpu))
        assert actual == pytest.approx(expected, rel=1e-6)


@requires_gpu
def test_a_gpu_run_resumes_and_is_forked_and_analysed(run_command):
    flags = f"{TINY_FLAGS} --readout-wd 0.9 --out o"  # which moves no weight by 1e-5 in a step
    for at, device in ((10, "cuda"), (20, "cpu"), (30, "cuda")):
        assert f"at step {at - 10}" in run_command(train, f"{flags} --steps {at} --device {device}")
    assert read_json("o/run.json")["env"]["device"] == torch.cuda.get_device_name()
    run_command(branch, "o/step_000030.pt --steps 5 --arms control --out forks")
    assert read_json("forks/control/run.json")["log"]["step"][-1] == 35
    run_command(fourier, "o")
    assert read_json("o/fourier.json")["checkpoints"][-1]["step"] == 30


@pytest.mark.parametrize("depth", [1, 4])
@pytest.mark.parametrize(
    "settings",
    [{"opt": opt} for opt in train.OPTIMIZERS]
    + [{"loss": loss} for loss in list(train.LOSSES)[1:]]
    + [{"clip": 1, "warmup": 9, "label_smoothing": 0.1}, {"batch_size": 9}],
    ids=str,
)
def test_a_step_makes_one_transfer_to_the_host(depth, settings, monkeypatch):
    """The meta device has no values, so any read other than the patched one raises."""
    config = train.configure(**TINY, depth=depth, **settings)
    state = train.build_state(dataclasses.replace(config, device="meta"))
    state.step = 1  # no evaluation is due until step 5
    state.can_reuse_logits = not config.batch_size
    state.history.freeze_step = 0 if config.freeze else None
    transfers = []
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: transfers.append(x.shape) or [1.0, 29])
    for _ in range(3):
        train.step(state)
    assert transfers == [(2,)] * 3 and (state.step, state.train_acc) == (4, 1)
    assert state.optimizers[0].state[state.model.blocks[0].qkv.weight]
    with pytest.raises(RuntimeError, match="meta"):
        train.evaluate(state)


def test_seeding_touches_only_the_runs_device_and_restores_it(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda: "previous")
    for name in ("manual_seed", "manual_seed_all", "set_rng_state"):
        monkeypatch.setattr(torch.cuda, name, lambda value, name=name: calls.append((name, value)))
    train_to_end(start_tiny(steps=2))
    assert not calls
    with runtime.seed_rng(7, "cuda"):
        assert calls == [("manual_seed", 7)]
    assert calls[1:] == [("set_rng_state", "previous")]


@requires_gpu
def test_a_state_on_a_gpu_is_forked_onto_the_cpu():
    arm = train_to_end(branch.fork(train_to_end(start_tiny(device="cuda", steps=5)), 5))
    assert (arm.step, arm.model.readout.weight.device.type) == (10, "cpu")


@requires_gpu
def test_a_gpu_run_leaves_the_callers_random_state_alone():
    before = torch.cuda.get_rng_state()
    train_to_end(start_tiny(device="cuda", steps=5))
    assert torch.equal(before, torch.cuda.get_rng_state())
