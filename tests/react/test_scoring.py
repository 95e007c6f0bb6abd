import pytest

from clawfleet.errors import InputError
from clawfleet.react import scoring
from clawfleet.react.plan import BUILTIN_PROMPT, REST_LEFT, REST_RIGHT, Plan, read_prompt
from clawfleet.react.scoring import BASELINE_PLANS, Scorer, violation
from clawfleet.react.spec import ACTIONS, CATCH, DODGE, NO_ACTION
from tests.react.support import KINDS, spec_and_layout

SCORER = Scorer(scoring.read_rule(), scoring.read_keywords())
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
def test_the_builtin_rule_classifies_a_plan(given, action):
    assert SCORER.rule.classify(given) == action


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
    assert tuple(SCORER.keywords.fit(intent, label) for label in ACTIONS) == fits


def test_distances_follow_the_nearer_hand_as_the_walk_carries_it():
    scores = SCORER.score(SPECS[0], plan((0.1, 0, 0), 9, (0.15, 0, -0.1), (0.35, 0, 0), (0.25, 0.2, -0.1)))
    assert [scores[key] for key in ("d_end_m", "d_min_m", "approach_m")] == pytest.approx([0.2, 0.1, 0.2])
    assert SCORER.score(SPECS[0], None)["d_end_m"] == SCORER.score(SPECS[0], plan())["d_end_m"]
    assert SCORER.score(SPECS[3], plan())["d_end_m"] is None


def test_the_oracle_is_always_right_and_dodging_is_always_safe():
    for spec in SPECS:
        dodging, oracle = (SCORER.score(spec, BASELINE_PLANS[name](spec)) for name in ("always-dodge", "oracle"))
        assert (oracle["saa"], oracle["safety"], oracle["aia"]) == (True, True, 1)
        assert (dodging["action"], dodging["safety"]) == (DODGE, True)


READERS = [
    (BUILTIN_PROMPT, read_prompt),
    (scoring.BUILTIN_RULE, scoring.read_rule),
    (scoring.BUILTIN_KEYWORDS, scoring.read_keywords),
]


@pytest.mark.parametrize(("builtin", "read"), READERS)
def test_a_copy_saved_on_windows_is_the_same_choice(tmp_path, builtin, read):
    copy = tmp_path / f"my {builtin.name}"
    copy.write_bytes(b"\xef\xbb\xbf" + builtin.read_bytes().replace(b"\n", b"\r\n"))
    assert read(copy).digest == read().digest


@pytest.mark.parametrize(
    ("read", "text", "cause"),
    [
        (read_prompt, "$frames Look.", "no text before"),
        (read_prompt, "a $frames $frames", "2 times"),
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
