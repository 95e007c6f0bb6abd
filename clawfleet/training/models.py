"""What training optimises: the trainable forms of a base and of a skill's adapter, and the flow-matching losses."""

import copy
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from clawfleet.engine.motion.frames import ORIENTATION, POSITIONS, TRANSLATION
from clawfleet.engine.motion.manifest import COLUMNS, HISTORY, Architecture
from clawfleet.engine.motion.network import Control, MotionDiT
from clawfleet.engine.motion.skills import PAPER_SKILLS, Declaration, conditioning_of

_INPUT_GAIN = 0.3
_PCA_CHUNKS = 4000  # sampled to find the principal components
_SIGMA = 1e-6  # the fraction of noise that is left at τ = 1
_PELVIS, _LEFT_HIP, _RIGHT_HIP, _LEFT_TOE, _RIGHT_TOE = (POSITIONS.start + 3 * joint for joint in (0, 1, 2, 10, 11))
_LEGS = [3 + 3 * joint + axis for joint in (1, 2, 4, 5) for axis in range(3)]  # rotations of the hips and knees
_FREQUENCIES = 1  # motion varies smoothly with its condition, so the paper's five higher octaves only add ripple


class TrainableModel(nn.Module):
    """A base and any control branches as one model, with normalised inputs and outputs so that it trains quickly.

    Inputs are projected on the data's principal components, and outputs are scaled by its mean and spread.
    """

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
        # The history and the unit noise share `in_fc`. Projecting on the history's components drops most noise.
        variances, directions = torch.linalg.eigh(history.T.cov())
        variances = variances[-components:].clamp(min=1e-8)  # a small dataset may have a lower rank
        self.register_buffer("basis", directions[:, -components:] * _INPUT_GAIN * variances**-0.25)
        self.base.in_fc = nn.Linear(components, architecture.hidden_dim)
        self.positions = nn.Parameter(self.base.pos_enc.pe[0, : sample.shape[1]].clone())
        self.positions.data[:HISTORY] += 0.5 * torch.randn(architecture.hidden_dim)
        # Gates and control outputs start above zero, since there is no pretrained base to preserve.
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Linear) and "blocks" in name and "adaLN" in name:
                layer.bias.data.view(6, -1)[2::3] = 0.5
            elif isinstance(layer, nn.Linear) and "zero_linears" in name:
                layer.weight.data = 0.3 * torch.eye(architecture.hidden_dim)

    def forward(self, history: Tensor, noisy: Tensor, tau: Tensor, inputs: list[Tensor]) -> Tensor:
        """Like `MotionDiT.forward`. Each skill has an equal run of rows, whose encoder inputs are in `inputs`."""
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
        """Returns ordinary networks, with the normalisation folded into the base's first and last layers."""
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


@dataclass(frozen=True)
class Learner:
    """A model as the training loop sees it: the module that is optimised, and how to run it."""

    trained: nn.Module
    predict: Callable[[Tensor, Tensor, Tensor, Any], Tensor]  # takes history, noisy frames, τ and encoder inputs
    prediction: str  # "velocity" or "sample"
    network: Callable[[], nn.Module]  # gives the network in the form that a weight file holds
    frozen: nn.Module = field(default_factory=nn.Module)


def base_learner(architecture: Architecture, components: int, chunks: np.ndarray) -> Learner:
    """A new base. Like `skill_learner`, it draws its initial weights from torch's global generator."""
    if components:
        sample = torch.from_numpy(chunks[torch.randint(len(chunks), (_PCA_CHUNKS,)).numpy()])
        model = TrainableModel(architecture, sample, (), components)
        return Learner(model, lambda h, x, tau, _: model(h, x, tau, []), "sample", lambda: model.export()[0])
    base = MotionDiT(architecture)
    for name, layer in base.named_modules():
        if isinstance(layer, nn.Linear) and layer.weight.any():  # the gates and the output stay at zero
            nn.init.normal_(layer.weight, std=0.02) if "t_embedder" in name else nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    return Learner(base, lambda h, x, tau, _: base(h, x, tau), architecture.prediction, lambda: base)


def skill_learner(base: MotionDiT, network: str | Declaration, n_freqs: int) -> Learner:
    """A new adapter on a frozen base. Its blocks start as copies of the base's, and its output at zero."""
    base.requires_grad_(False)
    control = new_control(base.architecture, network, n_freqs)
    control.ctrl_blocks.load_state_dict(base.blocks.state_dict())

    def predict(history: Tensor, noisy: Tensor, tau: Tensor, inputs: Tensor) -> Tensor:
        return base(history, noisy, tau, control, control.encode(inputs))

    return Learner(control, predict, base.architecture.prediction, lambda: control, base)


def new_control(architecture: Architecture, network: str | Declaration, n_freqs: int) -> Control:
    """A new control branch. `n_freqs` applies only to a Fourier encoder; others keep the default."""
    return (
        Control(architecture, network, n_freqs)
        if conditioning_of(network).n_fourier
        else Control(architecture, network)
    )


def base_digest(base: MotionDiT) -> str:
    """A hash of everything in the base that an adapter depends on, whichever file it came from."""
    digest = hashlib.sha256(f"{base.architecture.num_heads} {base.architecture.prediction}".encode())
    for _, tensor in sorted(base.state_dict().items()):
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()


def along_path(future: Tensor, noise: Tensor, tau: Tensor, prediction: str) -> tuple[Tensor, Tensor]:
    """The flow-matching path: the noisy frames at times `tau` (B,), and the network's target for them."""
    tau = tau[:, None, None]
    noisy = (1 - (1 - _SIGMA) * tau) * noise + tau * future
    return noisy, future if prediction == "sample" else future - (1 - _SIGMA) * noise


def _column_weights() -> Tensor:
    weights = torch.ones(COLUMNS)
    weights[TRANSLATION], weights[ORIENTATION], weights[POSITIONS] = 15, 5, 2
    weights[_LEFT_TOE : _RIGHT_TOE + 3] = weights[_PELVIS : _RIGHT_HIP + 3] = 4
    weights[_LEGS] = 2.5
    return weights / weights.sum()


_WEIGHTS = _column_weights()


def gait_loss(error: Tensor) -> Tensor:
    """A loss on errors (B, 15, 219) that stresses the values which re-centring carries into every later chunk."""

    def smooth_l1(values: Tensor) -> Tensor:
        return functional.smooth_l1_loss(values, torch.zeros_like(values), reduction="none", beta=0.002)

    last = error[:, -1]
    heading = (last[:, _LEFT_HIP : _LEFT_HIP + 3] - last[:, _RIGHT_HIP : _RIGHT_HIP + 3]) / 0.18
    carried = torch.cat([last[:, :3], last[:, [4, _LEFT_TOE + 1, _RIGHT_TOE + 1]], heading[:, ::2]], 1)
    jitter = error[..., :6].diff(dim=1)
    # The square keeps rare chunks, such as the widest turns from a seat, from being ignored as outliers.
    columns = (smooth_l1(error) + 5 * error.square()) @ _WEIGHTS.to(error.device)
    return columns.mean() + 0.4 * smooth_l1(carried).mean() + 0.3 * smooth_l1(jitter).mean()


LOSSES = {"mse": lambda error: error.square().mean(), "gait": gait_loss}
