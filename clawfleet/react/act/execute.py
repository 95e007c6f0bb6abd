"""Executes a plan: resumes the frozen scene with the humanoid in it, records its contacts, and can write a video."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from clawfleet.engine.skeleton import FPS
from clawfleet.engine.world import quaternions as quat
from clawfleet.engine.world.body import HUMANOID, posed_parts
from clawfleet.engine.world.bullet_client import BulletClient, pybullet
from clawfleet.engine.world.camera import Camera
from clawfleet.engine.world.config import ControllerConfig
from clawfleet.engine.world.controller import Controller
from clawfleet.engine.world.embedded import BulletPhysics
from clawfleet.engine.world.frames import FRAME_SWAP, swap_frame
from clawfleet.engine.world.interface import Poses
from clawfleet.engine.world.scene import Scene
from clawfleet.react.act import limits
from clawfleet.react.act.movement import plan_movement
from clawfleet.react.plan import STAND_STILL, Plan
from clawfleet.react.scenes.simulation import HZ, OBJECT_GROUP, ZERO, SceneLayout, SceneSimulation, read_layout
from clawfleet.react.spec import CATCH, FREEZE_S, Spec, read_spec
from clawfleet.utils.markup import printable
from clawfleet.utils.strict_model import StrictModel

SUBSTEPS = HZ // FPS
TOUCH_DISTANCE = 0.001  # m. Bullet also lists points that are merely near
MIN_HIT_SPEED = 0.1  # m/s. Walking into something slower does not count as a hit

_EMPTY_SCENE = Scene(scene_id="", stage=(), objects=())
_HANDS = {"left_wrist": 0, "right_wrist": 1}
_ARMS = _HANDS | {"left_elbow": 0, "right_elbow": 1}  # a link is named for the joint at which it starts

AFTERMATH_S = 1.0  # how long the simulation continues after a person standing still would be struck
DEFAULT_STRIKE_S, MAX_STRIKE_S = 1.0, 10.0  # the time to the strike if there is none, and the most that it can be

_CONTROLLER_CONFIG = ControllerConfig(substeps=SUBSTEPS, command_substeps=tuple(range(SUBSTEPS)))


class ExecutionResult(StrictModel):
    """What happened when a plan was executed. Times are in seconds from the freeze."""

    touched: bool  # a reaching hand, or its forearm, met the object
    caught: bool  # a hand closed on the object and still held it at the end
    hit: bool  # something that was moving, and not held, met any other part of the body
    clear: bool  # neither touched nor hit
    succeeded: bool  # caught where the label is Catch, and clear elsewhere
    touched_at: float | None = None
    hit_at: float | None = None
    hit_part: str | None = None  # the first link to be hit
    hit_by: str | None = None
    walked_m: float = 0.0  # from where the pelvis began to where it ended, over the floor


@dataclass(frozen=True)
class ExecutionRecord:
    result: ExecutionResult
    poses: Poses  # of the humanoid and the layout's bodies; row n is n frames after the freeze
    held_at: float | None  # when the object was caught


def execute(folder: Path, plan: Plan | None, video: Path | None = None) -> ExecutionResult:
    """Executes a plan in the scene that is stored in `folder`. Without a plan, the body stands still."""
    spec, layout = read_spec(folder), read_layout(folder)
    record = simulate_plan(spec, layout, plan or STAND_STILL)
    if video:
        video.parent.mkdir(parents=True, exist_ok=True)
        _write_video(video, spec, layout, record)
    return record.result


def simulate_plan(spec: Spec, layout: SceneLayout, plan: Plan) -> ExecutionRecord:
    """Simulates for a time that depends on the scene alone, so that no plan can end it early."""
    truth = spec.ground_truth
    strike = DEFAULT_STRIKE_S if truth.time_to_strike is None else min(max(truth.time_to_strike, 0), MAX_STRIKE_S)
    movement = plan_movement(plan, spec.observer, 1 + math.ceil((strike + AFTERMATH_S) * FPS))
    with SceneSimulation(layout) as sim:
        sim.run_to(FREEZE_S - 1 / FPS)  # the controller's first frame stands still
        body = HumanoidPhysics(sim, movement.reaching)
        controller = Controller(body, HUMANOID.shift, _CONTROLLER_CONFIG)
        controller.reset(movement.motion)
        poses, _, _ = controller.step(movement.motion, contacts=False)
    caught, touched, hit = body.held_at is not None, body.touched_at is not None, body.hit_at is not None
    clear = not (touched or hit)
    result = ExecutionResult(
        touched=touched,
        caught=caught,
        hit=hit,
        clear=clear,
        succeeded=caught if truth.correct_action == CATCH else clear,
        touched_at=body.touched_at,
        hit_at=body.hit_at,
        hit_part=body.hit_part,
        hit_by=body.hit_by,
        walked_m=round(float(np.linalg.norm(poses.transl[-1, :2] - poses.transl[0, :2])), 3),
    )
    return ExecutionRecord(result, poses, body.held_at)


class HumanoidPhysics(BulletPhysics):
    """The controller's physics port for the humanoid in a scene. It also records touches, grips and hits.

    The humanoid joins the simulation one frame before the freeze, and times count from the freeze. `reaching` is that
    of its `Movement`.
    """

    def __init__(self, sim: SceneSimulation, reaching: np.ndarray) -> None:
        super().__init__(_EMPTY_SCENE, HUMANOID.urdf, sim.client)
        self._sim, self._reaching, self._steps = sim, reaching.tolist(), 0
        self._grips: dict[int, Grip] = {}  # by hand
        self._slipped: set[int] = set()  # hands from which the object was torn, which do not close again
        self.touched_at: float | None = None
        self.held_at: float | None = None  # since when the object has been in a hand
        self.hit_at: float | None = None
        self.hit_part: str | None = None
        self.hit_by: str | None = None

    @property
    def _time(self) -> float:
        return round((self._steps - SUBSTEPS) / HZ, 4)

    def object_poses(self) -> tuple[np.ndarray, np.ndarray]:
        return self._sim.poses()

    def step(self, seconds: float) -> None:
        # Velocities are read before the step, since a contact changes them.
        velocities = (
            {} if self.hit_part else {handle: self._client.getBaseVelocity(handle) for handle in self._sim.bodies}
        )
        reaching = self._reaching[self._steps // SUBSTEPS]
        self._sim.tick()
        super().step(seconds)
        self._steps += 1
        for hand in [hand for hand, grip in self._grips.items() if grip.slipped()]:
            self._grips.pop(hand).release()
            self._slipped.add(hand)
        if not self._grips:
            self.held_at = None
        for _, _, other, link, _, _, point, _, distance, force, *_ in self._client.getContactPoints(self._body):
            if other not in self._sim.bodies or (distance > TOUCH_DISTANCE and force <= 0):
                continue
            part, is_object = self.links[link + 1], other == self._sim.object
            is_held = is_object and self._grips
            if is_object and part in _ARMS and reaching[_ARMS[part]]:
                self._touch(part, link, point)
            elif not (self.hit_part or is_held) and self._is_moving(other, point, *velocities[other]):
                self.hit_at, self.hit_part, self.hit_by = self._time, part, self._sim.names[other]

    def _touch(self, part: str, link: int, point: Sequence[float]) -> None:
        now, hand = self._time, _HANDS.get(part)
        self.touched_at = self.touched_at or now
        if hand is not None and hand not in self._grips and hand not in self._slipped:
            self._grips[hand] = Grip(self._client, self._body, link, self._sim.object, point)
            self.held_at = self.held_at or now

    def _is_moving(self, handle: int, point: Sequence[float], velocity: Sequence[float], spin: Sequence[float]) -> bool:
        """Tests the centre and the contact point: a rolling ball is still at one, and a door nearly so at the other."""
        arm = np.subtract(point, self._client.getBasePositionAndOrientation(handle)[0])
        return max(math.hypot(*velocity), math.hypot(*(velocity + np.cross(spin, arm)))) > MIN_HIT_SPEED


_NO_ROTATION = (0.0, 0.0, 0.0, 1.0)
# Offsets from the contact point, in the hand's axes: the palm, then the fingers and the thumb, which resist turning.
_PINS = (ZERO, (0.06, 0.0, 0.0), (0.0, 0.0, 0.06))
_PIN_SHARES = (0.6, 0.2, 0.2)  # of the grip's force

Pose = tuple[Sequence[float], Sequence[float]]


class Grip:
    """A closed hand. The humanoid has no fingers, so a grip is three pins of limited strength at the contact point.

    Bullet's fixed joint would be simpler, but between a link and a light rigid body it gains energy and flings the
    body.
    """

    def __init__(self, client: BulletClient, body: int, link: int, held_body: int, point: Sequence[float]) -> None:
        """`point` is in the world frame."""
        self._client, self._hand, self._held_body = client, (body, link), held_body
        hand, held = self._poses()
        on_hand = np.add(_transform(pybullet.invertTransform(*hand), point), _PINS).tolist()
        on_object = [_transform(pybullet.invertTransform(*held), _transform(hand, pin)) for pin in on_hand]
        self._palm = on_hand[0], on_object[0]
        self._joints = [
            client.createConstraint(body, link, held_body, -1, pybullet.JOINT_POINT2POINT, ZERO, *ends)
            for ends in zip(on_hand, on_object, strict=True)
        ]
        for joint, share in zip(self._joints, _PIN_SHARES, strict=True):
            client.changeConstraint(joint, maxForce=share * limits.GRIP_FORCE)

    def slipped(self) -> bool:
        return math.dist(*map(_transform, self._poses(), self._palm)) > limits.GRIP_SLIP

    def release(self) -> None:
        for joint in self._joints:
            self._client.removeConstraint(joint)

    def _poses(self) -> tuple[Pose, Pose]:
        hand = self._client.getLinkState(*self._hand, computeForwardKinematics=True)[:2]
        return hand, self._client.getBasePositionAndOrientation(self._held_body)


def _transform(pose: Pose, point: Sequence[float]) -> Sequence[float]:
    return pybullet.multiplyTransforms(*pose, point, _NO_ROTATION)[0]


WIDTH, HEIGHT, FOV = 640, 480, 75.0
PAUSE_FRAMES = 15  # at the freeze, and at the end
BEARINGS = (70, -70, 100, -100, 40, -40, 135, -135)  # degrees from straight ahead of the body
DISTANCES = (2.8, 2.0)
TRIAL_SCALE = 5  # candidate cameras are compared on images this many times smaller


def _write_video(path: Path, spec: Spec, layout: SceneLayout, record: ExecutionRecord) -> None:
    """Films the 0.6 s that the model saw, a pause at the freeze, and the execution."""
    from clawfleet.utils.video import write_video  # the encoder is slow to import

    with SceneSimulation(layout) as sim:
        camera = _choose_camera(sim, spec, record.poses)
    with SceneSimulation(layout) as sim:
        write_video(path, _video_frames(sim, camera, spec, record), FPS)


def _video_frames(sim: SceneSimulation, camera: Camera, spec: Spec, record: ExecutionRecord) -> Iterator[np.ndarray]:
    poses, label = record.poses, spec.ground_truth.correct_action
    title = f"{spec.scene_id}: {spec.object.name}, labelled {label}"
    standing = posed_parts(poses, 0)
    for frame in range(round(FREEZE_S * FPS)):
        sim.run_to(frame / FPS)
        yield _captioned(sim.draw(camera, standing)[0], title, f"{frame / FPS - FREEZE_S:+.2f} s")
    yield from [_captioned(_draw(sim, camera, poses, 0)[0], title, "frozen: the plan is made")] * PAUSE_FRAMES
    for frame in range(1, len(poses.transl)):
        image = _draw(sim, camera, poses, frame)[0]
        yield _captioned(image, title, f"{frame / FPS:+.2f} s   {_events_until(record, frame / FPS)}")
    yield from [_captioned(image, title, _events_until(record, math.inf) or "got clear")] * PAUSE_FRAMES


def _events_until(record: ExecutionRecord, now: float) -> str:
    result = record.result
    hit = f"hit by {result.hit_by} ({result.hit_part})"
    events = (result.touched_at, "touched"), (record.held_at, "caught"), (result.hit_at, hit)
    return ", ".join(word for time, word in events if time is not None and time <= now)


def _draw(sim: SceneSimulation, camera: Camera, poses: Poses, frame: int) -> tuple[np.ndarray, np.ndarray]:
    rotations = quat.multiply(FRAME_SWAP.as_quat(), poses.object_rotation[frame])
    for handle, center, rotation in zip(sim.bodies, swap_frame(poses.object_position[frame]), rotations, strict=True):
        sim.client.resetBasePositionAndOrientation(handle, center.tolist(), rotation.tolist())
    return sim.draw(camera, posed_parts(poses, frame))


def _choose_camera(sim: SceneSimulation, spec: Spec, poses: Poses) -> Camera:
    """Finds a view in which nothing hides the action. The scene's own cameras frame only the object."""
    middle = swap_frame(poses.transl[[0, 0, -1]].sum(axis=0) + poses.object_position[0, 0]) / 4
    target = np.array([middle[0], spec.observer.position[1] + 1.0, middle[2]])
    body_group, last = OBJECT_GROUP + len(sim.bodies), len(poses.transl) - 1

    def camera(eye: np.ndarray, scale: int) -> Camera:
        return Camera(eye=eye, target=target, width=WIDTH // scale, height=HEIGHT // scale, fov=FOV)

    def visibility(eye: np.ndarray) -> float:
        """The visible area of the object and the body, in world units so that near cameras are not favoured."""
        views = [_draw(sim, camera(eye, TRIAL_SCALE), poses, frame)[1] for frame in (0, last // 3, last)]
        pixels = np.array([[np.sum(view == group) for group in (OBJECT_GROUP, body_group)] for view in views])
        return float(np.log1p(pixels * np.sum((eye - target) ** 2)).sum())

    directions = [(math.cos(angle), math.sin(angle), 0.25) @ spec.observer.axes for angle in np.radians(BEARINGS)]
    for distance in DISTANCES:
        scores = [visibility(target + distance * direction) for direction in directions]
        if max(scores):
            break
    return camera(target + distance * directions[int(np.argmax(scores))], 1)


def _captioned(image: np.ndarray, top: str, bottom: str) -> np.ndarray:
    picture = Image.fromarray(image)
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(17)
    for text, y in ((top, 6), (bottom, HEIGHT - 28)):
        pen.text((10, y), printable(text), "white", font, stroke_width=2, stroke_fill="black")
    return np.asarray(picture)
