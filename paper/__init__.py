"""The replication: the paper's experiments, published values, tables, figures and claims.

plan.py lists the experiments, and experiments.py runs them. loading.py reads their files into the
`Results` of results.py. artifacts.py lists every table and figure, claims/ evaluates every claim,
and pages.py writes both as Markdown. studies/ has the experiments that are not in the paper.
"""
