"""The verdict rules, on synthetic scores at both sides of each gate."""

import math

import numpy as np
import pytest
from pytest import approx

from anchoring import gates, tables, training
from anchoring.grammar import OPS

ALL_PASSED = dict.fromkeys(["H1", "H2", "H3", "H4", "H5"], "pass") | {"decision": "adopted"}


@pytest.fixture(autouse=True)
def three_seeds_resolve_retention(monkeypatch):
    monkeypatch.setattr(gates, "RETENTION_SEED_COUNT", 3)


def build_passing_run(tied):
    return {
        "m_line": 0.4,
        "grading_r2": 0.9,
        "contrast": 0.8,
        "lead": 0.9,
        "latch": 0.1,
        "alpha_bar": 0.2,
        "peak_margin": 0.7,
        "retention": 0.9,
        "eem": dict.fromkeys(OPS, 0.5),
        "kept": dict.fromkeys(OPS, 0.1),
        "deficit": {"mix": 0.04 if tied else 0},
        "embedding_component": {"=": 0.2 if tied else 0, "mix": 0.1},
    }


def build_study(overrides):
    """Three seeds of each condition that pass every gate, with `overrides` applied. Each maps
    "condition/key" or "condition/key/subkey" to one value, or to a value for each seed."""
    study = {
        condition: [build_passing_run(tied=condition == "handover-tied") for _ in range(3)]
        for condition in training.CONDITIONS
    }
    for path, values in overrides.items():
        condition, *parent_keys, key = path.split("/")
        for run, value in zip(study[condition], np.broadcast_to(values, 3), strict=True):
            parent = run[parent_keys[0]] if parent_keys else run
            parent[key] = value
    return study


def judge_study(study):
    hypotheses = gates.judge_hypotheses(study)
    verdicts = {name: gates.combine_verdicts(name, hypotheses[name]) for name in hypotheses}
    return verdicts | {"decision": gates.judge_adoption(study)}


@pytest.mark.parametrize(
    "path, passing_value, failing_value, hypothesis, verdict, decision",
    [
        ("handover/eem/darken", 0.481, 0.479, "H1", "partial", "not adopted"),
        ("handover/eem/hue-hsv", 0.6, 0.449, "H1", "miss", "not adopted"),
        ("handover/eem/mix", 0.49, [0.46, 0.47, 0.48], "H1", "unresolved", "not adopted"),
        ("handover/m_line", 0.337, 0.335, "H2", "partial", "not adopted"),
        ("handover/m_line", 0.337, 0.251, "H2", "miss", "not adopted"),
        ("handover/grading_r2", 0.705, 0.703, "H2", "miss", "not adopted"),
        ("handover/contrast", 0.201, 0.199, "H2", "partial", "not adopted"),
        ("handover/contrast", 0.201, 0.099, "H2", "miss", "not adopted"),
        ("handover/m_line", 0.337, math.nan, "H2", "unresolved", "not adopted"),
        ("handover/lead", 0.401, 0.399, "H2", "miss", "adopted"),
        ("handover/latch", 0.499, [0, 0, 0.501], "H2", "miss", "adopted"),
        ("handover/retention", 0.801, [1, 1, 0.799], "H2", "miss", "adopted"),
        ("handover/kept/value-hsv", 0.199, 0.201, "H3", "miss", "not adopted"),
        ("handover/embedding_component/=", [0, 0, 0.01], 0.01, "H4", "partial", "adopted"),
        ("handover-tied/embedding_component/=", 0.001, [0, 0, 0.1], "H4", "partial", "adopted"),
        # For the last two, the band is 0.0343.
        ("handover-tied/deficit/mix", 0.035, 0.034, "H4", "partial", "adopted"),
        ("handover-slot/deficit/mix", 0.034, 0.035, "H5", "partial", "adopted"),
    ],
)
def test_verdict_changes_at_gate(path, passing_value, failing_value, hypothesis, verdict, decision):
    assert judge_study(build_study({path: passing_value})) == ALL_PASSED
    expected = ALL_PASSED | {hypothesis: verdict, "decision": decision}
    assert judge_study(build_study({path: failing_value})) == expected


@pytest.mark.parametrize("retention, expected", [(0.9, "unresolved"), (0.7, "miss")])
def test_retention_with_too_few_seeds_can_miss_but_not_pass(retention, expected, monkeypatch):
    monkeypatch.setattr(gates, "RETENTION_SEED_COUNT", 4)
    assert judge_study(build_study({"handover/retention": retention}))["H2"] == expected


@pytest.mark.parametrize(
    "deficit, expected",
    [(0.049, "pass"), (0.075, "unresolved"), (0.077, "partial"), (0.101, "miss")],
)
def test_selectivity_is_unresolved_within_band_of_gate(deficit, expected):
    verdicts = judge_study(build_study({"handover/deficit/mix": deficit}))  # the band is 0.026
    assert verdicts["H3"] == expected
    assert (verdicts["decision"] == "adopted") == (expected == "pass")


@pytest.mark.parametrize(
    "deficits, expected", [([0.069, 0.071, 0.071], "pass"), (0.071, "partial")]
)
def test_h5_allows_two_more_seeds_with_large_deficit(deficits, expected):
    study = build_study({"handover/deficit/mix": deficits, "handover-slot/deficit/mix": 0.069})
    assert judge_study(study)["H5"] == expected


def test_bands_match_published_and_hand_computed_values():
    assert round(gates.compute_band(gates.DEFICIT_STD, 20, 20), 3) == 0.013
    assert round(gates.compute_band(gates.DEFICIT_STD, 20, 9), 3) == 0.017
    assert gates.compute_pooled_band(np.array([1, 3]), np.array([5, 7])) == approx(2 * math.sqrt(2))


@pytest.mark.parametrize("seed_count", [0, 2])
@pytest.mark.parametrize(
    "condition, expected",
    [
        ("control", {"H1", "decision"}),
        ("handover", {"H1", "H2", "H3", "H4", "H5", "decision"}),
        ("handover-tied", {"H4"}),
        ("handover-slot", {"H5"}),
    ],
)
def test_fewer_than_three_seeds_are_unresolved(condition, expected, seed_count):
    study = build_study({})
    study[condition] = study[condition][:seed_count]
    verdicts = judge_study(study)
    assert {name for name, verdict in verdicts.items() if verdict == "unresolved"} == expected


@pytest.mark.parametrize(
    "failing_conditions, cause",
    [
        (["handover", "handover-tied"], "the labeller"),
        (["handover", "handover-slot"], "the readout"),
        (["handover", "handover-slot", "handover-tied"], "the ops or corpus"),
    ],
)
def test_failure_is_attributed_to_the_ablation_that_passes(failing_conditions, cause):
    study = build_study({f"{condition}/kept/mix": 0.3 for condition in failing_conditions})
    assert gates.judge_adoption(study) == "not adopted"
    assert gates.find_failure_causes(study) == {"kept, mix": cause}


def build_control_run(eem):
    ones = dict.fromkeys(OPS, 1)
    return {"seed": 2, "ceiling": ones, "eem": ones | eem}


@pytest.mark.parametrize("eem, expected", [(0.951, "pass"), (0.949, "miss")])
def test_ceiling_verdict_uses_only_unordered_ops(eem, expected):
    run = build_control_run({"hsvmix": eem, "hue-hsv": 0})
    assert gates.judge_ceiling(run) == (expected, {"hsvmix": approx(1 - eem)})


@pytest.mark.parametrize(
    "eem, expected",
    [
        ({"mix": 0.97, "hsvmix": 0.96}, "seed 2 pass: hsvmix 0.040"),
        ({"mix": 0.97, "darken": 0.8, "hsvmix": 0.9}, "seed 2 miss: darken 0.200, hsvmix 0.100"),
        ({"darken": math.nan}, "seed 2 miss: darken nan"),
    ],
)
def test_ceiling_cell_lists_every_op_that_misses(eem, expected):
    assert tables.format_ceiling_verdict(build_control_run(eem)) == expected
