"""DFlash2, run over many blocks at once. Parameters have their checkpoint names.

The shapes below are those for one document. For several, a dimension comes before them.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional

from .hardware import ALIGNMENT
from .shape import Shape


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def turn(x: Tensor, angles: Tensor) -> Tensor:
    """RoPE on `[..., heads, head_dim]`."""
    low, high = x.chunk(2, -1)
    cos, sin = (own.unsqueeze(-2).to(x.dtype) for own in (angles.cos(), angles.sin()))
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


@dataclass(frozen=True)
class Context:
    """What every layer needs of a pass."""

    states: Tensor
    """`[positions, hidden]`, made from the target's hidden states."""
    angles: Tensor
    row_angles: Tensor
    bias: Tensor
    """`[1, anchors, block, 1, positions + block]`: minus infinity where a row cannot see a key."""
    attention: list[Tensor] = field(default_factory=list)
    """Each layer adds `[key heads, anchors, block, positions]`, of each group's first head."""


@dataclass(frozen=True)
class Pass:
    hidden: Tensor
    """The final states, `[anchors, block, hidden]`."""
    positions: Tensor
    """Those of the context that any row may see."""
    is_seen: Tensor
    """`[anchors, block, positions]`."""
    attention: Tensor
    """The last layer's."""


class Norm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        """Computes in single precision, and answers in the type that matrices multiply."""
        kind, normed = x.device.type, super().forward(x.float())
        return (
            normed.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else normed
        )


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.q_proj = linear(shape.hidden, shape.heads * shape.head_dim)
        self.k_proj = linear(shape.hidden, shape.kv_heads * shape.head_dim)
        self.v_proj = linear(shape.hidden, shape.kv_heads * shape.head_dim)
        self.o_proj = linear(shape.heads * shape.head_dim, shape.hidden)
        self.q_norm = Norm(shape.head_dim, shape.epsilon)
        self.k_norm = Norm(shape.head_dim, shape.epsilon)

    def _keys_and_values(self, x: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        heads = (*x.shape[:-1], self.shape.kv_heads, self.shape.head_dim)
        return turn(self.k_norm(self.k_proj(x).view(heads)), angles), self.v_proj(x).view(heads)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """Blocks share the context's keys, and each has its own besides, under one softmax.

        Indices: a anchor, b and c row of a block, t context position, k key head, g query head of
        its group, d channel.
        """
        width = self.shape.head_dim
        queries = self.q_norm(self.q_proj(x).unflatten(-1, (-1, width)))
        queries = turn(queries, context.row_angles) * width**-0.5
        queries = queries.unflatten(-2, (self.shape.kv_heads, -1)).movedim(-3, -5).contiguous()
        keys, values = self._keys_and_values(context.states, context.angles)
        own_keys, own_values = self._keys_and_values(x, context.row_angles)
        scores = [
            torch.einsum("...kabgd,...tkd->...kabgt", queries, keys),
            torch.einsum("...kabgd,...ackd->...kabgc", queries, own_keys),
        ]
        weights = torch.cat(scores, -1).add_(context.bias).softmax(-1, dtype=queries.dtype)
        far, near = weights.split([own.shape[-1] for own in scores], -1)
        context.attention.append(far[..., 0, :])
        mixed = torch.einsum("...kabgt,...tkd->...abkgd", far, values)
        mixed = mixed + torch.einsum("...kabgc,...ackd->...abkgd", near, own_values)
        return self.o_proj(mixed.flatten(-3))


class Mlp(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = linear(shape.hidden, shape.mlp)
        self.up_proj = linear(shape.hidden, shape.mlp)
        self.down_proj = linear(shape.mlp, shape.hidden)

    def forward(self, x: Tensor, _: Context) -> Tensor:
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Convolutions(nn.Module):
    """The two causal convolutions along a block that enclose a sublayer."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.groups = (shape.hidden // shape.group, shape.group)
        self.base_kernel = nn.Parameter(torch.empty(2, shape.kernel, shape.hidden))
        self.kernel_projection = linear(shape.hidden, 2 * shape.kernel * self.groups[0])

    def forward(self, x: Tensor, sublayer: nn.Module, context: Context) -> Tensor:
        shifts = self.kernel_projection(x).unflatten(-1, (2, -1, self.groups[0], 1)).unbind(-4)
        bases = self.base_kernel.to(x.dtype).unflatten(-1, self.groups)
        inner = sublayer(self._convolve(x, bases[0], shifts[0]), context)
        return self._convolve(inner, bases[1], shifts[1])

    def _convolve(self, x: Tensor, base: Tensor, shift: Tensor) -> Tensor:
        x, shifts = x.unflatten(-1, self.groups), shift.unbind(-3)
        total = (base[0] + shifts[0]) * x
        for tap in range(1, min(len(base), x.shape[-3])):
            earlier = functional.pad(x, (0, 0, 0, 0, tap, -tap))
            total = torch.addcmul(total, base[tap] + shifts[tap], earlier)
        return total.flatten(-2)


class Layer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.input_layernorm = Norm(shape.hidden, shape.epsilon)
        self.attention_conv = Convolutions(shape)
        self.self_attn = Attention(shape)
        self.post_attention_layernorm = Norm(shape.hidden, shape.epsilon)
        self.mlp_conv = Convolutions(shape)
        self.mlp = Mlp(shape)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = x + self.attention_conv(self.input_layernorm(x), self.self_attn, context)
        return x + self.mlp_conv(self.post_attention_layernorm(x), self.mlp, context)


class Selector(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.predecessor_codebook = nn.Parameter(torch.empty(shape.vocab, shape.rank))
        self.successor_codebook = nn.Parameter(torch.empty(shape.vocab, shape.rank))
        self.hidden_projection = linear(shape.hidden, shape.rank)

    def forward(self, hidden: Tensor, before: Tensor, candidates: Tensor) -> Tensor:
        """What it adds to the logits of each row's candidates, after the token `before`."""
        query = functional.embedding(before, self.predecessor_codebook)
        query = query * self.hidden_projection(hidden)
        return (functional.embedding(candidates, self.successor_codebook) * query[:, None]).sum(-1)


class Drafter(nn.Module):
    feature_scale: Tensor
    """Brings the target's channels, whose sizes differ a hundredfold, to about 1. A checkpoint has
    it folded into `fc`."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.register_buffer("feature_scale", torch.ones(len(shape.taps) * shape.hidden))
        self.fc = linear(len(shape.taps) * shape.hidden, shape.hidden)
        self.hidden_norm = Norm(shape.hidden, shape.epsilon)
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.norm = Norm(shape.hidden, shape.epsilon)
        self.candidate_selector = Selector(shape)

    def forward(
        self, features: Tensor, tokens: Tensor, anchors: Tensor, table: Tensor, block: int = 0
    ) -> Pass:
        """Runs the blocks at those positions. They are whole unless `block` is given."""
        shape, device = self.shape, anchors.device
        rows = anchors[..., None] + torch.arange(block or shape.block, device=device)
        first, end = max(0, int(anchors.min()) - shape.window), int(anchors.max())
        features = features[..., first - first % ALIGNMENT : end + -end % ALIGNMENT, :]
        positions = first - first % ALIGNMENT + torch.arange(features.shape[-2], device=device)
        is_seen = (positions < anchors[..., None, None]) & self.in_window(rows, positions)
        sees_own = (rows[..., None] - rows[..., None, :]).abs() < shape.window
        speeds = shape.theta ** -(
            torch.arange(0, shape.head_dim, 2, device=device) / shape.head_dim
        )
        states = self.hidden_norm(self.fc(features * self.feature_scale))
        bias = torch.where(torch.cat([is_seen, sees_own], -1), 0.0, -torch.inf)
        context = Context(
            states=states,
            angles=positions[:, None] * speeds,
            row_angles=rows[..., None] * speeds,
            bias=bias[..., None, :, :, None, :].to(states.dtype),
        )
        inputs = torch.full_like(rows, shape.mask_token)
        inputs[..., 0] = tokens.gather(-1, anchors)
        x = table[inputs].float() * shape.embedding_scale
        for layer in self.layers:
            x = layer(x, context)
        return Pass(self.norm(x), positions, is_seen, context.attention[-1])

    def in_window(self, rows: Tensor, positions: Tensor) -> Tensor:
        return rows[..., None] - positions < self.shape.window

    def logits(self, hidden: Tensor, head: Tensor) -> Tensor:
        logits, cap = functional.linear(hidden * self.shape.logit_scale, head), self.shape.logit_cap
        return cap * torch.tanh(logits.float() / cap) if cap else logits.float()

    def checkpoint_tensors(self) -> dict[str, Tensor]:
        tensors = {name: tensor.detach() for name, tensor in self.named_parameters()}
        tensors["fc.weight"] = tensors["fc.weight"] * self.feature_scale
        return tensors
