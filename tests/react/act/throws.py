import numpy as np

from clawfleet.engine.world.config import GRAVITY
from clawfleet.engine.world.scene import Part
from clawfleet.react.scenes.simulation import Fixture, MovingBody, SceneLayout
from clawfleet.react.spec import CATCH, FREEZE_S, GroundTruth, ObjectProperties, Observer, Spec

OBSERVER = Observer(position=(1.0, 0.0, -2.0), yaw=0.7)
FLOOR = Fixture(name="floor", parts=(Part("box", (0, -0.1, 0), (40, 0.2, 40), (200, 190, 170)),))


def ball(through, *, velocity=(-3.0, 0.0, -1.0), after=0.45, mass=0.15, name="ball"):
    """It flies through a point of the body frame, with that velocity, `after` seconds past the freeze."""
    flight, arriving, fall = 0.5, np.array(velocity) @ OBSERVER.axes, np.array([0, -GRAVITY, 0])
    return MovingBody(
        name=name,
        parts=(Part("ellipsoid", (0, 0, 0), (0.1, 0.1, 0.1), (220, 30, 30)),),
        hull="sphere",
        size=(0.1, 0.1, 0.1),
        mass=mass,
        friction=0.5,
        restitution=0.3,
        position=tuple(OBSERVER.to_world(through) - arriving * flight + fall * flight**2 / 2),
        velocity=tuple(arriving - fall * flight),
        start_s=FREEZE_S + after - flight,
    )


def scene(*bodies, label=CATCH, fixtures=()):
    truth = GroundTruth(
        correct_action=label,
        reason="",
        appearance_implied_action=label,
        impact_point_body=(0.45, 0.0, -0.1),
        time_to_strike=0.1,  # keeps it short
        escape_body=(0.0, 1.0, 0.0),
    )
    spec = Spec(
        scene_id="00000-thrown_object",
        task_family="thrown_object",
        seed=0,
        speed="slow",
        room="yard",
        object=ObjectProperties(
            name="ball", looks_like="ball", mass_kg=bodies[0].mass, size_m=bodies[0].size, hazards=()
        ),
        sampled={},
        observer=OBSERVER,
        cameras={},
        ground_truth=truth,
    )
    return spec, SceneLayout(fixtures=(FLOOR, *fixtures), bodies=bodies)
