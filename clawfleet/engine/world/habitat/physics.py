"""The physics port on patched habitat-sim."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.transform import Rotation

from clawfleet.engine.world.config import GRAVITY
from clawfleet.engine.world.frames import FRAME_SWAP
from clawfleet.engine.world.habitat.library import habitat_sim, mn
from clawfleet.engine.world.habitat.scene import HabitatScene
from clawfleet.engine.world.observations import Contact

_ZERO = mn.Vector3()
_SWAP = mn.Matrix4.from_(mn.Matrix3(FRAME_SWAP.as_matrix()), _ZERO)


class HabitatPhysics:
    """Implements `Physics`. Every write rounds to float32."""

    def __init__(self, stage: HabitatScene) -> None:
        self._sim, self._body = stage.sim, stage.body
        self.joints = tuple(stage.links)
        self.loose = tuple(stage.loose)
        self._objects = list(stage.loose.values())
        self._weights = [mn.Vector3(0, -GRAVITY, 0) * thing.mass for thing in self._objects]
        self._loose_ids = {thing.object_id for thing in self._objects}
        self._names = {thing.object_id: name for name, thing in stage.objects.items()} | {habitat_sim.stage_id: "stage"}
        self._parts = {link: self._body.get_link_name(link) for link in range(-1, len(self.joints))}
        self._motors = {link: motor for motor, link in self._body.existing_joint_motor_ids.items()}
        self._settings = habitat_sim.physics.JointMotorSettings(
            spherical_position_target=mn.Quaternion(),
            position_gain=0.0,
            spherical_velocity_target=_ZERO,
            velocity_gain=0.0,
            max_impulse=np.inf,
        )

    def place(self, position: np.ndarray, rotation: np.ndarray, joints: np.ndarray) -> None:
        *axis, scalar = rotation.tolist()
        self._body.translation = mn.Vector3(*position.tolist())
        self._body.rotation = mn.Quaternion(mn.Vector3(*axis), scalar)
        self._body.joint_positions = joints.ravel().tolist()

    def pose(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        body = self._body
        return (
            np.array(xyz(body.translation)),
            np.array(_xyzw(body.rotation)),
            np.reshape(body.joint_positions, (-1, 4)),
        )

    def velocity(self) -> Sequence[float]:
        return xyz(self._body.root_linear_velocity)

    def set_velocity(self, velocity: Sequence[float]) -> None:
        self._body.root_linear_velocity = mn.Vector3(*velocity)

    def root_turn(self, orient: np.ndarray) -> np.ndarray:
        # Both matrices come from Magnum, in float32: their rounding is part of the recorded trajectories.
        vector = mn.Vector3(*orient.tolist())
        angle = vector.length()
        turn = mn.Quaternion.rotation(mn.Rad(angle), vector.normalized()) if angle else mn.Quaternion()
        wanted = (_SWAP @ mn.Matrix4.from_(turn.to_matrix(), _ZERO)).rotation()
        present = self._body.transformation.rotation()
        return Rotation.from_matrix(np.array(wanted, float) @ np.array(present, float).T).as_rotvec()

    def begin_frame(self, velocity: Sequence[float], root_spin: np.ndarray, joint_spins: np.ndarray) -> None:
        self._sim.set_gravity(_ZERO)  # also wakes every body, so that nothing ever sleeps
        self.set_velocity(velocity)
        self._body.root_angular_velocity = mn.Vector3(*root_spin.tolist())
        self._body.joint_velocities = joint_spins.ravel().tolist()

    def drive(self, targets: Sequence[Sequence[float]], gains: Sequence[float]) -> None:
        settings, update = self._settings, self._body.update_joint_motor
        target = settings.spherical_position_target  # a view, which is quicker to change than to replace
        for link, ((x, y, z, w), gain) in enumerate(zip(targets, gains, strict=True)):
            if gain > 0:
                target.vector, target.scalar = mn.Vector3(x, y, z), w
                settings.position_gain = gain
                update(self._motors[link], settings)
            elif link in self._motors:  # even with no gain a motor would resist contacts
                self._body.remove_joint_motor(self._motors.pop(link))

    def step(self, seconds: float) -> None:
        for thing, weight in zip(self._objects, self._weights, strict=True):
            thing.apply_force(weight, _ZERO)  # lasts one step
        self._sim.step_physics(seconds)

    def object_poses(self) -> tuple[np.ndarray, np.ndarray]:
        floats = b"".join([vector for thing in self._objects for vector in (thing.translation, thing.rotation.xyzw)])
        poses = np.frombuffer(floats, np.float32).reshape(-1, 7).astype(float)
        return poses[:, :3], poses[:, 3:]

    def contacts(self, frame: int) -> tuple[list[Contact], list[tuple[int, str, str]]]:
        self._sim.perform_discrete_collision_detection()
        body, loose, rows, pairs = self._body.object_id, self._loose_ids, [], []
        for point in self._sim.get_physics_contact_points():
            a, b = point.object_id_a, point.object_id_b
            if body in (a, b) and point.is_active:
                link, other = (point.link_id_a, b) if a == body else (point.link_id_b, a)
                height = (point.position_on_b_in_ws if a == body else point.position_on_a_in_ws).y
                name = self._names.get(other, str(other))
                rows.append(Contact(frame, self._parts[link], name, other in loose, height, point.contact_distance))
            elif a in loose and b in loose and point.is_active:
                pairs.append((frame, self._names[a], self._names[b]))
        return rows, list(dict.fromkeys(pairs))


def xyz(vector: mn.Vector3) -> tuple[float, float, float]:
    return vector.x, vector.y, vector.z


def _xyzw(rotation: mn.Quaternion) -> tuple[float, ...]:
    return *xyz(rotation.vector), rotation.scalar
