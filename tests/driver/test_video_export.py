"""`--video`."""

import os
import shutil
from threading import Event

import av

import clawfleet
from clawfleet.analysis.video import batch
from clawfleet.bench.chaos import results_in
from clawfleet.driver import video_export
from clawfleet.utils.pool import WorkerPool
from tests.commands import invoke

FLAGS = {"episodes": "builtin:2", "agent": "random", "max_steps": 1, "serial": True}
RESUME = ("--episodes", "builtin:2", "--agent", "random", "--max-steps", 1, "--serial", "--resume", "--video")


def test_episodes_never_wait_for_a_renderer_and_a_resume_draws_what_a_crashed_one_left(tmp_path, monkeypatch, caplog):
    output, begun, scored_meanwhile = tmp_path / "run", Event(), []
    scored, publish = Event(), video_export.RunState.close

    class CrashingPool(WorkerPool):
        """Its first job hangs until the run has its summary, and every job kills its worker."""

        def __init__(self, size, **options):
            super().__init__(size)

        def call(self, function, *args):
            if not begun.is_set():
                begun.set()
                scored_meanwhile.append(scored.wait(60))
            return super().call(os._exit, 9)

    def close(state, *args):
        assert begun.wait(60)
        result = publish(state, *args)
        scored.set()
        return result

    monkeypatch.setattr(video_export, "usable_cpus", lambda: 1)
    with monkeypatch.context() as patch:
        patch.setattr(batch, "WorkerPool", CrashingPool)
        patch.setattr(video_export.RunState, "close", close)
        assert clawfleet.run(clawfleet.RunConfig(output=output, video=True, **FLAGS)).complete
        assert scored_meanwhile == [True]
        done = invoke("run", "--output", output, *RESUME)
        assert done.exit_code == 1 and "2 episodes have their scores but no videos" in done.stderr
        assert "the renderer's process ended with status 9" in caplog.text

    scores = results_in(output)
    had, lacked = sorted(output.glob("*/rollout_00"))
    for name in ("ego.mp4", "exo.mp4"):
        (had / name).write_text("kept")
    shutil.rmtree(lacked)  # it is written again from the journal, and then drawn
    assert invoke("run", "--output", output, *RESUME).exit_code == 0
    assert (had / "ego.mp4").read_text() == "kept"
    assert {name: data for name, data in results_in(output).items() if not name.endswith(".mp4")} == scores
    for name in ("ego.mp4", "exo.mp4"):
        with av.open(str(lacked / name)) as video:
            assert (video.streams.video[0].frames, video.streams.video[0].average_rate) == (16, 30)
