"""A tiny package with the release's API and our own words. clawfleet's planner does its work."""

from clawfleet.engine.release.prompts import ReleasePrompts
from clawfleet.engine.tasks.episode import CATEGORIES

_AGENT = """
import asyncio
from dataclasses import replace
from types import SimpleNamespace

import humanclaw_bench.agent.prompts as prompts
from humanclaw_bench.agent import verifiers

from clawfleet.engine.agent.planner import PlannerAgent
from clawfleet.engine.agent.prompts import BUILTIN_WORDING as OWN_WORDING
from clawfleet.engine.release.prompts import _png


class PSVEgoAgent:
    def __init__(self, model, *, prompt_version, verifier_version):
        def verifier_prompt(route, action, inputs):
            return verifiers.verifier_prompt(action, input_obj=inputs)

        self.model = model
        self.wording = replace(
            OWN_WORDING,
            planner_prompt=prompts.resolve_prompt_version(prompt_version).render,
            verifier_prompt=verifier_prompt,
            rejection="{{No}} to {proposed}, yes to {final}: {reason}",
        )

    def reset(self, task):
        self.agent = PlannerAgent(self.model, task.instruction, backoff_s=0, wording=self.wording, max_history=10)

    def act(self, image, history, feedback):
        action = asyncio.run(self.agent.decide(SimpleNamespace(depth=None, senses=None, png=_png()))).action
        action = SimpleNamespace(to_json=dict, **vars(action))
        return SimpleNamespace(action=action, raw_plan={}, planner_skill={}, verifier={})
"""
_EPISODES = """
from dataclasses import dataclass, replace

from humanclaw_bench.paths import repository_root

ROOT = repository_root()


@dataclass
class HCFindNavInteractEpisode:
    instruction: str
    scene_id: str


category_label = str.upper


def find_nav_interact_instruction(category):
    return f"Seek {category} in {ROOT.name}."


def apply_instruction_version(episode, version):
    return replace(episode, instruction=f"{episode.instruction} ({version})")
"""
_FILES = {
    "__init__.py": "",
    "paths.py": "def repository_root():\n    raise RuntimeError('no root')\n",
    "benchmark/__init__.py": "",
    "benchmark/episodes.py": _EPISODES,
    "agent/__init__.py": _AGENT,
    "agent/planner.py": "VLM_RETRY_BACKOFF_SECONDS = (60, 60, 60, 60)\n",
    "agent/skills.py": "from types import SimpleNamespace as SkillCall\nskill_to_text = str\n",
    "agent/words.py": "OPENING = 'Plan'\n",
    "agent/prompts/__init__.py": (
        "from importlib import import_module\n"
        "def resolve_prompt_version(version):\n    return import_module(f'{__name__}.{version}')\n"
    ),
    "agent/prompts/v4.py": (
        "def render(inputs):\n    from humanclaw_bench.agent.words import OPENING\n    return f'{OPENING} {inputs}'\n"
    ),
    "agent/verifiers.py": (
        "import sys\n"
        "def resolve_verifier_version(version):\n    return sys.modules[__name__]\n"
        "def verifier_prompt(action, *, input_obj, **rest):\n    return f'Check {action.skill} {input_obj}'\n"
    ),
}


def made_up_prompts(root, old="", new="", **options):
    """Writes the package below `root`, with one text replaced."""
    package = root / "src" / "humanclaw_bench"
    assert any(old in text for text in _FILES.values())
    for name, text in _FILES.items():
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).write_text(text.replace(old, new))
    return ReleasePrompts(root=root, package=package, **options)


def digest(prompts):
    """As `run.json` records it."""
    return prompts.wording().digest([prompts.goal(category) for category in CATEGORIES])
