"""The statistics, against published examples, SciPy, and answers that can be worked out by hand."""

import math

import numpy as np
import pytest
import scipy.stats

from grok_collapse import stats
from grok_collapse.stats import Observation


def parse_sample(text):
    """'6 9+' -> an event at step 6, and a run that ends at step 9 without one."""
    return [Observation(int(word.rstrip("+")), not word.endswith("+")) for word in text.split()]


# Weeks of remission in the leukemia trial of Freireich et al. (1963), the textbooks' worked example
TREATED = parse_sample("6 6 6 6+ 7 9+ 10 10+ 11+ 13 16 17+ 19+ 20+ 22 23 25+ 32+ 32+ 34+ 35+")
PLACEBO = parse_sample("1 1 2 2 3 4 4 5 5 8 8 8 8 11 11 12 12 15 17 22 23")


def draw_sample(generator, size, scale=20):
    event_steps = np.ceil(generator.exponential(scale, size)).astype(int)
    last_steps = generator.integers(1, 80, size)
    return [
        Observation(int(min(event_step, last_step)), bool(event_step <= last_step))
        for event_step, last_step in zip(event_steps, last_steps, strict=True)
    ]


def to_scipy(sample):
    steps, has_event = np.array(sample).T
    return scipy.stats.CensoredData.right_censored(steps, has_event == 0)


def test_kaplan_meier_matches_leukemia_trial():
    curve = stats.estimate_survival(TREATED)
    at_events = np.isin(curve.steps, [6, 7, 10, 13, 16, 22, 23])
    expected = [0.857, 0.807, 0.753, 0.690, 0.627, 0.538, 0.448]
    assert curve.survival[at_events] == pytest.approx(expected, abs=5e-4)
    assert curve.lower[at_events][:2] == pytest.approx([0.6197, 0.5631], abs=5e-5)
    assert curve.upper[at_events][:2] == pytest.approx([0.9516, 0.9228], abs=5e-5)
    assert stats.estimate_median(TREATED) == (23, 13, math.inf, 35)
    assert stats.estimate_median(PLACEBO) == (8, 4, 11, 23)


@pytest.mark.filterwarnings("ignore:The confidence interval is undefined")
@pytest.mark.parametrize("seed", range(5))
def test_kaplan_meier_matches_scipy(seed):
    sample = draw_sample(np.random.default_rng(seed), 30)
    curve = stats.estimate_survival(sample)
    expected = scipy.stats.ecdf(to_scipy(sample)).sf
    band = expected.confidence_interval(method="log-log")
    assert curve.survival == pytest.approx(expected.evaluate(curve.steps))
    is_interior = (curve.survival > 0) & (curve.survival < 1)
    assert curve.lower[is_interior] == pytest.approx(band.low.evaluate(curve.steps[is_interior]))
    assert curve.upper[is_interior] == pytest.approx(band.high.evaluate(curve.steps[is_interior]))


def test_band_has_width_where_curve_is_one_or_zero():
    curve = stats.estimate_survival(parse_sample("10+ 10+ 10+ 10+ 1000"))
    # Wilson's limits for 5 of 5, then 1 of 1 after four runs end, then 0 of 1
    assert curve.lower == pytest.approx([0.5655, 0.2065, 0], abs=1e-4)
    assert curve.upper == pytest.approx([1, 1, 0.7935], abs=1e-4)


@pytest.mark.parametrize("size", range(1, 13))
def test_uncensored_median_is_ordinary_median(size):
    steps = np.random.default_rng(size).integers(0, 1000, size)
    assert stats.estimate_median([Observation(s, True) for s in steps]).step == np.median(steps)


def test_median_interval_covers_true_median():
    generator = np.random.default_rng(0)
    medians = [stats.estimate_median(draw_sample(generator, 15)) for _ in range(1000)]
    true_median = math.ceil(20 * math.log(2))
    assert 0.93 < np.mean([m.lower <= true_median <= m.upper for m in medians]) < 0.99


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        ("1000 2000 3000 4000 5000", "3,000 (1,000 to 5,000)"),
        ("1000 2000 3000 6000+ 6000+", "3,000 (1,000 or later)"),
        ("1000 2000 6000+ 6000+ 6000+", "not reached by step 6,000"),
        ("1000 2000 3000 4000", "2,500 (no interval)"),
        ("5+ 5+ 5+ 70", "70 (no interval)"),  # runs that end early do not count as stable
    ],
)
def test_format_median(sample, expected):
    assert stats.format_median(stats.estimate_median(parse_sample(sample))) == expected


def test_wilson_interval_matches_newcombe_and_scipy():
    published = {(81, 263): (0.2553, 0.3662), (0, 20): (0, 0.1611), (1, 29): (0.0061, 0.1718)}
    for counts, expected in published.items():  # Newcombe (1998)
        assert stats.compute_wilson_interval(*counts) == pytest.approx(expected, abs=5e-5)
    for count in range(8):
        expected = scipy.stats.binomtest(count, 7).proportion_ci(method="wilson")
        assert stats.compute_wilson_interval(count, 7) == pytest.approx(tuple(expected))
    assert stats.format_proportion(4, 5) == "4 of 5 (38% to 96%)"


def test_only_pairs_with_known_order_are_counted():
    sample = parse_sample("  1 1  5  9 9+ 5 2+ 5+ 7")
    baseline = parse_sample("2 9+ 5+ 3 3  5 8  5+ 4+")
    assert stats.count_ordered_pairs(sample, baseline) == (3, 2)


@pytest.mark.parametrize("counts", [(5, 0), (18, 3), (2, 9), (4, 4), (430, 500)])
def test_sign_test_matches_scipy(counts):
    result = stats.run_sign_test(*counts)
    assert result.p_value == pytest.approx(scipy.stats.binomtest(counts[0], sum(counts)).pvalue)
    assert result.min_p_value == pytest.approx(scipy.stats.binomtest(0, sum(counts)).pvalue)


def test_sign_test_without_pairs_is_not_significant():
    assert stats.run_sign_test(0, 0) == (1, 1, 0)


def test_censor_sample_keeps_event_at_horizon():
    assert stats.censor_sample(parse_sample("3 5 8 2+ 9+"), 5) == parse_sample("3 5 5+ 2+ 5+")


def test_log_rank_matches_leukemia_trial():
    result = stats.run_log_rank_test(TREATED, PLACEBO)
    assert result.excess_events == pytest.approx(9 - 19.25, abs=0.005)
    assert 1 / stats.MAX_PERMUTATIONS <= result.p_value < 1e-3  # asymptotically 4e-5


def test_log_rank_matches_scipy_permutation_test():
    pooled = parse_sample("2 3 3 7 12+ 3 8 9 12 12+ 12+")

    def compute_excess_events(indices, _):
        """Observed minus expected events, summed over the risk sets as in a textbook."""
        group = [pooled[int(index)] for index in indices]
        expected = sum(
            sum(run.step >= step for run in group) / sum(run.step >= step for run in pooled)
            for step, has_event in pooled
            if has_event
        )
        return abs(sum(run.has_event for run in group) - expected)

    expected = scipy.stats.permutation_test(
        (range(5), range(5, 11)), compute_excess_events, alternative="greater"
    )
    result = stats.run_log_rank_test(pooled[:5], pooled[5:])
    assert result.p_value == pytest.approx(expected.pvalue)
    assert result.excess_events == pytest.approx(expected.statistic)


def test_sampled_log_rank_approaches_scipy_on_large_sample():
    generator = np.random.default_rng(0)
    sample = draw_sample(generator, 100)
    baseline = draw_sample(generator, 120, scale=24)
    expected = scipy.stats.logrank(to_scipy(sample), to_scipy(baseline)).pvalue
    assert stats.run_log_rank_test(sample, baseline).p_value == pytest.approx(expected, abs=0.02)


def test_log_rank_reports_smallest_possible_p_value():
    # One event in six runs is in one group or the other, and both are equally extreme.
    assert stats.run_log_rank_test(parse_sample("1 9+ 9+"), parse_sample("9+ 9+ 9+"))[:2] == (1, 1)
    result = stats.run_log_rank_test(parse_sample("1 2 3"), parse_sample("9+ 9+ 9+"))
    assert result[:2] == pytest.approx((2 / 20, 2 / 20))


def test_holm_correction_by_hand():
    assert stats.adjust_p_values([0.01, 0.04, 0.03]) == pytest.approx([0.03, 0.06, 0.06])
    assert stats.adjust_p_values([0.9, 0.6]) == [1, 1]
    assert stats.adjust_p_values([]) == []
