"""The command, and its measurements against a rigid puppet whose amounts are known."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

from clawfleet.bench import skills
from clawfleet.bench.skills import ORDERS, SkillWorkload, summarise, try_skills
from clawfleet.engine.agent import actions
from clawfleet.engine.motion.frames import POSITIONS, transform
from clawfleet.engine.motion.manifest import BUNDLED, load_manifest
from clawfleet.engine.motion.skills import MEASURES, Declaration, Parameter
from clawfleet.engine.motion.weights import open_weights, save_weights
from clawfleet.engine.skeleton import JOINTS
from clawfleet.training.evaluation import PAPER_AMOUNTS, amounts_of
from clawfleet.training.synthetic import seed_frames
from tests.releases import made_up_release
from tests.skills import save_with_skills

SMALL = ("--chains", 2, "--chunks", 2)


@pytest.fixture
def bench(bench_command):
    return partial(bench_command, "skills")


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_every_skill_of_the_bundled_model_is_within_five_percent(bench):
    status, out, _ = bench("--chains", 4, "--chunks", 3, "--json")
    result = strict(out)
    assert (status, result["missed"], result["warnings"], list(result["without_ratio"])) == (0, [], [], ["stand"])
    assert len(result["skills"]) == 7
    for row in result["skills"].values():
        assert abs(row["mean"] - 1) + 2 * row["sd"] < 0.05


def test_the_figures_follow_the_seed_and_not_the_other_skills(bench):
    first, again, other = (
        strict(bench(*SMALL, "--json", "--skills", names, "--seed", seed)[1])["skills"]["turn"]["mean"]
        for names, seed in (("turn", 0), ("sit, turn", 0), ("turn", 1))
    )
    assert first == again != other


def test_declared_skills_are_listed_and_drawn_and_no_other_is_needed(bench, tmp_path):
    path = save_with_skills(tmp_path, without=set(load_manifest(BUNDLED).skills) - {"turn"})
    status, out, _ = bench(*SMALL, "--weights", path, "--plot", tmp_path / "skills.png")
    assert status == 0 and "\ncrouch height " in out and "\nturn angle " in out and "walk" not in out
    assert out.endswith("no amount to measure: visit_shelf, wave\nnot within 5%: crouch\n")
    Image.open(tmp_path / "skills.png").verify()


def test_weights_that_overflow_are_named_and_the_json_stays_valid(bench, tmp_path):
    weights = open_weights(load_manifest(BUNDLED))
    controls = {name: weights.control(name) for name in ("turn", "sit")}
    controls["sit"].zero_linears[0].weight = torch.nn.Parameter(torch.full((64, 64), 3e38))
    path = save_weights(tmp_path, r"$\diverged$", weights.base(rounded=False), controls, weights.seed)
    status, out, err = bench(*SMALL, "--weights", path, "--json")
    skills = strict(out)["skills"]
    assert (status, skills["sit"]["mean"], skills["turn"]["mean"]) == (1, None, pytest.approx(1, abs=0.05))
    assert "error: sit: 8 of 8 chunks held NaN" in err
    status, out, _ = bench(*SMALL, "--weights", path, "--skills", "sit", "--plot", tmp_path / "skills.svg")
    assert status == 1 and "none, none" in out and "8 chunks failed" in (tmp_path / "skills.svg").read_text()


def test_a_plot_of_too_many_amounts_is_refused_before_any_work(bench, tmp_path):
    wide = Declaration("mlp", tuple(Parameter(f"p{i}", 0, 1, 0.5, "ahead") for i in range(8)), "Go.")
    path = save_with_skills(tmp_path, {f"go{i}": wide for i in range(5)})
    status, out, err = bench("--weights", path, "--plot", tmp_path / "skills.png")
    assert (status, out) == (2, "") and "at most 45 amounts, and there are 49" in err


def test_a_release_gives_its_own_weights_and_noise_is_called_noise(bench, tmp_path):
    options = ("--release", made_up_release(tmp_path), "--skills", "turn", "--solver-steps", 2, "--json")
    status, out, err = bench(*SMALL, *options)
    workload = strict(out)["workload"]
    assert (status, workload["weights"], workload["solver_steps"]) == (0, "miniature", 2)
    assert "warning: turn: the joints jump by over 100 mm a frame" in err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--skills", "turn,fly"), "--skills: expected some of walk_forward, "),
        (("--skills", ","), "--skills: expected some of"),
        (("--weights", "absent.json"), "absent.json"),
        (("--precision", "half"), "--precision: expected float32 or bfloat16"),
        (("--seed", -1), "--seed: expected a whole number"),
        (("--device", "tpu"), "--device: expected cpu"),
        (("--plot", "skills.txt"), "--plot skills.txt: expected"),
        (("--chains", 256, "--chunks", 100), "--chains and --chunks: make 409600 chunks"),
    ],
)
def test_wrong_input_is_refused_before_any_work(bench, options, cause):
    status, out, err = bench(*options)
    assert (status, out) == (2, "") and err.startswith("error: ") and cause in err


SHARES = np.arange(1, 16) / 15


def short_body():
    """Another skeleton: 0.8 of the size, with its translation 0.1 m over the pelvis."""
    pose = seed_frames()
    pose[:, POSITIONS] *= 0.8
    pose[:, :3] = pose[:, POSITIONS][:, :3] + [0, 0.1, 0]
    return pose


class Puppet:
    """`move(skill, condition)` gives a chunk's way to the left, up and ahead, and its degrees."""

    def __init__(self, move, shares=SHARES):
        self.move, self.shares = move, shares

    def solve(self, calls):
        return np.array([self.chunk(call) for call in calls], np.float32)

    def chunk(self, call):
        *way, degrees = self.move(call.skill, call.condition)
        if not np.isfinite(way).all():
            return np.full((15, 219), np.nan)
        turns = Rotation.from_rotvec(np.outer(self.shares, [0, degrees, 0]), degrees=True).as_matrix()
        return transform(np.tile(call.history[-1], (15, 1, 1)), turns, np.outer(self.shares, way))[:, 0]


def table(solver, amounts, pose=None, chains=4, chunks=3):
    work = SkillWorkload(amounts=amounts, chains=chains, chunks=chunks, seed=0)
    return summarise(try_skills(solver, seed_frames() if pose is None else pose, work, lambda count: None), amounts)


def paper(*names):
    return {name: PAPER_AMOUNTS[name] for name in names}


def declared(*parameters):
    return amounts_of(Declaration("mlp", parameters, "Do it."))


def means(result):
    return {
        (name, amount, order): ratio[order]["mean"]
        for name, row in result["skills"].items()
        for amount, ratio in row["amounts"].items()
        for order in ORDERS
    }


@pytest.mark.parametrize("pose", [seed_frames(), short_body()], ids=["own body", "short body"])
def test_each_skill_gets_the_share_that_the_puppet_delivers(pose):
    moves = {
        "walk_forward": lambda x, z, yaw: (0.07, 0, 0.9 * z, 5),  # neither veer counts
        "side_walk": lambda x: (1.2 * x, 0, 0, 0),
        "step_back": lambda x, z: (0, 0, -z, 0),
        "turn": lambda degrees: (0, 0, 0, 1.6 * degrees),  # up to 192°
        "step_climb_up": lambda height, run: (0, height, 0.5 * run, 0),
        "step_climb_down": lambda height, run: (0, -1.04 * height, 0.96 * run, 0),
        "stand": lambda: (0, 0, 0, 0),
    }
    result = table(Puppet(lambda skill, condition: moves[skill](*condition)), paper(*moves), pose)
    shares = {"walk_forward": [0.9], "side_walk": [1.2], "step_back": [-1], "turn": [1.6]}
    shares |= {"step_climb_up": [1, 0.5], "step_climb_down": [1.04, 0.96]}
    assert list(means(result).values()) == pytest.approx(np.hstack([*shares.values()]).repeat(2), abs=1e-3)
    assert {name: (row["mean"], row["sd"]) for name, row in result["skills"].items()} == {
        name: pytest.approx((own[0], 0), abs=1e-3) for name, own in shares.items()
    }
    assert result["missed"] == ["walk_forward", "side_walk", "step_back", "turn", "step_climb_up"]
    assert (list(result["without_ratio"]), result["warnings"], result["broken"]) == (["stand"], [], [])
    assert result["skills"]["turn"]["quality"]["mixed"]["joint_mismatch_mm"]["p99"] < 0.1


def test_a_body_that_ignores_its_commands_has_their_spread():
    result = table(Puppet(lambda *_: (0, 0, 0.3, 0)), paper("walk_forward", "sit"), short_body(), chains=3)
    height = short_body()[-1, POSITIONS][1]
    for name, ratios in (
        ("walk_forward", 0.3 / np.array([0.2, 0.4, 0.6])),
        ("sit", height / np.array([0.15, 0.5, 0.85])),
    ):
        row = result["skills"][name]
        assert (row["mean"], row["sd"]) == pytest.approx((ratios.mean(), ratios.std()), abs=1e-3)
    counts = [result["skills"]["sit"]["amounts"]["height"][order]["chunks"] for order in ORDERS]
    assert counts == [3, 9]


def test_declared_parameters_are_compared_with_their_measures():
    ranges = {"left": (-0.4, 0.4), "up": (0, 0.2), "ahead": (-0.5, 0), "turn": (-90, 30)}
    amounts = {
        "hop": declared(Parameter("style", 0, 9, 1), *(Parameter(m, *span, 0, m) for m, span in ranges.items())),
        "wave": declared(Parameter("style", 0, 9, 1)),
    }
    shares = np.array([0.5, 0.6, 0.7, 0.8])
    result = table(Puppet(lambda skill, c: shares * c[1:] if skill == "hop" else (0, 0, 0, 0)), amounts, chains=5)
    expected = {("hop", name, order): share for name, share in zip(ranges, shares, strict=True) for order in ORDERS}
    assert means(result) == pytest.approx(expected, abs=1e-3)
    assert (result["skills"]["hop"]["mean"], list(result["without_ratio"])) == (pytest.approx(0.5), ["wave"])
    assert {*ranges, PAPER_AMOUNTS["sit"][0].measure} == set(MEASURES)


def test_a_skill_that_fails_only_after_another_is_missed():
    class Stumbling(Puppet):
        def chunk(self, call):
            halts = call.skill == "walk_forward" and abs(call.history[0, 0]) > 0.01  # it came from the side
            return np.tile(call.history[-1], (15, 1)) if halts else super().chunk(call)

    puppet = Stumbling(lambda skill, c: (c[0], 0, 0, 0) if skill == "side_walk" else (0, 0, c[1], 0))
    result = table(puppet, paper("walk_forward", "side_walk"))
    assert result["skills"]["walk_forward"]["mean"] == pytest.approx(1)
    assert means(result)["walk_forward", "distance", "mixed"] < 0.9 and result["missed"] == ["walk_forward"]


@pytest.mark.parametrize(
    ("shares", "slide", "between", "within"),
    [(SHARES, 20, 0, 0), (np.ones(15), 20, 300, 300 / 14), (np.arange(15) / 14, 20, 300 / 14, 300 / 14 / 14)],
    ids=["a glide", "a leap at each seam", "a halt at each seam"],
)
def test_slides_and_jumps_are_the_puppets(shares, slide, between, within):
    result = table(Puppet(lambda *_: (0, 0, 0.3, 0), shares), paper("stand"))
    quality = result["without_ratio"]["stand"]["quality"]["alone"]
    found = [quality[key]["mean"] for key in ("foot_slide_mm", "jump_mm", "jump_within_mm")]
    assert found == pytest.approx([slide, between, within], abs=0.01)


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e6])
def test_failed_chunks_are_counted_against_their_own_skill_and_left_out(bad):
    moves = {
        "walk_forward": lambda x, z, yaw: (0, 0, z, 0),
        "side_walk": lambda x: (bad if x < 0 else x, 0, 0, 0),
        "turn": lambda degrees: (bad, 0, 0, 0),
    }
    result = table(Puppet(lambda skill, condition: moves[skill](*condition)), paper(*moves))
    assert [row["mean"] for row in result["skills"].values()] == [pytest.approx(1), pytest.approx(1), None]
    assert [line.partition(" chunks")[0] for line in result["broken"]] == ["side_walk: 12 of 24", "turn: 24 of 24"]
    assert result["missed"] == ["side_walk", "turn"]


def test_motion_of_another_skeleton_than_the_starting_poses_gets_a_warning():
    class Taller:
        def solve(self, calls):
            return np.tile(seed_frames()[-1], (len(calls), 15, 1))

    (warning,) = table(Taller(), paper("stand"), short_body())["warnings"]
    assert warning.startswith("stand: the stated joints") and "another skeleton" in warning


def test_the_head_is_level_as_in_an_episode():
    class Nodding:
        def solve(self, calls):
            futures = np.tile(seed_frames()[-1], (len(calls), 15, 1))
            futures[:, ::2, 3 + 3 * JOINTS.index("neck")] = 1
            return futures

    quality = table(Nodding(), paper("stand"))["without_ratio"]["stand"]["quality"]["alone"]
    assert quality["jump_within_mm"]["p99"] < 0.001


def test_chains_reach_both_ends_of_all_that_an_agent_can_ask_for():
    sizes = (1e-9, 1e9, -1e-9, -1e9)
    asked = [*map(actions.walk, ("slow", "fast")), actions.climb_up(), actions.climb_down(), actions.stop()]
    asked += [
        make(size) for make in (actions.turn, actions.side_step, actions.sit, actions.step_back) for size in sizes
    ]
    chains = dict.fromkeys(PAPER_AMOUNTS, 2) | {"turn": 4, "side_walk": 4}
    tried = {
        script[0]
        for name, own in PAPER_AMOUNTS.items()
        for script in skills.single_skill_scripts(name, own, chains[name], 1, 0)
    }
    assert tried == {(action.skill, tuple(np.ravel(action.cond or []))) for action in asked}
