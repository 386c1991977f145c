"""Adapters on the experts of transformers' families: their exports, and reading those back."""

import json
import warnings
from functools import cache
from itertools import product

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import tunewright
from tunewright.benchmark.debug_model import QWEN3_30B, write_debug_model
from tunewright.cli import app
from tunewright.errors import SpecError
from tunewright.exporting.adapters import ADAPTER, vllm_reads_peft, write_peft, write_vllm
from tunewright.inference.trained import TrainedRun
from tunewright.models import lora
from tunewright.training.warm_start import read_adapter

from support import moe_families, tiny, vision_moe
from support.cards import run_card, trained_logits
from support.oracle import assert_near, stock_logits, stock_model
from support.quantized import write_quantized

FAST = ["qwen3_moe", "qwen3_5_moe_text", "gpt_oss", "glm4_moe", "mixtral", "granitemoe"]
USUAL_TARGETS = ["q_proj", "gate_proj", "up_proj", "down_proj"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    @cache
    def write(family):
        folder = tmp_path_factory.mktemp(family)
        (vision_moe if family in vision_moe.FAMILIES else moe_families).write_tiny(folder, family)
        return folder

    return write


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return tiny.write_data(tmp_path_factory.mktemp("rows"), images=False, count=4)


@pytest.fixture(scope="module")
def pack(base, rows):
    examples, pack = tiny.packer(base("mixtral"), rows)
    return pack(examples[:1])


def train(folder, rows, out, *settings):
    return tunewright.train(tiny.spec_for(folder, rows, "train.batch_size=2", *settings), out)


@torch.no_grad()
def our_logits(folder, pack, factors, scale):
    model = tiny.load(folder)
    lora.attach(model, factors, scale)
    return model.logits(model(pack).hidden)


def random_factors(folder, *settings):
    adapters = tiny.adapt(tiny.load(folder), *settings)
    return {target: (adapter.a.detach(), adapter.b.detach()) for target, adapter in adapters.items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def in_peft(folder, adapter):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing|keys).*")
        model = PeftModel.from_pretrained(stock_model(folder), adapter).eval()
    assert len(load_file(adapter / ADAPTER)) == sum("lora_" in key for key in model.state_dict())
    return model


@pytest.mark.parametrize(
    ("family", "experts"),
    [*product(FAST, ("shared", "per_expert")), ("qwen3_5_moe", "shared"), ("qwen3_vl_moe", "per_expert")],
)
def test_stock_transformers_and_peft_give_the_trained_logits(base, rows, pack, tmp_path, family, experts):
    run = train(folder := base(family), rows, tmp_path / "run", f"lora.experts={experts}")
    factors, scale = TrainedRun.open(run).factors, run.spec.lora.scale
    want = our_logits(folder, pack, factors, scale)
    without_experts = {target: pair for target, pair in factors.items() if not target.experts}
    assert (want - our_logits(folder, pack, without_experts, scale)).abs().max() > 0.01
    for to in ("merged", "peft"):
        tunewright.export(run, tmp_path / to, to=to, compare=False)
    with torch.no_grad():
        for model in (stock_model(tmp_path / "merged"), in_peft(folder, tmp_path / "peft")):
            assert_near(stock_logits(model, pack), want)


@pytest.mark.parametrize("family", ["gpt_oss", "glm4_moe", "mixtral", "granitemoe"])
@pytest.mark.parametrize(
    "settings",
    [
        (),
        ("lora.experts=per_expert",),
        ("lora.targets=experts.up_proj",),
        ("lora.targets=down_proj,q_proj", "lora.experts=per_expert"),
    ],
)
def test_both_layouts_are_read_back(base, pack, tmp_path, family, settings):
    folder = base(family)
    factors, spec = random_factors(folder, *settings), tiny.spec_for(folder, "", *settings)
    for write in (write_vllm, write_peft):
        write(tmp_path, factors, spec, config_of(folder))
        found, scale = read_adapter(tmp_path, tiny.load(folder).lora_targets())
        torch.testing.assert_close((found, scale), (factors, spec.lora.scale), rtol=0, atol=0)
    assert_near(stock_logits(in_peft(folder, tmp_path), pack), our_logits(folder, pack, factors, scale))
    assert vllm_reads_peft(factors, config_of(folder)) == (family == "gpt_oss" and not spec.lora.targets)


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("qwen3_moe", {"mlp.experts.7.gate_proj", "mlp.experts.7.up_proj", "mlp.experts.7.down_proj"}),
        ("granitemoe", {f"block_sparse_moe.experts.7.{name}_proj" for name in ("gate", "up", "down")}),
        ("mixtral", {f"block_sparse_moe.experts.7.w{number}" for number in (1, 2, 3)}),
        ("gpt_oss", {"mlp.experts", "mlp.experts.base_layer"}),
    ],
)
def test_vllm_gets_every_projection_under_its_own_name(base, rows, tmp_path, family, names):
    """`make test-vllm` checks these names against vLLM itself."""
    run = train(base(family), rows, tmp_path / "run", "lora.targets=layers.1.*down_proj")
    report = tunewright.export(run, tmp_path / "vllm", to="vllm")
    assert report.fidelity.kl < 1e-6 and "--enable-lora" in report.serve
    assert {f"base_model.model.model.layers.1.{name}.lora_B.weight" for name in names} <= {
        *load_file(tmp_path / "vllm" / ADAPTER)
    }
    again = train(base(family), rows, tmp_path / "again", {"lora.init": tmp_path / "vllm"}, "train.lr=1e-9")
    before, after = (TrainedRun.open(one).factors for one in (run, again))
    torch.testing.assert_close([after[target] for target in before], list(before.values()))


def test_experts_that_vllm_may_ignore_are_refused(base, rows, tmp_path):
    run = train(base("cohere2_moe"), rows, tmp_path / "run")
    with pytest.raises(SpecError, match=r"cohere2_moe.*--to merged, or train with lora\.experts=none"):
        tunewright.export(run, tmp_path / "vllm", to="vllm")
    assert not (tmp_path / "vllm").exists()
    report = tunewright.export(run, tmp_path / "peft", to="peft", compare=False)
    assert report.serve is None and "export --to merged" in report.notes[-1]


@pytest.mark.parametrize(
    ("family", "targets", "rank"),
    [
        ("gpt_oss", {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}, 4),
        ("granitemoe", {"target_modules": [], "target_parameters": ["experts.down_proj"]}, 4),
        ("qwen3_moe", {"target_modules": USUAL_TARGETS}, 8),
        ("mixtral", {"target_modules": ["q_proj", "w1", "w2", "w3"]}, 8),
    ],
)
def test_a_run_starts_from_pefts_own_adapter(base, rows, pack, tmp_path, family, targets, rank):
    theirs = get_peft_model(
        stock_model(base(family)), LoraConfig(r=4, lora_alpha=2, init_lora_weights=False, **targets)
    )
    theirs.save_pretrained(tmp_path / "peft")
    settings = {"lora.init": tmp_path / "peft", "lora.experts": "per_expert", "train.lr": 1e-9}
    if rank != 4:
        with pytest.raises(SpecError, match=r"gate and up projections together\. Set lora\.rank=8"):
            train(base(family), rows, tmp_path / "run", settings)
    run = train(base(family), rows, tmp_path / "run", settings, {"lora.rank": rank})
    got = our_logits(base(family), pack, TrainedRun.open(run).factors, run.spec.lora.scale)
    assert_near(got, stock_logits(theirs.eval(), pack))


def test_an_expert_may_have_separate_adapters_for_its_gate_and_up_projections(base, pack, tmp_path):
    """PEFT trained such adapters before transformers stacked the experts, and it still loads them."""
    folder = base("mixtral")
    write_vllm(tmp_path, random_factors(folder), tiny.spec_for(folder), config_of(folder))
    tensors = {name: 0.1 * torch.randn_like(factor) for name, factor in load_file(tmp_path / ADAPTER).items()}
    save_file(tensors, tmp_path / ADAPTER)
    got = our_logits(folder, pack, *read_adapter(tmp_path, tiny.load(folder).lora_targets()))
    assert_near(got, stock_logits(PeftModel.from_pretrained(stock_model(folder), tmp_path).eval(), pack))


@pytest.mark.parametrize(
    ("family", "convention"),
    [
        ("gpt_oss", "mxfp4"),
        ("qwen3_moe", "block-fp8"),
        ("qwen3_moe", "modelopt-nvfp4"),
        ("qwen3_moe", "compressed-tensors-nvfp4"),
    ],
)
def test_the_cards_code_loads_a_quantized_base(base, rows, tmp_path, family, convention):
    folder, _ = write_quantized(base(family), tmp_path, convention, block=(32, 32))
    run = train(folder, rows, tmp_path / "run")
    tunewright.export(run, tmp_path / "peft", to="peft", compare=False)
    card, question = run_card(tmp_path / "peft"), "net cash"
    logits = card["model"].float()(**card["prepare"](question), use_cache=False).logits[0]
    assert (logits - trained_logits(run, question)[1]).abs().median() < 0.02  # the weights may be rounded to BF16


def test_the_usual_targets_reach_the_fused_experts_in_training_and_in_plan(base, rows, tmp_path):
    settings = {"lora.targets": USUAL_TARGETS[1:], "train.dtype": "float32"}
    run = train(base("qwen3_moe"), rows, tmp_path / "run", settings)
    assert {target.name.split(".", 4)[4] for target in TrainedRun.open(run).factors} == {
        "experts.gate_up_proj",
        "experts.down_proj",
    }
    forecast = tunewright.plan_training(tiny.spec_for(base("qwen3_moe"), rows, settings), "1xH100")
    assert forecast.parameters_trained == run.events("start")[0]["parameters_trained"]
    tunewright.export(run, tmp_path / "peft", to="peft", compare=False)
    size = sum(factor.nbytes for factor in load_file(tmp_path / "peft" / ADAPTER).values())
    assert forecast.adapter_gb == pytest.approx(size / 1e9, rel=0.05)


def test_plan_counts_a_shared_adapter_once_for_each_expert(rows, tmp_path):
    write_debug_model(tmp_path, QWEN3_30B, tiny.tokenizer())
    command = ["plan", "--gpus", "1xH200", "--model", str(tmp_path), "--data", str(rows)]
    assert "Adapter   2.57 GB" in CliRunner().invoke(app, [*command, "lora.experts=shared"]).output
    sizes = {"lora.experts=per_expert": 2.57, "lora.experts=none": 0.053, "method=lora": 0.053, "method=full": None}
    for setting, size in sizes.items():
        assert json.loads(CliRunner().invoke(app, [*command, setting, "--json"]).stdout)["adapter_gb"] == size


def test_a_dense_fused_layer_is_reached_only_by_its_own_name(checkpoint):
    targets = tiny.load(checkpoint("phi3")).lora_targets()
    with pytest.raises(SpecError, match="'up_proj' matches nothing"):
        lora.select(targets, tiny.spec_for("", "", "lora.targets=up_proj").lora)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("jetmoe", {"kv_channels": 8, "num_attention_heads": 4}),
        ("llama4_text", {"head_dim": 8, "intermediate_size_mlp": 32}),
        ("mixtral", {}),
    ],
)
def test_a_note_says_that_a_familys_experts_take_no_adapters(rows, tmp_path, family, sizes):
    settings = tiny.LLAMA | {"model_type": family, "num_local_experts": 3} | sizes
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**settings))
    model.save_pretrained(tiny.write_folder(tmp_path / "base", "llama"))
    for experts in ("shared", "none"):
        run = train(tmp_path / "base", rows, tmp_path / experts, f"lora.experts={experts}", "train.max_steps=1")
        noted = any("experts cannot take adapters" in note for note in run.events("start")[0]["notes"])
        assert noted == (experts == "shared" and family != "mixtral")
