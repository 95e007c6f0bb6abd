"""The `run.json` that a plan calls for: its settings, and how they differ from the paper's."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from clawfleet.engine.agent.variant import IMAGES_NOTE
from clawfleet.engine.release import paper
from clawfleet.engine.release.profile import Benchmark
from clawfleet.engine.release.published import request_differences
from clawfleet.engine.store.manifest import RunManifest, Settings
from clawfleet.engine.tasks.episode import CATEGORIES, Episode
from clawfleet.engine.tasks.split import SPLIT_FILE
from clawfleet.runs.selection import whole_set
from clawfleet.runs.shards import cut_shard

if TYPE_CHECKING:
    from clawfleet.runs.plan import Plan


def planned_manifest(plan: "Plan", episodes: list[Episode]) -> RunManifest:
    config = plan.config
    settings = Settings(
        agent=plan.custom.name if plan.custom else config.agent,
        agent_digest=plan.custom.digest if plan.custom else None,
        model=plan.model.identity() if plan.model else None,
        prompts=_prompts(plan) if plan.model or plan.custom else None,
        world=plan.world,
        renderer="embedded" if plan.generated else "gpu" if plan.gpus else "default",
        split=SPLIT_FILE.stem if plan.generated else plan.benchmark.split,
        release=plan.inputs,
        weights={"name": plan.weights.name, "digest": plan.weights.digest},
        skills={
            each.skill: {"id": each.action_id, "declaration": each.declaration.as_json()} for each in plan.declared
        },
        precision=config.precision,
        solver_steps=config.solver_steps,
        device=plan.device.partition(":")[0],
        seed=config.seed,
        max_steps=plan.max_steps,
        metrics=config.metrics,
        parser=plan.parser,
        **asdict(plan.variant),
    )
    differences = _differences(plan, episodes)
    shard = cut_shard(config.shard, whole_set(config, plan.split.episodes, "the split")) if config.shard else None
    return RunManifest(
        settings=settings, episodes=episodes, shard=shard, differences=differences, comparable=not differences
    )


def set_differences(episodes: list[Episode], generated: bool) -> list[str]:
    """Those that come of which episodes are played."""
    count = len({episode.folder for episode in episodes})
    checks = {
        f"{count:,} of the {paper.EPISODES:,} episodes": not generated and count != paper.EPISODES,
        "several rollouts of an episode": count < len(episodes),
    }
    return [difference for difference, holds in checks.items() if holds]


def _prompts(plan: "Plan") -> dict[str, str]:
    rules = plan.rules()
    texts = [rules.goal(category) for category in CATEGORIES]
    texts += [IMAGES_NOTE] if plan.variant.images > 1 else []
    texts += [plan.templates.digest()] if plan.templates else []
    name = "templates" if plan.templates else "release" if plan.prompts else "builtin"
    return {"name": name, "digest": rules.wording().digest(texts)}


def _differences(plan: "Plan", episodes: list[Episode]) -> list[str]:
    config = plan.config
    drift = plan.prompts.drift() if plan.prompts else []
    checks = {
        f"motion weights {plan.weights.name}": plan.weights.digest != paper.WEIGHTS_DIGEST,
        f"declared skills ({', '.join(each.skill for each in plan.declared)})": plan.declared,
        "built-in prompts": config.agent == "planner" and not plan.prompts and not plan.templates,
        "strict parser": plan.prompts and plan.parser == "strict",
        "own prompt templates": plan.templates,
        f"own agent {plan.custom and plan.custom.name}": plan.custom,
        f"drifted prompts ({', '.join(drift)})": drift,
        f"{config.agent} baseline": not plan.model and not plan.custom,
        "temperature above 0": plan.model and plan.model.temperature,
        f"at most {plan.max_steps} steps": plan.max_steps != Benchmark().max_steps,
        config.precision: config.precision != "float32",
        f"{config.solver_steps} solver steps": config.solver_steps not in (None, plan.weights.architecture.nfe_steps),
    }
    world = paper.differences(plan.inputs) if plan.inputs else ["generated houses"]
    requests = request_differences(plan.model) if plan.model else []
    return [
        *world,
        *plan.variant.differences(),
        *requests,
        *set_differences(episodes, plan.generated),
        *(difference for difference, holds in checks.items() if holds),
    ]
