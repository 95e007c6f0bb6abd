import pytest

from clawfleet.engine.motion.manifest import Architecture
from clawfleet.errors import InputError
from clawfleet.training.config import read_training_config, with_flags


def read(folder, text):
    (folder / "my.toml").write_text(text)
    return read_training_config(str(folder / "my.toml"))


def test_the_papers_settings():
    paper = read_training_config("paper")
    assert Architecture(**paper.model.model_dump()) == Architecture()
    assert (paper.base.batch, paper.base.rate, paper.base.clip, paper.base.length(5120)) == (512, 1e-4, 1, 1350)
    assert (paper.skill.batch, paper.skill.rate, paper.skill.length(5120)) == (2048, 3e-4, 1_500_000)


def test_a_file_changes_only_what_it_names_and_a_flag_changes_the_file(tmp_path):
    small, mine = read_training_config("small"), read(tmp_path, 'like = "small"\n[base]\nepochs = 2\nrate = 1\n')
    assert (mine.model, mine.skill, mine.base.batch, mine.base.rate) == (small.model, small.skill, 64, 1)
    assert mine.base.length(640) == 20 and with_flags(mine.base, steps=7, batch=None).length(640) == 7
    with pytest.raises(InputError, match=r"^--batch: "):
        with_flags(mine.base, batch=0)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[base]\nrat = 1", "base: unknown key 'rat'; did you mean 'rate'"),
        ("[base]\nrate = nan", "base.rate: "),
        ("[base]\nrate = inf", "base.rate: "),
        ("[base]\nsteps = 1\nepochs = 1", "base: give steps or epochs, not both"),
        ("base = 3", "base: "),
        ('like = "big"', "like: "),
        ('[skill]\nprecision = "float16"', "skill.precision: "),
        ("[model]\nhidden_dim = 300", r"model.hidden_dim: expected an even multiple of num_heads \(8\)"),
        ("[model]\nhidden_dim = 1000000", "model.hidden_dim: "),
        ("[base]\ncomponents = 20", 'base.components: needs prediction = "sample"'),
    ],
)
def test_a_bad_config_names_its_field(tmp_path, text, cause):
    with pytest.raises(InputError, match=f"training config .*my.toml: {cause}"):
        read(tmp_path, text)
