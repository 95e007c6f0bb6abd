"""One task of a split: a scene, a start and a category to find."""

from dataclasses import dataclass

CATEGORIES = ("bed", "couch", "toilet", "chair", "potted_plant", "tv")
SEATS = frozenset({"bed", "couch", "toilet"})  # these episodes also ask the body to sit


@dataclass(frozen=True, kw_only=True)
class Episode:
    scene_id: str
    episode_id: str
    object_category: str
    init_offset: tuple[float, float, float]  # trajectory frame (Z up)
    init_yaw: float  # degrees about the vertical
    geodesic_distance: float  # metres from the start to the nearest target

    @property
    def key(self) -> str:
        """Unique in a split, and the name of the episode's rollout folder."""
        return f"{self.scene_id}_ep{self.episode_id}_{self.object_category}"
