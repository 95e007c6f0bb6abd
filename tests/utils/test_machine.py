import os
from types import SimpleNamespace

import pytest
import torch

from clawfleet.utils import machine

MIB = 1 << 20
V2 = {
    "mountinfo": "30 1 0:26 / {root}/v2 rw shared:4 - cgroup2 cgroup2 rw",
    "cgroup": "0::/job/step",
    "v2/job/step/cpu.max": "max 100000",
    "v2/job/step/memory.max": "max",
    "v2/job/cpu.max": "250000 100000",
    "v2/job/memory.max": f"{9 * MIB}",
    "v2/job/memory.stat": f"anon {3 * MIB}\nfile {5 * MIB}\nshmem {MIB}",
}
V1 = {
    "mountinfo": "31 1 0:27 / {root}/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "32 1 0:28 / {root}/memory rw - cgroup cgroup rw,memory\n33 1 0:29 / {root}/unified rw - cgroup2 cgroup2 rw",
    "cgroup": "5:cpuset:/other\n4:memory:/job/step\n2:cpu,cpuacct:/job\n0::/",
    "cpu,cpuacct/cpu.cfs_quota_us": "-1",
    "cpu,cpuacct/cpu.cfs_period_us": "100000",
    "cpu,cpuacct/job/cpu.cfs_quota_us": "250000",
    "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
    "memory/job/step/memory.limit_in_bytes": "9223372036854771712",
    "memory/job/memory.limit_in_bytes": f"{9 * MIB}",
    "memory/job/memory.stat": f"rss 0\nshmem 0\ntotal_cache {5 * MIB}\ntotal_rss {3 * MIB}\ntotal_shmem {MIB}",
}
V1_IN_DOCKER = {name.replace("/job/", "/"): text for name, text in V1.items()}
V1_IN_DOCKER["mountinfo"] = V1["mountinfo"].replace(" / ", " /job ")


@pytest.mark.parametrize("files", [V2, V1, V1_IN_DOCKER], ids=["v2", "v1", "v1 in Docker"])
def test_a_containers_limits_count_not_the_hosts(tmp_path, monkeypatch, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text.format(root=tmp_path) + "\n")
    monkeypatch.setattr(machine, "_MOUNTS", tmp_path / "mountinfo")
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    assert (machine.usable_cpus(), machine.free_memory()) == (3, 5 * MIB)


def test_free_gpu_memory_is_matched_by_uuid_and_cuda_is_asked_only_for_the_rest(monkeypatch):
    def ask_cuda(index):
        if index == 3:
            raise RuntimeError("CUDA error: out of memory")
        return 7 * MIB, 100 * MIB

    gpus = [SimpleNamespace(uuid=uuid, total_memory=100 * MIB) for uuid in ("bb", "aa", "mig", "cc")]
    monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)
    monkeypatch.setattr(torch.cuda, "mem_get_info", ask_cuda)
    monkeypatch.setattr(machine, "_GPU_QUERY", ["printf", "GPU-aa, 10\nGPU-bb, 20\nGPU-mig, 700\nGPU-cc, [N/A]\n"])
    assert machine.free_gpu_memory([0, 1, 2, 3]) == [20 * MIB, 10 * MIB, 7 * MIB, 0]
    monkeypatch.setattr(machine, "_GPU_QUERY", ["false"])
    assert machine.free_gpu_memory([0]) == [7 * MIB]
