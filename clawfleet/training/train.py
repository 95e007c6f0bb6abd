"""Flow matching on chunks of every skill at once, with the network predicting the clean frames."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from clawfleet.engine.motion.conditions import PAPER_SKILLS, encoder_input
from clawfleet.engine.motion.frames import ORIENTATION, POSITIONS, TRANSLATION
from clawfleet.engine.motion.manifest import COLUMNS, HISTORY, Architecture
from clawfleet.training.chains import Chunks
from clawfleet.training.muon import Muon
from clawfleet.training.student import Student

_PER_SKILL = 12  # chunks in a batch
_MUON_RATE, _ADAM_RATE = 0.02, 0.004
_TIMED_SHARE = 0.03  # of Adam's rate, for what depends on τ: a gait is all but fixed by its history and command
_LAST_TAU = 0.9
_HISTORY_NOISE = 0.003  # metres or radians, on every column
_PELVIS, _LEFT_HIP, _RIGHT_HIP, _LEFT_TOE, _RIGHT_TOE = (POSITIONS.start + 3 * joint for joint in (0, 1, 2, 10, 11))
_LEGS = [3 + 3 * joint + axis for joint in (1, 2, 4, 5) for axis in range(3)]  # rotations of the hips and knees


def _column_weights() -> Tensor:
    weights = torch.ones(COLUMNS)
    weights[TRANSLATION], weights[ORIENTATION], weights[POSITIONS] = 15, 5, 2
    weights[_LEFT_TOE : _RIGHT_TOE + 3] = weights[_PELVIS : _RIGHT_HIP + 3] = 4
    weights[_LEGS] = 2.5
    return weights / weights.sum()


def _loss(error: Tensor, weights: Tensor) -> Tensor:
    """From the errors (B, 15, 219). Those that re-centring hands on to every later chunk count most."""

    def size(values: Tensor) -> Tensor:
        return functional.smooth_l1_loss(values, torch.zeros_like(values), reduction="none", beta=0.002)

    last = error[:, -1]
    heading = (last[:, _LEFT_HIP : _LEFT_HIP + 3] - last[:, _RIGHT_HIP : _RIGHT_HIP + 3]) / 0.18
    kept = torch.cat([last[:, :3], last[:, [4, _LEFT_TOE + 1, _RIGHT_TOE + 1]], heading[:, ::2]], 1)
    jitter = error[..., :6].diff(dim=1)
    # The square keeps rare chunks, such as the widest turns from a seat, from being written off as outliers.
    return ((size(error) + 5 * error.square()) @ weights).mean() + 0.4 * size(kept).mean() + 0.3 * size(jitter).mean()


def _parameter_groups(student: Student) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """The blocks' matrices, what depends on τ, and the rest."""
    matrices: list[Tensor] = []
    timed: list[Tensor] = []
    rest: list[Tensor] = []
    for name, parameter in student.named_parameters():
        if "t_embedder" in name or name.endswith("adaLN_modulation.1.weight"):
            timed.append(parameter)
        elif parameter.ndim == 2 and ("blocks" in name or "zero_linears" in name):
            matrices.append(parameter)
        else:
            rest.append(parameter)
    return matrices, timed, rest


def train(
    data: dict[str, Chunks], architecture: Architecture, steps: int, report: Callable[[int, float], None]
) -> Student:
    """Draws from torch's global generator. `report` gets each step's number and loss."""
    frames = [torch.from_numpy(chunks.frames) for chunks in data.values()]
    inputs = [
        torch.tensor(np.array([encoder_input(PAPER_SKILLS[skill][0], row) for row in chunks.commands])).float()
        for skill, chunks in data.items()
    ]
    student = Student(architecture, torch.cat([chunks[-1000:] for chunks in frames]), tuple(data))
    matrices, timed, rest = _parameter_groups(student)
    muon = Muon(matrices)
    adam = torch.optim.Adam([{"params": rest}, {"params": timed}], betas=(0.9, 0.98), fused=True)
    weights = _column_weights()

    for step in range(steps):
        rows = [torch.randint(len(chunks), (_PER_SKILL,)) for chunks in frames]
        batch = torch.cat([chunks[picked] for chunks, picked in zip(frames, rows, strict=True)])
        history, future = batch[:, :HISTORY], batch[:, HISTORY:]
        history = history + _HISTORY_NOISE * torch.randn_like(history)
        tau = _LAST_TAU * torch.rand(1)
        noisy = torch.lerp(torch.randn_like(future), future, tau)
        predicted = student(history, noisy, tau, [given[picked] for given, picked in zip(inputs, rows, strict=True)])
        loss = _loss(predicted - future, weights)
        loss.backward()

        rate = min((step + 1) / 50, (1 - step / steps) ** 1.3)
        for group, share in zip(adam.param_groups, (1, _TIMED_SHARE), strict=True):
            group["lr"] = _ADAM_RATE * share * rate
        adam.step()
        adam.zero_grad()
        muon.step(_MUON_RATE * rate)
        report(step + 1, loss.item())
    return student
