"""The body's physical limits. They are our own choices, meant to match a quick adult."""

WALK_SPEED = 2.0  # m/s, in any direction
WALK_ACCELERATION = 6.0  # m/s²
TURN_SPEED = 3.0  # rad/s
TURN_ACCELERATION = 15.0  # rad/s²

HAND_SPEED = 4.0  # m/s, in the frame that travels with the walk
HAND_ACCELERATION = 40.0  # m/s²
ARM_REACH = 0.595  # m, from a shoulder to the middle of its palm
MAX_LEAN = 1.0  # rad, forward
LEAN_SPEED = 3.0  # rad/s

CROUCH_DEPTH = 0.45  # m that the hips sink at a knee bend of 1
CROUCH_SPEED = 1.5  # m/s
CROUCH_ACCELERATION = 8.0  # m/s², less than gravity's, or the feet would leave the floor

GRIP_FORCE = 100.0  # N along each axis, for each hand
GRIP_SLIP = 0.08  # m that a held point may be pulled from the hand before it is lost
REACHING = 0.15  # m from where it hangs. A hand nearer to that place cannot grip
