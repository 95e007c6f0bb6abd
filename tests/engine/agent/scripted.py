"""Helpers for the agents' tests."""

import json

import numpy as np

from clawfleet.engine.vlm.messages import Reply
from clawfleet.engine.world.interface import View


def view(png=b"ego image"):
    return View(
        png=png,
        target_pixels=0,
        root=(0.0, 0.9, 0.0),
        heading=0.0,
        body_points=np.zeros((1, 3)),
        target_boxes=np.zeros((1, 2, 3)),
    )


def described(action):
    """An action as the golden cases give it."""
    fields = ("skill", "cond", "action_id", "action_name")
    return {name: getattr(action, name) for name in fields} | {"action_text": action.text}


def prompt_input(prompt):
    """The input JSON that a prompt shows."""
    return json.JSONDecoder().raw_decode(prompt, prompt.index('{\n  "goal"'))[0]


class ScriptedModel:
    """Gives each stage its listed replies in turn: a text, None (empty), an object, a Reply or an error to raise."""

    def __init__(self):
        self.load()

    def load(self, planner=(), verifier=()):
        self.left = {"planner": list(planner), "verifier": list(verifier)}
        self.requests = {"planner": [], "verifier": []}
        self.pauses = []

    async def ask(self, stage, request):
        self.requests[stage].append(request)
        reply = self.left[stage].pop(0)
        if isinstance(reply, Exception):
            raise reply
        if isinstance(reply, Reply):
            return reply
        return Reply(text=json.dumps(reply) if isinstance(reply, dict) else reply or "")

    async def pause(self, seconds):
        self.pauses.append(seconds)
