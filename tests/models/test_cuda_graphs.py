"""Training with `train.cuda_graphs` gives the result of training without. `tests/gpu` has the real graphs."""

import json

import pytest
import torch

import tunewright
from tunewright.benchmark.debug_model import LIGHTNING
from tunewright.errors import SpecError
from tunewright.models.common.cuda_graphs import CudaGraphs

from support import graphs, ranks, tiny

MOCK = "objective=pretrain", "data.format=mock", "data.max_length=24", "train.max_steps=2", "train.lr=1e-3"
FULL = "method=full", "moe.balance_weight=0.1", "moe.bias_rate=0.01", "moe.capacity=1.1"
ON = "train.cuda_graphs=true"


@pytest.fixture
def recorded(monkeypatch):
    graphs.record_on_cpu(patch=monkeypatch.setattr)
    monkeypatch.setattr(graphs.Recording, "replays", 0)


@pytest.mark.parametrize("settings", [FULL, ("lora.dora=true", "lora.experts=none")], ids=["full", "dora"])
def test_graphs_change_no_result(checkpoint, tmp_path, recorded, settings):
    spec = tiny.spec_for(checkpoint("latent"), "", *MOCK, "train.pack_tokens=50", *settings)
    ranks.assert_same(tunewright.train(spec.updated(ON), tmp_path / "on"), tunewright.train(spec, tmp_path / "off"))
    model = tiny.load(checkpoint("latent"))
    on, off = (tunewright.Run(tmp_path / name).events("start")[0] for name in ("on", "off"))
    assert on["cuda_graphs"] and not off["cuda_graphs"]
    uses = sum(layer.kind != "mlp" for layer in model.backbone.layers) + 2 * len(model.mtp.layers)
    assert graphs.Recording.replays == 2 * 2 * 2 * uses  # steps, micro-batches and passes


@pytest.mark.parametrize(
    "layout",
    [
        {"processes": 2, "shard": 2},
        pytest.param({"processes": 4, "tp": 2, "ep": 2}, marks=pytest.mark.exhaustive),
        pytest.param({"processes": 4, "ep": 2, "shard": 2, "shard_optimizer": True}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_layouts_with_graphs_give_one_process_s_result(checkpoint, tmp_path, layout):
    spec = tiny.spec_for(checkpoint("even_vision"), "", *MOCK, *FULL, "train.pack_tokens=25")
    spread = ranks.train(spec.updated(ON, {"parallel": layout}), tmp_path / "on", before=graphs.record_on_cpu)
    ranks.assert_same(spread, tunewright.train(spec, tmp_path / "off"))


def test_shapes_that_keep_changing_end_the_graphs(checkpoint, text_file, tmp_path, recorded, caplog):
    settings = "method=full", "train.lr=1e-3", "train.max_steps=12", "data.validation=0.25"
    spec = tiny.spec_for(checkpoint("moe"), text_file, *settings)
    ranks.assert_same(tunewright.train(spec.updated(ON), tmp_path / "on"), tunewright.train(spec, tmp_path / "off"))
    assert graphs.Recording.replays and caplog.text.count("keep changing shape") == 1


def test_graphs_are_given_up_if_memory_runs_out(checkpoint, tmp_path, recorded, monkeypatch, caplog):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(CudaGraphs, "capture", fail)
    spec = tiny.spec_for(checkpoint("moe"), "", *MOCK)
    ranks.assert_same(tunewright.train(spec.updated(ON), tmp_path / "on"), tunewright.train(spec, tmp_path / "off"))
    assert "uses no CUDA graphs" in caplog.text and "Micro-batches now" not in caplog.text


@pytest.mark.parametrize(
    ("model", "settings", "cause"),
    [
        ("llama", "", "needs a Nemotron-H"),
        ("moe", "train.recompute=full", "train.recompute=none, not full"),
        ("moe", "train.offload=true", "without train.offload=true"),
        ("moe", "lora.dropout=0.1", "lora.dropout=0"),
        ("moe", "parallel.processes=2 parallel.shard=2 train.batch_size=5", "2 data-parallel ranks share equally"),
        ("moe", "parallel.processes=2 parallel.pp=2", "without parallel.pp"),
        ("moe", "parallel.processes=2 parallel.cp=2", "and parallel.cp"),
        (
            "even_vision",
            "parallel.processes=2 parallel.tp=2 lora.dora=true lora.experts=none",
            "parallel.tp=1 for DoRA",
        ),
    ],
)
def test_jobs_that_no_graph_could_replay_are_refused(checkpoint, model, settings, cause):
    spec = tiny.spec_for(checkpoint(model), "", *MOCK, ON, *settings.split())
    with pytest.raises(SpecError, match=cause):
        tunewright.plan_training(spec, f"{spec.parallel.processes}xH100")


def test_rows_of_many_lengths_and_a_cpu_are_refused(checkpoint, text_file, tmp_path):
    with pytest.raises(SpecError, match="rows of one length"):
        tunewright.plan_training(tiny.spec_for(checkpoint("moe"), text_file, ON), "H100")
    with pytest.raises(SpecError, match="needs a GPU"):
        tunewright.train(tiny.spec_for(checkpoint("moe"), "", *MOCK, ON), tmp_path / "run")


@pytest.mark.parametrize("method", ["lora", "full"])
def test_the_plan_gives_every_micro_batch_the_same_rows(checkpoint, method):
    spec = tiny.spec_for(checkpoint("moe"), "", *MOCK, f"method={method}", "train.batch_size=8", "train.pack_tokens=72")
    without, planned = (tunewright.plan_training(one, "H100") for one in (spec, spec.updated(ON)))
    assert (without.pack_tokens, planned.pack_tokens, planned.recompute) == (72, 48, "none")


@pytest.fixture
def lightning(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LIGHTNING))
    return f"model.path={tmp_path}"


def test_the_planner_chooses_among_the_plans_that_allow_graphs(lightning):
    sizes = "data.max_length=4096", "train.batch_size=128", "train.recompute=none"
    spec = tunewright.Spec().updated(lightning, *MOCK, "method=full", *sizes)
    without, planned = (tunewright.plan_training(one, "8xH200") for one in (spec, spec.updated(ON)))
    assert without.parallel["pp"] > 1 and planned.parallel["pp"] == 1 and planned.cuda_graphs


def test_graphs_do_not_shrink_a_micro_batch_until_the_step_is_slower(lightning):
    spec = tunewright.Spec().updated(lightning, *MOCK, ON, "data.max_length=512")
    assert tunewright.plan_training(spec.updated("train.batch_size=64"), "H200").pack_tokens == 32 * 512
    with pytest.raises(SpecError, match=r"\(512 tokens each\) would make a step \d+% longer"):
        tunewright.plan_training(spec.updated("train.batch_size=61"), "H200")


def test_a_plan_for_streamed_rows_says_what_it_assumes_of_them(checkpoint, text_file):
    spec = tiny.spec_for(checkpoint("moe"), text_file, ON, "objective=pretrain", "train.max_steps=2")
    assert "real rows to be of one length" in str(tunewright.plan_training(spec, "H100").notes)


def test_a_recipe_runs_without_graphs_where_a_user_s_own_request_is_refused(lightning):
    spec = tunewright.recipe("lightning-perf-bf16", lightning, "train.pack_tokens=8192")
    graphed, plain = (
        tunewright.plan_training(spec.updated(f"train.cuda_graphs={on}"), "8xH200") for on in ("true", "false")
    )
    assert graphed.peak_gib > plain.peak_gib + 3 and graphed.cuda_graphs and not plain.cuda_graphs

    tight = spec.updated({"train.memory_gib": (plain.peak_gib + 1) / 0.9})
    planned = tunewright.plan_training(tight, "8xH200")
    assert planned.peak_gib == plain.peak_gib and "needs more memory" in str(planned.notes)
    assert not planned.cuda_graphs
    with pytest.raises(SpecError, match="needs more memory"):
        tunewright.plan_training(tight.updated({"recipe.name": None}), "8xH200")
