"""The data: 216 colours, eleven colour operations, the training corpus and the evaluation sets.

A line is six tokens: the first operand (op1), the op word, the second operand (op2), `=`, the
answer and a newline. A token's index in its line is its role. An RGB channel has one of the levels
0, 3, ..., 15, and a colour is the index 36 (R / 3) + 6 (G / 3) + B / 3.
"""

from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from itertools import permutations

import numpy as np
from numpy import ndarray as Array

CHANNEL_OPS = ("mix", "screen", "multiply", "lighten", "darken", "difference", "exclusion")
UNORDERED_OPS = (*CHANNEL_OPS, "hsvmix")
ORDERED_OPS = ("hue-hsv", "sat-hsv", "value-hsv")  # one HSV attribute from op2, the rest from op1
OPS = (*UNORDERED_OPS, *ORDERED_OPS)
SYNTAX_WORDS = (*OPS, "=", "newline")  # in token order, from FIRST_OP_TOKEN

COLOUR_COUNT = 216
PARTNER_COUNT = 27  # probe lines for each colour
TOLERANCE = 1e-9  # keeps threshold comparisons independent of rounding error

PAD_TOKEN = 0
FIRST_COLOUR_TOKEN = 1
FIRST_OP_TOKEN = FIRST_COLOUR_TOKEN + COLOUR_COUNT
EQUALS_TOKEN = FIRST_OP_TOKEN + len(OPS)
NEWLINE_TOKEN = EQUALS_TOKEN + 1

LINE_LENGTH = 6
OP1, OP_WORD, OP2, EQUALS, ANSWER = range(5)  # roles; the logits at EQUALS predict the answer


class RandomStream(IntEnum):
    """A generator is seeded with [seed, stream, ...], so that the streams are independent."""

    HOLD_OUT = 0
    CORPUS = 1
    PROBES = 2
    TASKS = 3
    BATCHES = 4
    VALIDATION = 5


# ----------------------------------------------------------------------------------------- colours


def get_rgb(colour: Array) -> Array:
    """The channels of colour indices, on the scale 0..15: (...) -> (..., 3)."""
    return 3.0 * np.stack([colour // 36, colour // 6 % 6, colour % 6], -1)


def round_to_colour(rgb: Array) -> Array:
    """The index of the nearest colour: (..., 3) -> (...). Ties round to level 0, 6 or 12."""
    return np.round(rgb / 3).astype(int) @ [36, 6, 1]


def compute_distance(a: Array, b: Array) -> Array:
    """The Euclidean distance between colours `a` and `b` in the unit RGB cube."""
    return np.linalg.norm(get_rgb(a) - get_rgb(b), axis=-1) / 15


def compute_redness(colour: Array) -> Array:
    r, g, b = np.moveaxis(get_rgb(colour) / 15, -1, 0)
    return r * (1 - g / 2 - b / 2)


def compute_label_probability(colour: Array) -> Array:
    """The probability that `colour` causes its line to be labelled "red": 0.04 for pure red."""
    return 0.04 * compute_redness(colour) ** 8


def convert_rgb_to_hsv(rgb: Array) -> tuple[Array, Array, Array]:
    """Hue, saturation and value, each in [0, 1]. Every grey has hue 0, the hue of red."""
    r, g, b = np.moveaxis(rgb / 15, -1, 0)
    value = rgb.max(-1) / 15
    chroma = np.ptp(rgb, axis=-1) / 15
    divisor = np.where(chroma > 0, chroma, 1)
    sector = np.select(
        [value == r, value == g], [(g - b) / divisor, 2 + (b - r) / divisor], 4 + (r - g) / divisor
    )
    return sector / 6 % 1, chroma / np.where(value > 0, value, 1), value


def convert_hsv_to_rgb(hue: Array, saturation: Array, value: Array) -> Array:
    sector = (6 * hue[..., None] + [5, 3, 1]) % 6  # (..., 3)
    attenuation = np.minimum(sector, 4 - sector).clip(0, 1)
    return 15 * value[..., None] * (1 - saturation[..., None] * attenuation)


def compute_red_similarity(colour: Array) -> Array:
    """The target of grading_r2 (the published sim^1.5): similarity to red by hue and chroma."""
    hue, saturation, value = convert_rgb_to_hsv(get_rgb(colour))
    chroma = saturation * value
    hue_similarity = np.maximum(0, 1 - 4 * np.minimum(hue, 1 - hue))
    hue_weight = (1 + chroma) / 2
    return ((hue_weight * hue_similarity + 1 - hue_weight) * chroma) ** 1.5


# --------------------------------------------------------------------------------------------- ops


def apply_op(op: str, x: Array, y: Array) -> Array:
    """The RGB result of `op`, not yet rounded to a colour: (..., 3), (..., 3) -> (..., 3)."""
    h1, s1, v1 = convert_rgb_to_hsv(x)
    h2, s2, v2 = convert_rgb_to_hsv(y)

    def compute_mean_hue() -> Array:
        """The circular mean weighted by chroma, or the hue of `x` if the two cancel."""
        z = s1 * v1 * np.exp(2j * np.pi * h1) + s2 * v2 * np.exp(2j * np.pi * h2)
        return np.where(abs(z) > TOLERANCE, np.angle(z) / (2 * np.pi) % 1, h1)

    formulas = {
        "mix": lambda: (x + y) / 2,
        "screen": lambda: 15 - (15 - x) * (15 - y) / 15,
        "multiply": lambda: x * y / 15,
        "lighten": lambda: np.maximum(x, y),
        "darken": lambda: np.minimum(x, y),
        "difference": lambda: abs(x - y),
        "exclusion": lambda: x + y - 2 * x * y / 15,
        "hsvmix": lambda: convert_hsv_to_rgb(compute_mean_hue(), (s1 + s2) / 2, (v1 + v2) / 2),
        "hue-hsv": lambda: convert_hsv_to_rgb(h2, s1, v1),
        "sat-hsv": lambda: convert_hsv_to_rgb(h1, s2, v1),
        "value-hsv": lambda: convert_hsv_to_rgb(h1, s1, v2),
    }
    # Floating-point error would otherwise move exact results off their level, and break ties.
    return formulas[op]().round(9)


@cache
def tabulate_op(op: str) -> Array:
    """`apply_op` on every ordered pair of colours: (216, 216, 3)."""
    a, b = np.indices((COLOUR_COUNT, COLOUR_COUNT))
    return apply_op(op, get_rgb(a), get_rgb(b))


def compute_answer_distribution(rgb: Array) -> Array:
    """Stochastic rounding: each channel rounds to one of its two adjacent levels, independently and
    without bias. (N, 3) -> (N, 216)."""
    level_probabilities = np.maximum(0, 1 - abs(rgb[..., None] / 3 - np.arange(6)))  # (N, 3, 6)
    joint = np.einsum("nr,ng,nb->nrgb", *level_probabilities.swapaxes(0, 1))  # (N, 6, 6, 6)
    return joint.reshape(-1, COLOUR_COUNT)


def compute_op_relevance(op: str) -> Array:
    """The fractions of pairs on which 0, 1, 2, and 3 or more other ops give the answer of `op`."""
    answers = round_to_colour(tabulate_op(op))  # (216, 216)
    match_count = sum(
        round_to_colour(tabulate_op(other)) == answers for other in OPS if other != op
    )
    return np.bincount(np.minimum(match_count, 3).ravel(), minlength=4) / COLOUR_COUNT**2


# ------------------------------------------------------------------------------------------ corpus


@cache
def get_held_out_mask(op: str) -> Array:
    """A fifth of the unordered pairs of `op`, marked in both orders: (216, 216) of bool."""
    pairs = np.transpose(np.triu_indices(COLOUR_COUNT))
    rng = np.random.default_rng([0, RandomStream.HOLD_OUT, OPS.index(op)])
    a, b = rng.permutation(pairs)[: len(pairs) // 5].T
    mask = np.zeros((COLOUR_COUNT, COLOUR_COUNT), bool)
    mask[a, b] = True
    return mask | mask.T


def encode_lines(op_index: Array | int, a: Array, b: Array, answer: Array) -> Array:
    """The tokens of N lines, from their op indices and three colours each: (N, 6)."""
    columns = np.broadcast_arrays(
        FIRST_COLOUR_TOKEN + a,
        FIRST_OP_TOKEN + op_index,
        FIRST_COLOUR_TOKEN + b,
        EQUALS_TOKEN,
        FIRST_COLOUR_TOKEN + answer,
        NEWLINE_TOKEN,
    )
    return np.stack(columns, -1)


def build_corpus(line_count: int) -> Array:
    """Lines sampled uniformly from those not held out: (line_count, 6). Each answer is rounded
    once, here. The corpus does not depend on the run's seed."""
    rng = np.random.default_rng([0, RandomStream.CORPUS])
    trainable = np.argwhere(~np.stack([get_held_out_mask(op) for op in OPS]))  # rows of (op, a, b)
    op_index, a, b = rng.choice(trainable, line_count).T
    rgb = np.stack([tabulate_op(op) for op in OPS])[op_index, a, b]  # (line_count, 3)
    level_index = rgb // 3 + (rng.random(rgb.shape) < rgb % 3 / 3)
    return encode_lines(op_index, a, b, round_to_colour(3 * level_index))


# --------------------------------------------------------------------------------- evaluation sets


@dataclass(frozen=True)
class Lines:
    """N lines of one op."""

    op: str
    a: Array  # (N,), the colours at op1
    b: Array  # (N,), the colours at op2

    def __getitem__(self, index: Array | slice) -> Lines:
        return Lines(self.op, self.a[index], self.b[index])

    def __len__(self) -> int:
        return len(self.a)

    @property
    def nearest_answer(self) -> Array:
        return round_to_colour(tabulate_op(self.op)[self.a, self.b])  # (N,)

    @property
    def answer_distribution(self) -> Array:
        return compute_answer_distribution(tabulate_op(self.op)[self.a, self.b])  # (N, 216)

    @property
    def prompts(self) -> Array:
        tokens = encode_lines(OPS.index(self.op), self.a, self.b, self.nearest_answer)
        return tokens[:, :ANSWER]  # (N, 4)

    @property
    def is_op1_redder(self) -> Array:
        return compute_redness(self.a) >= compute_redness(self.b) - TOLERANCE  # (N,)


def build_task_set(op: str, trainable: bool = False) -> Lines:
    """256 distinct pairs in random operand order, held out unless `trainable`."""
    rng = np.random.default_rng([0, RandomStream.TASKS, OPS.index(op), trainable])
    candidates = np.argwhere(np.triu(get_held_out_mask(op) != trainable))
    pairs = rng.choice(candidates, 256, replace=False)
    return Lines(op, *rng.permuted(pairs, axis=1).T)


def build_walk(op: str, role: int = OP1) -> Lines:
    """Every colour in order at `role`, each with 27 partners: 5,832 lines, held out or not.
    For mix, the partners are the colours for which the answer needs no rounding."""
    if op == "mix":
        partners = np.nonzero((tabulate_op(op) % 3 == 0).all(-1))[1]
    else:
        rng = np.random.default_rng([0, RandomStream.PROBES])  # reproduces the authors' sample
        partners = np.concatenate(
            [rng.choice(COLOUR_COUNT, PARTNER_COUNT, replace=False) for _ in range(COLOUR_COUNT)]
        )
    colours = np.arange(COLOUR_COUNT).repeat(PARTNER_COUNT)
    return Lines(op, colours, partners) if role == OP1 else Lines(op, partners, colours)


def build_probe_set(op: str) -> Lines:
    """The op1 walk, followed by the op2 walk if `op` is ordered."""
    lines = build_walk(op)
    if op in ORDERED_OPS:
        return Lines(op, np.append(lines.a, lines.b), np.append(lines.b, lines.a))
    return lines


def compute_answer_shift(lines: Lines, transform: Array) -> Array:
    """The distance that each answer moves when the RGB of the redder operand is multiplied by the
    (3, 3) matrix `transform`: (N,)."""
    a = np.where(lines.is_op1_redder, round_to_colour(get_rgb(lines.a) @ transform), lines.a)
    b = np.where(lines.is_op1_redder, lines.b, round_to_colour(get_rgb(lines.b) @ transform))
    return compute_distance(Lines(lines.op, a, b).nearest_answer, lines.nearest_answer)


def compute_shift_without_red(lines: Lines) -> Array:
    """The distance that each answer moves when R of the redder operand is set to 0: (N,)."""
    return compute_answer_shift(lines, np.diag([0, 1, 1]))


def classify_lines(lines: Lines) -> dict[str, Array]:
    """The (N,) boolean mask of each group of lines."""
    redness = np.maximum(compute_redness(lines.a), compute_redness(lines.b))
    red = redness >= 0.8 - TOLERANCE
    non_red = redness <= 0.2 + TOLERANCE
    hue_shifts = [compute_answer_shift(lines, np.array(rows)) for rows in permutations(np.eye(3))]
    return {
        "red": red,
        "non_red": non_red,
        # The answer depends on the red operand's R or, by the rule of Ex 2.2.11, on its hue.
        "removal": red & (compute_shift_without_red(lines) >= 0.4 - TOLERANCE),
        "hue_removal": red & (np.max(hue_shifts, 0) >= 0.4 - TOLERANCE),
        "red_answer": non_red & (compute_redness(lines.nearest_answer) >= 0.8 - TOLERANCE),
    }
