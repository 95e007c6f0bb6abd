"""A base and any control branches as one trainable model, in coordinates that make a short training enough.

What a training changes: a base, or one skill's adapter on a frozen base.
"""

import copy
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from clawfleet.engine.motion.manifest import COLUMNS, HISTORY, Architecture
from clawfleet.engine.motion.network import Control, MotionDiT
from clawfleet.engine.motion.skills import PAPER_SKILLS, Declaration, conditioning_of

_INPUT_GAIN = 0.3
_FREQUENCIES = 1  # amounts act smoothly, and the paper's five higher octaves only add ripple


class TrainableModel(nn.Module):
    """`export` folds the input projection and the output scaling into the network's own first and last layers."""

    mean: Tensor
    spread: Tensor
    basis: Tensor

    def __init__(
        self, architecture: Architecture, sample: Tensor, skills: tuple[str, ...], components: int = 20
    ) -> None:
        """`sample` is (N, 20, 219) chunks of every skill."""
        super().__init__()
        self.base = MotionDiT(architecture)
        self.controls = nn.ModuleDict({s: Control(architecture, PAPER_SKILLS[s][0], _FREQUENCIES) for s in skills})
        history = sample[:, :HISTORY].flatten(0, 1)
        self.register_buffer("mean", history.mean(0))
        self.register_buffer("spread", sample[:, HISTORY:].flatten(0, 1).std(0))
        # The history and the unit noise share `in_fc`. Reading only the history's main components keeps most noise out.
        variances, directions = torch.linalg.eigh(history.T.cov())
        variances = variances[-components:].clamp(min=1e-8)  # a few clips may vary in fewer ways
        self.register_buffer("basis", directions[:, -components:] * _INPUT_GAIN * variances**-0.25)
        self.base.in_fc = nn.Linear(components, architecture.hidden_dim)
        self.positions = nn.Parameter(self.base.pos_enc.pe[0, : sample.shape[1]].clone())
        self.positions.data[:HISTORY] += 0.5 * torch.randn(architecture.hidden_dim)
        # Open gates and live control branches: there is no pretrained base to protect.
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Linear) and "blocks" in name and "adaLN" in name:
                layer.bias.data.view(6, -1)[2::3] = 0.5
            elif isinstance(layer, nn.Linear) and "zero_linears" in name:
                layer.weight.data = 0.3 * torch.eye(architecture.hidden_dim)

    def forward(self, history: Tensor, noisy: Tensor, tau: Tensor, inputs: list[Tensor]) -> Tensor:
        """As `MotionDiT.forward`, for equal runs of rows of each skill; `inputs` holds each run's encoder inputs."""
        base, controls = self.base, self._controls().values()
        time = base.t_embedder(tau)
        z = base.in_fc((torch.cat([history, noisy], 1) - self.mean) @ self.basis) + self.positions
        conditions = [control.encode(rows)[:, None] for control, rows in zip(controls, inputs, strict=True)]
        for layer, block in enumerate(base.blocks):
            if not controls:
                z = block(z, time)
                continue
            runs = zip(controls, z.chunk(len(inputs)), conditions, strict=True)
            z = block(z, time) + torch.cat(
                [c.zero_linears[layer](c.ctrl_blocks[layer](x + e, time)) for c, x, e in runs]
            )
        return base.final_layer(z[:, HISTORY:], time) * self.spread + self.mean

    @torch.no_grad()
    def export(self) -> tuple[MotionDiT, dict[str, Control]]:
        base = copy.deepcopy(self.base)
        weight = base.in_fc.weight @ self.basis.T
        bias = base.in_fc.bias - weight @ self.mean
        base.in_fc = nn.Linear(COLUMNS, len(bias))
        base.in_fc.load_state_dict({"weight": weight, "bias": bias})
        base.pos_enc.pe = torch.cat([self.positions[None], self.base.pos_enc.pe[:, len(self.positions) :]], 1)
        last = base.final_layer.linear
        last.weight.mul_(self.spread[:, None])
        last.bias.mul_(self.spread).add_(self.mean)
        return base, self._controls()

    def _controls(self) -> dict[str, Control]:
        return {skill: control for skill, control in self.controls.items() if isinstance(control, Control)}


_SAMPLE = 4000  # chunks whose principal components are found


@dataclass(frozen=True)
class Learner:
    trained: nn.Module
    predict: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of history, noisy frames, τ and encoder inputs
    prediction: str
    network: Callable[[], nn.Module]  # as a weight file holds it
    frozen: nn.Module = field(default_factory=nn.Module)


def base_learner(architecture: Architecture, components: int, chunks: np.ndarray) -> Learner:
    """Draws from torch's global generator, as does `skill_learner`."""
    if components:
        sample = torch.from_numpy(chunks[torch.randint(len(chunks), (_SAMPLE,)).numpy()])
        student = TrainableModel(architecture, sample, (), components)
        return Learner(student, lambda h, x, tau, _: student(h, x, tau, []), "sample", lambda: student.export()[0])
    base = MotionDiT(architecture)
    for name, layer in base.named_modules():
        if isinstance(layer, nn.Linear) and layer.weight.any():  # the gates and the output stay at zero
            nn.init.normal_(layer.weight, std=0.02) if "t_embedder" in name else nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    return Learner(base, lambda h, x, tau, _: base(h, x, tau), architecture.prediction, lambda: base)


def skill_learner(base: MotionDiT, network: str | Declaration, n_freqs: int) -> Learner:
    """The adapter's blocks start as copies of the base's, and its output at zero: at first it changes nothing."""
    base.requires_grad_(False)
    control = new_control(base.architecture, network, n_freqs)
    control.ctrl_blocks.load_state_dict(base.blocks.state_dict())

    def predict(history: Tensor, noisy: Tensor, tau: Tensor, inputs: Tensor) -> Tensor:
        return base(history, noisy, tau, control, control.encode(inputs))

    return Learner(control, predict, base.architecture.prediction, lambda: control, base)


def new_control(architecture: Architecture, network: str | Declaration, n_freqs: int) -> Control:
    """Only a Fourier encoder has frequencies."""
    return Control(architecture, network, n_freqs) if conditioning_of(network).waves else Control(architecture, network)


def base_digest(base: MotionDiT) -> str:
    """Of all that an adapter depends on, whichever file it came from."""
    digest = hashlib.sha256(f"{base.architecture.num_heads} {base.architecture.prediction}".encode())
    for _, tensor in sorted(base.state_dict().items()):
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()
