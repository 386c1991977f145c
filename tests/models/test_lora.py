"""DoRA against PEFT's: one pass, whole runs, generation and exports."""

import json
import shutil
from collections import deque

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

import tunewright
from tunewright.errors import SpecError, StopTraining
from tunewright.exporting.adapters import write_peft
from tunewright.exporting.merge import verify_merged
from tunewright.inference.trained import TrainedRun
from tunewright.models import lora
from tunewright.models.generation import Completion, Request, Scheduler
from tunewright.models.registry import open_model
from tunewright.training.planning import plan_training
from tunewright.training.warm_start import read_adapter

from support import ranks, tiny
from support.oracle import assert_near, stock_logits, stock_loss, stock_model

DORA = "lora.dora=true", "lora.experts=auto", "train.mtp_weight=0"
VISION_TOO = "lora.tower=true", "lora.projector=true"


def in_peft(base, folder):
    """PEFT refuses Mamba's out_proj by the family's name."""
    stock = stock_model(base)
    family, stock.config.model_type = stock.config.model_type, "adapted"
    model = PeftModel.from_pretrained(stock, folder, is_trainable=True).eval()
    stock.config.model_type = family
    return model


def with_same_adapters(base, adapters, folder, *settings):
    factors = {target: tuple(x.detach() for x in one.parameters()) for target, one in adapters.items()}
    write_peft(
        folder, factors, tiny.spec_for(base, "", *DORA, *settings), json.loads((base / "config.json").read_text())
    )
    return in_peft(base, folder)


def peft_gradients(model, adapters):
    """By the names that `tiny` gives them. The vision encoder's q, k and v share an A."""
    found = {}
    for target in adapters:
        layers = [model.base_model.model.get_submodule(path) for path in target.modules]
        a, b, magnitude = (
            [getattr(layer, name).default.weight.grad for layer in layers]
            for name in ("lora_A", "lora_B", "lora_magnitude_vector")
        )
        own = {"a": sum(a), "b": torch.cat(b), "magnitude": torch.cat(magnitude)}
        found |= {f"{target.name}.{name}": gradient for name, gradient in own.items()}
    return found


@pytest.mark.parametrize(
    ("name", "recompute", "settings"),
    [
        ("vision", "selective", VISION_TOO),
        ("latent", "none", ("lora.targets=all-linear", "lora.dropout=0.5")),
        ("qwen2", "full", ()),  # which has biases, and runs packed
        ("qwen2", "none", ("lora.dropout=0.5",)),
        ("phi3", "full", ()),  # which keeps transformers' linear layers
        ("phi3", "none", ("lora.dropout=0.5",)),
    ],
)
def test_the_loss_and_gradients_are_peft_s(
    checkpoint, text_file, image_file, tmp_path, monkeypatch, name, recompute, settings
):
    def drop_odd_inputs(x, p=0.5, training=True, inplace=False):
        return x * 2 * (torch.arange(x.shape[-1]) % 2) if training and p else x

    monkeypatch.setattr(torch.nn.functional, "dropout", drop_odd_inputs)
    folder = checkpoint(name)
    (examples, pack), ours = (
        tiny.packer(folder, image_file if name == "vision" else text_file),
        tiny.load(folder, *DORA),
    )
    adapters, batch = tiny.adapt(ours, *DORA, *settings), pack(examples[:3])
    assert not any(target.experts for target in adapters)
    ours.add_dropout(tiny.spec_for(folder, "", *settings))
    ours.train().recompute = recompute
    theirs = with_same_adapters(folder, adapters, tmp_path, *settings)
    for layer in theirs.modules():
        if hasattr(layer, "lora_dropout"):
            layer.train()
    (loss := stock_loss(stock_logits(theirs, batch), batch)).backward()
    assert tiny.run_batch(ours, [batch]).loss == pytest.approx(loss.item(), rel=1e-5)
    assert_near(tiny.gradients(adapters), peft_gradients(theirs, adapters))


def test_a_bias_of_transformers_own_layer_is_not_rescaled(checkpoint, text_file, tmp_path):
    folder = checkpoint("phi3")
    (examples, pack), ours = tiny.packer(folder, text_file), tiny.load(folder)
    theirs = with_same_adapters(folder, tiny.adapt(ours, *DORA), tmp_path)
    for target, layer in ours.lora_targets().items():
        twin = theirs.base_model.model.get_submodule(*target.modules).base_layer
        layer.bias = twin.bias = torch.nn.Parameter(0.02 * torch.randn(layer.out_features))
    assert_near(ours.logits(ours(batch := pack(examples[:2])).hidden), stock_logits(theirs, batch))


@pytest.mark.parametrize("storage", ["bf16", "nvfp4"])
def test_a_quantized_or_offloaded_base_acts_as_its_dense_values(checkpoint, text_file, storage):
    folder, found = checkpoint("dense"), []
    examples, pack = tiny.packer(folder, text_file)
    held = tiny.load(folder, storage=storage)
    offloaded, dense = open_model(folder, tiny.spec_for(folder), tiny.CPU), tiny.load(folder)
    offloaded.load(storage, torch.float32, tiny.CPU, range(offloaded.layer_count))
    for layer, source in zip(dense.lora_targets().values(), held.lora_targets().values(), strict=True):
        layer.weight.parts[0].data = source.weight.dense(torch.float32)
    for model in dense, held, offloaded:
        adapters, model.recompute = tiny.adapt(model, *DORA), "full"
        found.append({"loss": tiny.run_batch(model, [pack(examples[:2])]).means} | tiny.gradients(adapters))
    assert_near(found[1], found[0], 1e-5)
    assert_near(found[2], found[1], 0)


@pytest.mark.parametrize("name", ["latent", "llama", "phi3"])
def test_the_base_and_the_tuned_model_answer_in_one_batch(checkpoint, text_file, tmp_path, name):
    folder = checkpoint(name)
    (examples, pack), ours = tiny.packer(folder, text_file), tiny.load(folder, *DORA).eval()
    theirs = {True: with_same_adapters(folder, tiny.adapt(ours, *DORA), tmp_path), False: stock_model(folder)}
    requests = [Request(pack([one]), [Completion(5)], number % 2 == 0) for number, one in enumerate(examples[:3])]
    waiting = deque(requests)
    list(ours.complete(Scheduler(lambda: waiting.popleft() if waiting else None, lambda _: 3, 1000)))
    for request in requests:
        (answer,) = request.completions
        ids = torch.cat([request.prompt.ids, torch.tensor(answer.tokens)])
        best = theirs[request.tuned](input_ids=ids[None], use_cache=False).logits[0, -6:-1].log_softmax(1).max(1)
        assert answer.tokens == best.indices.tolist()
        assert answer.logprobs == pytest.approx(best.values.tolist(), abs=1e-4)


@pytest.fixture(scope="module")
def peft_adapter(checkpoint, tmp_path_factory):
    """One that PEFT made and saved, whose magnitudes have moved."""
    config = LoraConfig(r=4, lora_alpha=3, target_modules="all-linear", use_dora=True, init_lora_weights=False)
    model = get_peft_model(stock_model(checkpoint("llama")), config)
    for name, parameter in model.named_parameters():
        if "magnitude" in name:
            parameter.data *= 0.8 + 0.4 * torch.rand_like(parameter)
    model.save_pretrained(folder := tmp_path_factory.mktemp("peft"))
    return folder


def test_a_run_from_peft_s_adapter_follows_peft_and_resumes_to_the_bit(checkpoint, text_file, peft_adapter, tmp_path):
    folder = checkpoint("llama")
    examples, pack = tiny.packer(folder, text_file)
    settings = {"lora.init": peft_adapter, "lora.alpha": 3, "data.validation": text_file}
    train = {"max_steps": 3, "batch_size": len(examples), "validate_every": 1, "schedule": "constant"}
    spec = tiny.spec_for(folder, text_file, *DORA, settings, {"train": train | {"weight_decay": 0, "max_grad_norm": 0}})
    theirs, batch, want = in_peft(folder, peft_adapter), pack(examples), []
    optimizer = torch.optim.Adam([x for x in theirs.parameters() if x.requires_grad], spec.train.lr, (0.9, 0.95))
    for _ in range(4):
        (loss := stock_loss(stock_logits(theirs, batch), batch)).backward()
        want.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    run = tunewright.train(spec, tmp_path / "run")
    assert [event["loss"] for event in run.events("step")] == pytest.approx(want[:-1], rel=1e-4)
    assert [event["loss"] for event in run.events("validation")] == pytest.approx(want, rel=1e-4)

    def stop(event):
        if event["event"] == "step":
            raise StopTraining

    assert tunewright.train(spec, tmp_path / "broken", on_event=stop).last_step == 1
    assert_near(ranks.saved(tunewright.train(spec, tmp_path / "broken", resume=True)), ranks.saved(run), 0)
    with pytest.raises(SpecError, match=r"Set lora\.dora=true"):
        tunewright.train(spec.updated("lora.dora=false"), tmp_path / "refused")


def test_a_new_adapter_and_one_from_lora_change_nothing(checkpoint, text_file, tmp_path):
    spec = tiny.spec_for(
        checkpoint("phi3"), text_file, "lora.experts=none", "data.validation=0.25", "train.max_steps=1"
    )
    plain, fresh = tunewright.train(spec, tmp_path / "lora"), tunewright.train(spec.updated(*DORA), tmp_path / "dora")
    losses = [[event["loss"] for event in run.events("validation")] for run in (plain, fresh)]
    assert losses[1][0] == losses[0][0]
    for run, (_, last) in zip((plain, fresh), losses, strict=True):
        again = tunewright.train(spec.updated(*DORA, "lora.alpha=2", {"lora.init": run.path}), f"{run.path} again")
        assert again.events("validation")[0]["loss"] == pytest.approx(last, rel=1e-6)


@pytest.mark.parametrize(("name", "settings"), [("vision", (*VISION_TOO, "train.mtp_weight=0.3")), ("mixtral", ())])
def test_exports_give_the_trained_logits(checkpoint, text_file, image_file, tmp_path, name, settings):
    folder, file = checkpoint(name), image_file if name == "vision" else text_file
    run = tunewright.train(spec := tiny.spec_for(folder, file, *DORA, *settings), tmp_path / "run")
    (start,), trained = run.events("start"), TrainedRun.open(run)
    assert run.spec.lora.experts == "none" and any("not for routed experts" in note for note in start["notes"])
    assert start["parameters_trained"] == sum(x.numel() for x in ranks.saved(run).values())
    (examples, pack), ours = tiny.packer(folder, file), tiny.load(folder)
    trained.apply(ours)
    want = ours.logits(ours(batch := pack(examples[:2])).hidden).detach()

    merged, adapter = (tunewright.export(run, tmp_path / to, to=to) for to in ("merged", "peft"))
    for model in stock_model(tmp_path / "merged"), in_peft(folder, tmp_path / "peft"):
        assert_near(stock_logits(model, batch), want)
    assert verify_merged(tmp_path / "merged", trained) and merged.serve and merged.fidelity and adapter.fidelity
    assert not adapter.serve and "Method: DoRA" in (tmp_path / "peft/README.md").read_text()
    factors, _ = read_adapter(tmp_path / "peft", trained.factors)
    torch.testing.assert_close(factors, trained.factors, rtol=0, atol=0)
    with pytest.raises(SpecError, match="--to merged"):
        tunewright.export(run, tmp_path / "vllm", to="vllm")
    assert not (tmp_path / "vllm").exists()
    for refuse in lambda spec: plan_training(spec, "H200"), lambda spec: tunewright.train(spec, tmp_path / "refused"):
        with pytest.raises(SpecError, match="not for routed experts"):
            refuse(spec.updated("lora.experts=shared"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: None, "not a magnitude for each output"),
        (lambda x: x[1:], "not a magnitude for each output"),
        (lambda x: x[None], "not a magnitude for each output"),
        (lambda x: x / 0, "not finite"),
    ],
)
def test_damaged_magnitudes_are_refused(checkpoint, peft_adapter, tmp_path, damage, message):
    folder = shutil.copytree(peft_adapter, tmp_path / "adapter")
    tensors = load_file(folder / "adapter_model.safetensors")
    name = next(name for name in tensors if name.endswith(lora.MAGNITUDE))
    tensors[name] = damage(tensors[name])
    save_file({name: x for name, x in tensors.items() if x is not None}, folder / "adapter_model.safetensors")
    with pytest.raises(SpecError, match=message):
        read_adapter(folder, tiny.load(checkpoint("llama")).lora_targets())


def test_what_asks_dora_for_routed_experts_is_told_so(checkpoint, text_file, tmp_path):
    spec = tiny.spec_for(checkpoint("moe"), text_file, "train.max_steps=1")
    with_experts = tunewright.train(spec, tmp_path / "lora")
    tunewright.export(with_experts, tmp_path / "peft", to="peft")
    for adapter in (with_experts.path, tmp_path / "peft"):
        with pytest.raises(SpecError, match="routed experts, which DoRA cannot have"):
            tunewright.train(spec.updated(*DORA, {"lora.init": adapter}), tmp_path / "dora")
    with pytest.raises(SpecError, match="only routed experts, which DoRA leaves out"):
        tunewright.train(spec.updated(*DORA, "lora.targets=experts.up_proj"), tmp_path / "dora")
    without = tunewright.train(spec.updated("lora.experts=none"), tmp_path / "without")
    assert tunewright.train(spec.updated(*DORA, {"lora.init": without.path}), tmp_path / "dora").last_step == 1
