"""The TypedDicts of score.json, weights.pt and checkpoint.pt, and the functions that read them.

A score that is undefined is NaN in memory and null in score.json. "Alignment" is a state's first
coordinate, and a role's "share" is its fraction of the anchor term's gradient.
"""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NotRequired, TypedDict

from torch import Tensor

from grok_collapse import storage
from grok_collapse.schemas import UNRECORDED, CodeVersions, Environment, Fingerprint
from grok_collapse.storage import CorruptFileError
from grok_collapse.validation import validate_record

from .grammar import COLOUR_COUNT, OPS, ORDERED_OPS, SYNTAX_WORDS
from .model import OPERATORS

type ScoreByOp = dict[str, float]

OP2_WALK_SUFFIX = ", op2 walk"  # appended to an ordered op's name, as a key of `placement`


class Recipe(TypedDict):
    """The fields of training.Config."""

    condition: str
    seed: int
    epochs: int
    lines: int
    layers: int


class CodeHistory(TypedDict):
    """The versions of the code that trained a run."""

    code: CodeVersions
    code_changed_at: list[int]  # the steps at which --resume accepted changed code


# -------------------------------------------------------------------------------------- score.json


class TaskScores(TypedDict):
    kl: ScoreByOp  # KL(true || model) on the held-out pairs that need rounding
    p_mode: ScoreByOp  # the probability of the nearest answer on the same pairs
    eem: ScoreByOp  # expected exact match on held-out pairs
    eem_seen: ScoreByOp  # the same on trainable pairs
    ceiling: ScoreByOp  # the eem of the true distribution itself


class PlacementScores(TypedDict):
    m_line: float  # the alignment of labelled lines minus that of all lines
    grading_r2: float  # the squared correlation of a colour's alignment with its similarity to red
    contrast: float  # op2's share if op2 causes the label, minus its share if op1 does
    lead: float  # op1's share in the embedding slice, if op1 causes the label
    latch: float  # in red lines, the share of the op word or of `=`, whichever is larger
    latch_at_op1: float  # op1's share in non-red lines
    alpha_bar: float  # the mean alignment of all colours at op1


class RemovalScores(TypedDict):
    kept: float  # on removal lines, the eem with the operator divided by the eem without it
    kept_red_op1: float  # the same, where op1 is the red operand
    kept_red_op2: float
    kept_hue: float  # the same, on hue lines
    deficit: float  # on non-red lines, the eem without the operator minus the eem with it
    deficit_without_red_answers: float
    red_answer_loss: float  # the deficit on red-answer lines
    answer_move: float  # on removal lines, the expected distance from the nearest answer


class Decodability(TypedDict):
    """The R^2 of a linear probe for each colour of a line."""

    op1: float
    op2: float
    answer: float


class ModelScores(PlacementScores, TaskScores):
    """The scores of the final weights. The inherited placement scores are those of mix."""

    kept: ScoreByOp  # under the projection operator
    deficit: ScoreByOp  # under the projection operator
    removal: dict[str, dict[str, RemovalScores]]  # by operator, then by op
    placement: dict[str, PlacementScores]  # by walk
    alignment_by_colour: list[float]  # at op1, averaged over slices
    decodability: Decodability
    embedding_component: dict[str, float]  # by syntax word, the absolute alignment of its row
    readout_component: dict[str, float]


class RetentionScores(TypedDict):
    peak_margin: float  # the largest quick_margin of the log
    retention: float  # the last quick_margin divided by the largest
    anneal_retention: float  # the last divided by the one before the loss weights anneal


class Log(TypedDict):
    step: list[int]
    validation_loss: list[float]
    quick_margin: list[float]


class RunScores(Recipe, CodeHistory, RetentionScores, ModelScores):
    steps: int
    env: Environment
    edited: NotRequired[bool]  # format 2 only: the run used a modified model
    log: Log


# -------------------------------------------------------------------- weights.pt and checkpoint.pt


class LogRow(TypedDict):
    step: int
    validation_loss: float
    quick_margin: float


class Weights(TypedDict):
    recipe: Recipe
    model: dict[str, Tensor]
    output: NotRequired[Tensor]  # the logits of two prompts, which loading verifies


class Checkpoint(Weights, CodeHistory):
    optimizer: dict[int, dict[str, Tensor]]  # the "state" of Adam's state_dict
    step: int
    log: list[LogRow]
    next_fingerprint: NotRequired[Fingerprint]  # of the steps after this checkpoint; from format 5


# ----------------------------------------------------------------------------------------- reading


def migrate_code_history(content: dict[str, object]) -> None:
    if content["format"] in (1, 2):  # no `code`, or a digest that cannot be recomputed
        content["code"] = {"training.py": [UNRECORDED]}
    content.setdefault("code_changed_at", [])  # added in format 5


def validate_keys(table: Collection[str], expected: Iterable[str], name: str, path: Path) -> None:
    for key in expected:
        if key not in table:
            raise CorruptFileError(f"{path} is corrupt: {name}.{key} is missing")


def validate_length(values: Collection[float], expected: int, name: str, path: Path) -> None:
    if len(values) != expected:
        raise CorruptFileError(
            f"{path} is corrupt: {name} has {len(values)} values, expected {expected}"
        )


def read_scores(path: Path) -> RunScores:
    content = storage.load_json(path)
    migrate_code_history(content)
    scores = validate_record(content, RunScores, path)

    # The types do not express which keys a dict has, or the length of a list.
    for name in ("kl", "p_mode", "eem", "eem_seen", "ceiling", "kept", "deficit"):
        validate_keys(scores[name], OPS, name, path)
    validate_keys(scores["embedding_component"], SYNTAX_WORDS, "embedding_component", path)
    validate_keys(scores["readout_component"], SYNTAX_WORDS, "readout_component", path)
    walks = [*OPS, *(op + OP2_WALK_SUFFIX for op in ORDERED_OPS)]
    validate_keys(scores["placement"], walks, "placement", path)
    validate_keys(scores["removal"], OPERATORS, "removal", path)
    for operator in OPERATORS:
        validate_keys(scores["removal"][operator], OPS, f"removal.{operator}", path)
    validate_length(scores["alignment_by_colour"], COLOUR_COUNT, "alignment_by_colour", path)
    row_count = max(1, len(scores["log"]["step"]))
    for column in ("step", "validation_loss", "quick_margin"):
        validate_length(scores["log"][column], row_count, f"log.{column}", path)
    return scores


def read_weights(path: Path) -> Weights:
    """Read a weights.pt, or the weights in a checkpoint.pt."""
    return validate_record(storage.load_checkpoint(path), Weights, path)


def read_checkpoint(path: Path) -> Checkpoint:
    content = storage.load_checkpoint(path)
    migrate_code_history(content)
    return validate_record(content, Checkpoint, path)
