"""A simplified nGPT: every hidden state and every weight vector has unit norm.

The anchored axis is the first basis vector, so a state's alignment with it (their cosine) is the
state's first coordinate.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grok_collapse.runtime import linear

from .grammar import OP1, OP2

VOCABULARY_SIZE = 256
WIDTH = 64
HEAD_COUNT = 8
HEAD_WIDTH = 8
MLP_WIDTH = 256
GAIN_SCALE = math.sqrt(WIDTH)  # multiplies each learned gain, and so its effective learning rate
ANCHOR_TEMPERATURE = 0.1  # of the anchor term's soft minimum over a line's positions

type Operator = Callable[[Tensor], Tensor]  # edits hidden states: (B, T, WIDTH) -> (B, T, WIDTH)


def normalize_rows(x: Tensor) -> Tensor:
    """`F.normalize(x, dim=-1)`, with one fused kernel for each of forward and backward."""
    rows = x.reshape(-1, x.shape[-1])
    return torch._weight_norm(rows, rows.new_ones(len(rows), 1)).view(x.shape)


def compute_rotary_angles(length: int) -> Tensor:
    return torch.arange(length)[:, None] * 10_000 ** -(torch.arange(4).double() / 4)  # (T, 4)


def create_weight(row_count: int, column_count: int, generator: torch.Generator) -> nn.Parameter:
    """A matrix uniform in [-1, 1). `Model.normalize_weights` then sets its scale."""
    return nn.Parameter(2 * torch.rand(row_count, column_count, generator=generator) - 1)


class Block(nn.Module):
    def __init__(self, layer_count: int, generator: torch.Generator) -> None:
        super().__init__()
        self.layer_count = layer_count
        self.qkv = create_weight(3 * WIDTH, WIDTH, generator)
        self.out = create_weight(WIDTH, WIDTH, generator)
        self.up = create_weight(MLP_WIDTH, WIDTH, generator)
        self.down = create_weight(WIDTH, MLP_WIDTH, generator)
        self.qk_gain = nn.Parameter(torch.tensor(1 / GAIN_SCALE))
        self.up_gain = nn.Parameter(torch.tensor(1.0))

    def compute_attention(self, h: Tensor) -> Tensor:
        B, T, _ = h.shape
        rotations = torch.exp(1j * compute_rotary_angles(T).to(h))[:, None]  # (T, 1, 4)

        def project_and_rotate(weight: Tensor, gain: Tensor | float) -> Tensor:
            # The rotary embedding pairs dimension j with j + 4. Reordering the rows of `weight`
            # makes each pair one complex number, so that the rotation is one multiplication.
            paired = weight.view(HEAD_COUNT, 2, 4, WIDTH).transpose(1, 2).reshape(WIDTH, WIDTH)
            x = normalize_rows(linear(h, paired).view(B, T, HEAD_COUNT, HEAD_WIDTH))
            x = torch.view_as_complex(x.unflatten(-1, (4, 2)))  # (B, T, H, 4)
            return torch.view_as_real(x * (gain * rotations).repeat(1, HEAD_COUNT, 1)).flatten(3)

        w_q, w_k, w_v = self.qkv.chunk(3)
        q = project_and_rotate(w_q, GAIN_SCALE * math.sqrt(HEAD_WIDTH) * self.qk_gain)
        k = project_and_rotate(w_k, 1)
        v = linear(h, w_v).view(B, T, HEAD_COUNT, HEAD_WIDTH)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))  # (B, H, T, HEAD_WIDTH)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=1)
        return heads.transpose(1, 2).flatten(2)  # (B, T, WIDTH)

    def add_residual(self, h: Tensor, y: Tensor) -> Tensor:
        """normalize(h + (normalize(y) - h) / layer_count). The outer normalization cancels any
        common factor, so the sum is computed times layer_count."""
        return normalize_rows(torch.add(normalize_rows(y), h, alpha=self.layer_count - 1))

    def forward(self, h: Tensor) -> Tensor:
        h = self.add_residual(h, linear(self.compute_attention(h), self.out))
        neurons = F.gelu(linear(h, GAIN_SCALE * self.up_gain * self.up))  # (B, T, MLP_WIDTH)
        return self.add_residual(h, linear(neurons, self.down))


class Model(nn.Module):
    def __init__(self, layer_count: int = 4, tied: bool = False, seed: int = 0) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.embedding = create_weight(VOCABULARY_SIZE, WIDTH, generator)
        self.readout = self.embedding if tied else nn.Parameter(self.embedding.detach().clone())
        self.blocks = nn.ModuleList(Block(layer_count, generator) for _ in range(layer_count))
        self.logit_gain = nn.Parameter(torch.tensor(1 / GAIN_SCALE))
        self.normalize_weights()

    @torch.no_grad()
    def normalize_weights(self) -> None:
        """Rescale every weight vector in the residual space to unit norm."""
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                # The vectors are the columns of a matrix that writes to the residual stream.
                dim = 0 if name.endswith((".out", ".down")) else 1
                weight.div_(weight.norm(dim=dim, keepdim=True))

    def forward(
        self, tokens: Tensor, operator: Operator = lambda h: h
    ) -> tuple[Tensor, list[Tensor]]:
        """Logits (B, T, VOCABULARY_SIZE), and the slices: the hidden states (B, T, WIDTH) after the
        embedding and after each block. `operator` edits each slice before the next layer."""
        slices = [operator(F.embedding(tokens, normalize_rows(self.embedding)))]
        for block in self.blocks:
            slices.append(operator(block(slices[-1])))
        return linear(slices[-1], GAIN_SCALE * self.logit_gain * self.readout), slices


# ------------------------------------------------------------------------------- removal operators


def remove_axis(h: Tensor) -> Tensor:
    """Set the first coordinate of every state to 0, and renormalize."""
    return F.normalize(F.pad(h[..., 1:], (1, 0)), dim=-1)


def remove_axis_at_operands(h: Tensor) -> Tensor:
    """`remove_axis` at op1 and op2 only. Each sequence must be one line, from position 0."""
    edited = h.clone()
    edited[:, [OP1, OP2]] = remove_axis(h[:, [OP1, OP2]])
    return edited


def remove_axis_where_aligned(h: Tensor) -> Tensor:
    """`remove_axis` only where the alignment is at least 0.4."""
    return torch.where(h[..., :1] >= 0.4, remove_axis(h), h)


# The keys are the published names, and are stored in score.json.
OPERATORS: dict[str, Operator] = {
    "projection": remove_axis,
    "operands": remove_axis_at_operands,
    "shaped": remove_axis_where_aligned,
}
