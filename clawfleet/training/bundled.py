"""Trains the bundled motion model: `python -m clawfleet.training.bundled --output DIR`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer

from clawfleet.engine.motion.manifest import HISTORY, Architecture
from clawfleet.engine.motion.skills import PAPER_SKILLS, encoder_input
from clawfleet.engine.motion.weights import save_weights
from clawfleet.training.config import read_training_config, with_flags
from clawfleet.training.models import Learner, TrainableModel
from clawfleet.training.synthetic import GaitChunks, generate_chunks, seed_frames
from clawfleet.training.trainer import ProcessGroup, Trainer, TrainingBatch

NAME = "clawfleet_bundled"
ARCHITECTURE = Architecture(hidden_dim=64, num_layers=2, num_heads=2, nfe_steps=2, prediction="sample")
_CHAIN_LENGTH = 24
_PER_SKILL = 12  # chunks of each skill in a batch


def train(
    data: dict[str, GaitChunks], architecture: Architecture, steps: int, report: Callable[[int, float], None]
) -> TrainableModel:
    """Trains a base and every skill's adapter together, on batches that hold all skills.

    It draws from torch's global generator. `report` gets each step's number and loss.
    """
    schedule = with_flags(read_training_config("small").base, batch=_PER_SKILL * len(data))
    frames = [torch.from_numpy(chunks.frames) for chunks in data.values()]
    inputs = [
        torch.tensor(np.array([encoder_input(PAPER_SKILLS[skill][0], row) for row in chunks.commands])).float()
        for skill, chunks in data.items()
    ]
    model = TrainableModel(architecture, torch.cat([chunks[-1000:] for chunks in frames]), tuple(data))

    def draw_batch() -> TrainingBatch:
        rows = [torch.randint(len(chunks), (_PER_SKILL,)) for chunks in frames]
        batch = torch.cat([chunks[picked] for chunks, picked in zip(frames, rows, strict=True)])
        history, future = batch[:, :HISTORY], batch[:, HISTORY:]
        history = history + schedule.history_noise * torch.randn_like(history)
        tau = schedule.last_tau * torch.rand(1)
        noisy = torch.lerp(torch.randn_like(future), future, tau)
        conditions = [given[picked] for given, picked in zip(inputs, rows, strict=True)]
        return TrainingBatch(history, noisy, tau, conditions, future)

    learner = Learner(model, model, architecture.prediction, lambda: model.export()[0])
    trainer = Trainer(learner, schedule, steps, ProcessGroup(torch.device("cpu")))
    trainer.run((draw_batch() for _ in range(steps)), lambda _: report(len(trainer.losses), trainer.losses[-1]))
    return model


def main(
    output: Annotated[Path, typer.Option(file_okay=False, help="Folder for the manifest and weight files.")],
    steps: Annotated[int, typer.Option(min=1, help="Training steps.")] = 4000,
    chains: Annotated[int, typer.Option(min=100, help=f"Chains of {_CHAIN_LENGTH} chunks to train on.")] = 1500,
    seed: Annotated[int, typer.Option(min=0)] = 0,
) -> None:
    """Generate gaits, train the bundled motion model on them, and print its manifest's path."""
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise typer.BadParameter(f"{output}: {error.strerror}", param_hint="--output") from None

    def report(step: int, loss: float) -> None:
        if step % 100 == 0:
            print(f"step {step} of {steps}: loss {loss:.5f}", file=sys.stderr)

    torch.set_num_threads(1)  # so that the weights do not depend on the number of cores
    torch.manual_seed(seed)
    data = generate_chunks(np.random.default_rng(seed), chains, _CHAIN_LENGTH)
    base, controls = train(data, ARCHITECTURE, steps, report).export()
    print(save_weights(output, NAME, base, controls, seed_frames(), dtype=torch.float16))


if __name__ == "__main__":
    typer.run(main)
