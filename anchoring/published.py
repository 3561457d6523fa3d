"""The published values of "Ex 2.2.9: the grammar handover" (github.com/z0u/sca2).

They are displayed for comparison. No measured value or verdict is computed from them.
"""

SEED_COUNTS = {
    "control": 5,
    "handover": 20,
    "handover-slot": 20,
    "handover-tied": 9,
    "handover-narrow": 5,
}
VERDICTS = {"H1": "pass", "H2": "miss", "H3": "miss", "H4": "partial", "H5": "pass"}
DECISION = "not adopted"

# Criterion.name -> published value
METRICS = {
    **{f"task, {op}": "-0.006 to +0.003" for op in ("mix", "screen", "lighten", "darken")},
    **{f"task, {op}": "-0.006 to +0.003" for op in ("difference", "exclusion")},
    "task, multiply": "+0.003",
    "task, hsvmix": "-0.006, band 0.008",
    "task, hue-hsv": "+0.000",
    "task, sat-hsv": "-0.001",
    "task, value-hsv": "-0.003",
    "m_line": "0.426",
    "grading_r2": "0.89",
    "contrast": "0.84",
    "lead": "0.91",
    "latch": "none above 0.5",
    "retention": "0.77",
    "alpha_bar": "0.28",
    **{f"kept, {op}": "0.02 to 0.15" for op in ("screen", "multiply", "lighten", "difference")},
    **{f"kept, {op}": "0.02 to 0.15" for op in ("exclusion", "hsvmix")},
    "kept, mix": "0.02",
    "kept, darken": "0.15",
    "kept, hue-hsv": "0.26",
    "kept, sat-hsv": "0.25",
    "kept, value-hsv": "0.38",
    "selectivity": "0.004, band 0.013",
    "syntax component": "0.169 - 0.033, band 0.006",
    "component of =": "0.025, band 0.008",
    "deficit, tied": "0.012 - 0.004, band 0.017",
    "deficit, slot": "0.004 - 0.006, band 0.013",
    "seeds above 0.07": "0",
}

# One dict for each table that has published cells: (row, column) -> value
CONDITION_CELLS = {
    ("m_line", "handover"): "0.426",
    ("grading_r2", "handover"): "0.89",
    ("contrast", "handover"): "0.84",
    ("lead", "handover"): "0.91",
    ("alpha_bar", "handover"): "0.28",
    ("alpha_bar", "handover-slot"): "0.18",
    ("alpha_bar", "handover-tied"): "0.16",
    ("retention", "handover"): "0.88",
    ("retention", "handover-slot"): "0.96",
    ("retention", "handover-tied"): "0.96",
    ("anneal_retention", "handover"): "0.99 or more, in Ex 2.2.10",
    ("kept, mix", "handover"): "0.02",
    ("deficit, mix", "handover"): "0.004",
    ("deficit, mix", "handover-slot"): "0.006",
    ("deficit, mix", "handover-tied"): "0.012",
    ("deficit under operands, mix", "handover"): "0.004",
    ("deficit under operands, mix", "handover-slot"): "0.004",
    ("syntax words, embedding", "handover"): "0.033",
    ("syntax words, embedding", "handover-tied"): "0.169",
    ("=, embedding", "handover"): "0.025",
    ("=, readout", "handover"): "0.145",
    ("newline, embedding", "handover"): "0.174",
    ("decodability, op1", "control"): "0.82",
    ("decodability, op1", "handover"): "0.80",
    ("decodability, op1", "handover-narrow"): "0.85",
    ("kl", "control"): "0.130",
    ("kl", "handover"): "0.136",
    ("kl", "handover-narrow"): "0.207",
    ("kl, hsvmix", "handover-narrow"): "the control's + 0.187",
    ("p_mode", "control"): "0.566",
    ("p_mode", "handover"): "0.567",
}
ORDERED_OP_CELLS = {
    ("hue-hsv", "kept, red at op1"): "0.31",
    ("hue-hsv", "kept, red at op2"): "0.17",
    ("sat-hsv", "kept, red at op1"): "0.11",
    ("sat-hsv", "kept, red at op2"): "0.65",
    ("value-hsv", "kept, red at op1"): "0.06",
    ("value-hsv", "kept, red at op2"): "0.71",
    ("hue-hsv", "m_line, op1 walk"): "0.364",
    ("hue-hsv", "m_line, op2 walk"): "0.303",
    ("sat-hsv", "m_line, op1 walk"): "0.341",
    ("sat-hsv", "m_line, op2 walk"): "0.376",
    ("value-hsv", "m_line, op1 walk"): "0.356",
    ("value-hsv", "m_line, op2 walk"): "0.407",
}
KEPT_CELLS = {
    ("mix", "projection"): "0.02",
    ("darken", "projection"): "0.15",
    ("hue-hsv", "projection"): "0.26",
    ("sat-hsv", "projection"): "0.25",
    ("value-hsv", "projection"): "0.38",
    ("hue-hsv", "projection, hue lines"): "about 0.17; about 0.25 on the new seeds of Ex 2.2.11",
}

SHIFT_CORRELATION = "0.05"
SHIFT_DIFFERENCE = "-0.019"

# The control runs from which the authors chose the recipe: (lines, epochs, layers) -> verdict
CONTROL_SWEEP = {
    (300_000, 50, 4): "pass: hsvmix 0.039",
    (300_000, 100, 4): "pass: hsvmix 0.050",
    (300_000, 33, 4): "miss: hsvmix",
    (200_000, 33, 4): "miss: difference, hsvmix",
    (200_000, 50, 4): "miss: hsvmix",
    (200_000, 100, 4): "miss: hsvmix",
    (100_000, 50, 4): "miss: lighten, darken, difference, exclusion, hsvmix",
    (100_000, 100, 4): "miss: difference, hsvmix",
    (100_000, 100, 6): "miss: difference, hsvmix",
    (100_000, 100, 8): "miss: difference, hsvmix",
    (100_000, 150, 4): "miss: difference, hsvmix",
}
