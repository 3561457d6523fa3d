"""The grammar handover: align "red" with one axis of a small transformer, then remove that axis.

Read grammar, model, training, scoring and gates, in that order. docs/anchoring.md is the manual.
"""
