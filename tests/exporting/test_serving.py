"""The printed command and the files that a server reads. `test_vllm.py` had vLLM confirm these values."""

import json
import shutil

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

import tunewright
from tunewright.data.encoder import ProcessorVision
from tunewright.exporting.merge import copy_config_files
from tunewright.inference.trained import TrainedRun

from support import served, tiny
from support.cards import flags, read_card
from support.outside import shared

SUPER_VL = "nemotron-3.5-super-vl-120b-a12b.reconstructed"


@pytest.fixture
def train(checkpoint, text_file, image_file, tmp_path):
    def train(name, *settings):
        base = served.like_super_vl(checkpoint(name), tmp_path / "base") if name == "vision" else checkpoint(name)
        file = image_file if name in ("vision", "llava") else text_file
        return tunewright.train(tiny.spec_for(base, file, "train.max_steps=2", *settings), tmp_path / "run")

    return train


@pytest.mark.parametrize(("adapted", "other"), [("up_proj", "down_proj"), ("down_proj", "up_proj")])
def test_an_experts_other_projection_gets_zeros_that_are_not_read_back(train, tmp_path, adapted, other):
    run = train("latent", f"lora.targets={adapted}")
    tunewright.export(run, out := tmp_path / "out", to="vllm")
    factors, expert = load_file(out / "adapter_model.safetensors"), "base_model.model.backbone.layers.1.mixer.experts.6"
    a, b, zero_a, zero_b = (factors[f"{expert}.{name}.lora_{k}.weight"] for name in (adapted, other) for k in "AB")
    assert b.any() and not (zero_a.any() or zero_b.any()) and (zero_b @ zero_a).shape == (b @ a).T.shape

    again = tunewright.train(run.spec.updated({"lora.init": out, "lora.targets": None}), tmp_path / "again")
    assert all(b.any() for _, b in TrainedRun.open(again).factors.values())


def test_vllm_gets_the_image_budget_from_the_config(train, tmp_path):
    run = train("vision", "data.image_tokens=64", "data.image_processor.image_mean=[0.1, 0.2, 0.9]")
    budget, mean = {"min_num_patches": 128, "max_num_patches": 256}, [0.1, 0.2, 0.9]
    given = flags(tunewright.export(run, tmp_path / "adapter", to="vllm").serve)
    assert json.loads(given["--hf-overrides"]) == {"vision_config": {"args": budget}, "norm_mean": mean}
    assert "--mm-processor-kwargs" not in given and given["--max-model-len"] == "32768"

    tunewright.export(run, tmp_path / "merged", to="merged")
    config, flat, nesting = (
        json.loads((tmp_path / "merged" / f"{name}config.json").read_text())
        for name in ("", "preprocessor_", "processor_")
    )
    assert config["vision_config"]["args"] == budget | {"model": "vit_small_patch16_224"}
    assert config["norm_mean"] == mean and config["vision_config"]["hidden_size"] == 20
    assert all(stored.items() >= budget.items() for stored in (flat, nesting["image_processor"]))


def test_an_older_name_in_the_processors_file_does_not_undo_the_budget(tmp_path):
    (base := tmp_path / "base").mkdir()
    (base / "config.json").write_text("{}")
    stored = {"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 3136, "max_pixels": 12845056}
    (base / "preprocessor_config.json").write_text(json.dumps(stored))
    words = tiny.tokenizer()
    words.add_tokens(["<|image_pad|>", "<|video_pad|>"], special_tokens=True)
    parts = transformers.AutoImageProcessor.from_pretrained(base), words, transformers.Qwen2VLVideoProcessor()
    vision = ProcessorVision(transformers.Qwen2VLProcessor(*parts), tiny.spec_for("", "", "data.image_tokens=64").data)
    (merged := tmp_path / "merged").mkdir()
    copy_config_files(base, merged, False, vision, None)
    page = Image.new("RGB", (1275, 1650))
    patches = transformers.AutoImageProcessor.from_pretrained(merged)(images=[page])["image_grid_thw"][0].prod()
    assert patches // 4 == len(vision.expand("<|image_pad|>", [], [page])) <= 64


@pytest.mark.parametrize(
    ("name", "setting", "to", "reason"),
    [
        ("phi3", "lora.rank=4", "vllm", "adapters on qkv_proj"),
        ("llama", "lora.rank=513", "vllm", "no rank above 512"),
        ("moe", "lora.rank=4", "peft", "PEFT's layout"),
        ("llava", "lora.rank=4", "peft", "PEFT's layout"),
        ("vision", "data.image_processor.max_model_len=9", "vllm", "data.image_processor.max_model_len"),
        ("vision", "data.image_processor.do_normalize=false", "merged", "data.image_processor.do_normalize"),
    ],
)
def test_no_command_is_printed_that_would_serve_another_model(train, tmp_path, name, setting, to, reason):
    settings = ["data.image_tokens=12"] if name == "vision" else []
    report = tunewright.export(train(name, setting, *settings), tmp_path / "out", to=to)
    assert report.serve is None and reason in report.notes[-1] and report.notes[-1] in read_card(tmp_path / "out")[1]


def test_images_are_turned_off_where_their_adapters_would_be_left_out(train, tmp_path):
    given = flags(tunewright.export(train("llava", "lora.projector=true"), tmp_path / "out", to="vllm").serve)
    assert json.loads(given["--limit-mm-per-prompt"]) == {"image": 0, "video": 0}


@pytest.mark.parametrize(
    ("name", "gigabytes", "device", "gpus", "length"),
    [
        (SUPER_VL, 249, "CPU (x86_64)", ("4", None), "32768"),
        (SUPER_VL, 85, "NVIDIA H200", (None, None), "32768"),
        (SUPER_VL, 85, "NVIDIA GeForce RTX 4090", ("2", None), "32768"),
        ("nemotron-3-nano-30b-a3b", 63, "NVIDIA H100 80GB HBM3", (None, None), "32768"),
        ("nemotron-3-ultra-550b-a55b", 1121, "NVIDIA H200", ("8", "2"), "32768"),
        ("nemotron-h-56b", 113, "NVIDIA H100 80GB HBM3", ("2", None), "8192"),
    ],
)
def test_the_command_is_sized_for_the_model(tmp_path, name, gigabytes, device, gpus, length):
    base = tiny.write_folder(tmp_path / "base", "vision")
    shutil.copyfile(shared(f"reference/configs/{name}.json"), base / "config.json")
    (base / "model.safetensors.index.json").write_text(json.dumps({"metadata": {"total_size": gigabytes * 10**9}}))
    (tmp_path / "events.jsonl").write_text(json.dumps({"event": "start", "device": device}) + "\n")
    given = flags(served.adapter_command(base, tmp_path)[1])
    assert (given.get("--tensor-parallel-size"), given.get("--pipeline-parallel-size")) == gpus
    assert (given["--max-model-len"], given["--max-num-seqs"]) == (length, "64")
    assert (given["--reasoning-parser"], given["--tool-call-parser"]) == ("nemotron_v3", "qwen3_coder")


@pytest.mark.parametrize(
    ("name", "change", "trained", "length"),
    [
        ("llama", {"max_position_embeddings": 2**20}, 50000, "100000"),
        ("longrope", {}, 60, "60"),
        ("longrope", {}, 61, "4096"),
        ("vision", {"model_type": "NemotronH_VL", "llm_config": tiny.MOE | {"max_position_embeddings": 99}}, 64, "99"),
    ],
)
def test_the_length_allows_for_the_rows_and_for_the_model(checkpoint, tmp_path, name, change, trained, length):
    base = shutil.copytree(checkpoint(name), tmp_path / "base")
    served.change_json(base / "config.json", **change)
    assert flags(served.adapter_command(base, tmp_path, f"data.max_length={trained}")[1])["--max-model-len"] == length


def test_a_float32_merge_is_not_rounded_by_the_server(checkpoint, text_file, tmp_path):
    run = tunewright.train(tiny.spec_for(checkpoint("llama", torch.bfloat16), text_file), tmp_path / "run")
    for float32, dtype in ((False, None), (True, "float32")):
        report = tunewright.export(run, tmp_path / str(dtype), to="merged", float32=float32)
        assert flags(report.serve).get("--dtype") == dtype


@pytest.mark.parametrize(
    ("name", "parsers"), [*served.PARSERS.items(), ("smollm2", (None, None)), ("nemotron_nano_v2", (None, None))]
)
def test_the_parsers_follow_the_template(tmp_path, name, parsers):
    _, plan = served.serving_of(served.with_template(tmp_path, name))
    given = flags(plan.command)
    assert (given.get("--tool-call-parser"), given.get("--reasoning-parser")) == parsers
    assert ("--enable-auto-tool-choice" in given) == bool(parsers[0]) and bool(plan.notes) == ("nano" in name)
    if name == "qwen3_5_nothink":  # the parser would assume otherwise
        assert json.loads(given["--default-chat-template-kwargs"]) == {"enable_thinking": False}


def test_a_nemotron_that_is_asked_in_plain_text_gets_no_reasoning_parser(checkpoint, tmp_path):
    settings = {"data.prompt_template": "{prompt} {completion}"}, "data.template_args.use_prompt_template=true"
    _, plan = served.serving_of(shutil.copytree(checkpoint("moe"), tmp_path / "model"), *settings)
    assert "--reasoning-parser" not in flags(plan.command)
