"""The thresholds that a profile can set. The defaults are the paper's, but for the body."""

from dataclasses import dataclass, field

from clawfleet.engine.skeleton import REST_JOINTS


@dataclass(frozen=True, kw_only=True)
class ScoringConfig:
    profile: str = "clawfleet_embedded"  # names these rules in `metrics.json`
    find_pixel_threshold: int = 100
    nav_distance_m: float = 0.2
    nav_relaxed_distance_m: float = 1.0
    fixed_contact_min_height_m: float = 0.0205
    initial_penetration_threshold_m: float = 0.01
    floor_select_epsilon_m: float = 0.05
    jerk_smooth_window: int = 3  # frames
    jerk_stride: int = 8
    rest_joints: list[list[float]] = field(default_factory=REST_JOINTS[:22].tolist)  # metres from the pelvis


PAPER_SCORING = ScoringConfig()
