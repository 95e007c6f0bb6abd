"""The published workload: what one run of the paper's agent over the whole split did, and how long its parts took.

The figures are from the planner-and-verifier run of GPT-6 Astra in the public repository
mll-lab-nu/embodied-first-exam, at commit 108c724, folder
harnesses/humanclaw/docs/analysis/harness-comparison-20261019 (OUTCOMES.md, TOOL_CALLS.md, and the tables
action_transitions.csv, capabilities.csv and cost_summary.csv). Shares and means are our arithmetic on its counts and
totals. It is one run of one model, on the release's evaluator, and its hardware is not stated.
"""

import math
import random

EPISODES = 1218
STEPS = 73_642
MAX_STEPS = 100
EPISODES_AT_LIMIT = 378  # the others ended with a Stop
VERIFIED_SHARE = 0.6705  # of steps
OVERRIDE_SHARE = 0.0849  # of the verifier's calls

# Mean seconds. The source gives no quantiles.
MODEL_STEP_S = 19.05  # both calls, and the agent's own work
PLANNER_CALL_S = 11.7
VERIFIER_CALL_S = 10.9
WORLD_STEP_S = 3.66  # the release's physics and rendering of one chunk
RESET_S = 8.95  # the release's loading of a scene for one episode

# Means of a step, over both calls.
INPUT_TOKENS = 4341
OUTPUT_TOKENS = 407

STOP = "stand"
SKILLS = ("walk_forward", "turn", "side_walk", "sit", "step_back", "step_climb_up", "step_climb_down", STOP)


def _shares(*percentages: float) -> dict[str, float]:
    return {skill: percentage / sum(percentages) for skill, percentage in zip(SKILLS, percentages, strict=True)}


SKILL_SHARES = _shares(59.74, 27.27, 7.61, 1.93, 1.46, 0.72, 0.12, 1.14)  # of all steps
# The shares of the next step's skill, by the last step's. None is the start of an episode.
NEXT_SKILL_SHARES: dict[str | None, dict[str, float]] = {
    None: _shares(10.59, 88.92, 0.49, 0, 0, 0, 0, 0),
    "walk_forward": _shares(68.78, 27.53, 2.49, 0, 0.30, 0.06, 0.03, 0.79),
    "turn": _shares(60.38, 27.45, 7.46, 2.17, 2.12, 0.30, 0.09, 0.04),
    "side_walk": _shares(28.94, 17.33, 50.20, 0, 1.99, 0.59, 0.04, 0.91),
    "sit": _shares(0.28, 0.42, 1.06, 67.21, 0.07, 0, 0, 30.95),
    "step_back": _shares(2.92, 39.13, 16.46, 3.57, 36.50, 1.32, 0.09, 0),
    "step_climb_up": _shares(3.59, 11.72, 6.05, 0, 3.78, 74.86, 0, 0),
    "step_climb_down": _shares(22.73, 12.50, 1.14, 0, 1.14, 0, 62.50, 0),
}


def median_call_s(sigma: float) -> float:
    """The median of a log-normal call time with shape `sigma`, such that a step's mean is `MODEL_STEP_S`."""
    return MODEL_STEP_S / (1 + VERIFIED_SHARE) / math.exp(sigma**2 / 2)


def next_skill(last: str | None, rng: random.Random) -> str:
    """Draws the skill that follows `last`, which is None at the start of an episode."""
    return rng.choices(SKILLS, list(NEXT_SKILL_SHARES[last].values()))[0]


def draw_episode(rng: random.Random, max_steps: int = MAX_STEPS) -> list[str]:
    """Draws the skill of each step, up to a Stop or the limit. A Stop asks for no motion."""
    skills = [next_skill(None, rng)]
    while len(skills) < max_steps and skills[-1] != STOP:
        skills.append(next_skill(skills[-1], rng))
    return skills
