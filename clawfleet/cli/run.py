"""`clawfleet run`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from clawfleet.cli.output import AsJson, print_results, run_with_progress
from clawfleet.runs.config import RunConfig


def run(
    output: Annotated[Path, Option(metavar="DIR", help="The run's folder.")],
    episodes: Annotated[str, Option(metavar="SET", help="builtin:N (N up to 1218), or an episode list.")],
    model_config: Annotated[Path | None, Option(metavar="FILE", help="The model that the planner asks.")] = None,
    agent: Annotated[str, Option(help="planner, or a baseline with no model: oracle or random.")] = RunConfig.agent,
    scene_id: Annotated[str | None, Option(help="Keep only this scene's episodes.")] = None,
    episode_id: Annotated[str | None, Option(help="Keep only episodes with this id.")] = None,
    object_category: Annotated[str | None, Option(help="Keep only this category's episodes.")] = None,
    world: Annotated[str, Option(help="The simulator.")] = RunConfig.world,
    weights: Annotated[Path | None, Option(metavar="FILE", help="A weight manifest.  [default: bundled]")] = None,
    precision: Annotated[str, Option(help="Of the motion model: float32 or bfloat16.")] = RunConfig.precision,
    device: Annotated[str, Option(help="Of the motion model: cpu, cuda or cuda:N.")] = RunConfig.device,
    seed: Annotated[int, Option(help="Of the motion noise and the random agent.")] = RunConfig.seed,
    max_steps: Annotated[int, Option(help="Decisions in an episode, at most.")] = RunConfig.max_steps,
    metrics: Annotated[bool, Option(help="Query contacts and score the episodes.")] = RunConfig.metrics,
    concurrency: Annotated[int | None, Option(help="Live episodes.  [default: 16 a core, up to 256]")] = None,
    serial: Annotated[bool, Option("--serial", help="One episode at a time in this process, with no Ray.")] = False,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --output from its journal.")] = False,
    as_json: AsJson = False,
) -> None:
    """Evaluate an agent and print the paper's tables."""
    config = RunConfig(
        output=output,
        episodes=episodes,
        model_config=model_config,
        agent=agent,
        scene_id=scene_id,
        episode_id=episode_id,
        object_category=object_category,
        world=world,
        weights=weights,
        precision=precision,
        device=device,
        seed=seed,
        max_steps=max_steps,
        metrics=metrics,
        concurrency=concurrency,
        serial=serial,
        resume=resume,
    )
    (result,) = run_with_progress([config], advice="the same command with --resume continues the run")
    print_results(result, as_json)
