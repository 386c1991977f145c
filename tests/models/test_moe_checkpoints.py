"""Loading transformers' families one tensor at a time, from the checkpoints that people download, and merging back."""

import shutil
from collections import Counter
from itertools import product

import pytest
import torch
import transformers
from torch.multiprocessing.reductions import StorageWeakRef

import tunewright
from tunewright.errors import ModelError, RunError, SpecError
from tunewright.models.registry import open_model
from tunewright.weights.io import Checkpoint, ShardedCheckpoint

from support import tiny, vision_moe
from support.cards import run_card, trained_logits
from support.moe_families import write_tiny
from support.oracle import assert_near, read_all, stock_logits, stock_loss, stock_model
from support.quantized import write_quantized

QUESTION = {"messages": [{"role": "user", "content": "cost"}]}
FULL = ("method=full", "train.lr=1e-3")


def train(folder, file, out, *settings):
    return tunewright.train(tiny.spec_for(folder, file, "train.max_steps=1", "train.batch_size=12", *settings), out)


def assert_merges(run, folder, like):
    """The merge has the tensors of the checkpoint `like`, and gives the trained logits in transformers."""
    tunewright.export(run, folder, to="merged", float32=True)  # in so small a model, BF16 changes which experts run
    merged, base = read_all(folder), read_all(like)
    assert {name: x.shape for name, x in merged.items()} == {name: x.shape for name, x in base.items()}
    ids, logits = trained_logits(run, "cost")
    with torch.no_grad():
        got, untuned = (stock_model(one)(ids[None], use_cache=False).logits[0] for one in (folder, like))
    assert (got - logits).norm() < 1e-3 * (untuned - logits).norm()


@pytest.mark.parametrize(
    ("family", "convention", "held"),
    [
        ("gpt_oss", "mxfp4", "mxfp4"),
        ("qwen3_moe", "block-fp8", "fp8"),
        ("deepseek_v3", "block-fp8", "fp8"),
        ("glm4_moe", "compressed-tensors-fp8-channel", "fp8"),
        ("mixtral", "modelopt-nvfp4", "nvfp4"),
        ("qwen3_5_moe_text", "compressed-tensors-nvfp4", "nvfp4"),
    ],
)
def test_a_quantized_release_trains_as_it_is_stored_and_merges(family, convention, held, text_file, tmp_path):
    write_tiny(tmp_path / "base", family)
    quantized, twin = write_quantized(tmp_path / "base", tmp_path, convention, block=(24, 40))
    run, (examples, pack) = train(quantized, text_file, tmp_path / "run"), tiny.packer(twin, text_file)
    want = stock_loss(stock_logits(stock_model(twin), pack(examples)), pack(examples)).item()
    assert (run.spec.model.weights, run.events("step")[0]["loss"]) == (held, pytest.approx(want, rel=1e-4))
    stacks = [layer.weight for target, layer in tiny.load(quantized).lora_targets().items() if target.experts]
    assert {stack.parts[0].itemsize for stack in stacks} == {1}
    assert_merges(run, tmp_path / "merged", twin)
    tunewright.export(run, tmp_path / "usual", to="merged")
    assert {
        x.dtype
        for name, x in read_all(tmp_path / "usual").items()
        if "experts" in name and name.endswith(("weight", "proj"))
    } == {torch.bfloat16}


@pytest.mark.parametrize("settings", [(), FULL], ids=["lora", "full"])
@pytest.mark.parametrize("family", ["ergo", "lara_mini", "inkling2_text", "kimi_linear"])
def test_tensors_that_transformers_transposes_splits_or_joins_merge_back(family, settings, text_file, tmp_path):
    stock, (examples, pack) = write_tiny(base := tmp_path / "base", family), tiny.packer(base, text_file)
    model = tiny.load(base, *settings)
    assert_near(model.logits(model(pack(examples[:1])).hidden), stock_logits(stock, pack(examples[:1])), 1e-5)
    assert_merges(run := train(base, text_file, tmp_path / "run", *settings), tmp_path / "merged", base)
    if (family, settings) == ("inkling2_text", ()):
        with pytest.raises(SpecError, match=r"PEFT would rename.*--to merged"):
            tunewright.export(run, tmp_path / "peft", to="peft")


@pytest.mark.parametrize(
    ("family", "storage"),  # packed and padded, with experts and dense
    [
        *product(["gpt_oss", "olmoe", "llama", "gemma2"], ["bf16", "compressed", "nvfp4"]),
        ("gpt_oss", "mxfp4"),
        ("olmoe", "fp8"),
    ],
)
def test_offloading_changes_no_result(family, storage, checkpoint, text_file, tmp_path):
    folder = checkpoint(family) if family in ("llama", "gemma2") else tmp_path
    if folder == tmp_path:
        write_tiny(folder, family).bfloat16().save_pretrained(folder)
    examples, pack, results = *tiny.packer(folder, text_file), []
    for offloads in (False, True):
        model = open_model(folder, tiny.spec_for(folder), tiny.CPU)
        model.load(storage, torch.float32, tiny.CPU, range(model.layer_count * offloads))
        adapters, model.recompute = tiny.adapt(model), "selective"
        loss = tiny.run_batch(model.train(), [pack(examples[:3])]).means[0]
        results.append({"loss": loss} | tiny.gradients(adapters))
        assert bool(model.host_bytes) == offloads
    assert_near(*results, 1e-6)


def test_no_more_than_a_few_experts_are_ever_unquantized(tmp_path, monkeypatch):
    write_tiny(tmp_path, "qwen3_moe")
    monkeypatch.setattr("tunewright.weights.loading._EXPERTS_AT_ONCE", 2)
    read, alive, most = Checkpoint.read, [], []

    def watched(self, name, device):
        tensor = read(self, name, device)
        alive.extend([StorageWeakRef(tensor.untyped_storage())] * (".experts." in name))
        most.append(sum(not one.expired() for one in alive))
        return tensor

    monkeypatch.setattr(Checkpoint, "read", watched)
    tiny.load(tmp_path, storage="nvfp4")
    assert len(alive) == 4 * 8 * 3 and max(most) <= 4


@pytest.mark.parametrize("fault", ["missing", "misshapen", "extra"])
def test_a_faulty_expert_is_named(fault, tmp_path):
    write_tiny(tmp_path, "mixtral")
    tensors, name = (
        read_all(tmp_path),
        f"model.layers.1.block_sparse_moe.experts.{8 if fault == 'extra' else 0}.w3.weight",
    )
    tensors[name] = torch.zeros(63 if fault == "misshapen" else 64, 64)
    tiny.write_shards(tmp_path, {key: x for key, x in tensors.items() if key != name or fault != "missing"})
    with pytest.raises(ModelError, match=name):
        tiny.load(tmp_path)


def test_four_bits_are_not_quantized_again(text_file, tmp_path):
    write_tiny(tmp_path / "base", "gpt_oss")
    quantized, _ = write_quantized(tmp_path / "base", tmp_path, "mxfp4")
    with pytest.raises(SpecError, match="already in MXFP4"):
        train(quantized, text_file, tmp_path / "run", "model.weights=nvfp4")


def test_experts_outside_transformers_interface_cannot_be_quantized(text_file, tmp_path):
    tiny.write_debug_model(tmp_path, {}, tiny.tokenizer())
    sizes = {"hidden_size": 32, "intermediate_size": 32, "intermediate_size_mlp": 32, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "num_local_experts": 2}
    config = transformers.AutoConfig.for_model("llama4_text", vocab_size=384, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(SpecError, match="cannot be quantized"):
        train(tmp_path, text_file, tmp_path / "run", "model.weights=nvfp4")


def test_a_stack_that_transformers_transposes_stays_in_fp8(text_file, tmp_path):
    vision_moe.write_tiny(tmp_path / "base", "qwen3_vl_moe")
    quantized, twin = write_quantized(tmp_path / "base", tmp_path, "block-fp8", block=(16, 16))
    model, (examples, pack) = tiny.load(quantized), tiny.packer(twin, text_file)
    assert model.stored_format() == "fp8"
    assert_near(model.logits(model(pack(examples[:2])).hidden), stock_logits(stock_model(twin), pack(examples[:2])))


def test_a_run_on_stacked_experts_answers_on_a_release_that_stores_them_apart(text_file, tmp_path):
    stock = write_tiny(apart := tmp_path / "apart", "qwen3_5_moe_text")
    tiny.write_shards(stacked := shutil.copytree(apart, tmp_path / "stacked"), stock.state_dict())
    assert read_all(stacked).keys() != read_all(apart).keys()
    release, run = write_quantized(apart, tmp_path, "block-fp8")[0], train(stacked, text_file, tmp_path / "run")
    assert len(tunewright.generate(run, [QUESTION], max_new_tokens=1, base=release)) == 1


def test_a_fully_trained_stack_is_read_once_to_answer(text_file, tmp_path, monkeypatch):
    write_tiny(tmp_path, "gpt_oss")
    run, read, counts = train(tmp_path, text_file, tmp_path / "run", *FULL), ShardedCheckpoint.read, Counter()
    monkeypatch.setattr(
        ShardedCheckpoint, "read", lambda one, name, *rest: counts.update([name]) or read(one, name, *rest)
    )
    tunewright.generate(run, [QUESTION], max_new_tokens=1)
    assert counts["model.layers.0.mlp.experts.down_proj"] == 1


def test_an_adapter_on_a_weight_that_layers_share_is_exported_but_not_merged(text_file, tmp_path):
    tiny.write_debug_model(tmp_path, {}, tiny.tokenizer())
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    layers = {"num_hidden_layers": 6, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False}
    config = transformers.AutoConfig.for_model("zamba", vocab_size=384, **sizes, **layers)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    run = train(tmp_path, text_file, tmp_path / "run", "lora.targets=q_proj,down_proj", "train.batch_size=1")
    with pytest.raises(RunError, match="Several layers share"):
        tunewright.export(run, tmp_path / "merged", to="merged")
    tunewright.export(run, tmp_path / "peft", to="peft")
    card = run_card(tmp_path / "peft")
    assert_near(card["model"](**card["prepare"]("cost"), use_cache=False).logits[0], trained_logits(run, "cost")[1])


def test_rwkvs_mlps_are_never_compressed_or_quantized(tmp_path):
    """transformers rescales them in place."""
    config = transformers.AutoConfig.for_model("rwkv", vocab_size=384, hidden_size=32, num_hidden_layers=2)
    tiny.write_debug_model(tmp_path, config.to_dict(), tiny.tokenizer())
    spec = tiny.spec_for(tmp_path, "", "model.init=random")
    assert not open_model(tmp_path, spec, tiny.CPU).shape(spec).can_offload
