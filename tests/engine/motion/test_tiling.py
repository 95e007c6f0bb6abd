from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from clawfleet.bench.motion_measure import TYPICAL_CONDITIONS, mixed_calls
from clawfleet.engine.motion.tiled import LADDER, TILE, padding_share, split_into_tiles

counts = st.dictionaries(st.sampled_from(list(TYPICAL_CONDITIONS)), st.integers(0, 300))
ladders = st.lists(st.sampled_from(LADDER), min_size=1, unique=True)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(counts, st.randoms(use_true_random=True), ladders)
def test_every_call_is_in_one_tile_of_its_skill_and_no_tile_is_wasted(count, random, sizes):
    skills = list(Counter(count).elements())
    random.shuffle(skills)
    tiles = split_into_tiles(skills, sizes)
    assert sorted(index for tile in tiles for index in tile.calls) == list(range(len(skills)))
    for tile in tiles:
        assert {skills[index] for index in tile.calls} == {tile.skill}
        assert tile.size in sizes and len(tile.calls) <= tile.size
        assert not any(len(tile.calls) <= size < tile.size for size in sizes)
        assert tile.size - len(tile.calls) < TILE or tile.size == min(sizes)
    padded = Counter(tile.skill for tile in tiles if len(tile.calls) < tile.size)
    assert max(padded.values(), default=0) <= 1


def test_a_skill_takes_few_tiles():
    sizes = [[tile.size for tile in split_into_tiles("a" * count, LADDER)] for count in (1, 5, 13, 18, 39, 60, 300)]
    assert sizes == [[4], [8], [16], [16, 4], [32, 8], [64], [128, 128, 32, 16]]


def test_skills_take_turns():
    assert "".join(tile.skill for tile in split_into_tiles("aaaaabbbc", [2])) == "abcaba"


def test_padding_is_what_the_docs_state():
    def percent(calls, sizes):
        return round(100 * padding_share(split_into_tiles([call.skill for call in mixed_calls(calls)], sizes)))

    assert [percent(calls, LADDER) for calls in (1, 8, 64, 256)] == [75, 50, 16, 4]
    assert [percent(calls, [TILE]) for calls in (1, 8, 64, 256)] == [88, 67, 27, 9]
