import hashlib
import io
import json
import shutil
from dataclasses import replace
from pathlib import Path

import PIL.Image
import pyarrow.parquet as pq
import pytest

from clawfleet.engine.agent.bare import bare_request
from clawfleet.engine.agent.parsers import read_reply
from clawfleet.engine.agent.prompts import goal_text
from clawfleet.engine.agent.tool_agent import DROPPED_IMAGE
from clawfleet.engine.vlm.config import load_model_config
from clawfleet.engine.vlm.messages import Image, Reply, prompt_of
from clawfleet.engine.vlm.providers.openai import encode_request
from clawfleet.errors import InputError
from tests.analysis.export.support import copy_with, export
from tests.driver.support import logs_in


def pngs(row):
    return [image["bytes"] for image in row["images"]]


def text(messages):
    return "".join(part["text"] or "" for message in messages for part in message["content"])


def with_view(step, **changes):
    if not step.move:
        return step
    played = step.move.played
    return replace(step, move=replace(step.move, played=replace(played, view=replace(played.view, **changes))))


def test_a_planner_s_rows_are_its_usable_replies_with_the_very_requests_that_they_answered(runs, tmp_path):
    rows, done = export(tmp_path / "sft.parquet", "sft", runs.planner.output)
    assert [(row["step"], row["stage"], row["overridden"]) for row in rows] == [
        (0, "planner", True),
        (0, "verifier", False),
        (2, "planner", False),
        (3, "planner", False),
        (3, "verifier", False),
    ]
    last = {(each.context.step, each.context.stage): each for each in runs.planner.asked}
    for row in rows:
        asked = last[row["step"], row["stage"]]
        assert pngs(row) == [part.png for part in asked.request if isinstance(part, Image)]
        assert text(row["prompt"]) == prompt_of(asked.request) and text(row["completion"]) == asked.reply.text
        assert [part["type"] for part in row["prompt"][0]["content"]] == ["text"] + ["image"] * len(pngs(row))
    assert len(pngs(rows[-1])) == 3 and "Please go to the chair." in text(rows[0]["prompt"])

    assert all(row["test_split"] and row["images_verified"] for row in rows) and "a test split" in done.stderr
    assert json.loads(pq.read_schema(tmp_path / "sft.parquet").metadata[b"clawfleet"])["test_splits"] == ["split_v1"]


def test_a_conversation_has_the_messages_that_the_server_got(runs, tmp_path):
    rows, _ = export(tmp_path / "sft.parquet", "sft", runs.tools.output)
    model = load_model_config(runs.folder / "model.json")
    assert len(rows) == 4 and DROPPED_IMAGE[1:] in rows[-1]["prompt"][2]
    accepted = {each.context.step: each for each in runs.tools.asked}  # a rejected call is followed by another
    for row, asked in zip(rows, accepted.values(), strict=True):
        sent, messages = json.loads(encode_request(model, asked.request)), [*map(json.loads, row["prompt"])]
        assert json.loads(row["tools"]) == sent["tools"]
        assert [each["role"] for each in messages] == [each["role"] for each in sent["messages"]]
        for ours, theirs in zip(messages, sent["messages"], strict=True):
            if ours["role"] == "tool":
                assert (text([ours]), ours["tool_call_id"]) == (theirs["content"], theirs["tool_call_id"])
            elif ours["role"] == "user":
                assert [part.get("text") for part in ours["content"]] == [p.get("text") for p in theirs["content"]]
        assert pngs(row) == [part.png for part in asked.request if isinstance(part, Image)]
        (ours,), (theirs,) = json.loads(row["completion"][0])["tool_calls"], asked.reply.tool_calls
        assert ours["function"] == {"name": theirs["name"], "arguments": json.loads(theirs["arguments"])}


def test_the_oracle_s_rows_teach_a_model_to_be_the_bare_agent(runs, tmp_path):
    rows, done = export(tmp_path / "sft.parquet", "sft", runs.oracle.output)
    steps = [(log, step) for log in logs_in(runs.oracle.output) for step in log.steps]
    by_step = {(row["key"], row["step"]): row for row in rows}
    assert len(rows) == len(steps) and "test split" not in done.stderr
    for log, step in steps:
        row, goal = by_step[log.start.episode.key, step.step], goal_text(log.start.episode.object_category, "v1")
        assert text(row["prompt"]) == prompt_of(bare_request(goal, ()))
        reply = read_reply("strict", "planner", Reply(text=text(row["completion"])))
        assert reply.action.action_name == step.decision.action.action_name
        assert reply.fields["visible_state"] == step.decision.visible_state
        assert [hashlib.sha256(png).hexdigest() for png in pngs(row)] == [log.views[step.step].png_sha256]
        assert (row["prompt_format"], row["test_split"]) == ("bare", False)


def test_bare_gives_the_actions_that_were_taken_with_the_run_s_senses(runs, tmp_path):
    rows, _ = export(tmp_path / "sft.parquet", "sft", runs.planner.output, "--bare")
    taken = [json.loads(text(row["completion"]))["action_name"] for row in rows]
    assert taken == ["Turn<left><30>", "Turn<right><40>", "Stop/Stand"]
    assert all(len(pngs(row)) == 2 and "Your pelvis is" in text(row["prompt"]) for row in rows)


def test_a_user_s_agent_is_exported_without_running_its_code(runs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("my_policy.py").write_text("open('imported', 'w')")
    path = shutil.copytree(runs.planner.output, tmp_path / "run") / "run.json"
    path.write_text(path.read_text().replace('"agent": "planner"', '"agent": "my_policy:Policy"'))
    rows, _ = export(tmp_path / "sft.parquet", "sft", tmp_path / "run")
    assert {(row["agent"], row["prompt_format"]) for row in rows} == {("my_policy:Policy", "bare")}
    assert not Path("imported").exists()


def test_workers_write_the_same_file(runs, tmp_path):
    for workers in 1, 2:
        export(tmp_path / f"{workers}.parquet", "sft", runs.oracle.output, runs.tools.output, "--concurrency", workers)
    assert (tmp_path / "1.parquet").read_bytes() == (tmp_path / "2.parquet").read_bytes()


def test_an_episode_whose_image_differs_is_left_out_whole(runs, tmp_path):
    def pushed(step):
        return replace(step, move=replace(step.move, chunk=step.move.chunk + 0.01)) if step.step == 1 else step

    key = copy_with(runs.oracle.output, tmp_path / "run", pushed)
    rows, done = export(tmp_path / "sft.parquet", "sft", tmp_path / "run", status=1)
    assert rows and key not in {row["key"] for row in rows}
    assert f"{key} was left out: step 2: the image drawn again is not the one that the agent saw" in done.stderr


def test_a_prompt_that_differs_from_its_digest_is_not_exported(runs, tmp_path):
    def reworded(step):
        exchanges = [replace(each, prompt=each.prompt + "!") for each in step.decision.exchanges]
        return replace(step, decision=replace(step.decision, exchanges=exchanges))

    copy_with(runs.planner.output, tmp_path / "run", reworded)
    with pytest.raises(InputError, match=r"nothing to export: .* step 0: the planner's prompt cannot be rebuilt"):
        export(tmp_path / "sft.parquet", "sft", tmp_path / "run")


def test_a_journal_with_no_digests_is_checked_by_its_poses_and_thumbnails_and_is_marked(runs, tmp_path):
    copy_with(runs.planner.output, tmp_path / "old", lambda step: with_view(step, png_sha256=None))
    rows, done = export(tmp_path / "sft.parquet", "sft", tmp_path / "old")
    assert len(rows) == 5 and not any(row["images_verified"] for row in rows) and "older than" in done.stderr

    (log,) = logs_in(runs.planner.output)
    view = log.views[0]
    assert PIL.Image.open(io.BytesIO(view.thumbnail)).size == (96, 64)
    for cause, wrong in (
        ("the body is not", {"body_points": view.body_points}),
        ("thumbnail", {"thumbnail": view.thumbnail}),
    ):
        copy_with(tmp_path / "old", tmp_path / cause, lambda step, wrong=wrong: with_view(step, **wrong))
        with pytest.raises(InputError, match=f"step 1: .*{cause}"):
            export(tmp_path / "sft.parquet", "sft", tmp_path / cause)
