"""The thresholds of the metrics, which a profile can set. The journal stores them with each episode."""

from dataclasses import dataclass, field

from clawfleet.engine.skeleton import REST_JOINTS


@dataclass(frozen=True, kw_only=True)
class ScoringConfig:
    """The defaults are the paper's, except for the profile's name and `rest_joints`, which are our body's."""

    profile: str = "clawfleet_embedded"  # the name that `metrics.json` gives for this config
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
