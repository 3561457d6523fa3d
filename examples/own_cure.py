"""A custom mitigation, forked from the shipped checkpoint about 300 steps before its collapse.

The hypothesis: if float32 rounding in the loss causes the collapse, a float64 loss prevents it.
"""

import sys

import torch
import torch.nn.functional as F

sys.path.insert(0, ".")  # finds the package when run from the repository root
from grok_collapse import branch, compare, train

train.LOSSES["float64"] = lambda logits, answers: F.cross_entropy(logits.double(), answers)


def main(steps: int = 400, output_directory: str = "runs/own_cure") -> None:
    parent = branch.load_demo()
    for loss in ("stock", "float64"):
        train.run(branch.fork(parent, steps, loss=loss), f"{output_directory}/{loss}")
    for row in compare(output_directory, output_directory):
        print(f"{row['loss']}: first collapse {row['first_collapse']}")


if __name__ == "__main__":
    torch.set_num_threads(1)  # more threads are faster only on an idle machine
    main()
