"""Our own studies, which docs/why.md explains. They are not part of the paper's claims.

trials.py lists the runs, measurement.py trains one, and __main__.py is their command.
stability_edge.py and collapse_timing.py state the hypotheses, and mitigations.py has two
optimizers. tables.py, figures.py and report.py present the results.
"""
