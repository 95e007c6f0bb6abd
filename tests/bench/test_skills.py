import json
from functools import partial

import pytest
import torch
from PIL import Image
from typer import BadParameter

from clawfleet.engine.motion.manifest import BUNDLED, load_manifest
from clawfleet.engine.motion.skills import Declaration, Parameter
from clawfleet.engine.motion.weights import open_weights, save_weights
from clawfleet.training import report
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


def test_the_long_chain_report_names_a_missing_skill(tmp_path):
    with pytest.raises(BadParameter, match="step_back"):
        report.main(save_with_skills(tmp_path, {}, without={"step_back"}))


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
