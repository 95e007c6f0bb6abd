"""An episode of a split. In HumanCLAW it is a scene, a start and a category of object to find."""

from dataclasses import dataclass

CATEGORIES = ("bed", "couch", "toilet", "chair", "potted_plant", "tv")
SEAT_CATEGORIES = frozenset({"bed", "couch", "toilet"})  # these episodes also ask the body to sit


@dataclass(frozen=True, kw_only=True)
class Episode:
    scene_id: str
    episode_id: str  # empty where the scene is the whole episode, as in ReactHuman
    object_category: str
    init_offset: tuple[float, float, float]  # trajectory frame (Z up)
    init_yaw: float  # degrees about the vertical
    geodesic_distance: float | None  # metres from the start to the nearest target
    rollout: int = 0  # an episode can be run several times, each with other motion noise

    @classmethod
    def of_scene(cls, scene_id: str, category: str) -> "Episode":
        """An episode that is a whole scene and has no start pose. Samples of a run are stratified by `category`."""
        return cls(
            scene_id=scene_id,
            episode_id="",
            object_category=category,
            init_offset=(0.0, 0.0, 0.0),
            init_yaw=0.0,
            geodesic_distance=None,
        )

    @property
    def folder(self) -> str:
        """Unique in a split, and the name of the folder of the episode's rollouts."""
        return f"{self.scene_id}_ep{self.episode_id}_{self.object_category}" if self.episode_id else self.scene_id

    @property
    def key(self) -> str:
        """Unique in a run."""
        return f"{self.folder}_r{self.rollout:02d}" if self.rollout else self.folder
