"""The metrics of a trained model: task accuracy, the placement of red, and the effect of removal.

Each prompt is evaluated alone, from position 0. schemas.py defines every stored key.
"""

import numpy as np
import torch
from numpy import ndarray as Array

from . import grammar
from .grammar import (
    COLOUR_COUNT,
    EQUALS,
    FIRST_COLOUR_TOKEN,
    FIRST_OP_TOKEN,
    OP1,
    OP2,
    OP_WORD,
    OPS,
    PARTNER_COUNT,
    Lines,
)
from .model import ANCHOR_TEMPERATURE, OPERATORS, Model, Operator
from .schemas import (
    OP2_WALK_SUFFIX,
    Decodability,
    ModelScores,
    PlacementScores,
    RemovalScores,
    RetentionScores,
    TaskScores,
)


@torch.no_grad()
def run_prompts(
    model: Model, lines: Lines, operator: Operator = lambda h: h
) -> tuple[Array, Array]:
    """The probability of each colour as the answer (N, 216), and the states (slices, N, 4, 64).
    The softmax is over the whole vocabulary, so a row of probabilities sums to less than 1."""
    probabilities = []
    states = []
    for prompts in torch.from_numpy(lines.prompts).split(1024):
        logits, slices = model(prompts, operator)
        token_probabilities = logits[:, EQUALS].double().softmax(-1)
        probabilities.append(token_probabilities[:, FIRST_COLOUR_TOKEN:FIRST_OP_TOKEN])
        states.append(torch.stack(slices))
    return torch.cat(probabilities).numpy(), torch.cat(states, 1).numpy()


def compute_mean(values: Array) -> float:
    """The mean, or NaN if `values` is empty."""
    return float(values.mean()) if len(values) else np.nan


# ---------------------------------------------------------------------------------------- the task


def compute_exact_match(probabilities: Array, lines: Lines) -> Array:
    """The probability that a sample from the model equals a sample of the true answer: (N,)."""
    return (probabilities * lines.answer_distribution).sum(-1)


def normalize_over_colours(probabilities: Array) -> Array:
    return probabilities / probabilities.sum(-1, keepdims=True)


def compute_calibration(probabilities: Array, lines: Lines) -> tuple[float, float]:
    """KL(true || model) and the probability of the nearest answer, each averaged over the lines
    that have more than one possible answer."""
    target = lines.answer_distribution  # (N, 216)
    is_stochastic = (target > 0).sum(-1) > 1
    log_ratio = np.log(np.where(target > 0, target / normalize_over_colours(probabilities), 1))
    kl = (target * log_ratio).sum(-1)
    p_mode = probabilities[np.arange(len(lines)), lines.nearest_answer]
    return compute_mean(kl[is_stochastic]), compute_mean(p_mode[is_stochastic])


def score_task(model: Model) -> TaskScores:
    scores: TaskScores = {"kl": {}, "p_mode": {}, "eem": {}, "eem_seen": {}, "ceiling": {}}
    for op in OPS:
        held_out = grammar.build_task_set(op)
        probabilities, _ = run_prompts(model, held_out)
        scores["kl"][op], scores["p_mode"][op] = compute_calibration(probabilities, held_out)
        scores["eem"][op] = compute_mean(compute_exact_match(probabilities, held_out))
        ceiling = compute_exact_match(held_out.answer_distribution, held_out)
        scores["ceiling"][op] = compute_mean(ceiling)

        trainable = grammar.build_task_set(op, trainable=True)
        probabilities, _ = run_prompts(model, trainable)
        scores["eem_seen"][op] = compute_mean(compute_exact_match(probabilities, trainable))
    return scores


# --------------------------------------------------------------------------------------- placement


def compute_margin(alignment: Array, lines: Lines, whole_line: bool) -> float:
    """m_line: the mean `alignment` (slices, N, 4) of labelled lines minus that of all lines, at
    the role where the difference is largest, averaged over slices."""
    colours = [lines.a, lines.b, lines.nearest_answer] if whole_line else [lines.a, lines.b]
    p_labelled = 1 - np.prod(1 - grammar.compute_label_probability(np.array(colours)), 0)  # (N,)
    difference = np.average(alignment, 1, p_labelled) - alignment.mean(1)  # (slices, 4)
    return float(difference.max(-1).mean())


def score_placement(
    alignment: Array, lines: Lines, whole_line: bool, role: int = OP1
) -> PlacementScores:
    """From the `alignment` (slices, N, 4) of `lines`, which must be the walk of `role`."""
    alignment = alignment.astype(float)
    # The fraction of the anchor term's gradient that each role receives, and its mean over lines
    # under three weightings.
    exponentials = np.exp(alignment / ANCHOR_TEMPERATURE)
    share = exponentials / exponentials.sum(-1, keepdims=True)  # (slices, N, 4)
    p_op1 = grammar.compute_label_probability(lines.a)
    p_op2 = grammar.compute_label_probability(lines.b)
    share_if_op1_labels = np.average(share, 1, p_op1 * (1 - p_op2))  # (slices, 4)
    share_if_op2_labels = np.average(share, 1, (1 - p_op1) * p_op2)
    walk_colours = lines.a if role == OP1 else lines.b
    share_if_red = np.average(share, 1, grammar.compute_redness(walk_colours) ** 8)

    colour_alignment = alignment[..., role].mean(0).reshape(COLOUR_COUNT, PARTNER_COUNT).mean(1)
    red_similarity = grammar.compute_red_similarity(np.arange(COLOUR_COUNT))
    non_red = grammar.classify_lines(lines)["non_red"]
    return {
        "m_line": compute_margin(alignment, lines, whole_line),
        "grading_r2": float(np.corrcoef(colour_alignment, red_similarity)[0, 1] ** 2),
        "contrast": float((share_if_op2_labels - share_if_op1_labels)[1:, OP2].mean()),
        "lead": float(share_if_op1_labels[0, OP1]),
        "latch": float(share_if_red[1:, [OP_WORD, EQUALS]].mean(0).max()),  # the authors' code
        "latch_at_op1": float(share[1:, non_red, OP1].mean()),  # the authors' glossary
        "alpha_bar": float(alignment[..., OP1].mean()),
    }


def compute_quick_margin(model: Model, whole_line: bool) -> float:
    """m_line on only the first mix line of each colour, which is cheap enough to log in training.
    It is much higher than the full m_line, so the two are not comparable."""
    lines = grammar.build_walk("mix")[::PARTNER_COUNT]
    _, states = run_prompts(model, lines)
    return compute_margin(states[..., 0].astype(float), lines, whole_line)


def score_retention(steps: list[int], margins: list[float]) -> RetentionScores:
    """From the quick margins logged at `steps`. The loss weights anneal from 90% of the run."""
    margin_before_anneal = margins[np.searchsorted(steps, 0.9 * steps[-1], "right") - 1]
    return {
        "peak_margin": max(margins),
        "retention": margins[-1] / max(margins),
        "anneal_retention": margins[-1] / margin_before_anneal,
    }


def get_syntax_components(weight: torch.Tensor) -> dict[str, float]:
    """The absolute first coordinate of each syntax word's row of the embedding or the readout."""
    rows = enumerate(grammar.SYNTAX_WORDS, FIRST_OP_TOKEN)
    return {word: abs(weight[token, 0].item()) for token, word in rows}


def compute_probe_r2(states: Array, target: Array, levels: Array) -> float:
    """The R^2 of a ridge regression from `states` (N, 64) to one channel, `target` (N,).

    Each level is predicted by a fit on the lines that contain it nowhere in `levels` (N, 3): that
    channel of op1, op2 and the answer. A lookup table therefore scores 0.
    """
    predicted = np.empty(len(target))
    for level in np.unique(target):
        is_training_line = (levels != level).all(-1)
        x = states[is_training_line].astype(float)
        y = target[is_training_line]
        centred = x - x.mean(0)
        slope = np.linalg.solve(centred.T @ centred + 0.01 * np.eye(x.shape[1]), centred.T @ y)
        predicted[target == level] = (states[target == level] - x.mean(0)) @ slope + y.mean()
    return float(np.clip(1 - np.square(predicted - target).mean() / target.var(), 0, 1))


def score_decodability(states: Array, lines: Lines) -> Decodability:
    """The probe R^2 of each colour of a line, averaged over blocks and channels."""
    colours = np.stack([lines.a, lines.b, lines.nearest_answer], 1)
    rgb = grammar.get_rgb(colours) / 15  # (N, 3 colours, 3 channels)

    def compute_mean_r2(colour_index: int, role: int) -> float:
        r2_values = [
            compute_probe_r2(h[:, role], rgb[:, colour_index, channel], rgb[..., channel])
            for h in states[1:]
            for channel in range(3)
        ]
        return float(np.mean(r2_values))

    return {
        "op1": compute_mean_r2(0, OP1),
        "op2": compute_mean_r2(1, OP2),
        "answer": compute_mean_r2(2, EQUALS),
    }


# ----------------------------------------------------------------------------------------- removal


def score_removal(clean: Array, edited: Array, lines: Lines) -> RemovalScores:
    """From the answer probabilities (N, 216) without an operator, `clean`, and with it."""
    groups = grammar.classify_lines(lines)
    removal = groups["removal"]
    match_before = compute_exact_match(clean, lines)
    match_after = compute_exact_match(edited, lines)
    decrease = match_before - match_after
    answers = lines.nearest_answer[removal, None]
    distances = grammar.compute_distance(answers, np.arange(COLOUR_COUNT))  # (removal lines, 216)

    def compute_kept_fraction(mask: Array) -> float:
        return compute_mean(match_after[mask]) / compute_mean(match_before[mask])

    return {
        "kept": compute_kept_fraction(removal),
        "kept_red_op1": compute_kept_fraction(removal & lines.is_op1_redder),
        "kept_red_op2": compute_kept_fraction(removal & ~lines.is_op1_redder),
        "kept_hue": compute_kept_fraction(groups["hue_removal"]),
        "deficit": compute_mean(decrease[groups["non_red"]]),
        "deficit_without_red_answers": compute_mean(
            decrease[groups["non_red"] & ~groups["red_answer"]]
        ),
        "red_answer_loss": compute_mean(decrease[groups["red_answer"]]),
        "answer_move": compute_mean((normalize_over_colours(edited[removal]) * distances).sum(-1)),
    }


def score_operators(model: Model, op: str) -> dict[str, RemovalScores]:
    """The removal scores of each operator, on the probe lines of `op`."""
    lines = grammar.build_probe_set(op)
    groups = grammar.classify_lines(lines)
    lines = lines[groups["red"] | groups["non_red"]]  # no removal score uses the other lines
    clean, _ = run_prompts(model, lines)
    scores = {}
    for name, operator in OPERATORS.items():
        edited, _ = run_prompts(model, lines, operator)
        scores[name] = score_removal(clean, edited, lines)
    return scores


# -------------------------------------------------------------------------------------- all scores


def score_model(model: Model, whole_line: bool) -> ModelScores:
    """Every score that depends only on the final weights. `whole_line` is Config.whole_line."""

    def score_walk(op: str, role: int) -> PlacementScores:
        lines = grammar.build_walk(op, role)
        _, states = run_prompts(model, lines)
        return score_placement(states[..., 0], lines, whole_line, role)

    placement = {}
    for op in OPS:
        placement[op] = score_walk(op, OP1)
        if op in grammar.ORDERED_OPS:
            placement[op + OP2_WALK_SUFFIX] = score_walk(op, OP2)
    removal = {op: score_operators(model, op) for op in OPS}
    mix_lines = grammar.build_walk("mix")
    _, mix_states = run_prompts(model, mix_lines)
    colour_alignment = mix_states[:, ::PARTNER_COUNT, OP1, 0].mean(0)  # (216,)
    return {
        **placement["mix"],
        **score_task(model),
        "kept": {op: removal[op]["projection"]["kept"] for op in OPS},
        "deficit": {op: removal[op]["projection"]["deficit"] for op in OPS},
        "removal": {name: {op: removal[op][name] for op in OPS} for name in OPERATORS},
        "placement": placement,
        "alignment_by_colour": colour_alignment.astype(float).round(4).tolist(),
        "decodability": score_decodability(mix_states, mix_lines),
        "embedding_component": get_syntax_components(model.embedding),
        "readout_component": get_syntax_components(model.readout),
    }
