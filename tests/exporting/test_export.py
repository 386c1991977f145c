"""Exports, loaded by transformers and PEFT."""

import json
import re
import shutil
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file

import tunewright
from tunewright.errors import CheckError, RunError
from tunewright.exporting import merge
from tunewright.inference.trained import TrainedRun
from tunewright.models import lora
from tunewright.training import hardware
from tunewright.training.samples import probe_logits

from support import tiny
from support.cards import run_card
from support.modelopt import decode_all, quantise
from support.oracle import assert_near, read_all, stock_logits, stock_model

VISION_TOO = ("lora.tower=true", "lora.projector=true")


@pytest.fixture
def trained(checkpoint, text_file, image_file, tmp_path):
    """Train; return the run, a pack, and the trained model's logits for it."""

    def train(model, *settings):
        folder = checkpoint(model) if isinstance(model, str) else model
        file = image_file if "vision_config" in (folder / "config.json").read_text() else text_file
        run = tunewright.train(tiny.spec_for(folder, file, *settings), tmp_path / "run")
        (examples, pack), ours = tiny.packer(folder, file), tiny.load(folder, *settings)
        pack = pack(examples[:2])
        untrained = ours.logits(ours(pack).hidden)
        lora.attach(ours, TrainedRun.open(run).factors, run.spec.lora.scale)
        logits = ours.logits(ours(pack).hidden).detach()
        assert run.spec.train.lr < 1e-3 or (logits - untrained).abs().max() > 0.1
        return run, pack, logits

    return train


def with_adapter(base, folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing|keys).*")
        model = PeftModel.from_pretrained(base, folder).eval()
    assert len(load_file(folder / "adapter_model.safetensors")) == sum("lora_" in key for key in model.state_dict())
    return model


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("vision", ()),
        ("vision", ("lora.experts=per_expert",)),
        ("vision", VISION_TOO),
        ("vision", ("lora.targets=experts.up_proj",)),
        ("moe", ("lora.targets=in_proj,q_proj,down_proj", "lora.experts=per_expert")),
        ("llama", ()),
        ("phi3", ()),
    ],
)
def test_stock_transformers_and_peft_give_the_trained_logits(checkpoint, trained, tmp_path, name, settings):
    run, pack, logits = trained(name, *settings)
    report = tunewright.export(run, tmp_path / "merged", to="merged")
    tunewright.export(run, tmp_path / "peft", to="peft")
    for model in (stock_model(tmp_path / "merged"), with_adapter(stock_model(checkpoint(name)), tmp_path / "peft")):
        torch.testing.assert_close(stock_logits(model, pack), logits, atol=1e-4, rtol=1e-4)
    assert report.update_kept == pytest.approx(1) and report.distance_to_trained < 1e-3 * report.distance_to_base


def test_peft_keeps_out_proj_on_a_text_model_and_the_remedy_works(checkpoint, trained, tmp_path):
    run, pack, logits = trained("moe")
    assert "README.md" in tunewright.export(run, tmp_path / "peft", to="peft").notes[0]
    with pytest.raises(ValueError, match="out_proj"):
        PeftModel.from_pretrained(stock_model(checkpoint("moe")), tmp_path / "peft")
    assert_near(stock_logits(run_card(tmp_path / "peft")["model"], pack), logits, 1e-5)


@pytest.mark.parametrize("experts", ["shared", "per_expert"])
def test_every_vllm_name_is_a_module_of_the_served_model(checkpoint, trained, tmp_path, experts):
    run, pack, logits = trained("vision", f"lora.experts={experts}")
    tunewright.export(run, tmp_path / "vllm", to="vllm")
    config, factors = json.loads((tmp_path / "vllm/adapter_config.json").read_text()), {}
    for key, factor in load_file(tmp_path / "vllm/adapter_model.safetensors").items():
        module, letter = re.fullmatch(
            r"base_model\.model\.(language_model\.backbone\..*)\.lora_([AB])\.weight", key
        ).groups()
        factors.setdefault(module, {})[letter] = factor
        assert module.rpartition(".")[2] in config["target_modules"] and factor.dim() == 2
    served = shutil.copytree(checkpoint("vision"), tmp_path / "served")
    tensors = read_all(served)
    for module, pair in factors.items():
        tensors[f"{module}.weight"] += config["lora_alpha"] / config["r"] * pair["B"] @ pair["A"]
    tiny.write_shards(served, tensors)
    assert_near(stock_logits(stock_model(served), pack), logits, 1e-5)


@pytest.mark.parametrize(
    ("to", "named", "prefixes"),
    [
        ("peft", "MTP", ("language_model.mtp",)),
        ("vllm", "projector and the vision encoder", ("language_model.mtp", "mlp1", "vision")),
    ],
)
def test_what_a_reader_cannot_apply_is_named_and_kept(trained, tmp_path, to, named, prefixes):
    run, _, _ = trained("vision", *VISION_TOO)
    assert named in tunewright.export(run, tmp_path / to, to=to).notes[0]
    stored = load_file(run.path / "iter_0000003/adapter.safetensors")
    want = {key: factor for key, factor in stored.items() if key.startswith(prefixes)}
    torch.testing.assert_close(load_file(tmp_path / to / "unapplied_adapters.safetensors"), want, rtol=0, atol=0)


def test_a_merge_keeps_all_that_training_left_alone(checkpoint, trained, tmp_path):
    source, out = checkpoint("vision", torch.bfloat16), tmp_path / "merged"
    run, _, _ = trained(source, "train.mtp_weight=0", "lora.targets=out_proj", "model.weights=nvfp4")
    assert "NVFP4" in tunewright.export(run, out, to="merged").notes[0]
    before, after, factors = read_all(source), read_all(out), load_file(run.path / "iter_0000003/adapter.safetensors")
    for name in (key.removesuffix(".lora_A") for key in factors if key.endswith("A")):
        exact = (
            before[f"{name}.weight"].double()
            + 1.5 * factors[f"{name}.lora_B"].double() @ factors[f"{name}.lora_A"].double()
        )
        before[f"{name}.weight"] = exact.float().bfloat16()
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert any("mtp." in name for name in after)
    added = {"README.md", "generation_config.json", "tunewright.json"}
    assert {file.name for file in out.iterdir()} == {file.name for file in source.iterdir()} | added
    for file in source.iterdir():
        defaults = b"{%- set enable_thinking = enable_thinking | default(True) %}\n" * (file.suffix == ".jinja")
        assert "safetensors" in file.name or (out / file.name).read_bytes() == defaults + file.read_bytes()


def test_a_quantized_source_merges_to_bf16(checkpoint, trained, tmp_path):
    source, out = quantise(checkpoint("vision", torch.bfloat16), tmp_path), tmp_path / "merged"
    run, pack, logits = trained(source)
    assert run.spec.model.weights == "nvfp4"
    assert tunewright.export(run, out, to="merged").update_kept > 0.99
    merged, original = read_all(out), read_all(checkpoint("vision", torch.bfloat16))
    assert {k: (x.shape, x.dtype) for k, x in merged.items()} == {k: (x.shape, x.dtype) for k, x in original.items()}
    assert torch.equal(merged[head := "language_model.lm_head.weight"], decode_all(source)[head].bfloat16())
    assert "quant" not in (out / "config.json").read_text() and not (out / "hf_quant_config.json").exists()
    assert (stock_logits(stock_model(out), pack) - logits).abs().median() < 0.02


def test_an_update_below_a_four_bit_step_survives(checkpoint, trained, tmp_path):
    run, _, _ = trained(
        quantise(checkpoint("moe", torch.bfloat16), tmp_path), "train.lr=9e-4", "lora.targets=experts.up_proj"
    )
    largest = max((1.5 * b @ a).abs().max() for a, b in TrainedRun.open(run).factors.values())
    assert largest < 0.01  # steps are about 0.03
    report = tunewright.export(run, tmp_path / "merged", to="merged")
    assert report.update_kept > 0.9 and report.distance_to_trained < report.distance_to_base


def stored_as(source, folder, file_dtype, config_dtype):
    """A copy of a 16-bit checkpoint, in which the files and the config may state different dtypes."""
    shutil.copytree(source, folder)
    tiny.write_shards(folder, {name: tensor.to(file_dtype) for name, tensor in read_all(source).items()})
    config = json.loads((folder / "config.json").read_text()) | {"dtype": str(config_dtype).removeprefix("torch.")}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("file_dtype", "dtype", "lr"),
    [(torch.bfloat16, torch.bfloat16, 4e-5), (torch.float32, torch.bfloat16, 4e-5), (torch.half, torch.half, 5e-6)],
)
def test_a_short_run_survives_the_merge_as_transformers_loads_it(checkpoint, trained, tmp_path, file_dtype, dtype, lr):
    source = stored_as(checkpoint("llama", dtype), tmp_path / "model", file_dtype, dtype)
    run, pack, logits = trained(source, f"train.lr={lr}")
    report = tunewright.export(run, tmp_path / "merged", to="merged")
    before, after = (stock_logits(stock_model(x, dtype="auto").float(), pack) for x in (source, tmp_path / "merged"))
    nearest = stock_model(source)
    for site, (a, b) in TrainedRun.open(run).factors.items():
        weight = nearest.get_parameter(f"{site.name}.weight")
        weight.data = (weight + 1.5 * b @ a).to(dtype).float()
    by_nearest, by_us = (
        ((found - before) * (logits - before)).sum() / (logits - before).square().sum()
        for found in (stock_logits(nearest, pack), after)
    )
    assert by_nearest < 0.5 and by_us > 0.85 and report.update_kept == pytest.approx(1, abs=0.1)
    assert "stochastically" in report.notes[0]
    assert {tensor.dtype for tensor in read_all(tmp_path / "merged").values()} == {file_dtype}
    tunewright.export(run, tmp_path / "again", to="merged")
    torch.testing.assert_close(read_all(tmp_path / "again"), read_all(tmp_path / "merged"), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_stochastic_rounding_picks_a_neighbour_and_keeps_the_mean(dtype):
    values = torch.cat([torch.randn(200) * 10.0 ** torch.randint(-6, 2, (200,)), torch.tensor([0, 1, -1, 1 - 1e-4])])
    rounded = merge.round_stochastically(values.repeat(20_000, 1), dtype, 3).double()
    step = rounded.max(0).values - rounded.min(0).values
    assert (step <= torch.finfo(dtype).eps * values.abs().clamp(min=torch.finfo(dtype).tiny)).all()
    assert ((rounded.mean(0) - values).abs() <= 0.02 * step + 1e-3 * torch.finfo(dtype).eps * values.abs()).all()
    assert rounded[:, -4:-1].eq(values[-4:-1]).all()


@pytest.mark.parametrize("fits", [True, False])
def test_a_merge_that_rounds_the_training_away_is_refused(checkpoint, trained, tmp_path, monkeypatch, fits):
    run, pack, logits = trained(checkpoint("moe", torch.bfloat16), "train.lr=2e-6")
    monkeypatch.setattr(merge, "round_stochastically", lambda exact, dtype, seed: exact.to(dtype))
    if fits:  # so that only the logits can show it
        monkeypatch.setattr("tunewright.exporting.merge._MIN_UPDATE_KEPT", 0)
    else:
        monkeypatch.setattr(hardware, "free_bytes", lambda *_: 0)
    with pytest.raises(CheckError, match=("effect on the logits" if fits else "Only") + ".*--float32"):
        tunewright.export(run, tmp_path / "merged", to="merged")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    report = tunewright.export(run, tmp_path / "merged", to="merged", float32=True)
    assert (report.distance_to_base is None) == any("not compared" in note for note in report.notes) == (not fits)
    assert_near(stock_logits(stock_model(tmp_path / "merged", dtype="auto"), pack), logits, 1e-5)


def test_a_full_merge_of_qwen3_5_keeps_every_tensor_in_its_dtype(checkpoint, text_file, tmp_path):
    sizes = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "head_dim": 16}
    sizes |= {"linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"]}
    config = transformers.AutoConfig.for_model(**tiny.LLAMA | sizes | {"model_type": "qwen3_5_text"})
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
        source := tmp_path / "m"
    )
    for file in (*checkpoint("llama").glob("token*"), checkpoint("llama") / "chat_template.jinja"):
        shutil.copy(file, source)
    before = {name: x.float() if name.endswith("A_log") else x for name, x in read_all(source).items()}
    (source / "model.safetensors").unlink()
    tiny.write_shards(source, before := before | {"mtp.fc.weight": torch.randn(48, 96).bfloat16()})
    run = tunewright.train(tiny.spec_for(source, text_file, "method=full", "train.lr=0.003"), tmp_path / "run")
    tunewright.export(run, tmp_path / "merged", to="merged")
    after, masters = read_all(tmp_path / "merged"), load_file(run.path / "iter_0000003/weights.safetensors")
    assert {name: (x.shape, x.dtype) for name, x in after.items()} == {k: (x.shape, x.dtype) for k, x in before.items()}
    assert torch.equal(after["mtp.fc.weight"], before["mtp.fc.weight"])
    for name, parameter in stock_model(tmp_path / "merged").named_parameters():
        torch.testing.assert_close(parameter, masters[name], atol=0, rtol=0 if name.endswith("A_log") else 2**-7)


def test_a_full_merge_keeps_names_that_have_no_prefix(checkpoint, text_file, tmp_path):
    source = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    tiny.write_shards(source, {name.removeprefix("model."): x for name, x in read_all(source).items()})
    run = tunewright.train(tiny.spec_for(source, text_file, "method=full"), tmp_path / "run")
    tunewright.export(run, tmp_path / "merged", to="merged")
    masters = load_file(run.path / "iter_0000003/weights.safetensors")
    want = {name.removeprefix("model."): tensor for name, tensor in masters.items()}
    torch.testing.assert_close(read_all(tmp_path / "merged"), want, rtol=0, atol=0)


def test_the_quantization_error_is_part_of_the_reported_distance(checkpoint, trained, tmp_path):
    run, _, _ = trained("moe", "model.weights=nvfp4")
    report = tunewright.export(run, tmp_path / "merged", to="merged")
    quantized = tiny.load(checkpoint("moe"), storage="nvfp4")
    lora.attach(quantized, TrainedRun.open(run).factors, run.spec.lora.scale)
    gap = probe_logits(quantized, run.path) - probe_logits(tiny.load(tmp_path / "merged"), run.path)
    assert report.distance_to_trained == pytest.approx(gap.square().mean().sqrt().item()) and gap.abs().max() > 0.01


def test_an_export_fills_an_empty_folder_without_replacing_it(trained, tmp_path, monkeypatch):
    run, pack, logits = trained("llama")
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    tunewright.export(run, ".", to="peft")
    tunewright.export(run, tmp_path / "new", to="peft")
    assert {file.name for file in Path().iterdir()} == {file.name for file in (tmp_path / "new").iterdir()}
    assert_near(stock_logits(AutoPeftModelForCausalLM.from_pretrained(".", use_kernels=False), pack), logits, 1e-5)


def test_a_wrongly_written_tensor_is_caught(trained, tmp_path, monkeypatch):
    run, _, _ = trained("dense")
    monkeypatch.setattr(merge.ShardWriter, "_merged", lambda self, name: self._base(name))
    with pytest.raises(CheckError, match=r"is not the trained one"):
        tunewright.export(run, tmp_path / "merged", to="merged")


@pytest.mark.parametrize("name", ["vision", "llama"])
def test_a_random_base_is_drawn_again_for_the_merge(trained, tmp_path, name):
    folder = tiny.write_folder(tmp_path / "shape", name)
    (folder / "config.json").write_text(json.dumps(tiny.CONFIGS[name] | {"img_context_token_id": 18}))
    run, pack, logits = trained(folder, "model.init=random")
    tunewright.export(run, tmp_path / "merged", to="merged", float32=True)
    assert_near(stock_logits(stock_model(tmp_path / "merged"), pack), logits, 1e-5)


def test_a_family_that_transformers_renames_on_loading(checkpoint, image_file, tmp_path):
    folder = checkpoint("llava")
    run = tunewright.train(tiny.spec_for(folder, image_file, *VISION_TOO), tmp_path / "run")
    assert any((site.name,) != site.modules for site in TrainedRun.open(run).factors)
    report = tunewright.export(run, tmp_path / "merged", to="merged")
    tunewright.export(run, tmp_path / "peft", to="peft")
    examples, pack = tiny.packer(folder, image_file)
    merged, adapted = stock_model(tmp_path / "merged"), with_adapter(stock_model(folder), tmp_path / "peft")
    assert_near(stock_logits(merged, pack(examples[:2])), stock_logits(adapted, pack(examples[:2])), 1e-5)
    assert report.distance_to_trained < 1e-3 * report.distance_to_base


def test_image_options_follow_the_model_into_the_merge(trained, tmp_path):
    run, _, _ = trained("vision", "data.image_processor.max_num_patches=24")
    tunewright.export(run, tmp_path / "merged", to="merged")
    assert transformers.AutoImageProcessor.from_pretrained(tmp_path / "merged").max_num_patches == 24


def test_a_run_and_its_merge_answer_alike(checkpoint, trained, tmp_path, text_file):
    run, _, _ = trained("latent", "train.max_steps=30")
    tunewright.export(run, tmp_path / "merged", to="merged")
    rows = [json.loads(line) for line in text_file.read_text().splitlines()]
    answers = tunewright.generate(run.path, rows, max_new_tokens=30, batch_size=5)
    assert answers == tunewright.generate(tmp_path / "merged", rows, max_new_tokens=30, batch_size=1)
    assert answers != tunewright.generate(checkpoint("latent"), rows, max_new_tokens=30)
    assert any(answer.finished for answer in answers) and not any("<|im_end|>" in answer.text for answer in answers)


def test_exports_refuse_to_overwrite_or_to_use_another_base(checkpoint, trained, tmp_path):
    source = shutil.copytree(checkpoint("dense"), tmp_path / "model")
    run, _, _ = trained(source)
    with pytest.raises(RunError, match="already exists"):
        tunewright.export(run, source, to="merged")
    with pytest.raises(RunError, match="is not a run"):
        tunewright.export(source, tmp_path / "out", to="peft")
    tiny.write_shards(source, {name: 1.01 * tensor for name, tensor in read_all(source).items()})
    with pytest.raises(RunError, match="weights changed"):
        tunewright.export(run, tmp_path / "out", to="merged")
