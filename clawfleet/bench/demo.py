"""The first run: the oracle, and the full planner and verifier against the simulated provider."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from clawfleet.engine.tasks.config import RunConfig
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from clawfleet.react.config import ReactConfig
from clawfleet.react.spec import BASELINES

PLANNER_STEPS = 20
LATENCY_S = 0.3


@contextmanager
def demo_runs(output: Path, episodes: str) -> Iterator[list[RunConfig]]:
    with simulated_model(MockSettings(latency_s=LATENCY_S)) as path:
        yield [
            RunConfig(output=output / "oracle", episodes=episodes, agent="oracle"),
            RunConfig(output=output / "simulated", episodes=episodes, model_config=path, max_steps=PLANNER_STEPS),
        ]


@contextmanager
def react_demo_runs(output: Path, scenes: Path, serial: bool) -> Iterator[list[ReactConfig]]:
    each = partial(ReactConfig, scenes=scenes, execute=True, serial=serial)
    with MockServer(MockSettings(latency_s=LATENCY_S)) as server, TemporaryDirectory() as folder:
        model = write_model_config(server, Path(folder), model="guesser")
        yield [
            each(output=output / "simulated", model_config=model, views="all"),
            *(each(output=output / agent, agent=agent) for agent in BASELINES),
        ]


@contextmanager
def simulated_model(settings: MockSettings) -> Iterator[Path]:
    """A model config, whose provider serves for as long as the context lasts."""
    with MockServer(settings) as server, TemporaryDirectory() as folder:
        yield write_model_config(server, Path(folder))


def write_model_config(server: MockServer, folder: Path, **keys: float | str) -> Path:
    model = {
        "backend": "openai_compatible",
        "model": "planner+verifier",
        "base_url": server.base_url,
        "api_key": "EMPTY",
        "max_tokens": 1200,
        "temperature": 0.0,
        "response_format": {"type": "json_object"},
    }
    path = folder / "model.json"
    path.write_text(json.dumps(model | keys))
    return path
