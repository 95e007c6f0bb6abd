"""Opens and renders one world in a subprocess, because Habitat exits where another library would raise an error."""

import io
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from clawfleet.engine.ports import EpisodeError, FleetError
from clawfleet.engine.simulator import WorldSimulator
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.world.config import BUILD_ADVICE, DEFAULT_DEVICE, HabitatSetup, WorldSetup

_TIMEOUT_S = 600
_EXPLAINED_STATUS = 3  # the exit status after a line that already says what to do


def check_world_in_subprocess(world: WorldSetup, episode: Episode, pose: np.ndarray, frame: Path | None = None) -> str:
    """Returns a line on what was drawn, and saves the image as `frame`. Raises `FleetError` with advice."""
    command, arguments = [sys.executable, "-m", __name__], pickle.dumps((world, episode, pose, frame))
    try:
        done = subprocess.run(command, input=arguments, capture_output=True, timeout=_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise FleetError(f"no frame came in {_TIMEOUT_S} s; check the graphics driver and the scenes' disk") from None
    if done.returncode == 0:
        return last_lines(done.stdout, 1)
    if done.returncode == _EXPLAINED_STATUS:
        raise FleetError(last_lines(done.stderr, 1))
    advice = "install clawfleet again"
    if isinstance(world, HabitatSetup):
        driver = "Mesa's EGL (libegl1-mesa)" if world.device == DEFAULT_DEVICE else "NVIDIA's EGL (libEGL_nvidia)"
        advice = f"check that {driver} is installed, and {BUILD_ADVICE}"
    raise FleetError(f"the simulator ended with status {done.returncode}: {last_lines(done.stderr, 2)}; {advice}")


def last_lines(output: bytes, lines: int) -> str:
    """The end of a process's output, on one line."""
    return " ".join(" ".join(output.decode(errors="replace").strip().splitlines()[-lines:]).split())


def _draw(world: WorldSetup, episode: Episode, pose: np.ndarray, frame: Path | None) -> str:
    simulator = WorldSimulator(world)
    spawn = simulator.open(0, episode, pose, True)
    simulator.step(0, np.tile(pose, (15, 1)), False)
    renderer = simulator.renderer
    simulator.shut_down()
    png = spawn.view.png or b""
    image = np.asarray(Image.open(io.BytesIO(png)))
    if frame:
        frame.write_bytes(png)
    if (image == image[0, 0]).all():
        advice = "check the graphics driver and the scene's meshes"
        raise EpisodeError(f"the first frame of {episode.key} is blank; {advice}")
    saved = f"; the frame is {frame}" if frame else ""
    return f"drew {episode.key} at {image.shape[1]}×{image.shape[0]} on {renderer}, and moved its body{saved}"


if __name__ == "__main__":
    try:
        print(_draw(*pickle.load(sys.stdin.buffer)))
    except (EpisodeError, FleetError) as error:
        print(error, file=sys.stderr)
        sys.exit(_EXPLAINED_STATUS)
