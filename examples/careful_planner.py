"""The built-in planner and verifier, with one change: the planner is told when its last step went nowhere.

clawfleet run --agent examples/careful_planner.py:CarefulPlanner --observe proprioception --model-config MODEL.json ...
"""

from dataclasses import replace

from clawfleet import Choice, Observation, Planner, Verifier


class CarefulPlanner:
    def __init__(self) -> None:
        self.planner, self.verifier = Planner(), Verifier()
        self.walked = False

    async def act(self, observation: Observation) -> Choice:
        stuck = self.walked and observation.proprioception.forward_m < 0.05
        proposal = await self.planner.act(observation, note="You are stuck. Do not walk forward." if stuck else "")
        choice = await self.verifier.review(observation, proposal)
        if stuck and choice.action.startswith("Walk<forward>"):
            choice = replace(choice, action="Step back<0.30>", reasoning="The last walk went nowhere.")
        self.walked = choice.action.startswith("Walk<forward>")
        return choice
