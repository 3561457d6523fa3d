"""The Fourier analysis of another architecture: an MLP trained on modular addition."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

sys.path.insert(0, ".")  # finds the package when run from the repository root
from grok_collapse import fourier

P = 31


def main(steps: int = 3000) -> None:
    torch.manual_seed(0)
    pairs = torch.cartesian_prod(torch.arange(P), torch.arange(P))  # (P * P, 2), by a and then b
    x = F.one_hot(pairs, P).flatten(1).float()  # (P * P, 2 P)
    answers = pairs.sum(1) % P
    held_out = torch.rand(P * P) < 0.3
    body = nn.Sequential(nn.Linear(2 * P, 256), nn.ReLU())
    head = nn.Linear(256, P)
    adamw = torch.optim.AdamW([*body.parameters(), *head.parameters()], 0.01, weight_decay=1)
    for _ in range(steps):
        adamw.zero_grad()
        F.cross_entropy(head(body(x[~held_out])), answers[~held_out]).backward()
        adamw.step()

    interface = fourier.Interface(body(x).view(P, P, -1), head, held_out.view(P, P), "add")
    scores = interface.scores()
    print(
        f"held out: model {scores['test_acc']:.0%}, task family alone"
        f" {scores['alone_held_out']:.0%}, leak-free {scores['leak_free']:.0%}"
    )
    for family, row in interface.family_table().items():
        print(f"{family:12} {row['share']:4.0%} of the power; alone {row['alone']:4.0%}")
    Path("runs").mkdir(exist_ok=True)
    interface.draw_power_map("runs/mlp_fourier.png", "an MLP's neurons")
    effective_pairs = interface.spectrum()["effective_pairs"]
    print(f"{effective_pairs:.0f} effective pairs; the power map is runs/mlp_fourier.png")


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
