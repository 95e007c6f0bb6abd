"""The motion diffusion transformer (DiT) and its per-skill control branches, as ordinary trainable PyTorch modules.

Attribute names are the keys of weight files and checkpoints, and match the release's.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from clawfleet.engine.motion.manifest import COLUMNS, FUTURE, HISTORY, Architecture
from clawfleet.engine.motion.skills import DEFAULT_N_FREQS, Declaration, conditioning_of

NORM_EPS = 1e-6


def _sinusoids(rows: int, width: int) -> Tensor:
    """The sinusoidal embedding table of a new network. A loaded network gets the table from its weight file."""
    table = torch.empty(rows, width)
    if not table.is_meta:
        angles = torch.arange(rows)[:, None] * torch.exp(torch.arange(0, width, 2) * (-math.log(10_000) / width))
        table[:, 0::2], table[:, 1::2] = angles.sin(), angles.cos()
    return table


def _zeroed(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], eps=NORM_EPS) * (1 + scale) + shift


class TimeEmbedder(nn.Module):
    pe: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("pe", _sinusoids(1000, width))
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, tau: Tensor) -> Tensor:
        row = tau * (len(self.pe) - 1)
        below = row.long().clamp(0, len(self.pe) - 2)
        return self.mlp(torch.lerp(self.pe[below], self.pe[below + 1], (row - below)[:, None]))


class Positions(nn.Module):
    pe: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("pe", _sinusoids(5000, width)[None])

    def forward(self, x: Tensor) -> Tensor:
        return x + self.pe[:, : x.shape[1]]


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.proj(functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width, inner = architecture.hidden_dim, int(architecture.hidden_dim * architecture.mlp_ratio)
        self.attn = Attention(width, architecture.num_heads)
        self.mlp = nn.Sequential(nn.Linear(width, inner), nn.GELU(approximate="tanh"), nn.Linear(inner, width))
        self.adaLN_modulation = nn.Sequential(nn.SiLU(), _zeroed(width, 6 * width))

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        shift1, scale1, gate1, shift2, scale2, gate2 = self.adaLN_modulation(time)[:, None].chunk(6, -1)
        x = x + gate1 * self.attn(_modulate(x, shift1, scale1))
        return x + gate2 * self.mlp(_modulate(x, shift2, scale2))


class FinalLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = _zeroed(width, COLUMNS)
        self.adaLN_modulation = nn.Sequential(nn.SiLU(), _zeroed(width, 2 * width))

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        shift, scale = self.adaLN_modulation(time)[:, None].chunk(2, -1)
        return self.linear(_modulate(x, shift, scale))


class FourierEncoder(nn.Module):
    freqs: Tensor

    def __init__(self, inputs: int, n_fourier: int, n_freqs: int, width: int) -> None:
        super().__init__()
        self.direct = inputs - n_fourier
        self.register_buffer("freqs", torch.tensor([math.pi * 2**i for i in range(n_freqs)]))
        self.linear = nn.Linear(self.direct + 2 * n_fourier * n_freqs, width)
        self.ln = nn.LayerNorm(width)

    def forward(self, inputs: Tensor) -> Tensor:
        angles = inputs[:, self.direct :, None] * self.freqs
        periodic = torch.cat([angles.sin(), angles.cos()], -1).flatten(1)
        return self.ln(self.linear(torch.cat([inputs[:, : self.direct], periodic], -1)))


class Control(nn.Module):
    """One skill's branch: a condition encoder and a second stack of blocks, whose output is added to the base's."""

    def __init__(self, architecture: Architecture, network: str | Declaration, n_freqs: int = DEFAULT_N_FREQS) -> None:
        super().__init__()
        self.network, self.n_freqs = network, n_freqs
        width, conditioning = architecture.hidden_dim, conditioning_of(network)
        encoder: nn.Module | nn.Parameter
        if conditioning.encoder == "fourier":
            encoder = FourierEncoder(conditioning.width, conditioning.n_fourier, n_freqs, width)
        elif conditioning.encoder == "mlp":
            encoder = nn.Sequential(nn.Linear(conditioning.width, width), nn.SiLU(), nn.Linear(width, width))
        else:
            encoder = nn.Parameter(torch.zeros(width))
        setattr(self, conditioning.key, encoder)
        self.ctrl_blocks = nn.ModuleList(Block(architecture) for _ in range(architecture.num_layers))
        self.zero_linears = nn.ModuleList(_zeroed(width, width) for _ in range(architecture.num_layers))

    def encode(self, inputs: Tensor) -> Tensor:
        """Condition vectors (B, width), from rows of `skills.encoder_input`."""
        encoder = getattr(self, conditioning_of(self.network).key)
        return encoder.expand(len(inputs), -1) if isinstance(encoder, Tensor) else encoder(inputs)


class MotionDiT(nn.Module):
    """The base network, which every skill shares."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.t_embedder = TimeEmbedder(architecture.hidden_dim)
        self.pos_enc = Positions(architecture.hidden_dim)
        self.in_fc = nn.Linear(COLUMNS, architecture.hidden_dim)
        self.blocks = nn.ModuleList(Block(architecture) for _ in range(architecture.num_layers))
        self.final_layer = FinalLayer(architecture.hidden_dim)

    def forward(
        self,
        history: Tensor,
        noisy: Tensor,
        tau: Tensor,
        control: Control | None = None,
        condition: Tensor | None = None,
    ) -> Tensor:
        """Predicts (B, 15, 219) from history (B, 5, 219), noisy frames (B, 15, 219) and times (B,).

        `condition` is the result of `control.encode`, (B, width). Without the two, the base runs alone.
        """
        if (control is None) != (condition is None):
            raise TypeError("a control and its condition go together")
        time = self.t_embedder(tau)
        z = self.pos_enc(self.in_fc(torch.cat([history, noisy], 1)))
        for layer, block in enumerate(self.blocks):
            before, z = z, block(z, time)
            if control is not None and condition is not None:
                z = z + control.zero_linears[layer](control.ctrl_blocks[layer](before + condition[:, None], time))
        return self.final_layer(z, time)[:, HISTORY : HISTORY + FUTURE]
