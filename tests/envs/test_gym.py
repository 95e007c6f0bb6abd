import asyncio
import gc
import multiprocessing
import pickle
import subprocess
import sys
from contextlib import closing

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import clawfleet
from tests.data import needs_habitat
from tests.envs.support import SMALL
from tests.releases import add_second_room, room_release

ID = "clawfleet:HumanCLAW-v0"
SENSES = "depth,proprioception,collisions"


@pytest.mark.parametrize(
    "imports",
    [
        "import gymnasium",
        "import clawfleet, sys; assert not {'gymnasium', 'numpy'} & set(sys.modules); "
        "import importlib.util; assert importlib.util.find_spec('gymnasium'); import gymnasium.spaces",
    ],
    ids=["gymnasium first", "clawfleet first"],
)
def test_the_name_is_found_in_a_fresh_process(imports):
    code = f"{imports}; from gymnasium.envs.registration import _find_spec; print(_find_spec({ID!r}).entry_point)"
    found = subprocess.run([sys.executable, "-W", "error", "-c", code], capture_output=True, text=True)
    assert found.stdout == "clawfleet.envs.gym:HumanClawEnv\n", found.stderr


@pytest.mark.filterwarnings("error::UserWarning")
def test_check_env_passes_without_a_warning():
    with gymnasium.make(ID, observe=SENSES, render_mode="rgb_array", **SMALL) as env:
        check_env(env.unwrapped)
        observation, _ = env.reset(seed=1)
        assert observation.keys() == {"image", "target", *SENSES.split(",")}
        assert np.array_equal(env.render(), observation["image"])


@needs_habitat
@pytest.mark.filterwarnings("error::UserWarning")
def test_check_env_passes_in_habitat(tmp_path):
    add_second_room(root := room_release(tmp_path))
    settings = {"release": root, "episodes": "fullval", "offset": 13, "limit": 2, "weights": "builtin", "gpus": "none"}
    with gymnasium.make(ID, observe=SENSES, camera_size=64, **settings) as env:
        check_env(env.unwrapped)
        assert len({episode.scene_id for episode in env.unwrapped.episodes}) == 2


def test_a_vector_environment_steps_like_gymnasiums_own():
    transitions = []
    for mode in ("vector_entry_point", "sync"):
        envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(
            gymnasium.make_vec(ID, 2, mode, serial=True, actions=["Stop/Stand", "Turn<left><20>"], **SMALL)
        )
        rows = [envs.reset(seed=1), *(envs.step(np.array(actions)) for actions in ([0, 1], [1, 0]))]
        assert rows[0][0] in envs.observation_space and rows[1][4]["_metrics"].tolist() == [True, False]
        transitions.append([(row[0], *row[1:-1], row[-1]["episode_key"], row[-1]["step"]) for row in rows])
        envs.close()
    np.testing.assert_equal(*transitions)


def test_wrong_use_is_explained():
    with pytest.raises(clawfleet.InputError, match="make_vec"):
        gymnasium.make(ID, serial=False)
    with pytest.raises(gymnasium.error.ResetNeeded):
        gymnasium.make(ID, **SMALL).unwrapped.step(0)


def test_a_forked_child_cannot_step_its_parents_episode_but_can_start_its_own(serial_pool):
    def child():
        serial_pool.close()
        with pytest.raises(clawfleet.RunError, match="another process"):
            env.step(1)
        assert env.reset(seed=1)[1]["episode_index"] == 1
        env.close()

    with gymnasium.make(ID, **SMALL) as env:
        env.reset(seed=0)
        (process := multiprocessing.get_context("fork").Process(target=child)).start()
        process.join(120)
        process.kill()
        assert process.exitcode == 0 and env.step(1)[4]["step"] == 1


def test_a_pickled_environment_keeps_its_settings_and_needs_a_reset(serial_pool):
    with gymnasium.make(ID, actions=["Stop/Stand"], **SMALL) as env:
        first = env.reset(seed=1)
        with pickle.loads(pickle.dumps(env)) as copy:
            with pytest.raises(gymnasium.error.ResetNeeded):
                copy.step(0)
            np.testing.assert_equal(copy.reset(seed=1), first)
            assert copy.action_space.n == 1
    with pytest.raises(TypeError, match="make it in the process"):
        pickle.dumps(serial_pool)


def test_an_environment_that_is_dropped_unclosed_frees_its_world():
    env = gymnasium.make(ID, **SMALL)
    env.reset(seed=0)
    driver = env.unwrapped._opened[0]
    with env.unwrapped._stack:
        (job,) = driver._jobs.values()
        del env
        gc.collect()
        driver.submit(asyncio.wait([job], timeout=60)).result()
        assert not driver._fleet._simulator._worlds


def test_a_bad_number_moves_none_of_a_vectors_environments():
    with closing(gymnasium.make_vec(ID, 2, serial=True, **SMALL)) as envs:
        envs.reset(seed=0)
        with pytest.raises(clawfleet.InputError, match="found 99"):
            envs.step([1, 99])
        assert envs.step([0, 0])[4]["step"].tolist() == [1, 1]
