"""Trains the bundled motion model: `python -m clawfleet.training.bundled --output DIR`."""

import sys
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer

from clawfleet.engine.motion.manifest import Architecture
from clawfleet.engine.motion.weights import save_weights
from clawfleet.training.chains import generate, seed_frames
from clawfleet.training.train import train

NAME = "clawfleet_bundled"
ARCHITECTURE = Architecture(hidden_dim=64, num_layers=2, num_heads=2, nfe_steps=2, prediction="sample")
_CHAIN_LENGTH = 24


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

    torch.set_num_threads(1)  # the same sums in the same order on any number of cores
    torch.manual_seed(seed)
    data = generate(np.random.default_rng(seed), chains, _CHAIN_LENGTH)
    base, controls = train(data, ARCHITECTURE, steps, report).export()
    print(save_weights(output, NAME, base, controls, seed_frames(), dtype=torch.float16))


if __name__ == "__main__":
    typer.run(main)
