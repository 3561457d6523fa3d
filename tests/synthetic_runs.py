"""Run records with chosen events, so that tests of the comparison and figures need no model."""

import copy
from pathlib import Path

from grok_collapse import storage

CONFIG = dict(opt="muon", preset="small", p=11, op="add", train_frac=0.5, d_model=8, depth=1)
CONFIG |= dict(seed=0, eval_every=100, checkpoint_every=100, lr=0.03, wd=0.1, beta1=0.9, beta2=0.99)
CONFIG |= dict(freeze=[], freeze_at=None, loss="stock", norm="none", dtype="float32", device="cpu")
CONFIG |= dict(tag="", steps=1000)


def make_collapse(step):
    return {"step": step, "min_train_acc": 0.3, "min_test_acc": 0.2, "recovered_step": step + 20}


def make_record(
    collapse_step=None, grok_step=100, last_step=None, fork_step=None, summary=(), **settings
):
    """Return a run that logs 100% training and 96% test accuracy every 100 steps."""
    config = copy.deepcopy(CONFIG) | settings
    steps = list(range(fork_step or 0, (last_step or config["steps"]) + 1, 100))
    row = {"train_loss": 0.1, "train_acc": 1.0, "test_loss": 0.2, "test_acc": 0.96}
    fork = {"step": fork_step, "weights_sha256": "0", "parent": f"muon_seed{config['seed']}"}
    return {
        "config": config,
        "code": {"train.py": ["aaaaaaaa"]},
        "first_losses": [],
        "fingerprint": None,
        "custom": {},
        "env": {},
        "fork": fork if fork_step is not None else None,
        "summary": {
            "memorized_step": 0,
            "grok_step": grok_step,
            "freeze_step": None,
            "diverged_step": None,
            "collapses": [make_collapse(collapse_step)] if collapse_step else [],
            "early_collapses": [],
            "below_95": 0,
            "min_test_acc": 0.96,
            "ms_per_step": None,
            **dict(summary),
        },
        "log": {"step": steps} | {name: [value] * len(steps) for name, value in row.items()},
    }


def write_record(directory, record):
    Path(directory).mkdir(parents=True)
    storage.write_json(Path(directory, "run.json"), record)
