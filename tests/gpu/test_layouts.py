"""Layouts with the fast kernels. NCCL takes one process for each card, so those that share this one use gloo."""

import socket

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import tunewright
from tunewright.distributed.mesh import all_gather, all_to_all, reduce_scatter
from tunewright.kernels.matmul import weight_gradient

from support import ranks, tiny
from support.kernel_cases import forced
from support.oracle import assert_near, relative_error

pytestmark = pytest.mark.gpu
SETTINGS = "train.device=cuda", "train.lr=1e-3", "train.max_steps=2", "train.batch_size=6", "train.memory_gib=4"
METHODS = {"lora": ("lora.rank=8", "lora.tower=true"), "full": ("method=full", "full.tower=true")}


@pytest.fixture
def spec_for(checkpoint, image_file):
    return lambda method: tiny.spec_for(
        checkpoint("even_vision", torch.bfloat16),
        image_file,
        *SETTINGS,
        *METHODS[method],
    )


def gradients(run):
    """The first moments: a weighted sum of the steps' gradients."""
    return torch.cat([x.flatten() for name, x in sorted(ranks.saved(run, "optimizer").items()) if name.endswith("avg")])


@pytest.mark.parametrize("method", METHODS)
def test_a_layout_in_bf16_is_as_near_to_float32_as_one_process_is(spec_for, tmp_path, method, record_property):
    layout = {"processes": 4, "tp": 2, "cp": 2, "ep": 2}
    check_in_bf16(spec_for(method).updated("train.recompute=selective"), layout, tmp_path, record_property)


def test_ultra_s_layout_in_bf16(spec_for, tmp_path, record_property):
    layout = {"processes": 4, "tp": 2, "ep": 2, "shard": 2, "shard_optimizer": True}
    check_in_bf16(spec_for("full").updated("train.offload=experts"), layout, tmp_path, record_property)


@pytest.mark.parametrize("method", METHODS)
def test_a_split_llama_in_bf16(checkpoint, text_file, tmp_path, method, record_property):
    spec = tiny.spec_for(checkpoint("llama", torch.bfloat16), text_file, *SETTINGS, METHODS[method][0])
    check_in_bf16(spec, {"processes": 2, "tp": 2}, tmp_path, record_property)


def check_in_bf16(spec, layout, tmp_path, record_property):
    exact = tunewright.train(spec.updated("train.dtype=float32"), tmp_path / "exact")
    alone = tunewright.train(spec, tmp_path / "alone")
    spread = ranks.train(spec.updated({"parallel": layout}), tmp_path / "spread", before=ranks.share_the_gpu)
    errors = [relative_error(gradients(run), gradients(exact)) for run in (alone, spread)]
    record_property("gradient errors, alone and spread", errors)
    assert errors[0] < 0.2 and errors[1] < 1.5 * errors[0]
    for run in alone, spread:
        assert run.events("step")[1]["loss"] == pytest.approx(exact.events("step")[1]["loss"], rel=0.01)


def test_nccl_with_one_process(spec_for, tmp_path, monkeypatch):
    spec, backends = spec_for("full").updated("train.dtype=float32"), set()
    alone = tunewright.train(spec, tmp_path / "alone")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        place = {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1]}
    for name, value in place.items():
        monkeypatch.setenv(name, str(value))

    def exchange(event):
        """A layout of one makes none of these exchanges itself."""
        backends.add(dist.get_backend())
        mesh, x = init_device_mesh("cuda", (1,)), torch.randn(5, 3, device="cuda")
        assert torch.equal(all_to_all(reduce_scatter(all_gather(x, mesh), mesh), mesh, [5], [5]), x)

    ranks.assert_same(tunewright.train(spec, tmp_path / "joined", on_event=exchange), alone)
    assert backends == {"nccl"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["gathered", "master"])
def test_the_experts_weight_gradient_with_idle_experts_and_odd_shares(dtype):
    sizes = torch.tensor([0, 3, 130, 0, 0, 1, 517, 0], device="cuda")
    dy, rows = (torch.randn(int(sizes.sum()), width, device="cuda").bfloat16() for width in (2688, 1024))
    weight = torch.empty(8, 2688, 1024, dtype=dtype, device="cuda")
    torch.full_like(weight, torch.nan)  # for the allocator to hand out again
    got = weight_gradient(dy, rows, ends := sizes.cumsum(0).int(), weight, None)
    with forced(fast=False):
        assert_near(got, weight_gradient(dy.float(), rows.float(), ends, weight.float(), None), 0.005)
    assert not got[sizes == 0].any()


def test_a_process_without_tokens_adds_nothing_to_a_gradient():
    weight = torch.randn(48, 32, device="cuda")
    dy, x = (torch.empty(0, size, dtype=torch.bfloat16, device="cuda") for size in weight.shape)
    assert not weight_gradient(dy, x, None, weight, None).any()
    assert torch.equal(weight_gradient(dy, x, None, weight, weight.clone()), weight)
