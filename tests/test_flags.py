"""The command line of train.py."""

import dataclasses
import os
import re

import pytest
import torch

import grok_collapse
import train
from grok_collapse import (
    cli,
    runtime,
)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--opt sgd", "--opt must be one of"),
        ("--p 1", "--p must be between"),
        ("--p 7.5", "not an integer"),
        ("--steps 20,000", "without a comma"),
        ("--steps inf", "not an integer"),
        ("--lr nan", "--lr must be between"),
        ("--beta2 1", "--beta2 must be between"),
        ("--train-frac 1", "empty"),
        ("--train-frac 30", "between 0 and 1"),
        ("--d-model 30", "multiple"),
        ("--p 500 --depth 8", "too large"),
        ("--preset small --p 2 --d-model 1024 --depth 16 --opt adamw", "too large"),
        ("--p 511 --train-frac 0.9 --d-model 4", "too large"),
        ("--op div --p 12", "prime"),
        ("--loss stablemax --label-smoothing 0.1", "needs softmax cross-entropy"),
        ("--amsgrad perhaps", "must be one of"),
        ("--threads 0", "between 1 and"),
        ("--freeze head", "--freeze takes"),
        ("--freeze-at 5", "has no effect"),
        ("--freeze-delay 5", "has no effect"),
        ("--opt stable-muon --freeze-at 5 --freeze-delay 5", "has no effect"),
        ("--opt adamw --readout-lr 0.1", "has no effect"),
        ("--opt adamw --momentum 0.5 --p 7", "has no effect"),
        ("--opt muon-no-ns --ns-steps 3", "has no effect"),
        ("--p 7 --freeze hidden --freeze-at 0 --lr 0.1", "has no effect"),
        ("--warmup 10 --decay-steps 10", "must exceed --warmup 10"),
        ("--batch-size 4000", "exceeds the 3830"),
        ("--benchmark --out o", "has no effect"),
        ("--benchmark --steps 0", "has no effect"),
        ("--device mps --dtype float64", "no float64"),
        ("--out=", "the path is empty"),
        ("--wd 0.1 -1", "--wd must be between"),
        ("--wd 0,1 0,2", "without a comma"),
        ("--learning-rate 1", "unrecognized"),
        *[
            (f"--device {d}", "not available")
            for d in ("cuda", "mps")
            if not getattr(torch, d).is_available()
        ],
    ],
)
def test_bad_flags_get_one_line(run_command, flags, message):
    run_command(train, flags, error=message)


def test_the_benchmark_prints_both_times_and_their_ratio(run_command):
    line = run_command(train, "--benchmark --p 7 --d-model 8").splitlines()[-1]
    textbook, fast, ratio = map(float, re.findall(r"\d+\.\d+", line))
    assert ratio == pytest.approx(textbook / fast, rel=0.15)


@pytest.mark.parametrize(
    "requested, variable, preset, expected",
    [
        (None, None, "small", 1),
        (2, None, "small", 2),
        (None, "3", "small", 3),
        (None, None, "paper", 2),
    ],
)
def test_a_users_thread_count_wins(requested, variable, preset, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": variable} if variable else {})
    monkeypatch.setattr(runtime, "DEFAULT_THREAD_COUNT", 64)
    monkeypatch.setattr(cli, "get_core_count", lambda: 2)
    torch.set_num_threads(3)
    runtime.set_thread_count(requested, train.configure(preset=preset))
    assert torch.get_num_threads() == expected


def test_help_groups_every_setting_and_shows_its_defaults():
    text = " ".join(grok_collapse.flags.TrainParser(None, train.configure).format_help().split())
    for config_field in dataclasses.fields(train.Config):
        assert f"--{config_field.name.replace('_', '-')} " in text
    assert "task: --p N the modulus (113 / 41)" in text and "other settings" not in text
