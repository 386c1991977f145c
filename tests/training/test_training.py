"""The trainer and its self-checks."""

import json
import shutil
from datetime import date
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import tunewright
from tunewright.benchmark.bench import write_workload
from tunewright.benchmark.debug_model import QWEN3_30B
from tunewright.config.spec import TrainSpec
from tunewright.cookbook.rows import chat_row, write_rows
from tunewright.data import loader
from tunewright.data.loader import read_data
from tunewright.errors import CheckError, DataError, ModelError, RunError, SpecError
from tunewright.inference.trained import TrainedRun
from tunewright.models import lora
from tunewright.models.common.layers import Attention
from tunewright.training import optimizer

from support import tiny
from support.oracle import assert_near, read_all
from support.tiny import run_batch


def losses(run, kind="step"):
    return [event["loss"] for event in run.events(kind)]


def test_a_run_folder_holds_what_the_manual_says(checkpoint, image_file, tmp_path):
    seen, settings = [], ("train.epochs=2", "train.save_every=4", "data.validation=0.2", "train.validate_every=4")
    run = tunewright.train(tiny.spec_for(checkpoint("vision"), image_file, *settings), tmp_path, on_event=seen.append)
    start, steps = run.events()[0], run.events("step")
    stored = sum(tensor.numel() for tensor in read_all(checkpoint("vision")).values())
    assert json.loads(json.dumps(seen)) == run.events() and seen[-1]["event"] == "end"
    assert (start["event"], start["world_size"]) == ("start", 1)
    assert start["parameters_held"] == [stored + start["parameters_trained"]]
    assert start["adapted_layers"] == {"mamba": 2, "moe": 2, "attention": 1, "mtp": 2}
    assert [(step["step"], step["rows"]) for step in steps] == list(enumerate([4, 4, 2, 4, 4, 2], start=1))
    assert all(step["grad_norm"] > 0 and step["mtp_loss"] > 0 for step in steps)
    assert [event["step"] for event in run.events("validation")] == [0, 4, 6]
    assert losses(run, "validation")[-1] < losses(run, "validation")[0]
    assert (run.spec.model.weights, run.spec.train.dtype, run.spec.train.mtp_weight) == ("bf16", "float32", 0.3)
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text() == "6"
    assert sorted(path.name for path in tmp_path.glob("iter_*")) == ["iter_0000004", "iter_0000006"]


@pytest.mark.parametrize("name", ["vision", "llama"])
def test_packing_and_recomputation_change_no_result(checkpoint, text_file, image_file, tmp_path, name):
    spec, results = tiny.spec_for(checkpoint(name), image_file if name == "vision" else text_file), []
    for change in ("train.recompute=none", "data.packing=false", "train.pack_tokens=150", "train.recompute=full"):
        steps = tunewright.train(spec.updated(change), tmp_path / change).events("step")
        results.append(torch.tensor([[step["loss"], step["grad_norm"]] for step in steps]))
        assert (steps[0]["packs"] == 1) == ("recompute" in change)
    for result in results[1:]:
        assert_near(result, results[0])


def test_schedules():
    def rates(steps, **settings):
        return [optimizer.learning_rate(step, steps, TrainSpec(lr=1, **settings)) for step in range(1, steps + 1)]

    assert rates(4, schedule="linear") == [1, 0.75, 0.5, 0.25]
    assert rates(4, schedule="constant", warmup=0.5) == [0.5, 1, 1, 1]
    cosine = rates(1389)
    assert cosine.index(1) == 137 and cosine[137 + 626] == pytest.approx(0.5) and 0 < cosine[-1] < 1e-5
    assert loader.total_steps(22_222, TrainSpec()) == 1389
    assert [loader.total_steps(20, TrainSpec(max_steps=9, epochs=epochs)) for epochs in (None, 2, 9)] == [9, 4, 9]


def test_the_order_of_rows_is_fixed_for_good():
    assert list(loader.batch_indices(5, TrainSpec(epochs=2, batch_size=3))) == [[2, 4, 0], [1, 3], [1, 2, 0], [3, 4]]


@pytest.mark.parametrize(
    ("name", "setting", "message"),
    [
        ("moe", "lora.targets=q_proj,v_proj,gate_proj", "'gate_proj' matches nothing.*in_proj.*shared_experts.up_proj"),
        ("moe", "lora.targets=proj", "matches nothing"),
        ("llama", "lora.targets=in_proj", "Valid targets: down_proj, gate_proj"),
        ("dense", "lora.experts=per_expert", "no routed experts"),
        ("moe", "lora.tower=true", "no vision encoder"),
        ("vision", "lora.projector=true", "the data has none"),
        ("moe", "train.mtp_weight=0.3", "no MTP block"),
        ("gemma2", "train.matmul=fp8", "not this family"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(checkpoint, text_file, tmp_path, name, setting, message):
    with pytest.raises(SpecError, match=message):
        tunewright.train(tiny.spec_for(checkpoint(name), text_file, setting), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_targets_reach_what_they_name(checkpoint):
    def names(*settings):
        targets = lora.select(tiny.load(checkpoint("vision")).lora_targets(), tiny.spec_for("", "", *settings).lora)
        return {target.name.partition("mixer.")[2] or target.name for target in targets}

    assert names("lora.targets=q_proj") == {"q_proj"}
    assert names("lora.targets=up_proj") == {"experts.up_proj", "shared_experts.up_proj"}
    assert names("lora.targets=experts.up_proj") == {"experts.up_proj"}
    assert names("lora.targets=up_proj", "lora.experts=none") == {"shared_experts.up_proj"}
    assert names("lora.targets=", "lora.projector=true") == {"mlp1.1", "mlp1.3"}


def test_an_adapter_that_the_loss_cannot_reach_stops_the_first_step(checkpoint, text_file, tmp_path, monkeypatch):
    forward = Attention.forward
    monkeypatch.setattr(Attention, "forward", lambda *given: forward(*given).detach())
    with pytest.raises(CheckError, match=r"Step 1: the loss does not reach 4 of .*layers.3.mixer.q_proj"):
        tunewright.train(tiny.spec_for(checkpoint("moe"), text_file), tmp_path)
    assert tunewright.Run(tmp_path).last_step == 0


def test_an_adapter_is_proven_once_and_may_later_get_no_gradient(checkpoint, text_file, tmp_path, monkeypatch):
    forward, scales = Attention.forward, iter([1])
    monkeypatch.setattr(Attention, "forward", lambda *given: forward(*given) * next(scales, 0))
    assert tunewright.train(tiny.spec_for(checkpoint("moe"), text_file), tmp_path).last_step == 3


def test_vision_adapters_wait_for_the_first_image(checkpoint, image_file, tmp_path):
    spec = tiny.spec_for(checkpoint("vision"), image_file, "lora.tower=true", "train.batch_size=1", "train.seed=2")
    run = tunewright.train(spec, tmp_path)
    assert run.events("step")[0]["images"] == 0
    assert all(factor.any() for factor in load_file(tmp_path / "iter_0000012" / "adapter.safetensors").values())


@pytest.mark.parametrize("poison", ["loss", "gradient"])
def test_what_is_not_finite_never_updates_or_saves(checkpoint, tmp_path, monkeypatch, poison):
    folder, spec = shutil.copytree(checkpoint("moe"), tmp_path / "model"), TrainSpec(batch_size=1)
    ((bad,),) = list(loader.batch_indices(4, spec))[2:3]
    file = write_rows(tmp_path / "rows.jsonl", [chat_row("~" if row == bad else "net", "cash") for row in range(4)])
    tilde, tensors = tiny.tokenizer().convert_tokens_to_ids("~"), read_all(folder)
    if poison == "loss":
        tensors["backbone.embeddings.weight"][tilde] = torch.nan
        tiny.write_shards(folder, tensors)
    else:
        forward, calls = Attention.forward, []

        def poisoned(*given):
            if (out := forward(*given)).requires_grad:  # a checkpoint's predictions have no gradient
                calls.append(out)
                out.register_hook(lambda gradient: gradient * (torch.inf if len(calls) == 3 else 1))
            return out

        monkeypatch.setattr(Attention, "forward", poisoned)
    with pytest.raises(CheckError, match=f"Step 3: the {poison}.* lines {bad + 1} in {file}"):
        tunewright.train(tiny.spec_for(folder, file, "train.batch_size=1", "train.save_every=1"), tmp_path / "run")
    run = tunewright.Run(tmp_path / "run")
    assert run.last_step == len(run.events("step")) == 2 and run.events()[-1]["event"] == "error"
    assert all(x.isfinite().all() for x in load_file(run.path / "iter_0000002" / "adapter.safetensors").values())


def test_training_changes_nothing_but_the_adapters(checkpoint, text_file, tmp_path, monkeypatch):
    """In BF16, with router biases that BF16 cannot tell apart and that make the routing lopsided."""
    folder, name = (
        shutil.copytree(checkpoint("moe", torch.bfloat16), tmp_path / "model"),
        "backbone.layers.1.mixer.gate",
    )
    bias = torch.tensor([60.00, 60.03, 60.06, 60.09, 0, 0, 0])
    tensors = read_all(folder) | {f"{name}.e_score_correction_bias": bias}
    tensors[f"{name}.weight"] *= 0
    tiny.write_shards(folder, tensors)
    models, add_adapters = [], lora.add_adapters
    monkeypatch.setattr(lora, "add_adapters", lambda model, *rest: models.append(model) or add_adapters(model, *rest))
    run = tunewright.train(tiny.spec_for(folder, text_file, "train.dtype=bfloat16"), tmp_path / "run")

    (trained,), fresh, (examples, pack) = models, tiny.load(folder), tiny.packer(folder, text_file)
    after = {key: x for key, x in trained.state_dict().items() if ".adapter." not in key}
    torch.testing.assert_close(after, dict(fresh.state_dict()), rtol=0, atol=0)
    assert torch.equal(trained.backbone.layers[1].mixer.gate.e_score_correction_bias, bias)
    output = trained(pack(examples[:1]))
    assert output.expert_loads[0].bool().tolist() == [False, True, True, True, False, False, False]

    fresh.dtype = torch.bfloat16
    lora.attach(fresh, TrainedRun.open(run).factors, run.spec.lora.scale)
    assert torch.equal(fresh.logits(fresh(pack(examples[:1])).hidden), trained.logits(output.hidden))
    tunewright.export(run, tmp_path / "merged", to="merged")
    merged = read_all(tmp_path / "merged")
    assert torch.equal(merged[f"{name}.e_score_correction_bias"], bias)
    assert {key: x.dtype for key, x in merged.items()} == {key: x.dtype for key, x in tensors.items()}


def test_idle_experts_get_a_zero_gradient(checkpoint, text_file):
    model, (examples, pack) = tiny.load(checkpoint("moe")), tiny.packer(checkpoint("moe"), text_file)
    model.backbone.layers[1].mixer.gate.e_score_correction_bias.copy_(torch.tensor([0, 9, 9, 0, 9, 0, 0]))
    adapters = tiny.adapt(model, "lora.experts=per_expert")
    run_batch(model, [pack(examples[:2])])
    gradient = tiny.gradients(adapters)["backbone.layers.1.mixer.experts.up_proj.b"]
    assert gradient.flatten(1).any(1).tolist() == [False, True, True, False, True, False, False]


def test_packed_storage_is_said_plainly(checkpoint, text_file, tmp_path):
    run = tunewright.train(tiny.spec_for(checkpoint("latent"), text_file, "model.weights=nvfp4"), tmp_path)
    assert any("NVFP4" in note and "less exact than BF16" in note for note in run.events()[0]["notes"])


@pytest.mark.parametrize("name", ["latent", "llama"])
def test_fp8_products_follow_exact_ones_and_are_said_plainly(checkpoint, text_file, tmp_path, name):
    spec = tiny.spec_for(checkpoint(name), text_file, "train.recompute=selective")
    exact, fp8 = (tunewright.train(spec.updated(f"train.matmul={kind}"), tmp_path / kind) for kind in ("bf16", "fp8"))
    assert losses(fp8) == pytest.approx(losses(exact), rel=0.02) and losses(fp8)[0] != losses(exact)[0]
    assert any("in FP8" in note and "emulated" in note for note in fp8.events()[0]["notes"])


def test_nothing_is_overwritten(checkpoint, text_file, tmp_path):
    spec = tiny.spec_for(checkpoint("dense"), text_file, "train.max_steps=1")
    before = tunewright.train(spec, tmp_path / "run").events()
    with pytest.raises(RunError, match=r"already holds a run.*--resume"):
        tunewright.train(spec, tmp_path / "run")
    for resume in (False, True):
        with pytest.raises(RunError, match="neither a run nor an empty folder"):
            tunewright.train(spec, tmp_path, resume=resume)
    assert tunewright.Run(tmp_path / "run").events() == before


def test_data_that_cannot_be_trained_on_is_refused(checkpoint, text_file, tmp_path):
    (tmp_path / "empty.jsonl").write_text("\n")
    spec = tiny.spec_for(checkpoint("dense"), text_file)
    for setting, message in (
        (f"data.path={tmp_path}/empty.jsonl", "It is empty"),
        (f"data.validation={tmp_path}/absent.jsonl", "does not exist"),
        ("data.validation=0.99", "leaves none"),
        ("data.max_length=5", "no row to learn from"),
    ):
        with pytest.raises(DataError, match=message):
            tunewright.train(spec.updated(setting), tmp_path / "run")


@pytest.mark.parametrize(
    ("key", "value", "message"), [("img_context_token_id", 18, "id 18"), ("vocab_size", 99, "99 tokens")]
)
def test_a_tokenizer_that_is_not_the_models_is_refused(checkpoint, image_file, tmp_path, key, value, message):
    folder = shutil.copytree(checkpoint("vision"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (config if key in config else config["llm_config"])[key] = value
    (folder / "config.json").write_text(json.dumps(config))
    init = "random" if key == "vocab_size" else "checkpoint"
    with pytest.raises(ModelError, match=message):
        tunewright.train(tiny.spec_for(folder, image_file, f"model.init={init}"), tmp_path / "run")


def test_the_benchmark_runs_the_cookbooks_shape_through_train(checkpoint, tmp_path):
    (tmp_path / "config.json").write_bytes((checkpoint("vision") / "config.json").read_bytes())
    events, settings = [], (f"model.path={tmp_path}", "train.max_steps=4", "train.mtp_weight=0", "train.device=cpu")
    result = tunewright.bench("finance", *settings, on_event=events.append)
    steps = [event for event in events if event["event"] == "step"]
    assert sum(step["images"] for step in steps) == 24 and sum(step["rows"] for step in steps) == 64
    assert sum(step["supervised_tokens"] for step in steps) / 64 == pytest.approx(64, rel=0.1)
    assert result["tokens_per_s"] == pytest.approx(steps[-1]["tokens"] / steps[-1]["seconds"], abs=0.1)
    assert (result["storage"], result["layers"], result["rows"]) == ("bf16", 5, 16)


def test_the_finance_workloads_rows_have_the_cookbooks_mean_length(checkpoint, tmp_path):
    spec = write_workload("finance", tmp_path, f"model.path={checkpoint('vision')}")
    examples, _ = tiny.packer(tmp_path / "model", spec.data.path)
    assert len(examples) == 368 and sum(map(len, examples)) / 368 == pytest.approx(720, rel=0.02)


@pytest.mark.parametrize(
    ("workload", "name", "length"),
    [("llama", "llama", 1024), ("llama", "qwen2", 1024), ("eighth", "dense", 1024), ("lightning", "moe", 4096)],
)
def test_the_other_workloads_rows_have_one_length(checkpoint, workload, name, length):
    settings = (f"model.path={checkpoint(name)}", "train.max_steps=4", "train.batch_size=1", "train.device=cpu")
    assert tunewright.bench(workload, *settings)["mean_row_length"] == length


@pytest.mark.parametrize("name", ["vision", "llama", "phi3"])
def test_the_decoding_benchmark_times_every_sequence_after_its_warm_up(checkpoint, name):
    settings = f"model.path={checkpoint(name)}", "train.batch_size=3", "train.max_steps=9", "train.device=cpu"
    result = tunewright.bench("decode", *settings, "model.weights=bf16")
    assert [result[key] for key in ("sequences", "steps", "mean_prompt_length", "storage")] == [3, 6, 512, "bf16"]
    assert result["tokens_per_s"] == pytest.approx(3 / result["step_s"], rel=0.02) and result["adapter_parameters"]


def test_the_stars_benchmark_trains_on_every_answer_and_none_ends_early(checkpoint):
    settings = "train.batch_size=2", "grpo.generations=4", "grpo.max_new_tokens=20", "data.image_tokens=16"
    result = tunewright.bench("stars", f"model.path={checkpoint('vision')}", "train.device=cpu", *settings)
    assert [result[key] for key in ("steps", "storage", "images", "equal_groups")] == [3, "nvfp4", 6, 0]
    assert result["sampled_tokens_per_step"] == 2 * 4 * 20 < result["computed_tokens_per_step"]
    assert 0 < result["sampling_s"] < result["step_s"] and result["sampler_kl"] < 1e-8


def test_a_step_of_the_stars_workload_has_17_000_prompt_tokens(checkpoint, tmp_path):
    spec = write_workload("stars", tmp_path, f"model.path={checkpoint('vision')}")
    lengths = [len(row) for row in read_data(spec, Path(spec.model.path), date.today())[0].training]
    assert len(lengths) == 4 * 16 and sum(lengths) / 4 == pytest.approx(17_000, rel=0.05)
    assert 625 + 40 <= min(lengths) < max(lengths) <= 1444 + 40


def test_the_moe_workloads_have_one_mean_length_and_loss_on_half_of_each_row(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_30B | {"vocab_size": 64}))
    lengths = {}
    for workload in ("moe", "moe-ragged"):
        spec = write_workload(workload, tmp_path / workload, f"model.path={tmp_path}")
        data, _ = read_data(spec, Path(spec.model.path), date.today())
        assert len(data.training) == 23 * 4
        assert all(row.loss_mask.mean() == pytest.approx(0.5, abs=0.01) for row in data.training)
        lengths[workload] = [tuple(map(len, batch.rows)) for batch in data.loader.batches(spec.train, 0)]
    assert set(lengths["moe"]) == {(4096,) * 4}
    ragged = [length for step in lengths["moe-ragged"] for length in step]
    assert sum(ragged) / len(ragged) == pytest.approx(4096, rel=0.01) and max(ragged) > 10 * min(ragged)
    assert len(set(lengths["moe-ragged"])) == 23


@pytest.mark.parametrize(
    ("quantization", "settings", "weights"),
    [
        ({"quant_method": "mxfp4"}, (), "mxfp4"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, (), "fp8"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}, (), "nvfp4"),
        ({"quant_method": "mxfp4"}, ("model.weights=bf16",), "bf16"),
        ({"quant_method": "fp8"}, ("method=full",), "auto"),
        ({"quant_method": "awq"}, ("model.weights=nvfp4",), "nvfp4"),
        ({"quant_method": "awq"}, (), None),
    ],
)
def test_a_quantized_release_is_benchmarked_in_its_own_format(tmp_path, quantization, settings, weights):
    config = QWEN3_30B | {"vocab_size": 64}
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    settings = (f"model.path={tmp_path}", "train.max_steps=4", *settings)
    if weights:
        assert write_workload("moe", tmp_path, *settings).model.weights == weights
        assert json.loads((tmp_path / "model/config.json").read_text()) == config
    else:
        with pytest.raises(ModelError, match=r"quantized with awq.*model\.weights=nvfp4"):
            write_workload("moe", tmp_path, *settings)
