import gzip
import json
import math
import random
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from clawfleet.engine.records import Call
from clawfleet.engine.store import journal
from clawfleet.engine.store.journal import read_calls
from clawfleet.engine.vlm.messages import Reply
from clawfleet.engine.world.interface import Contact
from clawfleet.errors import InputError
from tests.driver.support import record_ends

TEXT = st.text(st.characters(exclude_categories=()))  # lone surrogates too
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["png", "dtype", "base64", "a", "move"]), inner),
    max_leaves=8,
)


@pytest.fixture(scope="module")
def data(undisturbed):
    return min(undisturbed.output.glob("journal/*")).read_bytes()


def test_decoding_and_encoding_give_back_every_byte(data):
    log, end = journal.decode(data)
    records = sorted([*log.calls, *log.steps], key=lambda record: record.step)
    assert end == len(data) and log.finished
    assert b"".join(map(journal.encode, [log.start, *records])) == data


def test_it_is_ordinary_gzipped_json_lines(data):
    rows = [json.loads(line) for line in gzip.decompress(data).splitlines()]
    assert [row["record"] for row in rows[:2]] == ["start", "call"] and rows[-1]["record"] == "step"
    assert {row["version"] for row in rows} == {5}


def test_a_record_cut_at_any_byte_is_dropped_and_the_rest_is_kept(data, monkeypatch):
    log = journal.decode(data)[0]
    monkeypatch.setattr(journal, "_row", bytes)  # each whole record is then parsed only once
    monkeypatch.setattr(journal, "_record", cache(lambda line, read=journal._record: read(json.loads(line))))
    whole = 0
    for index, end in enumerate(record_ends(data)):
        for cut in range(whole, end):
            kept, size = journal.decode(data[:cut])
            assert size == whole and (1 + len(kept.calls) + len(kept.steps) if kept else 0) == index
        whole = end
        if journal.decode(data[:end])[0].steps:  # a record of each kind has been cut
            break
    assert index > 1 and log.steps[0].move


def test_a_record_that_unpacks_past_the_limit_is_refused(data, monkeypatch):
    monkeypatch.setattr(journal, "MAX_RECORD_BYTES", 1 << 20)
    with pytest.raises(ValueError, match="larger than the limit of 1 MiB"):
        journal.decode(data + gzip.compress(bytes(2 << 20), mtime=0))


def test_the_zeros_that_a_power_cut_leaves_are_no_damage(data):
    ends = record_ends(data)
    log, end = journal.decode(data[: ends[1] + 40] + bytes(4096))
    assert (len(log.calls), end) == (1, ends[1])


def test_whichever_bytes_are_overwritten_the_records_before_them_are_salvaged(data, tmp_path):
    ends, episode, rng = [0, *record_ends(data)], journal.decode(data)[0].start.episode, random.Random(0)
    (path := journal.journal_path(tmp_path, episode)).parent.mkdir()
    for _ in range(50):
        index = rng.randrange(len(ends) - 3)
        at = rng.randrange(ends[index] + 10, ends[index + 1] - 4)
        path.write_bytes(data[:at] + rng.randbytes(64) + data[at + 64 :])
        _, end, damage = journal.salvage(tmp_path, episode)
        assert end == ends[index] and damage == journal.checksum_damage(path) is not None


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.data())
def test_damage_before_the_last_record_is_never_taken_for_a_torn_end(data, draw):
    at = draw.draw(st.integers(0, journal.decode(data[:-1])[1] - 1))
    damaged = bytearray(data)
    damaged[at] ^= 0xFF
    try:
        log, end = journal.decode(bytes(damaged))
    except ValueError as error:
        assert "damaged" in str(error) or "not a compressed" in str(error)
    else:  # a header byte that means nothing
        assert log.finished and end == len(data) and gzip.decompress(damaged) == gzip.decompress(data)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(text=TEXT, value=ANY_JSON)
def test_whatever_a_model_says_comes_back_as_it_was(data, text, value):
    log = journal.decode(data)[0]
    reply = Reply(text=text, usage={"x": value})
    call = Call(step=0, stage="planner", attempt=0, prompt_chars=1, prompt_sha256="", reply=reply)
    step = replace(log.steps[0], decision=replace(log.steps[0].decision, visible_state=value))
    back = journal.decode(b"".join(map(journal.encode, [log.start, call, step])))[0]
    said = [back.calls[0].reply.text, back.calls[0].reply.usage["x"], back.steps[0].decision.visible_state]
    assert json.dumps(said) == json.dumps([text, value, value])


@settings(derandomize=True, deadline=None, max_examples=50)
@given(name=TEXT | st.just('a,"move":null}'), height=st.floats(), thumbnails=st.booleans())
@example(name="stage", height=math.nan, thumbnails=True)
@example(name="\ud83d", height=1e-7, thumbnails=True)
def test_whatever_a_world_reports_comes_back_as_it_was(data, name, height, thumbnails):
    log = journal.decode(data)[0]
    move, contact = log.moves[0], Contact(0, "pelvis", name, True, height, -0.0)
    step = replace(log.steps[0], move=replace(move, played=replace(move.played, contacts=[contact])))
    record = journal.encode(step, thumbnails)
    ours = journal.decode(journal.encode(log.start) + record)[0].moves[0].played.contacts
    anyones = json.loads(gzip.decompress(record))["move"]["played"]["contacts"]
    assert json.dumps(ours) == json.dumps(anyones) == json.dumps([contact])


def test_a_key_named_move_in_a_reply_is_not_taken_for_the_steps_own(data):
    log, said = journal.decode(data)[0], {"a": 0, "move": 10**30}
    call = replace(log.calls[0], reply=Reply(text="", usage=said))
    step = replace(log.steps[0], decision=replace(log.steps[0].decision, visible_state=said))
    back = journal.decode(b"".join(map(journal.encode, [log.start, call, step])))[0]
    assert back.calls[0].reply.usage == back.steps[0].decision.visible_state == said
    assert back.moves[0].played.contacts == log.moves[0].played.contacts


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (gzip.decompress, "not a compressed journal"),
        (lambda data: data + data, "out of order"),
        (lambda data: gzip.compress(b'{"version": 6, "record": "start"}\n'), "version: 6 is unknown"),
        (lambda data: gzip.compress(b'{"version": 1, "record": "start"}\n'), "not a record"),
    ],
)
def test_a_bad_journal_is_refused_by_name_and_left_alone(data, tmp_path, spoil, cause):
    path = tmp_path / "j"
    path.write_bytes(spoil(data))
    with pytest.raises(InputError, match=f"journal {path}: .*{cause}"):
        journal.read(path)
    assert path.stat().st_size == len(spoil(data))


def test_the_calls_are_the_journals_wherever_it_is_cut(undisturbed, tmp_path):
    data, path = min(undisturbed.output.glob("journal/*")).read_bytes(), tmp_path / "journal"
    assert read_calls(path) == []
    for size in {0, 1, 5, *(end + past for end in record_ends(data) for past in (-30, -1, 0, 3, 12))}:
        path.write_bytes(data[:size])
        log = journal.read(path)[0]
        assert read_calls(path) == (log.calls if log else [])
    path.write_bytes(data + bytes(100))
    assert len(read_calls(path)) == len(journal.decode(data)[0].calls) >= 3
