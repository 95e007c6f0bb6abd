import json
import random
import shutil
import subprocess

import numpy as np
import pytest

from clawfleet.analysis.replay import StoredRollout
from clawfleet.analysis.video import captions
from clawfleet.analysis.video.captions import Caption, drawable, read_captions, text_width, wrap
from tests.analysis.rollouts import THE_RELEASES, copied

SCRIPTS = ["沙发在前面", "ソファが見える", "소파가보인다", "диван", "καναπές", "أريكة", "ספה", "सोफ़ा", "โซฟา", "≈→✓°"]


def drawn(text):
    return captions.draw_panel(Caption("", [("", text)]), "", "", 100)


def has_fonts_for(word):
    queries = (["fc-list", f":charset={ord(character):x}"] for character in word)
    return shutil.which("fc-list") and all(map(subprocess.check_output, queries))


@pytest.fixture
def font_query(monkeypatch):
    """Sets the command that lists the system's fonts."""

    def clear_caches():
        for function in captions._system_fonts, captions._font_index, captions._has_glyph, captions._load_font:
            function.cache_clear()
        text_width.cache_clear()

    clear_caches()
    yield lambda command: monkeypatch.setattr(captions, "_FONT_QUERY", command)
    clear_caches()


@pytest.mark.parametrize("word", SCRIPTS)
def test_each_script_has_glyphs_of_its_own(word):
    if not has_fonts_for(word):
        pytest.skip("no installed font has this script")
    assert drawable(word) == word
    assert not np.array_equal(drawn(word[0]), drawn(word[1]))  # as two missing glyphs would be


@pytest.mark.parametrize(
    "command",
    [["no-such-fc-match"], ["false"], ["printf", r"nonsense\n0\t20-ffff\t/no/such/font.ttf\n"]],
    ids=["no fontconfig", "it fails", "its font is unusable"],
)
def test_without_a_system_font_pillows_own_is_used(font_query, command):
    font_query(command)
    assert drawable("a · b… 沙") == "a · b… □"
    assert drawable("\ud800") == "□"
    assert len({drawn(text).tobytes() for text in ("a", "b", "沙", "")}) == 4


def test_what_cannot_be_drawn_is_dropped_or_boxed():
    assert drawable("a\r\n\x00b\u202e \ud800\U000f0000 {\\an8}%s") == "a b □□ {\\an8}%s"


def test_wrapping_loses_nothing_and_keeps_to_the_width():
    rng = random.Random(0)
    for _ in range(25):
        words = rng.choices([*SCRIPTS, "couch", "x" * 70, "。", "，", " ", " ", "\n"], k=rng.randrange(25))
        text, width = drawable("".join(words)), rng.randrange(60, 500)
        lines = list(wrap(text, 18, width))
        assert "".join(lines).replace(" ", "") == text.replace(" ", "")
        assert all(0 < text_width(line, 18) <= width + 3 for line in lines)  # kerning across pieces


def test_an_endless_reply_is_cut_and_leaves_the_verifier_its_line():
    def picture(verdict):
        caption = Caption("Walk", [("Sees", "a long way " * 100_000), ("Verifier", verdict)])
        return captions.draw_panel(caption, "Step 0", "title", 200)

    accept = picture("accept")
    assert not np.array_equal(accept, picture("replace"))
    assert (accept[:, -12:] == captions.BACKGROUND).all() and (accept[-8:] == captions.BACKGROUND).all()


def test_captions_of_the_releases_rollout_with_a_broken_reply_and_an_overruled_one(tmp_path):
    folder = copied(tmp_path / "r", THE_RELEASES)
    (folder / "step001_percept_mid_low.json").write_text(json.dumps({"response": "{oops", "error": "no JSON"}))
    (folder / "step000_verifier.json").write_text(json.dumps({"response": {"verdict": "replace", "reason": ["壁"]}}))
    first, second, _, last = read_captions(StoredRollout(folder))
    assert first.action == "Walk<forward><normal>" and first.notes[0] == ("Sees", "A red couch is ahead.")
    assert first.notes[-1] == ("Verifier", 'replace Walk<forward><normal>: ["壁"]')
    assert second.notes == [("Reply", "{oops"), ("Error", "no JSON")] and last.action == "Stop/Stand"
    (folder / "metrics.json").unlink()  # as after a crash
    assert read_captions(StoredRollout(folder))[-1].action == "End"
