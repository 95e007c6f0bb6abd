import pytest

from clawfleet import InputError
from clawfleet.driver.sweep import read_sweep
from clawfleet.engine.vlm.config import load_model_config
from clawfleet.schedulers.budget import BudgetLimit
from tests.data import ROOT

CLEAN = """episodes = "lists/é.json"
gpus = "0"
budget = "20usd"
models = ["a b.json", { config = "~/c.json", name = "c-1.5", budget = "5M tokens" }]
[settings.own]
agent = "agents/mine.py:Mine"
[settings.paper]
prompts = "release"
history = 20
"""


def read(tmp_path, text):
    (tmp_path / "x.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_sweep(tmp_path / "x.toml")


def test_paths_are_taken_from_the_files_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    file = read(tmp_path, CLEAN)
    assert file.models == {"a b": tmp_path / "a b.json", "c-1.5": tmp_path / "home/c.json"}
    assert file.flags == {"episodes": str(tmp_path / "lists/é.json"), "gpus": "0"}
    assert file.settings == {
        "own": {"agent": f"{tmp_path}/agents/mine.py:Mine"},
        "paper": {"prompts": "release", "history": 20},
    }
    assert (file.overall_budget, file.budgets, file.seeds) == (
        BudgetLimit(20, True),
        {"c-1.5": BudgetLimit(5e6, False)},
        [0],
    )


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace('"0"', "0").replace('"20usd"', "20").replace("history = 20", 'history = "20"'),
        CLEAN.replace('"a b.json"', '" a b.json "').replace("history = 20", "history = 20.0"),
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, text):
    assert read(tmp_path, text) == read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("gpus", "gpu", "unknown key 'gpu'; did you mean 'gpus'"),
        ("models", "model", "did you mean 'models'"),
        ("history", "histroy", "settings.paper: unknown key 'histroy'; did you mean 'history'"),
        ("history = 20", "history = true", "settings.paper: history: expected a number"),
        ("history = 20", "seeds = [1]", "settings.paper: seeds: holds for all cells"),
        ("[settings.own]", "[settings]\nlimit = 3\n[settings.own]", "settings: limit: holds for all cells"),
        ('gpus = "0"', 'cache = ""', "cache: is empty"),
        ("settings.own", 'settings."../own"', "cannot name a folder"),
        ('"c-1.5"', '".."', "cannot name a folder"),
        ('"c-1.5"', '"A B"', "models: a b is given 2 times"),
        ('"5M tokens"', '"5M"', "models: c-1.5: budget: expected an amount"),
        ('"a b.json"', "3", "models, entry 1: expected a table"),
        ('gpus = "0"', "seeds = [1, 1]", "seeds: 1 is given 2 times"),
        ('gpus = "0"', f"seeds = {[*range(200)]}", "800 cells are more than the limit"),
        ('gpus = "0"', "gpus = ", "line 2"),
        ('gpus = "0"', "#" * (1 << 20), "larger than the limit of 1 MiB"),
        ('gpus = "0"', "gpus = " + "[" * 5000, ""),
        ('gpus = "0"', "early_stop = { widht = 3 }", "early_stop: unknown key 'widht'"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_named_with_its_file_and_place(tmp_path, old, new, cause):
    with pytest.raises(InputError, match=rf"sweep .*x\.toml: .*{cause}"):
        read(tmp_path, CLEAN.replace(old, new))


@pytest.mark.parametrize(("name", "cells"), [("table2", 9), ("table3", 10), ("simulated", 4)])
def test_the_shipped_sweeps_name_models_that_load(name, cells, monkeypatch):
    for variable in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY"):
        monkeypatch.setenv(variable, "x")
    file = read_sweep(ROOT / "configs" / "sweeps" / f"{name}.toml")
    assert len({load_model_config(path).model for path in file.models.values()}) == len(file.models)
    assert len(file.models) * len(file.settings) * len(file.seeds) == cells


@pytest.mark.parametrize("part", ["a", '"a"', " 'a' "])
def test_a_key_of_very_many_parts_is_refused(tmp_path, part):
    (tmp_path / "sweep.toml").write_text("\n" + ".".join([part] * 150_000) + " = 1")
    with pytest.raises(InputError, match="line 2 has a key of more than the limit of 32 dotted parts"):
        read_sweep(tmp_path / "sweep.toml")
