"""A custom task, from a table: composition in S5, the 120 permutations of five elements.

It takes train.py's flags.
"""

import sys
from itertools import permutations

import torch

sys.path.insert(0, ".")  # finds the package when run from the repository root
from grok_collapse import command_line, train

ELEMENTS = list(permutations(range(5)))
INDICES = {element: index for index, element in enumerate(ELEMENTS)}


def compose_permutations(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Return the index of the permutation that applies b first, and then a."""
    p = int(a.max()) + 1  # an operation receives all the pairs at once
    if p != len(ELEMENTS):
        raise ValueError(f"s5 has 120 elements, so it needs --p 120, not {p}")
    table = [[INDICES[tuple(x[i] for i in y)] for y in ELEMENTS] for x in ELEMENTS]  # (120, 120)
    return torch.tensor(table)[a, b]


train.OPERATIONS["s5"] = compose_permutations

if __name__ == "__main__":
    default_flags = "--preset small --op s5 --p 120 --steps 1500"
    sys.argv[1:1] = default_flags.split()  # later flags override these
    command_line(train)
