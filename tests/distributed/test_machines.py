"""Knowing a machine's GPUs and limits. No GPU is needed: the driver's answers and the kernel's files are made up."""

import json
import logging
import os
import resource
from types import SimpleNamespace

import psutil
import pytest
import torch

import tunewright
from tunewright.benchmark.debug_model import super_vl_config
from tunewright.distributed import world
from tunewright.distributed.world import ALONE
from tunewright.errors import SpecError
from tunewright.launch import dist_env
from tunewright.models import registry
from tunewright.plan import search
from tunewright.plan.job import GPUS, BatchStats, find_gpu
from tunewright.plan.memory import GIB
from tunewright.service.devices import CPU, Devices
from tunewright.training import hardware, planning
from tunewright.training.objectives import Objective

from support import tiny

CUDA = torch.device("cuda", 0)
UUIDS = ["GPU-aa11-0000", "GPU-aa22-1111", "GPU-bb33-2222"]


@pytest.mark.parametrize(
    ("reported", "name", "nvlink"),
    [
        ("NVIDIA H100 80GB HBM3", "H100", True),
        ("NVIDIA H100 PCIe", "H100 PCIe", False),
        ("NVIDIA H100 NVL", "H100 NVL", False),
        ("NVIDIA H200 NVL", "H200 NVL", False),
        ("NVIDIA A100 80GB PCIe", "A100 PCIe", False),
        ("NVIDIA A100-PCIE-40GB", "A100-40GB PCIe", False),
        ("NVIDIA GH200 480GB", "GH200", False),
        ("NVIDIA GH200 120GB", "GH200", False),
        ("NVIDIA GH200 144G HBM3e", "GH200-144GB", False),
        ("NVIDIA B300 SXM6 AC", "B300", True),
        ("GB200 NVL72", "GB200", True),
        ("NVIDIA GB10", "GB10", False),
        ("DGX Spark 128GB", "GB10", False),
    ],
)
def test_a_gpu_is_known_by_its_drivers_name(reported, name, nvlink):
    assert find_gpu(reported) == GPUS[name] and (GPUS[name].link_gbs >= 300) == nvlink


def test_no_gpu_is_taken_for_another():
    assert [gpu for gpu in GPUS.values() if find_gpu(gpu.name) != gpu] == []
    others = ("H20", "H800", "A10", "L4", "RTX A6000", "H100 80GB HBM3 MIG 1g.10gb", "GeForce RTX 4090 Laptop GPU")
    assert [name for name in others if find_gpu(f"NVIDIA {name}")] == []


def test_an_unknown_gpu_is_planned_without_nvlink_and_said_so(checkpoint, text_file, monkeypatch):
    folder, jobs, notes = checkpoint("moe"), [], []
    spec = tiny.spec_for(folder, text_file, "parallel.processes=2", "train.dtype=float32")
    model = registry.open_model(folder, spec, tiny.CPU)
    monkeypatch.setattr(search, "best", lambda job, *rest, best=search.best: jobs.append(job) or best(job, *rest))
    for gpu in ("NVIDIA H100 80GB HBM3", "NVIDIA A40"):
        notes.clear()
        room = hardware.Resources(40 * GIB, 0, gpu, 2)
        job = planning.profile_job(
            spec.updated("train.device=cuda"), model, BatchStats.alike(16, 4, 2), room, Objective()
        )
        planning.plan_job(job, notes.append)
        assert any("does not know the NVIDIA A40" in note for note in notes) == (gpu == "NVIDIA A40")
    assert jobs[-1].gpu.link_gbs == min(gpu.link_gbs for gpu in GPUS.values())
    assert jobs[-1].device_bytes == 40 * GIB


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    """Writes the files of a node with 1,000 GiB free."""
    for name in ("_CGROUPS", "_PROCESS", "_INFINIBAND"):
        monkeypatch.setattr(dist_env, name, tmp_path / name[1:].lower())
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000 * GIB))

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


V1_STAT = f"rss 1\ntotal_cache {50 * GIB}\ntotal_rss {3 * GIB}\ntotal_shmem {GIB}"
NO_LIMIT = 9223372036854771712


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        (  # Slurm under v1 limits the job, and not its step
            "5:cpu,cpuacct:/\n4:memory:/slurm/job_7/step_0\n0::/system.slice",
            {
                "memory/slurm/job_7/step_0/memory.limit_in_bytes": NO_LIMIT,
                "memory/slurm/job_7/memory.limit_in_bytes": 64 * GIB,
                "memory/slurm/job_7/memory.stat": V1_STAT,
            },
        ),
        (  # a container under v1 sees its own group at the root, and its pod's limit only in memory.stat
            "4:memory:/kubepods/pod1/abc",
            {
                "memory/memory.limit_in_bytes": NO_LIMIT,
                "memory/memory.stat": f"{V1_STAT}\nhierarchical_memory_limit {64 * GIB}",
            },
        ),
        *(
            (
                "0::/job/step",
                {
                    "job/step/memory.max": "max",
                    f"job/memory.{limit}": 64 * GIB,
                    "job/memory.stat": f"anon {3 * GIB}\nfile {50 * GIB}\nshmem {GIB}",
                },
            )
            for limit in ("max", "high")
        ),
    ],
)
def test_a_job_has_what_its_control_group_allows(groups, files, kernel):
    assert hardware.free_bytes(tiny.CPU) == 1000 * GIB
    kernel({"process/cgroup": groups} | {f"cgroups/{name}": text for name, text in files.items()})
    assert hardware.free_bytes(tiny.CPU) == 60 * GIB


@pytest.mark.parametrize(("mib", "gib"), [("65536", 62), ("0", 1000), ("9999999", 1000)])
def test_no_more_is_pinned_than_slurm_gave(mib, gib, kernel, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", mib)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=2 * GIB))
    assert dist_env.pinnable_memory() == gib * GIB


@pytest.mark.parametrize(("integrated", "device_gib", "host_gib"), [(0, 20, 1000), (1, 1000, 0)])
def test_shared_memory_is_one_pool_that_includes_the_page_cache(integrated, device_gib, host_gib, kernel, monkeypatch):
    answers = {
        "get_device_properties": SimpleNamespace(is_integrated=integrated),
        "mem_get_info": (20 * GIB, 1024 * GIB),
        "memory_reserved": 0,
        "get_device_name": "A GPU",
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, answer=answer: answer)
    monkeypatch.setattr(hardware, "copy_rate", lambda _: 55)
    expected = hardware.Resources(device_gib * GIB, host_gib * GIB, "A GPU", 1, None if integrated else 55)
    assert hardware.resources(CUDA, None, ALONE) == expected


def test_a_plan_for_shared_memory_gains_nothing_from_the_host(tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps(super_vl_config()))
    spec = tunewright.Spec().updated({"model.path": str(config), "train.memory_gib": 44, "data.max_length": 1024})
    assert tunewright.plan_training(spec, "1xGH200").streamed_layers
    assert not tunewright.plan_training(spec, "1xGB10").fits
    spec = spec.updated("train.recompute=full", "train.memory_gib=110", "train.pack_tokens=4096")
    plans = [tunewright.plan_training(spec.updated({"train.offload": on}), "4xGB10") for on in (False, True)]
    assert plans[0].fits and plans[0].peak_gib == plans[1].peak_gib


@pytest.fixture
def visible(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)

    def devices(variable, names=("NVIDIA H200",) * 3):
        lines = "".join(f"echo {uuid}, {name}\n" for uuid, name in zip(UUIDS, names, strict=True))
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{lines}")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
        return [UUIDS.index(name) for name in Devices().all if name != CPU]

    return devices


@pytest.mark.parametrize(
    ("variable", "wanted"),
    [
        ("0,2,-1,1", [0, 2]),
        ("2, 0", [2, 0]),
        ("1,7,0", [1]),
        ("1,,0", [1]),
        ("01,2gpu", [1, 2]),
        ("NoDevFiles", []),
        ("GPU-bb,GPU-aa2", [2, 1]),
        ("GPU-bb,GPU-aa,GPU-aa11-0000", [2]),
        ("GPU-cc,GPU-bb", []),
    ],
)
def test_visible_gpus_are_those_that_torch_would_count(variable, wanted, visible, monkeypatch):
    assert visible(variable) == wanted
    monkeypatch.setattr(torch.cuda, "_raw_device_count_nvml", lambda: len(UUIDS))
    monkeypatch.setattr(torch.cuda, "_raw_device_uuid_nvml", lambda: UUIDS)
    assert torch.cuda._device_count_nvml() == len(wanted)


def test_an_ambiguous_choice_of_gpus_is_refused(visible, monkeypatch):
    for twice in ("0,0", "GPU-bb,GPU-bb33-2222"):
        with pytest.raises(SpecError, match="names a GPU twice"):
            visible(twice)
    mixed = ("NVIDIA T400", "NVIDIA H200", "NVIDIA H200")
    with pytest.raises(SpecError, match="CUDA_DEVICE_ORDER=PCI_BUS_ID"):
        visible("0", mixed)
    assert visible("GPU-bb", mixed) == [2]
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert visible("0", mixed) == [0]


def test_too_little_locked_memory_for_infiniband_is_named(kernel, monkeypatch, caplog):
    memlock = [2**16, 8 * 2**20]
    monkeypatch.setattr(resource, "getrlimit", lambda _: tuple(memlock))
    monkeypatch.setattr(resource, "setrlimit", lambda _, pair: memlock.__setitem__(slice(2), pair))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")

    def warnings(nodes="aabb", device=CUDA):
        members = [SimpleNamespace(node=node) for node in nodes]
        caplog.clear()
        with caplog.at_level(logging.WARNING, "tunewright"):
            world.prepare_network(SimpleNamespace(gather=lambda own: [own] * len(members)), members, device)
        return caplog.messages

    assert not warnings()
    kernel({"infiniband/uverbs0": "", "process/status": "CapEff:\t0000000000000000"})
    (said,) = warnings()
    assert "only 8 MiB" in said and "memlock" in said and "LimitMEMLOCK=infinity in the nodes' containerd" in said
    assert not warnings(nodes="aa") and not warnings(device=tiny.CPU)
    kernel({"process/status": "CapEff:\t0000000000004000"})
    assert not warnings()
    kernel({"process/status": "CapEff:\t0000000000000000"})
    memlock[1] = resource.RLIM_INFINITY
    assert not warnings() and memlock[0] == resource.RLIM_INFINITY
