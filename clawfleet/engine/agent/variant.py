"""The planner's settings that the paper's Table 3 varies."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Variant:
    """The defaults are the paper's baseline."""

    history: int | None = None  # rows, exactly; None is the profile's
    images: int = 1  # the latest ego images, the present one included
    verifier: bool = True
    mid_level_goal: bool = True

    def differences(self) -> list[str]:
        checks = {
            f"history {self.history}": self.history is not None,
            f"{self.images} images": self.images > 1,
            "no verifier": not self.verifier,
            "no mid-level goal": not self.mid_level_goal,
        }
        return [difference for difference, holds in checks.items() if holds]


BASELINE = Variant()
MID_LEVEL_FIELDS = ("mid_level_progress_analysis", "mid_level_goal")
# The release has no words for several images, so every wording uses these.
IMAGES_NOTE = "{count} images are attached, one for each of the latest steps, oldest first; the last is the current one"
