"""The claims of the paper and of its revision, and one of our own.

catalog.py lists them as data. Each has a rule: a function from `Results` to a `Finding`, whose
docstring is the criterion that claims.md shows. The rules are in one module per subject, and
verdicts.py has the logic that they share. evaluation.py applies a claim's rule.
"""
