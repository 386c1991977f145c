"""Real CUDA graphs, with the fast kernels, give the result of launching the same kernels one by one.

In BF16 any two runs drift apart, once the order of an atomic sum has changed how a weight rounds. So BF16 jobs take one
step, on rows that flash attention reads as one block, and float32 jobs show that the graphs follow the weights.
"""

import json

import pytest
import torch

import tunewright
from tunewright.benchmark.debug_model import LIGHTNING
from tunewright.plan import validate

from support import ranks, tiny
from support.oracle import relative_error

pytestmark = pytest.mark.gpu
MOCK = "objective=pretrain", "data.format=mock", "data.max_length=100", "train.pack_tokens=200", "train.batch_size=8"
SETTINGS = "train.device=cuda", "train.lr=1e-3", "train.max_steps=1", "train.memory_gib=4", "train.recompute=none"
FULL = "method=full", "moe.balance_weight=0.1", "moe.bias_rate=0.01"
FLOAT32 = *FULL, "train.dtype=float32", "train.max_steps=3"
JOBS = {
    "lora": ("lora.rank=8",),
    "dora": ("lora.rank=8", "lora.dora=true", "lora.experts=none"),
    "frozen_fp8": ("lora.rank=8", "train.matmul=fp8"),
    "float32": FLOAT32,
    "full": FULL,
    "fp8": (*FULL, "train.matmul=fp8"),
    "nvfp4": (*FULL, "train.matmul=nvfp4"),
    "dropout": (*FULL, "train.hidden_dropout=0.1", "train.offload=experts", "train.recompute=auto"),
}


def moments(run):
    """Weighted sums of the steps' gradients."""
    return torch.cat([x.flatten() for name, x in sorted(ranks.saved(run, "optimizer").items()) if name.endswith("avg")])


def gradient_error(spec, tmp_path, **options):
    off, on = (
        ranks.train(spec.updated(f"train.cuda_graphs={on}"), tmp_path / on, **options) for on in ("false", "true")
    )
    assert on.events("step")[0]["loss"] == pytest.approx(off.events("step")[0]["loss"], rel=1e-6)
    return relative_error(moments(on), moments(off))


@pytest.fixture
def replayed(monkeypatch):
    replay, graphs = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: graphs.append(id(graph)) or replay(graph))
    return graphs


@pytest.mark.parametrize("job", JOBS)
def test_graphs_change_no_result(checkpoint, tmp_path, replayed, record_property, job):
    spec = tiny.spec_for(checkpoint("even_vision", torch.bfloat16), "", *MOCK, *SETTINGS, *JOBS[job])
    record_property("gradient error", error := gradient_error(spec, tmp_path))
    assert error < 1e-4
    assert len(replayed) == 4 * spec.train.max_steps * len(set(replayed)) > 0  # each runs in every micro-batch


@pytest.mark.parametrize(
    ("layout", "job"),
    [({"processes": 2, "shard": 2}, "full"), ({"processes": 4, "tp": 2, "ep": 2}, "float32")],
    ids=str,
)
def test_graphs_change_no_result_in_a_layout(checkpoint, tmp_path, record_property, layout, job):
    spec = tiny.spec_for(checkpoint("even_vision", torch.bfloat16), "", *MOCK, *SETTINGS, *JOBS[job])
    error = gradient_error(spec.updated({"parallel": layout}), tmp_path, before=ranks.share_the_gpu)
    record_property("gradient error", error)
    assert error < 1e-4


def test_a_new_shape_is_captured_again(checkpoint, text_file, tmp_path, monkeypatch, replayed, caplog):
    """The planner refuses rows of many lengths, but they stand in for an epoch's last batch."""
    monkeypatch.setattr(validate, "_lacking_for_cuda_graphs", lambda *_: None)
    monkeypatch.setattr(validate, "_MOST_SLOWDOWN_FOR_GRAPHS", 10)
    spec = tiny.spec_for(checkpoint("even_vision"), text_file, *SETTINGS, *FLOAT32)
    assert gradient_error(spec, tmp_path) < 1e-4
    assert replayed and "CUDA graphs" not in caplog.text


def test_graphs_at_full_width_with_cudnn_s_attention(tmp_path, replayed, record_property):
    """Its gradients are summed in another order on every run, so they agree only to BF16's rounding."""
    small = {
        "hybrid_override_pattern": "M*EM*",
        "n_routed_experts": 8,
        "vocab_size": 512,
        "num_nextn_predict_layers": 0,
    }
    (tmp_path / "config.json").write_text(json.dumps(LIGHTNING | small))
    sizes = "data.max_length=1024", "train.pack_tokens=2048", "train.memory_gib=12", "model.init=random"
    spec = tunewright.Spec().updated(f"model.path={tmp_path}", *MOCK, *SETTINGS, *sizes)
    record_property("gradient error", error := gradient_error(spec, tmp_path))
    assert error < 0.01 and len(replayed) == 4 * 2 * 5
