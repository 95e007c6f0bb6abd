import pytest

from clawfleet.analysis import profiling
from clawfleet.analysis.profiling import Timeline
from clawfleet.utils.timing import ServiceTime, Span

LAUNCH = {"serial": False, "episodes": 100, "concurrency": 8, "wanted_concurrency": 8, "simulators": 2, "cores": 4}
IDLE = {"motion": 0.1, "simulators": 0.1, "cores": 0.1}


def stages(**calls):
    """Each is (seconds queued, seconds served, CPU seconds)."""
    timeline = Timeline()
    for stage, (queue_s, service_s, cpu_s) in calls.items():
        timeline.add(Span(0, stage, 0, 0, queue_s + service_s, ServiceTime(queue_s, queue_s + service_s, cpu_s)))
    return timeline.stages(0, 1e9)


def test_queueing_is_kept_apart_from_service_and_a_batch_is_counted_once():
    timeline = Timeline()
    for job in range(101):  # they come 10 ms apart, and are all served from 1 s to 3 s
        timeline.add(Span(job, "motion", 0.5, job / 100, 3, ServiceTime(1, 3, cpu_s=4, batch=101)))
    timeline.add(Span(0, "motion", 0, 9, 10, ServiceTime(9, 10)))
    motion = timeline.stages(0, 5)["motion"]
    assert motion["queue_s"] == {"total": 50.5, "p50": 0.5, "p95": 0.95, "p99": 0.99}
    assert motion["service_s"] == {"total": 202, "p50": 2, "p95": 2, "p99": 2}
    assert [motion[key] for key in ("calls", "busy_s", "cpu_s", "lead_s", "mean_batch")] == [101, 2, 4, 50.5, 101]
    assert timeline.stages(0, 10)["motion"]["mean_batch"] == 51
    sizes = {"motion_servers": 2, "simulators": 1}
    assert profiling.utilisation(timeline.stages(0, 5), 4, LAUNCH | sizes, cpu_s=6, cores=2) == {
        "motion": 0.25,
        "simulators": 0,
        "cores": 0.75,
    }


@pytest.mark.parametrize(
    ("calls", "busy", "launch", "limit", "setting"),
    [
        ({"model": (0, 9, 0), "world": (0, 1, 1)}, {}, {}, "model", "raise --concurrency"),
        ({"model": (0, 9, 0), "world": (0, 1, 1)}, {}, {"episodes": 8}, "model", "quicker server"),
        ({"model": (0, 9, 0)}, {}, {"wanted_concurrency": 64}, "model", "more memory"),
        ({"model": (0, 9, 0)}, {}, {"serial": True}, "model", "--serial"),
        ({"model": (9, 2, 0), "world": (0, 1, 1)}, {}, {}, "rate limit", "will not help"),
        ({"model": (0, 9, 0), "motion": (0, 1, 1)}, {"motion": 0.99}, {}, "motion", "--precision bfloat16"),
        ({"model": (0, 9, 0), "world": (0, 1, 1)}, {"simulators": 0.99}, {}, "world", "--workers-per-gpu"),
        ({"world": (0, 1, 1)}, {"simulators": 0.99}, {"cores": 2}, "world", "more cores"),
        ({"motion": (9, 1, 0.2), "world": (0, 1, 1)}, {"cores": 0.99, "motion": 1}, {}, "world", "more cores"),
        ({"model": (0, 1, 0), "journal": (0, 5, 0)}, {}, {}, "journal", "--output"),
    ],
)
def test_the_bottleneck_is_named_with_the_setting_that_would_help(calls, busy, launch, limit, setting):
    assert profiling.find_bottleneck(stages(**calls), IDLE | busy) == limit
    assert setting in profiling.bottleneck_advice(limit, IDLE | busy, LAUNCH | launch, "cpu", True)
    assert "bfloat16" not in profiling.bottleneck_advice(limit, IDLE | busy, LAUNCH | launch, "cpu", False)


GPU_NODE = LAUNCH | {"episodes": 1218, "concurrency": 256, "wanted_concurrency": 256, "simulators": 8, "cores": 64}
QUEUE_AT_SIMULATORS = {"model": (0, 19, 0), "motion": (0.1, 0.2, 0.2), "world": (36, 1.8, 1.8)}


def advised(calls, busy, launch):
    limit = profiling.find_bottleneck(stages(**calls), IDLE | busy)
    return limit, profiling.bottleneck_advice(limit, IDLE | busy, GPU_NODE | launch, "cuda:0", True)


@pytest.mark.parametrize("simulators_busy", [0.97, 0.6], ids=["all of them busy", "only some of them busy"])
@pytest.mark.parametrize(
    ("limited_by", "setting"),
    [
        ("--workers-per-gpu", "raise --workers-per-gpu"),
        ("GPU memory", "more free GPU memory"),
        ("memory", "more memory"),
    ],
)
def test_a_gpu_kept_busy_by_tiny_batches_is_not_blamed_for_a_queue_at_the_simulators(
    simulators_busy, limited_by, setting
):
    busy = {"motion": 0.99, "simulators": simulators_busy, "cores": 0.15}
    limit, advice = advised(QUEUE_AT_SIMULATORS, busy, {"simulators_limited_by": limited_by})
    assert limit == "world" and setting in advice and "--workers-per-gpu" in advice and "--precision" not in advice


def test_motion_threads_that_take_every_idle_core_are_not_blamed_for_a_queue_at_the_simulators():
    calls = QUEUE_AT_SIMULATORS | {"motion": (0.1, 0.2, 12)}
    limit, advice = advised(calls, {"motion": 0.99, "simulators": 0.98, "cores": 0.95}, {})
    assert limit == "world" and "raise --workers-per-gpu" in advice


def test_a_busy_gpu_that_episodes_hardly_wait_for_leaves_room_for_more_of_them():
    calls = QUEUE_AT_SIMULATORS | {"world": (0.2, 1.8, 1.8)}
    limit, advice = advised(calls, {"motion": 0.99, "simulators": 0.3}, {"simulators": 64})
    assert limit == "model" and "raise --concurrency" in advice


def test_a_clusters_simulators_are_judged_against_its_nodes_cores():
    node = {"cores": 64, "simulators": 20, "simulators_limited_by": "GPU memory"}
    launch = {"cores": 4, "simulators": 40, "simulators_limited_by": "cores", "nodes": [node, node]}
    assert "GPU memory" in advised(QUEUE_AT_SIMULATORS, {"simulators": 0.97}, launch)[1]
