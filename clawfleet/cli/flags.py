"""The flags that fill a `RunConfig`, declared once for all the commands that take some of them."""

import inspect
import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from clawfleet.engine.agent.kinds import NAMED_AGENTS
from clawfleet.engine.tasks.config import RunConfig

_Command = Callable[..., None]
Serial = Annotated[bool, Option("--serial", help="Work in this process alone, with no Ray.")]

# Keyed by the name of the field that the flag fills.
FLAGS: dict[str, Any] = {
    "episodes": Annotated[
        str, Option(metavar="SET", help="one, val100, fullval, builtin:N, builtin-train:N, or an episode list.")
    ],
    "model_config": Annotated[Path | None, Option(metavar="FILE", help="The model that the agent asks.")],
    "model": Annotated[
        str | None, Option(metavar="NAME", help="In place of --model-config: openai/gpt-5.5, vllm/Qwen/..., and so on.")
    ],
    "model_args": Annotated[
        list[str] | None,
        Option("--model-arg", "-M", metavar="KEY=VALUE", help="Set a key of the model config; may be repeated."),
    ],
    "agent": Annotated[str, Option(help=f"{', '.join(NAMED_AGENTS)}, MODULE:NAME or FILE.py:NAME.")],
    "agent_args": Annotated[
        list[str] | None,
        Option("--agent-arg", metavar="KEY=VALUE", help="An argument for your own agent; may be repeated."),
    ],
    "agent_revision": Annotated[str | None, Option(help="Names your own agent's weights; a resume needs the same.")],
    "agent_command": Annotated[
        str | None, Option(metavar="CMD", help="Start this outside agent for each episode; it acts over MCP.")
    ],
    "observe": Annotated[
        str | None, Option(metavar="LIST", help="Also give the agent any of depth,proprioception,collisions.")
    ],
    "camera_size": Annotated[str | None, Option(metavar="WxH", help="The ego image's size.  [default: 448x448]")],
    "camera_fov": Annotated[
        float | None, Option(metavar="DEGREES", help="The ego camera's horizontal field of view.  [default: 90]")
    ],
    "scene_id": Annotated[str | None, Option(help="Keep only this scene's episodes.")],
    "episode_id": Annotated[str | None, Option(help="Keep only episodes with this id.")],
    "object_category": Annotated[str | None, Option(help="Keep only this category's episodes.")],
    "offset": Annotated[int, Option(help="Then skip this many.")],
    "limit": Annotated[int, Option(help="Then keep this many; 0 is all.")],
    "n_rollouts": Annotated[int, Option(help="Run each episode this many times, with different motion noise.")],
    "shard": Annotated[
        str | None, Option(metavar="I/N", help="Run only part I of N, counting from 1; `merge` joins the parts.")
    ],
    "release": Annotated[
        Path | None,
        Option(metavar="DIR", help="The HumanCLAW release.  [default: $HUMANCLAW_BENCH_HOME, or the installed one]"),
    ],
    "profile": Annotated[str | None, Option(help="A profile's name or path.  [default: paper_fullval_v1]")],
    "scene_dataset_config": Annotated[
        Path | None, Option(metavar="FILE", help="The scenes, in place of the profile's or a stored run's.")
    ],
    "agent_asset": Annotated[str | None, Option(help="In place of the profile's body: paper or finger-separated.")],
    "world": Annotated[str | None, Option(help="bullet or habitat.  [default: the one that the episodes are in]")],
    "weights": Annotated[
        str | None, Option(help="builtin, release, or a weight manifest.  [default: as the episodes]")
    ],
    "prompts": Annotated[
        str | None, Option(help="builtin, release, or a folder of templates.  [default: as the episodes]")
    ],
    "parser": Annotated[
        str | None, Option(help="How replies are read: release or strict.  [default: release with its prompts]")
    ],
    "history": Annotated[
        int | None, Option(help="Earlier steps in the planner's prompt.  [default: the profile's, 10]")
    ],
    "images": Annotated[int | None, Option(help="The most ego images in a request: 1, or 50 with --agent tools.")],
    "verifier": Annotated[bool, Option(help="Have risky actions reviewed by a second call.")],
    "mid_level_goal": Annotated[bool, Option(help="Have the planner set itself an aim for the next few seconds.")],
    "precision": Annotated[str, Option(help="The motion model's precision: float32 or bfloat16.")],
    "solver_steps": Annotated[int | None, Option(help="Denoising steps; fewer are cheaper.  [default: the weights']")],
    "device": Annotated[str | None, Option(help="For the motion model: cpu, cuda or cuda:N.  [default: each GPU]")],
    "gpus": Annotated[
        str | None, Option(help="auto, first, none, or ids such as 0,1.  [default: auto in Habitat, else none]")
    ],
    "workers_per_gpu": Annotated[
        int | None, Option(help="Simulator processes on each GPU.  [default: by cores, memory and GPU memory]")
    ],
    "sharing": Annotated[bool, Option(help="Let a Habitat process hold many episodes at once.")],
    "seed": Annotated[int, Option(help="Seeds the motion noise and the random agent.")],
    "max_steps": Annotated[int | None, Option(help="Decisions in an episode, at most.  [default: the profile's, 100]")],
    "metrics": Annotated[
        bool, Option("--metrics/--no-metrics", "--compute-metrics", help="Query contacts and score the episodes.")
    ],
    "concurrency": Annotated[
        int | None, Option("--concurrency", "--max-parallel", help="Live episodes.  [default: by cores and memory]")
    ],
    "serial": Serial,
    "resume": Annotated[bool, Option("--resume", help="Continue the run in the output folder from its journal.")],
    "extend": Annotated[bool, Option("--extend", help="Add to the run in the output folder.")],
    "trace": Annotated[bool, Option("--trace", help="Also write trace.json, a timeline that Perfetto opens.")],
    "thumbnails": Annotated[bool, Option(help="Keep a small ego image of each step, for `report`.")],
    "video": Annotated[bool, Option("--video", "--save-video", help="Also draw ego.mp4 and exo.mp4 of each episode.")],
    "budget": Annotated[str | None, Option(metavar="LIMIT", help="The most to spend, such as 20usd or 5Mtokens.")],
    "cache": Annotated[Path | None, Option(metavar="DIR", help="Keep replies in this folder, and reuse them.")],
    "wait_for_endpoint": Annotated[
        bool, Option("--wait-for-endpoint", help="Wait up to an hour for a model's server to start.")
    ],
    "address": Annotated[str | None, Option(metavar="HOST:PORT", help="Run on the Ray cluster with this head.")],
    "hang_timeout": Annotated[
        float, Option(metavar="SECONDS", help="Restart an actor that has spent this long on one call.")
    ],
}


def config_flags(*names: str, but: tuple[str, ...] = ()) -> Callable[[_Command], _Command]:
    """A decorator that adds the named flags to a command, or all flags `but` some. They arrive as `**flags`."""
    if "extend" in but:  # such a command always extends its run, and a shard cannot be extended
        but = (*but, "shard")

    def add(command: _Command) -> _Command:
        keyword = inspect.Parameter.KEYWORD_ONLY
        *own, _ = (p.replace(kind=keyword) for p in inspect.signature(command).parameters.values())
        added = {name: FLAGS[name] for name in names or FLAGS if name not in but}
        shared = [inspect.Parameter(name, keyword, default=getattr(RunConfig, name)) for name in added]
        command.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
        command.__annotations__ |= added
        return command

    return add


def not_nan(value: float) -> float:
    """An option's callback that rejects NaN, which passes the range check of Typer's releases for Python 3.10."""
    if math.isnan(value):
        raise BadParameter("expected a number, found nan")
    return value
