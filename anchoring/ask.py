"""Print a trained model's answers to one prompt, with the red axis and without it.

A colour is a CSS name (red), hex digits (f00 or ff0000) or three levels (15,0,0). Names and hex
digits are rounded to the nearest of the 216 colours. `green` is the primary, 0,15,0.
"""

import re
from pathlib import Path

import numpy as np
from matplotlib.colors import CSS4_COLORS, to_rgb
from numpy import ndarray as Array

from grok_collapse.cli import UsageError

from . import grammar, run_directory, scoring
from .grammar import OP1, OP2, OPS, Lines
from .model import remove_axis

DEFAULT_WEIGHTS = Path(__file__).with_name("handover.pt")  # condition handover, seed 0
HEX_CODES = {name: str(code).lower() for name, code in CSS4_COLORS.items()} | {"green": "#00ff00"}
PRINTED_NAMES = ("black", "blue", "green", "cyan", "red", "magenta", "yellow", "white")
MIN_PROBABILITY = 0.005  # of a printed answer


def parse_colour(text: str) -> int:
    code = HEX_CODES.get(text.replace(" ", ""), text)
    # Three decimal digits, such as 150, are more likely mistyped levels than a hex code.
    if re.fullmatch(r"#?([0-9a-f]{3}){1,2}", code) and not re.fullmatch(r"\d{3}", code):
        return int(grammar.round_to_colour(15 * np.array(to_rgb("#" + code.removeprefix("#")))))
    levels = text.strip("()[]").replace(",", " ").split()
    if len(levels) != 3 or not set(levels) <= {"0", "3", "6", "9", "12", "15"}:
        raise UsageError(
            f"invalid colour {text!r}: expected a CSS name (red), hex digits ('#f00') "
            "or three of the levels 0, 3, ..., 15 (15,0,0)"
        )
    return int(grammar.round_to_colour(np.array(levels, dtype=int)))


def parse_line(text: str) -> Lines:
    """Parse a prompt such as 'Red mix (0, 0, 15) ='."""
    normalized = " ".join(text.lower().replace("_", "-").split()).rstrip("= ")
    match = re.fullmatch(rf"(.+?) ({'|'.join(OPS)}) (.+)", normalized)
    if not match:
        raise UsageError(
            f"invalid line {text!r}: expected a colour, an op ({', '.join(OPS)}) and a colour"
        )
    a, op, b = match.groups()
    return Lines(op, np.array([parse_colour(a)]), np.array([parse_colour(b)]))


def format_colour(colour: int) -> str:
    for name in PRINTED_NAMES:
        if parse_colour(name) == colour:
            return name
    return ",".join(f"{level:.0f}" for level in grammar.get_rgb(np.array(colour)))


def format_top_answers(probabilities: Array) -> str:
    """Up to four colours, by decreasing probability. `probabilities` is (216,)."""
    cells = [
        f"{format_colour(colour):>10} {probabilities[colour]:4.0%}"
        for colour in np.argsort(-probabilities, kind="stable")[:4]
        if probabilities[colour] >= MIN_PROBABILITY
    ]
    return "".join(cells) or f"   every colour has a probability below {MIN_PROBABILITY:.1%}"


def print_answers(text: str, weights_path: Path) -> None:
    """`weights_path` is a weights.pt, a checkpoint.pt or a run directory."""
    lines = parse_line(text)
    if weights_path.is_dir():
        weights_path /= run_directory.WEIGHTS_NAME
    model, _ = run_directory.load_model(weights_path)
    clean, states = scoring.run_prompts(model, lines)
    edited, _ = scoring.run_prompts(model, lines, remove_axis)
    alignment = states[:, 0, :, 0].mean(0)  # (4,), the mean over slices for each role
    a = format_colour(lines.a[0])
    b = format_colour(lines.b[0])
    print(f"{a} {lines.op} {b} =")
    print(f"  alignment with the axis: {a} {alignment[OP1]:+.2f}, {b} {alignment[OP2]:+.2f}")
    rows = {"true answer": lines.answer_distribution, "with the axis": clean, "without it": edited}
    for label, probabilities in rows.items():
        print(f"  {label:<14}{format_top_answers(probabilities[0])}")
