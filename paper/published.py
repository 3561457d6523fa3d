"""What the authors report. These values are shown beside ours, and never substitute for them.

Source: "Post-Grokking Collapse at the Representation-Readout Interface in Muon-Trained
Transformers", with the later revision and the run logs in github.com/Na00s/muon-grokking. Where
text and logs disagree, these are the logs' values. Accuracies are percentages.
"""

from dataclasses import dataclass, field

type Stability = tuple[int, float]  # the count of evaluations below 95%, and the lowest accuracy

TWO_HORIZONS = (30_000, 100_000)
FOUR_HORIZONS = (20_000, 30_000, 50_000, 100_000)


@dataclass(frozen=True)
class Run:
    grok_step: int | None
    first_unsolved_step: int | None = None  # the first evaluation below 95% after grokking
    by_horizon: dict[int, Stability] = field(default_factory=dict)
    freeze_step: int | None = None
    diverged_step: int | None = None


def make_run(
    grok_step: int,
    first_unsolved_step: int | None,
    *values: Stability | None,
    freeze_step: int | None = None,
) -> Run:
    """`values` are at TWO_HORIZONS or at FOUR_HORIZONS, with None before grokking."""
    horizons = TWO_HORIZONS if len(values) == 2 else FOUR_HORIZONS
    by_horizon = {step: value for step, value in zip(horizons, values, strict=True) if value}
    return Run(grok_step, first_unsolved_step, by_horizon, freeze_step)


def make_stable_run(grok_step: int, freeze_step: int | None, min_test_acc: float) -> Run:
    """A run with no evaluation below 95%. `min_test_acc` is over all of its steps."""
    return Run(grok_step, None, dict.fromkeys(FOUR_HORIZONS, (0, min_test_acc)), freeze_step)


NO_GROKKING = Run(None)  # in 100,000 steps

# fmt: off
RUNS = {  # by the labels of plan.py
    "seeds/muon 0": make_run(5400, 16200, (8, 81.55), (8, 81.55), (30, 80.79), (216, 76.05)),
    "seeds/muon 1": make_run(5300, 17900, (14, 81.65), (14, 81.65), (27, 81.65), (137, 74.18)),
    "seeds/muon 2": make_run(5400, 16200, (15, 83.33), (15, 83.33), (24, 83.33), (321, 16.27)),
    "seeds/muon 3": make_run(5400, 17000, (15, 80.49), (15, 80.49), (42, 75.90), (167, 72.63)),
    "seeds/muon 4": make_run(5400, 15500, (15, 57.79), (15, 57.79), (29, 57.79), (279, 57.79)),
    "seeds/stable-muon 0": make_stable_run(5400, 7400, 95.67),
    "seeds/stable-muon 1": make_stable_run(5300, 7300, 96.48),
    "seeds/stable-muon 2": make_stable_run(5400, 7400, 96.81),
    "seeds/stable-muon 3": make_stable_run(5400, 7400, 96.10),
    "seeds/stable-muon 4": make_stable_run(5400, 7400, 95.73),
    "seeds/adamw 0": make_run(8800, 93700, (0, 95.07), (0, 95.07), (0, 95.07), (1, 94.34)),
    "seeds/adamw 1": make_run(8300, 24200, (0, 98.05), (1, 94.59), (1, 94.59), (2, 76.56)),
    "seeds/adamw 2": make_run(4000, 22100, (0, 99.94), (1, 53.51), (1, 53.51), (2, 53.51)),
    "seeds/adamw 3": make_run(11700, 99200, (0, 98.45), (0, 95.75), (0, 95.75), (1, 27.59)),
    "seeds/adamw 4": make_stable_run(6400, None, 99.32),
    "hot-adamw/0": NO_GROKKING,
    "hot-adamw/1": make_run(1300, 4500, (156, 0.72), (256, 0.72), (456, 0.72), (956, 0.72)),
    "hot-adamw/2": make_run(3300, 19600, (5, 0.78), (105, 0.78), (305, 0.78), (805, 0.78)),
    "hot-adamw/3": NO_GROKKING,
    "hot-adamw/4": NO_GROKKING,
    "adamw-sweep/0.0003, 0.1": NO_GROKKING,
    "adamw-sweep/0.0003, 1": NO_GROKKING,
    "adamw-sweep/0.0003, 3": make_run(25500, None, (0, 95.67), (0, 95.67)),
    "adamw-sweep/0.001, 0.1": NO_GROKKING,
    "adamw-sweep/0.001, 1": make_run(52500, None, None, (0, 96.49)),
    "adamw-sweep/0.001, 3": make_run(8200, None, (0, 95.01), (0, 95.01)),
    "adamw-sweep/0.003, 0.1": make_run(49500, 55800, None, (2, 13.26)),
    "adamw-sweep/0.003, 1": make_run(8500, 26400, (1, 80.27), (4, 53.72)),
    "adamw-sweep/0.01, 0.1": make_run(62900, 63600, None, (258, 0.54)),
    "adamw-sweep/0.01, 1": make_run(6300, 7000, (218, 0.97), (918, 0.41)),
    "adamw-sweep/0.01, 3": NO_GROKKING,
    "muon-sweep/0.03, 0.03": make_run(9000, 15000, (34, 6.62), (592, 0.78)),
    "muon-sweep/0.03, 0.1": make_run(5400, 17400, (14, 80.98), (56, 69.40)),
    "muon-sweep/0.03, 0.3": make_run(7200, 21600, (1, 80.65), (2, 75.63)),
    "muon-sweep/0.01, 0.03": make_run(19500, 26000, (41, 14.74), (473, 0.83)),
    "muon-sweep/0.01, 0.1": make_run(6000, 18900, (3, 84.98), (107, 53.24)),
    "muon-sweep/0.01, 0.3": make_run(8500, 20400, (91, 76.60), (145, 76.60)),
    "muon-sweep/0.003, 0.03": make_run(19000, 23500, (56, 21.24), (130, 21.24)),
    "muon-sweep/0.003, 0.1": make_run(14400, 32200, (0, 95.17), (5, 90.07)),
    "muon-sweep/0.003, 0.3": make_run(28100, 41100, (0, 95.01), (265, 78.59)),
    "variants/modulus, adamw": make_run(31000, None, None, (0, 95.52)),
    "variants/modulus, muon": make_run(6300, 18000, (4, 80.78), (256, 15.49)),
    "variants/modulus, stable-muon": make_stable_run(6300, 8300, 95.05),
    "variants/fraction, adamw": NO_GROKKING,
    "variants/fraction, muon": make_run(15100, 15800, (22, 49.25), (171, 49.25)),
    "variants/fraction, stable-muon": make_stable_run(14500, 16500, 95.16),
    "variants/width, adamw": make_run(84800, None, None, (0, 96.38)),
    "variants/width, muon": make_run(17700, 34100, (0, 95.06), (5, 53.23)),
    "variants/width, stable-muon": make_stable_run(16500, 18500, 95.67),
    "subtraction/muon": make_run(9000, 16100, (13, 70.35), (18, 1.52)),
    "subtraction/adamw": make_run(8400, None, (0, 99.55), (0, 99.55)),
    "readout/lr 0.0001": make_run(6800, 12500, (8, 88.65), (21, 37.13)),
    "readout/lr 0.00025": make_run(5900, 18500, (4, 85.31), (30, 79.40)),
    "readout/lr 0.0005": make_run(6100, 20500, (2, 83.57), (20, 3.81)),
    "readout/wd 0": make_run(6800, 12800, (16, 86.64), (181, 33.34)),
    "readout/wd 0.1": make_run(7100, 14800, (20, 89.35), (195, 0.79)),
    "readout/wd 0.5": make_run(7800, 10000, (14, 6.07), (24, 1.12)),
    "readout/frozen alone": make_run(6500, 20200, (2, 83.13), (18, 83.13), freeze_step=8000),
    "readout/frozen with the embeddings": make_stable_run(5900, 8000, 95.34),
    "no-ns/0.3, 0.01": Run(3100, None, {40_000: (0, 97.52)}, diverged_step=24485),  # on the CPU
    "no-ns/1, 0.003": Run(6500, None, {40_000: (0, 95.60)}, diverged_step=38955),
    "no-ns/0.3, 0.01, float64": Run(3100, None, {40_000: (0, 97.06)}, diverged_step=22889),
    "no-ns/1, 0.003, float64": Run(7700, None, {40_000: (0, 95.96)}, diverged_step=29831),
    "depth2/adamw": make_run(5100, 28600, (2, 17.82), (556, 1.73)),
    "depth2/muon": make_run(2300, 4500, (35, 1.02), (145, 0.75)),
    "depth2/stable-muon": make_run(2300, None, (0, 95.14), (0, 95.14), freeze_step=4300),
    "depth4/adamw": NO_GROKKING,  # nor in 300,000
    "depth4/muon": Run(52600, 54300, {100_000: (395, 0.46), 300_000: (2368, 0.38)}),
}

PARAMETER_COUNTS = {"hidden": "196,608", "embed": "14,976", "readout": "14,464"}  # Table 1
CONFIGURATIONS = {  # Table 2 and the runs behind the other tables: hidden, embeddings, readout
    "seeds/muon 0": ("M3, selected", "0.03, 0.1", "0.001, 1", "0.00025, 1"),
    "muon-sweep/0.01, 0.1": ("M1", "0.01, 0.1", "0.001, 1", "0.00025, 1"),
    "close-up/M0": ("M0", "0.01, 0.1", "0.001, 1", "0.001, 1"),
    "seeds/adamw 0": ("A3, baseline", "0.001, 3", "0.001, 3", "0.001, 3"),
    "trajectory/A1": ("A1", "0.001, 1", "0.001, 1", "0.001, 1"),
}
CLOSE_UP = {  # Table 7
    "step": ("44,100", "44,300", "44,500", "44,700", "44,710", "44,720"),
    "train_loss": ("1.77e-07", "1.55e-07", "1.50e-07", "1.53e-07", "57.5", "6.58"),
    "hidden_grad_norm": ("2.33e-07", "2.73e-07", "4.06e-07", "8.64e-07", "25.3", "5.09"),
    "non_hidden_grad_norm": ("1.95e-05", "2.20e-05", "2.67e-05", "3.52e-05", "836", "92.6"),
    "hidden_driven": ("0.150", "0.149", "0.148", "0.146", "0.143", "0.166"),
}
ELASTICITIES = {
    "hidden": ("-0.026", "0.84"), "embed": ("+1.51", "0.98"), "readout": ("+1.47", "0.95"),
}
FIRST_UPDATE = {"hidden_driven": 0.1499, "hidden_decay": 0.1475, "hidden_net": 0.0462}
COLLAPSE_SAMPLES = {  # the same collapse, at the samples (every ten steps) before and after it
    "train_acc": (100, 21.12), "test_acc": (100, 19.04), "alone_held_out": (100, 24.78),
    "jaccard": (100, 100), "power_cosine": (100, 98.99), "family_margin": (18.14, -46.85),
}
BRANCHES = {  # Table 8: steps to the collapse, lowest and final test, largest gradient
    "control": ("700", "16.77", "100.00", "913"),
    "freeze=hidden": ("none", "99.07", "99.08", "2.79e-05"),
    "freeze=token,position,readout": ("none", "100.00", "100.00", "0"),
    "freeze=token": ("910", "34.74", "99.90", "3279"),
    "freeze=position": ("760", "37.78", "99.92", "324"),
    "freeze=readout": ("none", "100.00", "100.00", "4.94e-06"),
    "freeze=token,position": ("1,290", "40.80", "100.00", "348"),
}
MODE_COUNTS = {  # Table 11
    "addition": "112", "subtraction": "112", "a_only": "112", "b_only": "112",
    "constant": "1", "generic": "12,320",
}
INTERVENTIONS = {  # Table 12
    "relocate": "2.64", "scramble_pairs": "0.19", "scramble_channels": "0.78",
    "scramble_pairs_in_full_state": "1.05", "scramble_channels_in_full_state": "1.75",
}
FAMILIES = {  # Table 13: alone, removed
    "addition": ("100.00", "1.71 [0.67, 4.24]"),
    "subtraction": ("0.88", "99.61 [95.79, 100]"),
    "a_only": ("0.88", "99.85 [97.76, 100]"),
    "b_only": ("0.88", "99.85 [97.72, 100]"),
    "constant": ("0.88", None),
    "generic": ("3.28 [0.78, 14.21]", "99.99 [99.78, 100]"),
}
OPERATIONS = {  # Table 14: checkpoints; (k, k) and (k, -k) alone; each removed; generic alone
    "addition, depths 2 and 4": ("11", "100.00", "0.88", "1.34", "98.26", "1.38"),
    "addition, depth 1": ("6", "100.00", "0.88", "1.51", "97.51", "1.59"),
    "subtraction, depth 1": ("4", "0.88", "100.00", "99.68", "2.54", "2.38"),
}
DISPERSION = {  # Table 15: checkpoints, effective pairs, family, top-five and strongest-pair shares
    "seeds/adamw 0": ("6", "4.95 [3.68, 10.20]", "91.0", "93.7", "39.7"),
    "seeds/muon 0": ("8", "326.09 [96.91, 578.90]", "28.0", "13.1", "4.0"),
    "subtraction/adamw": ("5", "2.54 [2.45, 2.72]", "95.4", "96.5", None),
    "subtraction/muon": ("10", "211.46 [33.25, 377.24]", "27.7", "16.0", None),
    "no-ns/*": ("13", "4.11 [2.04, 6.05]", "66.5", "94.0", "56.6"),
}
OTHER_FAMILY = {  # the logs' lowest and highest share of the other operation's family
    "seeds/adamw 0": (0.1, 7.8), "seeds/muon 0": (2.5, 8.4),
    "subtraction/adamw": (0.0, 0.3), "subtraction/muon": (5.9, 17.7),
}
STRONGEST_PAIR_SHARES = {  # Figure 4
    "seeds/adamw 0": 80.1, "seeds/muon 0": 7.9, "no-ns/0.3, 0.01": 58.9,
}
SEED_SPECTRA = {  # the five-seed study: effective pairs, and pairs needed (the seven-prefix bound)
    "muon": ("385.85 [203.03, 555.98]", "12.5 [3, 17]"),
    "stable-muon": ("343.96", "11 [8, 19]"),
    "adamw": ("4.40 [2.57, 10.29]", "3 [2, 4]"),
}
TRAJECTORY = {  # before grokking (A1), held out: model, family alone, its top five, family share
    1000: ("0.11", "83.80", "3.50", "0.85"),
    3000: ("0.30", "95.14", "4.91", "1.05"),
    20000: ("0.29", "97.00", "19.48", "1.66"),
    30000: ("2.08", "98.97", "70.73", "11.08"),
    37000: ("100", "100", "100", "70.62"),
}
# Table 16, depth 4: the step, then pairs in the top 20 / share / family alone / model of each run
PAIR_CHECKPOINTS = {
    "the fork": ("126,200", "11 / 83.95 / 100 / 94.07", "11 / 83.95 / 100 / 94.07"),
    "first below 10%": ("160,000", "1 / 11.88 / 2.65 / 3.29", "12 / 89.33 / 100 / 98.97"),
    "lowest": ("180,000", "0 / 0.32 / 0.88 / 0.97", "12 / 88.32 / 100 / 97.95"),
    "best after that": ("230,000", "4 / 67.69 / 100 / 98.41", "12 / 90.78 / 100 / 99.47"),
    "last": ("300,000", "3 / 20.38 / 100 / 45.85", "12 / 90.69 / 100 / 98.89"),
}
RESCUE_FACTOR = 2.55  # the factor on the family that brings that last checkpoint to 95%
# That pair's last step, each family under the other readout, the readout cosine, and the patch
CROSS_READOUT = "300,000", "0.88", "0.88", "-0.028", "99.99 / 5.05"
MARGINS = {  # Table 17, depth 4, control and frozen: mean / on correct / on wrong / share positive
    "full": ("-0.71 / 2.15 / -3.13 / 0.46", "11.61 / 11.76 / -1.67 / 0.99"),
    "task": ("5.72 / 5.30 / 6.08 / 1.00", "19.28 / 19.30 / 17.18 / 1.00"),
    "remainder": ("-6.43 / -3.15 / -9.21 / 0.05", "-7.67 / -7.54 / -18.86 / 0.06"),
}
TIMING = {  # on Apple MPS: ms per step, seconds to grok
    "depth2/adamw": ("33.06", "170"), "depth2/muon": ("57.81", "133"),
    "depth4/adamw": ("61.68", "over 19,768"), "depth4/muon": ("110.87", "5,856"),
}
STAGES = {  # depth-4 Muon at step 53,000, one draw: relocated, phases per pair, zeroed
    "block0.attn_write": ("99.30", "99.30", "86.31"),
    "block1.attn_write": ("99.33", "99.29", "0.94"),
    "block2.attn_write": ("99.29", "99.30", "0.44"),
    "block2.mlp_act": ("1.66", "0.00", "1.19"),
    "block2.mlp_write": ("0.95", "0.00", "1.19"),
    "block3.attn_write": ("3.58", "0.00", "58.44"),
}
DIRECT_READOUT = {  # ranges over solved checkpoints: after earlier blocks, after the last
    "depth2/adamw": ("0.7-0.9", "99.99-100"), "depth2/muon": ("0.8-5.1", "95.8-99.95"),
    "depth2/stable-muon": ("1.3-5.2", "96.4-99.4"), "depth4/muon": ("0.8-18.0", "95.1-99.3"),
}
# The depth-4 pair, by the number of evaluations after the fork: mean, lowest, share below 95%.
# The first two are the lengths of our forks, and are computed from the start of their logs.
PAIR_ACCURACIES = {
    290: {"control": ("81.4", "1.13", "47.6"), "frozen": ("97.2", "70.04", "12.1")},
    340: {"control": ("71.4", "0.88", "55.3"), "frozen": ("97.4", "70.04", "10.6")},
    1738: {"control": ("48.07", "0.51", "86.5"), "frozen": ("97.50", "63.07", "10.1")},
}
COLLAPSE_STEPS = 17494, 17721, 18069, 16308, 16056  # the revision: the selected run, by seed
SWAPS = {  # the revision, by seed: W0 h0, W0 h1, W1 h0, W1 h1, mean part, centred part, refitted
    0: ("95.49", "96.39", "31.86", "31.87", "32.11", "95.26", "98.72"),
    1: ("94.14", "94.18", "13.56", "9.09", "9.42", "92.48", "98.20"),
    2: ("99.99", "100.00", "1.01", "0.93", "0.93", "100.00", "100.00"),
    3: ("89.54", "91.01", "50.80", "53.60", "53.34", "87.20", "98.77"),
    4: ("91.34", "98.66", "66.75", "66.33", "66.07", "98.46", "100.00"),
}
# The revision's class-normalized lookup table: the family alone and removed, the worst single pair,
# and fourier.RANDOM_EDITS
NORMALIZED_LOOKUP_TABLE = "100", "29.99", "100", "3.16", "0", "0.89"
FAILING_BASIS_ERROR = "5", "[1.10, 25.63]"  # seeds, and the range of the fitted map's error
HEALTHY_BASIS_ERROR = "5", "[1.18, 32.66]"
ABLATION_FAMILY = "100", "1.18"  # without Newton-Schulz: the family alone, and removed
# fmt: on
