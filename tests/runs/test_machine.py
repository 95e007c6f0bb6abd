import pytest

from clawfleet.runs import machine
from clawfleet.runs.progress import steps_left


def test_a_containers_limits_count_not_the_hosts(tmp_path, monkeypatch):
    (tmp_path / "job" / "step").mkdir(parents=True)
    (tmp_path / "cgroup").write_text("0::/job/step\n")
    (tmp_path / "job" / "step" / "cpu.max").write_text("max 100000\n")
    (tmp_path / "job" / "cpu.max").write_text("50000 100000\n")
    (tmp_path / "job" / "memory.max").write_text(f"{1 << 20}\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "cgroup")
    assert machine.usable_cpus() == 1 and machine.free_memory() < 1 << 20


def test_time_left_is_not_misled_by_the_short_episodes_that_end_first():
    assert steps_left([], [10, 0], 100) == 190
    assert steps_left([5], [40, 40, 40], 100) == 180
    assert steps_left([10] * 9, [10, 0], 100) == pytest.approx(2 * 100 / 9)
