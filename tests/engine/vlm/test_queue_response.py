import pytest

from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.providers.file_queue import read_queue_response
from clawfleet.engine.vlm.usage import normalize_usage
from tests.data import protocol_cases
from tests.engine.vlm.loopback import as_recorded


@protocol_cases("queue_responses")
def test_responses_are_read_as_recorded(case):
    outcome = read_queue_response(case["response"])
    if isinstance(outcome, Fault):
        assert case["expected"] == {"ok": False}
    else:
        usage = normalize_usage(outcome.usage)
        assert case["expected"] == {"ok": True, "text": outcome.text, "normalized": as_recorded(usage)}


def test_counts_at_the_top_level_are_not_renamed():
    reply = read_queue_response({"prompt_tokens": 9, "completion_tokens": 7, "num_reasoning_tokens": 5, "usage": "?"})
    assert normalize_usage(reply.usage).visible_output_tokens == 2


@pytest.mark.parametrize("choices", [None, [], [None], "text", {"0": 1}, [{"message": []}]])
def test_malformed_choices_give_an_empty_reply(choices):
    assert read_queue_response({"choices": choices}).text == ""


def test_a_response_that_is_no_object_is_a_fault():
    assert read_queue_response(["{}"]).kind == "transient"


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        ("AuthenticationError: Error code: 401 - {'error': 'no'}", "auth"),
        ("429 RESOURCE_EXHAUSTED. {'quotaId': 'RequestsPerDay'}", "quota"),
        ({"code": 429, "message": "Slow down."}, "throttled"),
        ("the upload failed after 401 bytes", "transient"),
        (True, "transient"),
    ],
)
def test_a_workers_error_has_the_kind_of_the_status_that_it_passes_on(error, kind):
    assert read_queue_response({"error": error}).kind == kind


@pytest.mark.parametrize(
    ("response", "kind"),
    [
        ({"choices": [{"message": {"content": ""}, "finish_reason": "error", "error": {"code": 502}}]}, "transient"),
        ({"choices": [{"message": {"content": "{"}, "finish_reason": "abort"}]}, "transient"),
        ({"object": "error", "code": 401, "message": "No."}, "auth"),
    ],
)
def test_a_servers_failure_that_a_worker_passes_on_whole_is_no_answer(response, kind):
    assert read_queue_response(response).kind == kind


def test_a_block_reason_is_a_refusal():
    assert read_queue_response({"promptFeedback": {"blockReason": "OTHER"}}).refused
