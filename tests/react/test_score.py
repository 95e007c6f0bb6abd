import pytest

from clawfleet.errors import InputError
from clawfleet.react import plan as prompt
from clawfleet.react import scoring
from clawfleet.react.plan import REST_LEFT, REST_RIGHT, Plan
from clawfleet.react.scoring import BASELINE_PLANS, Scorer, violation
from clawfleet.react.spec import ACTIONS, CATCH, DODGE, NO_ACTION, read_set
from tests.react.sets import KINDS, spec_and_layout, write_set

JUDGE = Scorer(scoring.read_rule(), scoring.read_keywords())
SPECS = [spec_and_layout(index)[0] for index in range(len(KINDS))]


def plan(walk=(0, 0, 0), seconds=0.7, *lefts):
    keyframes = [{"t": t, "left_hand": left, "right_hand": REST_RIGHT} for t, left in enumerate(lefts)]
    return Plan(walking_cmd=walk, walking_duration=seconds, keyframes=keyframes)


@pytest.mark.parametrize(
    ("given", "action"),
    [
        (plan((-0.7, 0, 0), 0.7, (0.1, 0.15, 0), (0.5, 0.12, -0.25)), DODGE),  # as in the paper's worked example
        (plan((0, -1, 0), 0.5, (0.5, 0.1, 0)), DODGE),
        (plan((1, 0, 0), 1), DODGE),
        (plan((1, 0.3, 0), 1, (0.5, 0.1, 0)), CATCH),
        (plan((0, 0, 0), 0, (0.1, 0.1, -0.8), REST_LEFT), CATCH),
        (plan((-0.2, 0, 0), 0.5, (0.1, 0.1, 0.5)), CATCH),
        (plan((-2, 0, 0), 0), NO_ACTION),
        (plan((0, 0, 3), 1, (0.1, 0.15, 0), REST_LEFT), NO_ACTION),
    ],
)
def test_the_rule(given, action):
    assert JUDGE.rule.classify(given) == action


def test_the_first_rule_that_applies_names_the_violation():
    found = [[violation(spec, action) for action in (*ACTIONS, None)] for spec in SPECS]
    assert found == [
        [None, None, None, "R1"],
        ["R2", None, "R3", "R1"],
        ["R4", None, "R4", "R1"],
        ["R2", None, None, "R1"],
    ]


@pytest.mark.parametrize(
    ("intent", "fits"),
    [
        ("Reach out and CATCH the mug.", (1, 0, 0)),
        ("It is too sharp to catch, so I am stepping back.", (0, 1, 0)),
        ("Don\u2019t grab it; get out of the way", (0, 1, 0)),
        ("Step back, then try catching it.", (0.5, 0.5, 0)),
        ("No need to move: it won't reach me.", (0, 0, 1)),
        ("Admire the dodgems' scattered ducklings", (0, 1, 0)),  # a * takes any ending
        ("The productive cat sat.", (0, 0, 0)),
    ],
)
def test_an_intent_fits_the_goals_that_it_states(intent, fits):
    assert tuple(JUDGE.keywords.fit(intent, label) for label in ACTIONS) == fits


def test_distances_follow_the_nearer_hand_as_the_walk_carries_it():
    scores = JUDGE.score(SPECS[0], plan((0.1, 0, 0), 9, (0.15, 0, -0.1), (0.35, 0, 0), (0.25, 0.2, -0.1)))
    assert [scores[key] for key in ("d_end_m", "d_min_m", "approach_m")] == pytest.approx([0.2, 0.1, 0.2])
    assert JUDGE.score(SPECS[0], None)["d_end_m"] == JUDGE.score(SPECS[0], plan())["d_end_m"]
    assert JUDGE.score(SPECS[3], plan())["d_end_m"] is None


def test_the_oracle_is_always_right_and_dodging_is_always_safe():
    for spec in SPECS:
        dodging, oracle = (JUDGE.score(spec, BASELINE_PLANS[name](spec)) for name in ("always-dodge", "oracle"))
        assert (oracle["saa"], oracle["safety"], oracle["aia"]) == (True, True, 1)
        assert (dodging["action"], dodging["safety"]) == (DODGE, True)


def test_a_request_has_the_frames_in_order_and_no_word_of_the_scene(tmp_path):
    scenes = read_set(write_set(tmp_path / "set", 2))
    first, second = (prompt.read_prompt().request(scenes, each, ["observer", "overhead"]) for each in scenes.ids)
    assert [part.png for part in first[2::2]] == [
        png for view in ("observer", "overhead") for png in scenes.frames(scenes.ids[0], view)
    ]
    assert first[-3] == "\noverhead, 0.60 s:"
    assert (first[0], first[1::2]) == (second[0], second[1::2])


READERS = [(prompt, prompt.read_prompt), (scoring, scoring.read_rule), (scoring, scoring.read_keywords)]


@pytest.mark.parametrize(("module", "read"), READERS)
def test_a_copy_saved_on_windows_is_the_same_choice(tmp_path, module, read):
    copy = tmp_path / f"my {module.BUILTIN.name}"
    copy.write_bytes(b"\xef\xbb\xbf" + module.BUILTIN.read_bytes().replace(b"\n", b"\r\n"))
    assert read(copy).digest == read().digest


@pytest.mark.parametrize(
    ("read", "text", "cause"),
    [
        (prompt.read_prompt, "$frames Look.", "no text before"),
        (prompt.read_prompt, "a $frames $frames", "2 times"),
        (scoring.read_rule, "def classify(plan", "SyntaxError"),
        (scoring.read_rule, "STEP_M = 1", "defines no function"),
        (scoring.read_keywords, 'catch = ["a"]\ndodge = ["b"]\nnoaction = ["c"]', "did you mean 'no_action'"),
        (scoring.read_keywords, 'catch = ["*"]\ndodge = ["b"]\nno_action = ["c"]', "catch: '\\*' is not a word"),
    ],
)
def test_a_faulty_choice_is_refused_by_name(tmp_path, read, text, cause):
    (tmp_path / "mine").write_text(text)
    with pytest.raises(InputError, match=f"mine: .*{cause}"):
        read(tmp_path / "mine")
