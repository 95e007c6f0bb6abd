"""Draws the README's picture by replaying a journal: python docs/picture.py JOURNAL docs/episode.jpg"""

import io
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from clawfleet.engine.simulator import Simulator
from clawfleet.engine.store import journal

COUNT, SIDE, GAP = 5, 280, 4


def main(source: str, target: str) -> None:
    log, _ = journal.read(Path(source))
    if log is None:
        sys.exit(f"{source} holds no episode")
    simulator = Simulator()
    views = [simulator.open(0, log.start.episode, log.start.initial_xb_world_75, log.start.metrics).view]
    views += [simulator.play(0, move.chunk, True).view for move in log.moves]
    best = max(range(len(views)), key=lambda step: views[step].target_pixels)
    sheet = Image.new("RGB", (COUNT * (SIDE + GAP) - GAP, SIDE), "white")
    for place, step in enumerate([*np.linspace(0, best, COUNT - 1).round().astype(int), len(log.steps) - 1]):
        image = Image.open(io.BytesIO(views[step].png)).resize((SIDE, SIDE), Image.Resampling.LANCZOS)
        pen = ImageDraw.Draw(image, "RGBA")
        pen.rectangle((0, 0, SIDE, 25), (0, 0, 0, 170))
        pen.text((7, 4), f"step {step}: {log.steps[step].decision.action.action_name}", font_size=15)
        sheet.paste(image, (place * (SIDE + GAP), 0))
    sheet.save(target, quality=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
