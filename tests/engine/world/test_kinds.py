import json

import clawfleet
from clawfleet.engine.world import config
from clawfleet.engine.world.embedded import EmbeddedWorld
from tests.commands import invoke


class Sluggish(EmbeddedWorld):
    def step(self, chunk, *, render=True):
        return super().step(chunk[[0] * len(chunk)], render=render)


def test_a_listed_world_is_played_recorded_and_replayed(tmp_path, monkeypatch):
    monkeypatch.setitem(config.HOUSE_WORLDS, "sluggish", f"{__name__}:Sluggish")
    flags = {"agent": "oracle", "episodes": "builtin:1", "max_steps": 2, "serial": True, "world": "sluggish"}
    assert clawfleet.run(clawfleet.RunConfig(output=tmp_path, **flags)).complete
    assert json.loads((tmp_path / "run.json").read_bytes())["settings"]["world"] == "sluggish"
    replayed = json.loads(invoke("replay", tmp_path, "--json").stdout)
    assert replayed["ok"] and replayed["rollouts"][0]["world"] == "sluggish"
    monkeypatch.setitem(config.HOUSE_WORLDS, "sluggish", config.HOUSE_WORLDS["bullet"])
    assert invoke("replay", tmp_path).exit_code == 1
