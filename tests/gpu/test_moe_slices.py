"""A few layers of each fast family at true width, in BF16, against transformers with PEFT in float32."""

import copy
import shutil

import pytest
import torch
import transformers
from peft import PeftModel
from transformers.integrations import hub_kernels

import tunewright
from tunewright.benchmark.debug_model import QWEN3_30B, write_debug_model
from tunewright.data.packing import MicroBatch
from tunewright.inference.trained import TrainedRun
from tunewright.models.generation import Completion, Request, Scheduler
from tunewright.models.hf.layers import FusedDecoder
from tunewright.models.registry import open_model
from tunewright.training.hardware import free_bytes

from support import tiny
from support.oracle import relative_error, stock_logits, stock_model
from support.peft_judge import peft_loss_and_gradients

pytestmark = pytest.mark.gpu
CUDA, LENGTHS = torch.device("cuda"), (700, 3, 1290, 255)
SLICES = {  # the sizes in which a release differs from transformers' defaults
    "qwen3_moe": {key: size for key, size in QWEN3_30B.items() if key != "model_type"},
    "qwen3_5_moe_text": {"layer_types": ["linear_attention", "full_attention"]},
    "gpt_oss": {"num_local_experts": 32},
    "glm4_moe": {"head_dim": 128, "use_qk_norm": True, "attention_bias": True},
    "mixtral": {"num_hidden_layers": 1},
    "granitemoe": {"hidden_size": 1024, "intermediate_size": 512, "num_attention_heads": 16, "num_key_value_heads": 8}
    | {"num_local_experts": 32, "num_experts_per_tok": 8, "residual_multiplier": 0.22, "embedding_multiplier": 12.0},
}
DECODED = dict.fromkeys(SLICES, "shared") | {"granitemoe": "per_expert", "llama": "none"}  # and each's lora.experts


def write_slice(folder, family):
    free_bytes(CUDA)
    sizes = SLICES.get(family, {}) | {"vocab_size": 4096, "num_hidden_layers": 1 if family == "mixtral" else 2}
    config = transformers.AutoConfig.for_model(family, **sizes)
    return write_debug_model(folder, config.to_dict(), tiny.tokenizer()), config


def stock_with(source, config, dtype):
    with CUDA:
        stock = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype).eval()
    stock.load_state_dict({name: source.read(name, CUDA) for name in source.tensors})
    return stock


@pytest.fixture(autouse=True)
def delta_rule_in_pytorch(monkeypatch):
    """Unless it is exporting, transformers calls FLA's kernels, which are ours too and round float32 to TF32."""
    monkeypatch.setattr(hub_kernels, "is_torchdynamo_exporting", lambda: True)
    monkeypatch.delattr("fla.ops.gated_delta_rule.chunk.ChunkGatedDeltaRuleFunction")


@pytest.mark.parametrize("family", SLICES)
def test_the_gradients_are_as_near_to_float32s_as_transformers_own_in_bf16(family, tmp_path, record_property):
    """BF16 sends some tokens to other experts, in transformers too, so that is the error to compare with."""
    folder, config = write_slice(tmp_path, family)
    model = open_model(folder, tiny.spec_for(folder, "", "model.init=random"), CUDA)
    model.load(None, torch.bfloat16, CUDA)
    adapters = tiny.adapt(model, "lora.rank=32", "lora.alpha=32")
    ids = torch.randint(4096, (sum(LENGTHS),))
    is_first = torch.cat([torch.arange(length) == 0 for length in LENGTHS])
    pack = MicroBatch(ids, ~is_first, LENGTHS, ({},) * len(LENGTHS))

    def joined(gradients):
        return torch.cat([gradients[name].flatten() for name in sorted(gradients)])

    def of_stock(dtype):
        stock = stock_with(model.source, config, dtype)
        found = peft_loss_and_gradients(stock, adapters, pack, tmp_path / str(dtype))
        return found.pop("loss").item(), joined(found)

    (loss, want), (_, rounded) = of_stock(torch.float32), of_stock(torch.bfloat16)
    for model.recompute in ("none", "selective", "full"):
        assert tiny.run_batch(model.train(), [pack]).loss == pytest.approx(loss, rel=2e-3)
        errors = relative_error(joined(tiny.gradients(adapters)), want), relative_error(rounded, want)
        record_property(model.recompute, errors)
        assert errors[0] < 1.25 * errors[1]


def complete(model, prompts, tuned):
    """Three slots serve all the prompts, so some join while the graph is being replayed."""
    batches = [MicroBatch(ids, torch.zeros_like(ids, dtype=torch.bool), (len(ids),), ({},)) for ids in prompts]
    completions = [Completion(48 + 8 * number) for number in range(len(prompts))]
    waiting = map(Request, batches, ([one] for one in completions), tuned)
    list(model.eval().complete(Scheduler(lambda: next(waiting, None), lambda _: 3, 2048)))
    return completions


@torch.no_grad()
@pytest.mark.parametrize("family", DECODED)
def test_replayed_decoding_is_as_near_to_float32_as_transformers_own_in_bf16(
    family, tmp_path, record_property, monkeypatch
):
    folder, config = write_slice(tmp_path, family)
    model = open_model(folder, tiny.spec_for(folder, "", "model.init=random"), CUDA)
    model.load(None, torch.bfloat16, CUDA)
    monkeypatch.setattr("tunewright.models.common.decoding._STEPS_BEFORE_SHRINKING", 0)  # as it is without a graph
    prompts, replays, replay = [torch.randint(4096, (length,)) for length in LENGTHS], [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    completions = complete(model, prompts, [True] * 4)
    assert len(replays) > 100

    # The base then answers beside a tuned model. The graphs give exactly what launching the kernels does.
    tiny.adapt(model, "lora.rank=16", f"lora.experts={DECODED[family]}")
    replays.clear()
    mixed = complete(model, prompts, tuned := [False, True, False, True])
    assert len(replays) > 100
    monkeypatch.setattr(FusedDecoder, "can_capture", lambda _: False)
    assert [one.logprobs for one in complete(model, prompts, tuned)] == [one.logprobs for one in mixed]
    assert mixed[1].tokens != completions[1].tokens
    prompts, completions = prompts + prompts[::2], completions + mixed[::2]

    def of_stock(dtype):
        stock, found = stock_with(model.source, config, dtype), []
        for prompt, one in zip(prompts, completions, strict=True):
            logits = stock(torch.cat([prompt, torch.tensor(one.tokens)])[None].to(CUDA)).logits[0, len(prompt) - 1 : -1]
            found += logits.float().log_softmax(1)[range(len(logits)), one.tokens].tolist()
        return torch.tensor(found)

    ours, want = torch.tensor([logprob for one in completions for logprob in one.logprobs]), of_stock(torch.float32)
    ours, theirs = ((found - want).abs() for found in (ours, of_stock(torch.bfloat16)))
    beside = sum(len(one.tokens) for one in mixed[::2])
    errors = [one.median().item() for one in (ours[:-beside], ours[-beside:], theirs)]
    record_property("errors", errors)
    assert max(errors[:2]) < 1.5 * errors[2]


@pytest.mark.parametrize("family", SLICES)
def test_both_exports_give_the_trained_logits(family, text_file, tmp_path, record_property):
    folder, config = write_slice(tmp_path / "base", family)
    settings = "model.init=random", f"train.device={CUDA.type}", "train.max_steps=3", "train.lr=1e-3", "lora.rank=8"
    trained = TrainedRun.open(tunewright.train(tiny.spec_for(folder, text_file, *settings), tmp_path / "run"))
    tunewright.export(trained.run, tmp_path / "peft", to="peft")
    tunewright.export(trained.run, tmp_path / "merged", to="merged", float32=True)

    model, (examples, pack) = trained.base(CUDA)[1], tiny.packer(folder, text_file)
    model.load(None, torch.float32, CUDA)
    with torch.no_grad():
        base = model.logits(model(batch := pack(examples[:4])).hidden)
        trained.apply(model)
        change = model.logits(model(batch).hidden) - base
        adapted = PeftModel.from_pretrained(stock_with(model.source, config, torch.float32), tmp_path / "peft")
        for name, stock in ("peft", adapted), ("merged", stock_model(tmp_path / "merged").to(CUDA)):
            errors = (stock_logits(stock, batch) - base - change).norm(dim=1) / change.norm(dim=1)
            record_property(name, errors.median().item())
            assert errors.quantile(0.9) < 0.02  # PEFT's file is in BF16, which sends a few tokens to other experts
    shutil.rmtree(tmp_path / "merged")
