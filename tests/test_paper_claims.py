"""Every claim's rule, on synthetic results in which the claim holds, and in which it does not.

The results are generated from the jobs of the command that is printed beside the claim, so these
tests also show that the command can decide it.
"""

import copy
import functools
from fnmatch import fnmatchcase

import pytest

from grok_collapse import schemas
from paper import pages, published
from paper.claims import catalog
from paper.claims.catalog import Source
from paper.claims.evaluation import Evaluation, evaluate_claim
from paper.claims.verdicts import Finding, Verdict, expect_prevention
from paper.results import Results, compute_outcome, describe_horizons
from tests.helpers import ROOT
from tests.synthetic_study import NAMES, make_listed_run, make_run, simulate_command

CLAIMS = {claim.id: claim for claim in catalog.CLAIMS}
NO_RESULTS = Results("paper", {})
M0 = NAMES["close-up/M0"]
DEPTH_4 = NAMES["depth4/muon"]


def make_files(claim_id, *changes):
    """Return the files of the claim's command, after `changes`."""
    files = dict(simulate_command(pages.format_claim_command(NO_RESULTS, CLAIMS[claim_id])))
    combine_changes(*changes)(files)
    return files


def serialize_claim(claim_id, *changes):
    results = Results("paper", make_files(claim_id, *changes))
    return pages.serialize_evaluation(results, evaluate_claim(results, CLAIMS[claim_id]))


def get_verdict(claim_id, *changes):
    return serialize_claim(claim_id, *changes)["verdict"]


# ----------------------------------------------------- changes: functions that edit a dict of files


def set_runs(pattern, steps=None, **events):
    def change_files(files):
        for label in NO_RESULTS.find_labels(pattern):
            path = f"{NAMES[label]}/run.json"
            files[path] = make_listed_run(label, steps or files[path]["config"]["steps"], **events)

    return change_files


def set_value(pattern, key_path, value):
    """Set the value at `key_path` in the files that match `pattern`. A * is every list item."""

    def set_nested(container, key, *remaining_keys):
        for index in range(len(container)) if key == "*" else [key]:
            if remaining_keys:
                set_nested(container[index], *remaining_keys)
            else:
                container[index] = value

    def change_files(files):
        paths = [path for path in files if fnmatchcase(path, pattern)]
        assert paths
        for path in paths:
            files[path] = copy.deepcopy(files[path])
            set_nested(files[path], *key_path.split())

    return change_files


def remove_files(pattern):
    def change_files(files):
        paths = [path for path in files if fnmatchcase(path, pattern)]
        assert paths
        for path in paths:
            del files[path]

    return change_files


def combine_changes(*changes):
    def change_files(files):
        for change in changes:
            change(files)

    return change_files


def set_analysis(label, key_path, value, file="fourier.json"):
    return set_value(f"{NAMES[label]}/{file}", f"checkpoints * {key_path}", value)


def set_second_fork(key_path, value):
    return set_value(f"{M0}_second/control/close_up.json", key_path, value)


def set_frozen_fork(key_path, value):
    return set_value(f"{DEPTH_4}_twin2/*/trajectory.json", f"checkpoints * {key_path}", value)


def set_collapsed(directory, has_collapsed):
    collapses = [{"step": 17_000}] if has_collapsed else []
    return set_value(f"{directory}/run.json", "summary collapses", collapses)


def set_failing_update(key_path, value):
    return set_value("muon_seed3_collapse/control/fourier.json", f"checkpoints * {key_path}", value)


REFUTATIONS = {
    "memorize": set_runs("muon-sweep/0.01, 0.3", memorized_step=900),
    "muon_groks": set_runs("seeds/muon 0", grok_step=6500),
    "muon_first": set_runs("seeds/adamw 0", grok_step=5300),
    "muon_first_seeds": set_runs("seeds/muon 4", grok_step=8500),
    "sweeps_grok": set_runs("muon-sweep/0.00*", grok_step=None),
    "variants_grok": set_runs("variants/width, muon", grok_step=9500),
    "plateau": set_runs("muon-sweep/*", grok_step=16_000),
    "muon_unstable": set_runs("seeds/muon 0", unsolved_count=0),
    "muon_collapses": set_value("muon_seed3_collapse/control/run.json", "log train_acc *", 0.31),
    "muon_collapses_seeds": set_runs("seeds/muon 3", unsolved_count=0),
    "sweep_unstable": set_runs("muon-sweep/0.003, 0.3", unsolved_count=0),
    "adamw_steadier": set_runs("seeds/adamw 2", unsolved_count=3),
    "adamw_rate": set_runs("adamw-sweep/0.003, 1", unsolved_count=0),
    "adamw_hot": set_runs("hot-adamw/[123]", grok_step=2000, unsolved_count=0),
    "subtraction_unstable": set_runs("subtraction/adamw", unsolved_count=1),
    "readout_sweeps": set_runs("readout/wd 0", unsolved_count=0),
    "elasticities": set_second_fork("elasticities hidden slope", -0.11),
    "superlinear": set_second_fork("elasticities readout slope", 1.1),
    "decay_cancels": set_second_fork("steps hidden_decay *", 0.11),
    "displacement": set_second_fork("steps hidden_displacement *", 9),
    "ordinary_step": set_second_fork("steps hidden_driven", [0.15, 0.15, 0.15, 0.11]),
    "either_freeze": set_collapsed(f"{M0}_second/freeze=hidden", has_collapsed=True),
    "readout_freeze": set_collapsed(f"{M0}_collapse/freeze=readout", has_collapsed=True),
    "embedding_freeze": set_collapsed(f"{M0}_second/freeze=position", has_collapsed=False),
    "ablation_stable": set_runs("no-ns/1, 0.003", unsolved_count=1),
    "ablation_diverges": set_runs("no-ns/1, 0.003", diverged_step=None),
    "stable_muon": set_runs("seeds/stable-muon 0", unsolved_count=1),
    "stable_muon_seeds": set_collapsed(
        "stable-muon_seed4", has_collapsed=True
    ),  # between two evaluations
    "stable_muon_variants": set_runs("variants/modulus, stable-muon", unsolved_count=1),
    "readout_alone": set_runs("readout/frozen alone", unsolved_count=0),
    "sufficient": set_analysis("seeds/adamw 1", "alone", 0.998),
    "necessary": set_analysis("seeds/adamw 1", "families addition removed", 0.11),
    "inside": set_value("*muon*/fourier.json", "checkpoints * inside relocate", [0.15]),
    "sparsity": set_value("adamw*/fourier.json", "checkpoints * inside pairs_needed_bound", 12),
    "subtraction_family": set_analysis("subtraction/adamw", "families addition alone", 0.11),
    "dispersed": set_analysis("seeds/muon 0", "effective_pairs", 39),
    "ablation_concentrates": set_analysis("no-ns/1, 0.003", "effective_pairs", 60),
    "within_family": set_analysis("variants/width, muon", "family_participation_ratio", 3),
    "early_filter": set_analysis("trajectory/A1", "alone_held_out", 0.89, "trajectory.json"),
    "measures_miss": set_second_fork("spectra jaccard", [1, 1, 1, 0.67]),
    "failure_and_masking": set_analysis("depth4/muon", "label", "failed", "trajectory.json"),
    "rescaling": set_analysis("depth4/muon", "masking alpha_needed", None, "trajectory.json"),
    "cross_readout": set_analysis(
        "depth4/muon", "against other_state_this_readout alone", 0.11, "pair_twin2.json"
    ),
    "depth_2": set_runs("depth2/stable-muon", unsolved_count=1),
    "wall_clock": set_runs("depth2/muon", ms_per_step=90),
    "frozen_twin": set_frozen_fork("label", "failed"),
    "masked_margins": set_analysis(
        "depth4/muon", "masking margins task positive", 0.98, "trajectory.json"
    ),
    "patching": set_analysis(
        "depth4/muon", "against patch_into_this last family own_readout", 0.51, "pair_twin1.json"
    ),
    "formed_in_mlp": set_analysis("depth2/muon", "stages attn_write scramble_pairs", 0.4),
    "depth_4": set_runs("depth4/adamw", grok_step=290_000),
    "last_block": set_analysis("depth2/stable-muon", "direct_readout * accuracy", 0.51),
    "rounding": set_value("muon_seed4/run.json", "log logit_grad_error *", 0.04),
    "accurate_loss": set_collapsed("muon_seed2_early/loss=accurate", has_collapsed=True),
    "zero_sum_loss": set_collapsed("muon_seed2_collapse/loss=zero-sum", has_collapsed=True),
    "slower": set_collapsed("muon_seed2_slower/lr=0.003", has_collapsed=False),
    "subtraction_loss": set_runs("subtraction/accurate", unsolved_count=1),
    "rms": set_runs("rms/accurate", unsolved_count=0),
    "rms_seeds": set_runs("rms-seeds/4", unsolved_count=0),
    "readout_update": set_failing_update("against swap mean_part", 0.95),
    "refitted": set_value("muon_seed3_collapse/control/lowest.json", "checkpoints * refit", 0.94),
    "too_long": set_failing_update("against losses_on_the_way 0.001", 3e-7),
    "not_a_basis_change": set_failing_update("against basis_error", 0.0009),
    "leak_free_before_fall": set_value("muon_seed3*/close_up.json", "spectra leak_free *", 0.94),
    "leak": set_analysis("trajectory/A1", "leak_free", 0.51, "trajectory.json"),
    "readout_decay": set_second_fork("steps readout_decay *", 0.9),
    "swing": set_second_fork("steps hidden_net", [0.05, 0.11, 1, 1]),
    "loss_improves": set_second_fork("steps train_loss", [1.6e-7, 1.5e-7, 50, 5]),
    "confined": set_value(
        f"{M0}_collapse/*readout/close_up.json", "steps hidden_displacement", [7, 21]
    ),
    "ablation_norms": set_value("muon-no-ns_seed0/run.json", "log hidden_weight_norm *", 11),
    "cheaper": set_runs("depth2/stable-muon", ms_per_step=52),
    "random_subsets": set_analysis("seeds/adamw 0", "inside random_subset_75 scores", [0.11]),
    "inert_family": set_analysis("subtraction/adamw", "families addition share", 0.06),
    "filter_costs_nothing": set_analysis("no-ns/1, 0.003", "alone", 0.98),
    "margin_flips": set_second_fork("spectra family_margin", [18, 18, -60, 1]),
}


# -------------------------------------------------------------------------------------------- tests


@pytest.mark.parametrize("claim_id", CLAIMS)
def test_claim_is_reproduced_by_its_command_and_refuted_by_one_change(claim_id):
    assert get_verdict(claim_id) == "reproduced"
    assert get_verdict(claim_id, REFUTATIONS[claim_id]) == "differs"


@pytest.mark.parametrize(
    "claim_id, change, expected",
    [
        ("muon_groks", set_runs("seeds/muon 0", grok_step=6400), "reproduced"),
        ("muon_unstable", set_runs("seeds/muon 0", 29_500, unsolved_count=0), "unresolved"),
        (
            "sweep_unstable",
            set_runs("muon-sweep/*", 30_000),
            "reproduced",
        ),  # they are already unstable
        ("sweep_unstable", set_runs("muon-sweep/0.003*", 99_500, unsolved_count=0), "unresolved"),
        ("memorize", set_runs("muon-sweep/*", 30_000), "reproduced"),  # they have all grokked
        ("sweeps_grok", set_runs("muon-sweep/*", 30_000), "reproduced"),
        ("sweeps_grok", set_runs("adamw-sweep/*", 30_000), "holds on less"),  # three may still grok
        ("sweeps_grok", set_runs("muon-sweep/0.00*", 30_000, grok_step=None), "unresolved"),
        ("plateau", set_runs("muon-sweep/*", 30_000), "reproduced"),
        ("plateau", set_runs("adamw-sweep/0.0003, 1", 99_500), "unresolved"),
        ("subtraction_unstable", set_runs("subtraction/muon", 30_000), "reproduced"),
        ("subtraction_unstable", set_runs("subtraction/adamw", 99_500), "holds on less"),
        ("subtraction_loss", set_runs("subtraction/muon", 30_000), "reproduced"),
        ("subtraction_loss", set_runs("subtraction/accurate", 99_500), "holds on less"),
        (
            "stable_muon",
            set_runs("seeds/stable-muon 0", 16_000),
            "unresolved",
        ),  # Muon is stable that long
        ("stable_muon_seeds", set_runs("seeds/stable-muon 4", 99_500), "holds on less"),
        ("adamw_rate", set_runs("adamw-sweep/0.003, 1", 30_000, unsolved_count=0), "unresolved"),
        (
            "adamw_rate",
            set_runs("hot-adamw/0", grok_step=None),
            "unresolved",
        ),  # none groks at that rate
        (
            "adamw_rate",
            set_runs("hot-adamw/3", grok_step=2000, unsolved_count=1),
            "differs",
        ),  # though seed 0 has 2
        ("adamw_hot", set_runs("hot-adamw/[234]", 10_000), "unresolved"),
        ("ablation_diverges", set_runs("no-ns/1, 0.003", 40_000, diverged_step=None), "unresolved"),
        (
            "ablation_stable",
            set_runs("no-ns/*", 40_000),
            "reproduced",
        ),  # a diverged run is complete
        ("slower", remove_files("muon_seed4_slower/lr=0.003/run.json"), "holds on less"),
        ("muon_collapses_seeds", remove_files("muon_seed4/run.json"), "unresolved"),
        ("either_freeze", remove_files(f"{M0}_second/freeze=hidden/run.json"), "unresolved"),
        ("cheaper", set_runs("depth2/stable-muon", ms_per_step=49), "unresolved"),
        (
            "readout_sweeps",
            set_runs("readout/[lw]*", 30_000),
            "reproduced",
        ),  # they are all unstable
        ("variants_grok", set_runs("variants/*", 30_000), "reproduced"),
        ("rms_seeds", set_runs("rms-seeds/2", 20_000, unsolved_count=0), "unresolved"),
        (
            "readout_freeze",
            set_value(f"{M0}_second/freeze=readout/*", "log test_acc *", 0.9),
            "differs",
        ),
        ("stable_muon_variants", set_runs("modulus/stable-muon 3", unsolved_count=1), "differs"),
        ("confined", remove_files("*readout/close_up.json"), "unresolved"),
        (
            "refitted",
            remove_files("*/lowest.json"),
            "reproduced",
        ),  # they score 30% at their first step
        (
            "refitted",
            combine_changes(remove_files("*/lowest.json"), set_failing_update("test_acc", 0.8)),
            "holds on less",
        ),
        (
            "random_subsets",
            set_analysis("seeds/muon 0", "inside random_subset_50 scores", [1]),
            "differs",
        ),
        ("depth_4", set_runs("depth4/adamw", 20_000), "unresolved"),
        ("depth_4", set_runs("depth4/muon", 100_000, grok_step=None), "unresolved"),
        ("depth_4", set_runs("depth4/muon", 20_000), "reproduced"),
        ("depth_4", set_runs("depth4/muon", grok_step=None), "differs"),
        ("failure_and_masking", remove_files("*_twin?/*"), "reproduced"),
        (
            "frozen_twin",
            set_analysis("depth4/muon", "label", "healthy", "trajectory.json"),
            "differs",
        ),
        (
            "frozen_twin",
            set_runs("depth4/muon", collapse_step=54_995),
            "unresolved",
        ),  # the logs differ before the fork
        (
            "patching",
            combine_changes(
                REFUTATIONS["patching"],
                set_analysis("depth4/muon", "step", 88_000, "pair_twin1.json"),
            ),
            "unresolved",
        ),
        (
            "formed_in_mlp",
            set_value("muon_depth=4*/fourier.json", "checkpoints", [{}]),
            "unresolved",
        ),
    ],
)
def test_less_evidence_gives_a_weaker_verdict(claim_id, change, expected):
    assert get_verdict(claim_id, change) == expected


@pytest.mark.parametrize(
    "claim_id, stable_label, control_label",
    [
        ("stable_muon", "seeds/stable-muon 0", "seeds/muon 0"),
        ("stable_muon_seeds", "seeds/stable-muon 3", "seeds/muon 3"),
        ("stable_muon_variants", "variants/width, stable-muon", "variants/width, muon"),
        ("depth_2", "depth2/stable-muon", "depth2/muon"),
        ("readout_alone", "readout/frozen with*", "readout/frozen alone"),
        ("subtraction_loss", "subtraction/accurate", "subtraction/muon"),
        ("subtraction_unstable", "subtraction/adamw", "subtraction/muon"),
    ],
)
def test_failure_counts_after_the_control_has_ended(claim_id, stable_label, control_label):
    short_control = set_runs(control_label, 30_000)
    assert get_verdict(claim_id, short_control) in ("reproduced", "holds on less")
    late_failure = set_runs(stable_label, 100_000, unsolved_count=1, collapse_step=60_000)
    assert get_verdict(claim_id, short_control, late_failure) == "differs"


def make_published_run(published_run):
    """Return a run with the authors' grok step, and their count below 95% at each horizon."""
    grok_step = published_run.grok_step
    horizon = max(published_run.by_horizon, default=100_000)
    run = make_run(horizon, 0, grok_step, 0, diverged_step=published_run.diverged_step)
    grid = range(0, (published_run.diverged_step or horizon) + 1, 100)
    unsolved = set()
    previous_step = max(grok_step or 0, (published_run.first_unsolved_step or 0) - 1)
    for step, (count, _) in sorted(published_run.by_horizon.items()):
        candidates = [candidate for candidate in grid if previous_step < candidate <= step]
        unsolved.update(candidates[: count - len(unsolved)])
        previous_step = max(previous_step, step)
    test_acc = [
        0.01 if not grok_step or step < grok_step else 0.9 if step in unsolved else 1
        for step in grid
    ]
    run["log"] = {"step": list(grid), "test_acc": test_acc, "test_loss": [0] * len(grid)}
    run["summary"]["collapses"] = [{"step": min(unsolved)}] if unsolved else []
    return run


def set_published_values(files, groups):
    """Substitute the authors' values wherever published.py has them."""

    def set_if_present(pattern, key_path, value):
        if any(fnmatchcase(path, pattern) for path in files):
            set_value(pattern, key_path, value)(files)

    # They ran some settings more than once, and a claim is about the run of its own group.
    groups = [group.partition("/")[0] for group in groups]
    for label in sorted(reversed(published.RUNS), key=lambda label: label.split("/")[0] in groups):
        if (path := f"{NAMES[label]}/run.json") in files and "depth4" not in label:
            files[path] = make_published_run(published.RUNS[label])
    for opt, ms_per_step in {"stable-muon": 54.72, "muon": 57.87, "adamw": 33.06}.items():
        set_if_present(f"{NAMES[f'depth2/{opt}']}/run.json", "summary ms_per_step", ms_per_step)

    against = "checkpoints * against"
    set_if_present("*pair_twin*", f"{against} this_state_other_readout alone", 0.0088)
    patch = dict(donor_readout=0.9999, own_readout=0.0505)
    set_if_present("*pair_twin*", f"{against} patch_into_this last family", patch)

    for seed, row in published.SWAPS.items():
        *swap, refit = (float(cell) / 100 for cell in row)
        names = "W0_h0 W0_h1 W1_h0 W1_h1 mean_part centred_part".split()
        values = {"against swap": dict(zip(names, swap, strict=True)), "refit": refit}
        values |= {"test_acc": swap[3], "against basis_error": 0.011}
        directory = f"muon_seed{seed}_collapse/control"
        files.pop(f"{directory}/lowest.json", None)
        for key_path, value in values.items():
            set_if_present(f"{directory}/fourier.json", f"checkpoints * {key_path}", value)

    for path in [path for path in files if path.endswith("control/close_up.json")]:
        close_up = files[path] = copy.deepcopy(files[path])
        for group, (slope, _) in published.ELASTICITIES.items():
            close_up["elasticities"][group] = {"slope": float(slope)}
        for column in ("train_loss", "hidden_driven"):
            close_up["steps"][column] = [float(published.CLOSE_UP[column][i]) for i in (0, 3, 4, 4)]
        for column, value in published.FIRST_UPDATE.items():
            close_up["steps"][column][0] = value
        for column, scale in (("jaccard", 100), ("power_cosine", 100), ("family_margin", 1)):
            before, after = (value / scale for value in published.COLLAPSE_SAMPLES[column])
            close_up["spectra"][column] = [before, before, after, after]

    for arm, (steps, lowest, *_) in published.BRANCHES.items():
        set_if_present(f"{M0}_*/{arm}/run.json", "log test_acc *", float(lowest) / 100)
        collapses = [] if steps == "none" else [{"step": 1}]
        set_if_present(f"{M0}_*/{arm}/run.json", "summary collapses", collapses)

    for label, shares in published.OTHER_FAMILY.items():
        if (path := f"{NAMES[label]}/fourier.json") in files:
            family = "addition" if "subtraction" in label else "subtraction"
            entries = [copy.deepcopy(files[path]["checkpoints"][index]) for index in (0, -1)]
            for entry, share in zip(entries, shares, strict=True):
                entry["families"][family]["share"] = share
            files[path] = {"checkpoints": entries}


CLAIMS_WITHOUT_PUBLISHED_LOGS = {"rounding", "ablation_norms"}


@pytest.mark.parametrize("claim_id", sorted(CLAIMS.keys() - CLAIMS_WITHOUT_PUBLISHED_LOGS))
def test_published_values_pass_each_rule(claim_id):
    change = functools.partial(set_published_values, groups=CLAIMS[claim_id].experiments)
    assert get_verdict(claim_id, change) in ("reproduced", "holds on less")


def test_close_up_counts_each_collapse_over_the_seeds_that_were_run():
    seed_1 = NAMES["close-up/M0, seed 1"]
    changes = [
        remove_files("*_seed[34]*"),
        set_collapsed(f"{seed_1}_collapse/freeze=readout", has_collapsed=True),
        set_runs("close-up/M0, seed 2", 40_000),  # it ends before its second collapse
        remove_files("*_seed2_second/*"),
    ]
    claim = serialize_claim("readout_freeze", *changes)
    assert claim["verdict"] == "differs"
    assert claim["ours"].splitlines()[:4] == [
        "Seeds where it holds, first collapse: 2 of 3 (21% to 94%)",
        "Seed 2, second collapse: not reached by step 40,000",
        "Seeds where it holds, second collapse: 2 of 2 (34% to 100%)",
        "Not run: seed 3, seed 4",
    ]
    results = Results("paper", make_files("readout_freeze", *changes))
    text = pages.render_claim(results, evaluate_claim(results, CLAIMS["readout_freeze"]), "")
    assert f"not run: `python -m paper.experiments paper --only {M0[:-1]}4`" in text


@pytest.mark.parametrize("has_collapsed, expected", [(False, "unresolved"), (True, "differs")])
def test_short_hidden_arm_decides_only_by_failing(has_collapsed, expected):
    def shorten_arm(files):
        run = make_run(49_500, 44_000, unsolved_count=int(has_collapsed), collapse_step=47_000)
        files[f"{M0}_second/freeze=hidden/run.json"] = run

    claim = serialize_claim("either_freeze", shorten_arm)
    assert claim["verdict"] == expected
    assert f"second collapse: 4 of {5 if has_collapsed else 4} " in claim["ours"]


def test_close_up_without_a_quiet_window_is_one_unresolved_case():
    claim = serialize_claim("loss_improves", set_second_fork("window", None))
    assert claim["verdict"] == "unresolved" and "first collapse: 5 of 5 " in claim["ours"]


def test_state_in_the_middle_of_a_collapse_is_reported_and_not_judged():
    claim = serialize_claim("filter_costs_nothing", set_failing_update("alone", 0.28))
    assert claim["verdict"] == "reproduced"
    assert "In the middle of a collapse: 1 of 5" in claim["ours"]


@pytest.mark.parametrize("claim_id", ["subtraction_unstable", "subtraction_loss"])
def test_short_control_is_counted_as_a_run(claim_id):
    claim = serialize_claim(claim_id, set_runs("subtraction/muon", 30_000))
    assert (claim["verdict"], claim["basis"]) == ("reproduced", "2 runs, to 30,000 or 100,000")


def test_tally_counts_the_post_hoc_rules_of_each_verdict():
    verdicts = dict.fromkeys(["memorize", "muon_groks", "muon_first"], Verdict.REPRODUCED)
    verdicts["plateau"] = Verdict.DIFFERS
    evaluations = [Evaluation(CLAIMS[key], Finding(verdicts[key], {}), []) for key in verdicts]
    expected = "| The paper | 3 (2 †) | 2 (1 †) | 0 | 1 (1 †) | 0 | 0 |"
    assert expected in pages.render_tally(evaluations).splitlines()


def test_claim_reports_the_runs_and_steps_behind_it():
    claim = serialize_claim("stable_muon_seeds", set_runs("seeds/stable-muon [1-4]", 30_000))
    assert claim["basis"] == "10 runs, to 30,000 or 100,000 (it requires 100,000 steps)"


def test_scores_of_different_controls_are_reported_separately():
    claim = serialize_claim(
        "sufficient",
        set_analysis("seeds/adamw 1", "control", "authors"),
        set_analysis("seeds/adamw 1", "leak_free", 0.5),
    )
    lines = claim["ours"].splitlines()
    assert "Lowest, authors' control: 50.00%" in lines
    assert "Lowest, leak-free: 100.00%" in lines


def test_verdict_counts_separate_sources_and_count_a_seed_0_case_once():
    verdicts = {"muon_first_seeds": Verdict.DIFFERS, "muon_first": Verdict.DIFFERS}
    verdicts["leak"] = Verdict.NOT_RUN
    evaluations = [Evaluation(CLAIMS[key], Finding(verdicts[key], {}), []) for key in verdicts]
    counts = [pages.format_verdict_counts(evaluations, source) for source in Source]
    assert counts == ["1 differs", "", "1 not run"]


def test_catalog_has_consecutive_numbers_and_unique_ids():
    assert [claim.number for claim in CLAIMS.values()] == list(range(1, len(catalog.CLAIMS) + 1))
    assert {claim.case_of for claim in CLAIMS.values()} <= {None, *CLAIMS}


def test_diverged_run_does_not_show_prevention():
    outcome = compute_outcome(make_run(9000))
    assert expect_prevention(False, outcome, True) is Verdict.REPRODUCED
    assert describe_horizons([outcome]) == "9,000"
    outcome.diverged_step = 6000
    assert describe_horizons([outcome]) == "9,000 or divergence"
    assert expect_prevention(False, outcome, True) is Verdict.UNRESOLVED


def test_an_arm_that_collapses_before_grokking_is_confirmed_has_collapsed():
    arm = "muon_lr=0.01_readout-lr=0.001_seed2_collapse/freeze=hidden"
    run = schemas.read_run(ROOT / "results/paper" / arm / "run.json")
    assert run["summary"]["collapses"] == []
    assert compute_outcome(run).collapse_steps[0] == 11_543
    assert not compute_outcome(run | {"fork": None}).has_collapsed
