"""The metrics, on synthetic inputs with hand-computed answers."""

import math

import numpy as np
from pytest import approx

from anchoring import grammar, scoring, tables

BLACK = 0
BLUE = 5
CYAN = 35
DARK_RED = 36  # 3,0,0
RED = 180
WHITE = 215


def build_lines(op, *pairs):
    return grammar.Lines(op, *np.array(pairs).T)


def test_placement_of_alignment_equal_to_red_similarity():
    lines = grammar.build_walk("mix")
    alignment = np.zeros((5, len(lines), 4))
    alignment[..., 0] = grammar.compute_red_similarity(lines.a)
    alignment[..., 2] = grammar.compute_red_similarity(lines.b)
    scores = scoring.score_placement(alignment, lines, whole_line=True)
    assert scores["grading_r2"] == approx(1)
    assert scores["alpha_bar"] == approx(0.1255, abs=5e-5)
    assert scores["lead"] > 0.8
    assert scores["contrast"] > 0.8
    assert scores["latch"] < 0.01


def test_placement_of_alignment_only_at_equals():
    lines = grammar.build_walk("mix")
    alignment = np.tile([0, 0, 0, 1], (5, len(lines), 1))
    with np.errstate(invalid="ignore"):  # grading_r2 of a constant is undefined
        scores = scoring.score_placement(alignment, lines, whole_line=True)
    assert [scores[key] for key in ("m_line", "contrast", "latch")] == approx([0, 0, 1], abs=1e-3)


def test_margin_matches_hand_computed_value():
    lines = build_lines("difference", (RED, RED), (WHITE, CYAN), (BLACK, BLACK))
    alignment = np.array([[[0.9, 0, 0, 0], [0, 0, 0, 0.6], [0, 0, 0, 0]]])
    assert scoring.compute_margin(alignment, lines, whole_line=False) == approx(0.9 - 0.3)
    p_first = 1 - 0.96**2
    p_second = 0.04  # white minus cyan is red, so the answer can label the second line
    expected = 0.9 * p_first / (p_first + p_second) - 0.3
    assert scoring.compute_margin(alignment, lines, whole_line=True) == approx(expected)


def test_retention_matches_hand_computed_values():
    scores = scoring.score_retention([0, 50, 90, 100], [0.1, 0.8, 0.5, 0.4])
    assert scores == approx({"peak_margin": 0.8, "retention": 0.5, "anneal_retention": 0.8})


def test_removal_matches_hand_computed_values():
    lines = build_lines("difference", (RED, BLACK), (BLACK, RED), (WHITE, CYAN), (BLUE, BLACK))

    def build_probabilities(p_correct):  # the remaining probability is on black
        p = np.array(p_correct)[:, None]
        return np.eye(216)[lines.nearest_answer] * p + np.eye(216)[BLACK] * (1 - p)

    clean = build_probabilities([1, 0.5, 1, 0.9])
    edited = build_probabilities([0.1, 0.2, 0.7, 0.8])
    assert scoring.score_removal(clean, edited, lines) == approx(
        {
            "kept": 0.2,
            "kept_red_op1": 0.1,
            "kept_red_op2": 0.4,
            "kept_hue": 0.2,
            "deficit": 0.2,
            "deficit_without_red_answers": 0.1,
            "red_answer_loss": 0.3,
            "answer_move": 0.85,
        }
    )


def test_calibration_matches_hand_computed_values():
    lines = build_lines("mix", (BLACK, DARK_RED), (RED, RED))  # only the first needs rounding
    probabilities = np.full((2, 216), 1e-30)
    probabilities[0, [BLACK, DARK_RED]] = [0.4, 0.1]  # the other half is on non-colour tokens
    kl, p_mode = scoring.compute_calibration(probabilities, lines)
    assert kl == approx((math.log(0.5 / 0.8) + math.log(0.5 / 0.2)) / 2)
    assert p_mode == approx(0.4)
    assert scoring.compute_exact_match(probabilities, lines)[0] == approx(0.25)


def test_probe_decodes_linear_code_but_not_one_hot_code():
    levels = np.random.default_rng(0).integers(0, 6, (600, 3))
    target = levels[:, 0] / 5
    assert scoring.compute_probe_r2(3 * levels + 1.0, target, levels / 5) == approx(1, abs=1e-4)
    assert scoring.compute_probe_r2(np.eye(6)[levels[:, 0]], target, levels / 5) == 0


def test_rank_correlation_matches_hand_computed_value():
    x = np.array([1, 2, 3, 4])
    y = np.array([1, 30, 20, 900])
    assert tables.compute_rank_correlation(x, y) == approx(0.8)
