"""Our own studies: the trials, their measurements, and the rules that score them."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import branch
import train
from grok_collapse import diagnostics, outcomes, storage
from grok_collapse.cli import UsageError
from paper import loading
from paper.results import Results
from paper.studies import __main__ as studies_command
from paper.studies import collapse_timing, measurement, mitigations, stability_edge, tables, trials
from paper.studies.collapse_timing import Alarm, AlarmResult
from tests.helpers import ROOT, are_weights_equal, read_json, start_tiny, train_to_end
from tests.synthetic_study import make_short_run


def make_timing_run(steps, collapse_step=None):
    """Its time constant is 1,000 steps, and its gradient error grows by 1% in each."""
    run = make_short_run(steps, unsolved_step=collapse_step and collapse_step + 1)
    run["log"]["logit_grad_error"] = [step / 100_000 for step in run["log"]["step"]]
    return run | {"config": {"beta2": 0.999}}


def test_fitted_range_includes_its_bounds():
    runs = [make_timing_run(30_000, step) for step in (14_999, 15_000, 23_000, 23_001)]
    assert list(map(collapse_timing.is_collapse_in_range, runs)) == [False, True, True, False]
    runs = [make_timing_run(steps) for steps in (22_900, 23_000)]
    assert list(map(collapse_timing.can_test_range, runs)) == [False, True]
    assert not collapse_timing.is_collapse_in_range(runs[1])


@pytest.mark.parametrize(
    "steps, collapse_step, threshold, expected",
    [
        (30_000, 16_050, 0.1, Alarm(AlarmResult.WARNED, 10_000, 6050)),
        (30_000, 16_000, 0.16, Alarm(AlarmResult.MISSED)),  # the collapse's own row is too late
        (30_000, 20_001, 0.1, Alarm(AlarmResult.FALSE_ALARM, 10_000)),
        (30_000, None, 0.1, Alarm(AlarmResult.FALSE_ALARM, 10_000)),
        (20_000, None, 0.1, Alarm(AlarmResult.UNDECIDED, 10_000)),
        (30_000, None, 0.5, Alarm(AlarmResult.QUIET)),
        (30_000, 9000, 0.01, Alarm(AlarmResult.WARNED, 5400, 3600)),  # not before grokking
    ],
)
def test_alarm_results(steps, collapse_step, threshold, expected):
    run = make_timing_run(steps, collapse_step)
    assert collapse_timing.evaluate_error_alarm(run, threshold) == expected


def test_alarm_threshold_uses_errors_before_the_collapses():
    results = Results("small", {})
    for label, step in zip(results.find_labels("clock/*"), (20_050, 12_050, None), strict=False):
        results.files[f"{results.names[label]}/run.json"] = make_timing_run(30_000, step)
    assert collapse_timing.compute_error_threshold(results) == 0.06  # half of step 12,000's


def test_running_maxima_span_grokking_to_the_first_collapse():
    run = make_short_run(900, grok_step=200, unsolved_step=701)
    run["log"]["x"] = [9, 9, 1, None, 3, 2, 4, 8, 9, 9]
    assert collapse_timing.compute_running_maxima(run, "x") == [[200, 1], [400, 3], [600, 4]]


@pytest.mark.parametrize("size", ["small", "paper"])
def test_every_trial_is_in_one_job_and_has_valid_settings(size):
    mitigations.register_optimizers()
    prefixes = [job.arguments[-1] for job in trials.list_trial_jobs(size).values()]
    for name, trial in trials.list_trials(size).items():
        assert sum(name.startswith(prefix) for prefix in prefixes) == 1
        assert train.configure(**trial.settings | trial.changes).preset == size


def test_trial_with_other_code_or_settings_is_rejected_and_a_finished_one_is_kept(run_command):
    name = "cures/rms-seed0/orthogonal-grokked"
    file = trials.list_trials("small")[name].file
    shipped = read_json(ROOT / "results/small" / file)
    path = Path("runs/small", file)
    storage.make_directory(path.parent)
    storage.write_json(path, shipped)
    assert list(loading.read_files(Path("runs"), "small")) == [file]
    assert "to run it again" in run_command(studies_command, f"small {name}")
    run_command(studies_command, "small unknown", error="no trial has the prefix 'unknown'")
    for change, error in (
        ({"custom": {"edited": {"observe": "0"}}}, "customization 'edited'"),
        ({"edited": {"observe": "0"}}, "customization 'edited'"),  # as format 2 stored it
        ({"custom": {"model": [1.0]}}, "customization 'model'"),
        ({"config": shipped["config"] | {"lr": 9}}, "--lr is 9"),
    ):
        storage.write_json(path, shipped | change)
        with pytest.raises(UsageError, match=error):
            loading.read_files(Path("runs"), "small")


def test_level_is_the_median_over_its_window():
    rows = [{"step": step, "readout_sharpness": step} for step in range(70, 101)]
    assert measurement.compute_level(rows, collapse_step=100) == 80
    assert measurement.compute_level(rows[1:], collapse_step=100) is None


def test_edge_predictions_can_fail():
    def make_records(beta1, *levels):
        return [{"config": {"beta1": beta1}, "levels": [level, 1e9]} for level in levels]

    def fit_slope(*levels):
        groups = map(make_records, (0, 0.5, 0.9), levels, strict=True)
        return stability_edge.fit_slope(groups)

    assert [diagnostics.adam_edge(beta1) for beta1 in (0, 0.5, 0.9)] == pytest.approx([2, 6, 38])
    groups = [make_records(0.5, *levels) for levels in ([0.1, 2, 3], [1.9], [18.1])]
    assert list(map(stability_edge.is_ratio_in_range, groups)) == [True, False, False]
    assert fit_slope(1, 3, 19) == pytest.approx(1)
    assert fit_slope(5, 5, 5) == pytest.approx(0, abs=1e-9)
    assert fit_slope(1, 3, None) is None


def test_trial_attributes_its_first_collapse_to_the_group_that_caused_it(monkeypatch):
    def negate_readout(optimizer, *_):  # in the 60th update
        readout = optimizer.param_groups[1]["params"][0]
        if optimizer.state[readout]["step"] == 60:
            readout.data *= -1

    def start_trial(trial):
        parent = start_tiny(steps=30, p=3, d_model=32, lr=0.01, embed_lr=0, readout_lr=0.01)
        train_to_end(parent).history.grok_step = 0
        state = branch.fork(parent, 32)
        state.test_set = state.train_set  # so that it has generalized
        state.optimizers[1].register_step_post_hook(negate_readout)
        return state

    monkeypatch.setattr(measurement, "start_trial", start_trial)
    record = measurement.run_trial(trials.Trial({}))
    assert outcomes.get_first_collapse_step(record) == 60
    assert tables.find_responsible_group(record) == "readout"
    assert record["approach"]["step"] == list(range(30, 61))
    window = record["approach"]["readout_sharpness"][:21]
    assert record["levels"] == [pytest.approx(np.median(window), rel=1e-3)]


def make_record(collapse_steps=(), unsolved_count=0, diverged_step=None, grok_step=2000):
    summary = {"grok_step": grok_step, "diverged_step": diverged_step, "below_95": unsolved_count}
    summary |= {"min_test_acc": 0.5, "collapses": [{"step": step} for step in collapse_steps]}
    levels = [1.0] * len(collapse_steps)
    return {"summary": summary, "levels": levels, "final_test_acc": 1, "last_step": 7500}


def test_mitigations_are_ranked_and_shown_by_both_measures():
    records = dict.fromkeys(trials.MITIGATIONS, make_record([3000], unsolved_count=1))
    records["eps"] = make_record(unsolved_count=9)
    records["amsgrad"] = make_record(unsolved_count=2)
    records["freeze"] = make_record(diverged_step=3000)
    listed = trials.list_trials("small")
    files = {listed[f"cures/rms-seed3/{name}-grokked"].file: records[name] for name in records}
    assert tables.rank_mitigations(Results("small", files))[:3] == ["amsgrad", "eps", "freeze"]

    format_cell = tables.format_confirmation_cell
    assert format_cell([]) == "not run"
    assert format_cell([make_record(grok_step=None)]) == "no grokking"
    assert format_cell([records["amsgrad"]]).split("<br>") == [
        *("no collapse", "evaluations below 95%: 2", "lowest: 50.0%")
    ]
    assert format_cell([make_record([3000, 4100], 7, diverged_step=4200)]).split("<br>") == [
        *("**collapses** at 3,000; 4,100", "**diverges** at 4,200"),
        *("evaluations below 95%: 7", "lowest: 50.0%"),
    ]


def test_median_grok_step_counts_the_seeds_that_did_not_grok():
    records = [make_record(grok_step=step) for step in (1000, 2000, 3000, None, None)]
    assert "median grok step: 3,000 " in tables.format_mitigation_cell(records, from_start=True)


def test_orthogonal_gradient_keeps_its_norm():
    weight = nn.Parameter(torch.tensor([2.0, 0.0]))
    weight.grad = torch.tensor([3.0, 4.0])
    mitigations.orthogonalize_gradients(torch.optim.SGD([weight]))
    assert weight.grad.tolist() == pytest.approx([0, 5]) and weight.tolist() == [2, 0]


def test_sharpness_limit_reduces_only_the_readouts_rate_and_only_near_the_edge(monkeypatch):
    mitigations.register_optimizers()
    limited = train_to_end(start_tiny(steps=10, opt="rate-cut"))
    assert are_weights_equal(limited, train_to_end(start_tiny(steps=10)))
    monkeypatch.setattr(stability_edge, "LIMIT_FRACTION", 1e-4)
    limited = train_to_end(start_tiny(steps=10, opt="rate-cut"))
    assert train.evaluate(limited)["readout_sharpness"] == pytest.approx(38e-4, rel=0.3)
    assert limited.optimizers[1].param_groups[0]["lr"] == 1e-3
