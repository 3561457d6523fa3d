"""The colour grammar, compared with published values and hand-computed cases."""

import colorsys

import numpy as np
import pytest
from pytest import approx

from anchoring import grammar, tables
from anchoring.grammar import OPS, Lines


def get_colour(r, g, b):
    return 36 * (r // 3) + 6 * (g // 3) + b // 3


@pytest.mark.parametrize(
    "x, op, y, expected",
    [
        ((12, 3, 6), "mix", (3, 9, 15), (7.5, 6, 10.5)),
        ((12, 3, 6), "screen", (3, 9, 15), (12.6, 10.2, 15)),
        ((12, 3, 6), "multiply", (3, 9, 15), (2.4, 1.8, 6)),
        ((12, 3, 6), "lighten", (3, 9, 15), (12, 9, 15)),
        ((12, 3, 6), "darken", (3, 9, 15), (3, 3, 6)),
        ((12, 3, 6), "difference", (3, 9, 15), (9, 6, 9)),
        ((12, 3, 6), "exclusion", (3, 9, 15), (10.2, 8.4, 9)),
        ((12, 3, 6), "hsvmix", (3, 9, 15), (6.1705, 3.0375, 13.5)),
        ((12, 3, 6), "hue-hsv", (3, 9, 15), (3, 7.5, 12)),
        ((12, 3, 6), "sat-hsv", (3, 9, 15), (12, 2.4, 5.6)),
        ((12, 3, 6), "value-hsv", (3, 9, 15), (15, 3.75, 7.5)),
        ((15, 0, 0), "hsvmix", (0, 15, 15), (15, 0, 0)),  # opposite hues give the hue of x
        ((0, 12, 6), "hue-hsv", (9, 9, 9), (12, 0, 0)),  # a grey has the hue of red
        ((9, 9, 9), "sat-hsv", (0, 12, 6), (9, 0, 0)),
    ],
)
def test_op_gives_hand_computed_result(x, op, y, expected):
    assert grammar.tabulate_op(op)[get_colour(*x), get_colour(*y)] == approx(expected, abs=1e-4)


def test_hsv_conversion_matches_colorsys():
    rgb = grammar.get_rgb(np.arange(216))
    hsv = np.array([colorsys.rgb_to_hsv(*channels / 15) for channels in rgb])
    assert np.stack(grammar.convert_rgb_to_hsv(rgb), 1) == approx(hsv)
    assert grammar.convert_hsv_to_rgb(*hsv.T) == approx(rgb)


def test_stochastic_rounding_gives_hand_computed_distribution():
    (probabilities,) = grammar.compute_answer_distribution(np.array([[1.0, 7.5, 15]]))
    assert {colour: probabilities[colour] for colour in np.flatnonzero(probabilities)} == approx(
        {
            get_colour(0, 6, 15): 1 / 3,
            get_colour(0, 9, 15): 1 / 3,
            get_colour(3, 6, 15): 1 / 6,
            get_colour(3, 9, 15): 1 / 6,
        }
    )


def test_ties_round_to_even_level_index():
    ties = np.array([[1.5, 4.5, 7.5], [10.5, 13.5, 13.6]])
    assert grammar.round_to_colour(ties).tolist() == [get_colour(0, 6, 6), get_colour(12, 12, 15)]


@pytest.mark.parametrize("op", OPS)
def test_stochastic_rounding_is_unbiased(op):
    a, b = np.random.default_rng(0).integers(0, 216, (2, 500))
    probabilities = Lines(op, a, b).answer_distribution  # (500, 216)
    mean_rgb = probabilities @ grammar.get_rgb(np.arange(216))
    np.testing.assert_allclose(mean_rgb, grammar.tabulate_op(op)[a, b], atol=1e-9)
    np.testing.assert_allclose(probabilities.sum(1), 1)
    assert np.count_nonzero(probabilities, axis=1).max() <= 8


@pytest.mark.parametrize(
    "op, ceiling, red, removal, removal_at_op1, non_red, red_answer, shift, hue_removal",
    [
        ("mix", 0.422, 365, 365, 187, 1689, 0, 0.51, 365),
        ("screen", 0.556, 405, 278, 123, 1652, 0, 0.69, 387),
        ("multiply", 0.556, 405, 265, 119, 1652, 0, 0.66, 384),
        ("lighten", 1, 405, 268, 120, 1652, 0, 0.70, 386),
        ("darken", 1, 405, 265, 119, 1652, 0, 0.67, 382),
        ("difference", 1, 405, 277, 133, 1652, 11, 0.77, 403),
        ("exclusion", 0.556, 405, 267, 130, 1652, 3, 0.77, 390),
        ("hsvmix", 0.394, 405, 391, 180, 1652, 0, 0.65, 401),
        ("hue-hsv", 0.831, 810, 636, 406, 3304, 53, 0.89, 333),
        ("sat-hsv", 0.704, 810, 522, 406, 3304, 52, 1.00, 377),
        ("value-hsv", 0.705, 810, 793, 389, 3304, 29, 1.01, 389),
    ],
)
def test_probe_set_matches_reference_values(
    op, ceiling, red, removal, removal_at_op1, non_red, red_answer, shift, hue_removal
):
    line_counts, true_shift = tables.summarize_probe_set(op)
    assert line_counts == dict(
        red=red, non_red=non_red, removal=removal, hue_removal=hue_removal, red_answer=red_answer
    )
    assert true_shift == approx(shift, abs=0.01)
    lines = grammar.build_probe_set(op)
    assert (grammar.classify_lines(lines)["removal"] & lines.is_op1_redder).sum() == removal_at_op1
    results, pair_counts = np.unique(
        grammar.tabulate_op(op).reshape(-1, 3), axis=0, return_counts=True
    )
    self_matches = np.square(grammar.compute_answer_distribution(results)).sum(1)
    assert np.average(self_matches, weights=pair_counts) == approx(ceiling, abs=5e-4)


def test_op_relevance_matches_published_values():
    assert grammar.compute_op_relevance("mix").round(2).tolist() == [0.63, 0.30, 0.04, 0.03]
    assert grammar.compute_op_relevance("hsvmix").round(2).tolist() == [0.59, 0.32, 0.06, 0.03]


def test_walk_uses_the_authors_partners():
    assert grammar.build_walk("screen").b[:5].tolist() == [13, 86, 44, 194, 22]


def test_red_similarity_matches_reference_values():
    similarity = grammar.compute_red_similarity(np.arange(216))
    expected = {(15, 0, 0): 1, (15, 3, 0): 0.8068, (12, 0, 0): 0.7155, (15, 15, 0): 0.1925}
    expected[0, 15, 0] = 0
    assert {rgb: similarity[get_colour(*rgb)] for rgb in expected} == approx(expected, abs=5e-5)
    assert similarity.mean() == approx(0.1255, abs=5e-5)


def test_held_out_pairs_are_a_symmetric_fifth_that_depends_on_the_op():
    for op in OPS:
        mask = grammar.get_held_out_mask(op)
        assert np.triu(mask).sum() == 4687
        assert (mask == mask.T).all()
    assert (grammar.get_held_out_mask("mix") != grammar.get_held_out_mask("screen")).any()


def test_corpus_excludes_held_out_pairs_and_samples_its_answers():
    a, op_token, b, equals, answer, newline = grammar.build_corpus(110_000).T
    assert set(equals) == {228}
    assert set(newline) == {229}
    for index, op in enumerate(OPS):
        has_op = op_token == 217 + index
        lines = Lines(op, a[has_op] - 1, b[has_op] - 1)
        assert len(lines) == approx(10_000, abs=400)
        assert not grammar.get_held_out_mask(op)[lines.a, lines.b].any()
        distribution = lines.answer_distribution
        answer_probability = distribution[np.arange(len(lines)), answer[has_op] - 1]
        assert answer_probability.min() > 0
        assert answer_probability.mean() == approx(np.square(distribution).sum(1).mean(), abs=0.01)


@pytest.mark.parametrize("trainable", [False, True])
def test_task_set_has_distinct_pairs_of_one_split_in_random_order(trainable):
    for op in OPS:
        lines = grammar.build_task_set(op, trainable)
        assert len(set(map(frozenset, zip(lines.a, lines.b, strict=True)))) == 256
        assert (grammar.get_held_out_mask(op)[lines.a, lines.b] != trainable).all()
        assert 0.4 < (lines.a < lines.b).mean() < 0.6
