"""The bundled model with further skills, whose controls are small and random."""

import torch

from clawfleet.engine.motion.manifest import BUNDLED, load_manifest
from clawfleet.engine.motion.network import Control
from clawfleet.engine.motion.skills import Declaration, Parameter
from clawfleet.engine.motion.weights import open_weights, save_weights

CROUCH = Declaration(
    "mlp", (Parameter("height", 0.45, 0.8, 0.6, "pelvis_height"),), "Lower the body. {goal} ${x} <b> stay as they are."
)
# Its name holds "sit", which is all that the protocol asks of a Sit.
VISIT = Declaration("fourier", (Parameter("angle", -90.0, 90.0, 0.0), Parameter("reach", 0.0, 1.0, 0.5)), "Lean over.")
WAVE = Declaration("token", (), "Wave a hand.")
DECLARED = {"crouch": CROUCH, "visit_shelf": VISIT, "wave": WAVE}


def save_with_skills(folder, declared=DECLARED, without=()):
    """Returns the manifest's path."""
    weights = open_weights(load_manifest(BUNDLED))
    controls = {name: weights.control(name) for name in weights.manifest.skills if name not in without}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for name, declaration in declared.items():
            controls[name] = Control(weights.manifest.architecture, declaration)
            for layer in controls[name].zero_linears:
                torch.nn.init.normal_(layer.weight, std=0.01)
    return save_weights(folder, "further", weights.base(rounded=False), controls, weights.seed)
