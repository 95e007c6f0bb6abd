from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from clawfleet.bench.motion_workload import MIX, mixed_calls
from clawfleet.engine.motion.tiling import LADDER, TILE, cut, padding

counts = st.dictionaries(st.sampled_from(list(MIX)), st.integers(0, 300))
ladders = st.lists(st.sampled_from(LADDER), min_size=1, unique=True)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(counts, st.randoms(use_true_random=True), ladders)
def test_every_call_is_in_one_tile_of_its_skill_and_no_tile_is_wasted(count, random, sizes):
    skills = list(Counter(count).elements())
    random.shuffle(skills)
    tiles = cut(skills, sizes)
    assert sorted(index for tile in tiles for index in tile.calls) == list(range(len(skills)))
    for tile in tiles:
        assert {skills[index] for index in tile.calls} == {tile.skill}
        assert tile.size in sizes and len(tile.calls) <= tile.size
        assert not any(len(tile.calls) <= size < tile.size for size in sizes)
    assert Counter(tile.skill for tile in tiles) == Counter({name: -(-n // max(sizes)) for name, n in count.items()})


def test_skills_take_turns():
    assert "".join(tile.skill for tile in cut("aaaaabbbc", [2])) == "abcaba"


def test_padding_is_what_the_docs_state():
    def percent(calls, sizes):
        return round(100 * padding(cut([call.skill for call in mixed_calls(calls)], sizes)))

    assert [percent(calls, LADDER) for calls in (1, 64, 256)] == [88, 43, 26]
    assert [percent(calls, [TILE]) for calls in (1, 64, 256)] == [97, 75, 38]
