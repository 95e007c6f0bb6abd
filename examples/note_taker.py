"""An agent that asks once a step, and remembers by one note that the model rewrites.

clawfleet run --agent examples/note_taker.py:NoteTaker --model-config MODEL.json --episodes builtin:2 --output OUT
"""

import json

from clawfleet import Choice, Observation

PROMPT = """\
You see through the eyes of a person in a home. Your task: {goal}
The aim that you noted at the last step: {note}

Choose the next half second's action, in one of these forms: Walk<forward><normal>, Turn<left><30>, Turn<right><30>,
Step back<0.25>, Sit down<0.45>, or Stop/Stand once the task is done. Answer with one JSON object:
{{"visible_state": "<what you see, and whether the target is in it>", "mid_level_goal": "<your aim now>",
 "action_name": "<the action>"}}"""


class NoteTaker:
    def __init__(self) -> None:
        self.note = "none yet"

    async def act(self, observation: Observation) -> Choice:
        text = await observation.ask(PROMPT.format(goal=observation.goal, note=self.note), observation.image)
        try:
            reply = json.loads(text[text.index("{") : text.rindex("}") + 1])
            self.note = reply["mid_level_goal"]
            return Choice(reply["action_name"], reply["visible_state"])
        except (ValueError, KeyError):  # no JSON, a missing field, or no such action
            return Choice("Turn<left><30>")
