"""A local policy that walks where the depth map shows room. It stands in for a model that takes a batch of images.

clawfleet run --agent examples/depth_policy.py:DepthPolicy --observe depth,collisions --episodes builtin:8 --output OUT
"""

import numpy as np

from clawfleet import Choice, Observation


class DepthPolicy:
    def __init__(self, clearance: float = 1.0) -> None:
        self.clearance = clearance  # a real policy loads its weights here, once

    def act_batch(self, observations: list[Observation]) -> list[Choice]:
        depths = np.stack([observation.depth for observation in observations])
        _, height, width = depths.shape
        ahead = depths[:, height // 8 : height // 2, width // 3 : 2 * width // 3].min(axis=(1, 2))
        return [self.choose(observation, metres) for observation, metres in zip(observations, ahead, strict=True)]

    def choose(self, observation: Observation, metres: float) -> Choice:
        seen = f"The nearest thing ahead is {metres:.1f} m away."
        if observation.collisions:
            return Choice("Step back<0.30>", seen, reasoning=f"My {observation.collisions[0]} hit something.")
        if metres < self.clearance:
            return Choice("Turn<left><45>", seen, reasoning="There is no room to walk.")
        return Choice("Walk<forward><normal>", seen, reasoning="The way is free.")
