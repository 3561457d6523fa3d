"""Sharpness and gradient error on another architecture: an MLP under Adam, on random labels."""

import sys

import torch
import torch.nn.functional as F

sys.path.insert(0, ".")  # finds the package when run from the repository root
from grok_collapse.diagnostics import adam_edge, gradient_error, sharpness


def main(steps: int = 8000) -> None:
    torch.manual_seed(0)
    x = torch.randn(256, 16)
    answers = torch.randint(10, (256,))  # random, so the model can only memorize them
    body = torch.nn.Linear(16, 128)
    head = torch.nn.Linear(128, 10)
    adam = torch.optim.Adam([*body.parameters(), *head.parameters()], 0.01, betas=(0.9, 0.99))
    previous_loss = torch.inf
    sharpnesses = []
    for step in range(steps):
        features = body(x).relu()
        logits = head(features)
        loss = F.cross_entropy(logits, answers)
        # sharpness returns None before Adam's first step.
        sharpnesses.append(sharpness(features, logits, head.weight, adam) or 0)
        if step % 1000 == 0:
            error = gradient_error(F.cross_entropy, logits, answers)
            print(
                f"step {step}: loss {loss:.1e}, gradient error {error:.0%},"
                f" sharpness {sharpnesses[-1]:.3g}"
            )
        if loss > 0.1 > previous_loss and step > 1000:
            print(
                f"step {step}: the loss spikes to {loss:.2f};"
                f" the sharpness 20 steps earlier was {sharpnesses[-21]:.3g}"
            )
        previous_loss = loss.item()
        adam.zero_grad()
        loss.backward()
        adam.step()
    beta1 = adam.param_groups[0]["betas"][0]
    print(
        f"Adam's stability threshold at beta1 = {beta1} is a sharpness of {adam_edge(beta1):.3g}."
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
