"""Exports and their commands, judged by vLLM's own code. Run it with `make test-vllm`."""

import contextlib
import importlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from transformers.image_utils import OPENAI_CLIP_MEAN

import tunewright
from tunewright.data.chat_template import ANSWER, ARGUMENT, PROBE_TOOLS, QUESTION, REASONING, probe_calls
from tunewright.data.conversation import Conversation
from tunewright.data.encoder import Encoder
from tunewright.evaluation.backends import _image_part
from tunewright.exporting import serving
from tunewright.exporting.adapters import VLLM_AS_STORED, VLLM_SPLIT, VLLM_STACKED

from support import moe_families, served, tiny, videos, vision_moe
from support.cards import blocks, our_prompt
from support.oracle import assert_near
from support.outside import SMOL_VLM, hub_model

pytestmark = pytest.mark.vllm
FOR_A_CPU = {  # what a tiny config lacks, or what vLLM has no CPU kernel for
    "lfm2": {"conv_dim": 48, "block_dim": 48},
    "llava": {"vision_config": {"hidden_act": "relu"}},
}
AS_RELEASED = {  # keys of the real configs that only vLLM needs
    "deepseek_v3": {"topk_method": "noaux_tc"},
    "glm4_moe": {"head_dim": 16},
    "glm4_moe_lite": {"first_k_dense_replace": 1, "topk_method": "noaux_tc"},
    "minimax_m2": {"rotary_dim": 16, "scoring_func": "sigmoid", "use_routing_bias": True},
}
ASKED = [{"role": "user", "content": QUESTION}]


@pytest.fixture(scope="module")
def vllm():
    return importlib.import_module("support.vllm_judge")


@pytest.fixture
def train(checkpoint, text_file, image_file, tmp_path):
    def train(name, *settings):
        base = served.like_super_vl(checkpoint(name), tmp_path / "base") if name == "vision" else checkpoint(name)
        file = image_file if name in ("vision", "llava") else text_file
        return tunewright.train(tiny.spec_for(base, file, "train.max_steps=2", *settings), tmp_path / "run")

    return train


def with_images(*files):
    return [{"role": "user", "content": [*(_image_part(str(f)) for f in files), {"type": "text", "text": QUESTION}]}]


def write_page(file, width, height):
    noise = np.random.default_rng(0).integers(0, 256, (12, 9, 3), np.uint8)
    Image.fromarray(noise // 2 + 64).resize((width, height), Image.Resampling.BILINEAR).save(file)
    return file


@pytest.mark.parametrize(
    ("name", "to", "settings"),
    [
        *((name, "vllm", ()) for name in ("dense", "moe", "latent", "vision", "llama", "qwen2", "qwen3")),
        *((name, "vllm", ()) for name in ("gemma2", "granite", "mistral", "mixtral", "lfm2", "llava")),
        ("latent", "vllm", ("lora.experts=per_expert", "lora.rank=9")),
        ("latent", "vllm", ("lora.targets=fc1_latent_proj,fc2_latent_proj,k_proj",)),
        ("moe", "vllm", ("lora.targets=up_proj",)),
        ("vision", "vllm", ("lora.targets=experts.down_proj", "lora.experts=per_expert")),
        ("phi3", "vllm", ("lora.targets=o_proj,gate_up_proj,down_proj",)),
        ("latent", "peft", ("lora.experts=none",)),
        ("llama", "peft", ()),
    ],
)
def test_the_base_with_the_adapter_is_the_merged_model(vllm, train, tmp_path, name, to, settings):
    run = train(name, *settings)
    overrides = f" --hf-overrides '{json.dumps(FOR_A_CPU[name])}'" if name in FOR_A_CPU else ""
    extra = f" --dtype float32 --enable-lora{overrides}"  # on a CPU, only LoRA's kind of experts can be built
    merged = vllm.Server(tunewright.export(run, tmp_path / "merged", to="merged").serve + extra)
    tunewright.export(run, tmp_path / to, to=to)
    with contextlib.chdir(tmp_path / to):
        adapted = vllm.Server(blocks(tmp_path / to, "sh")[0] + extra)
        base, want = Path(adapted.args.model), merged.weights(tmp_path / "merged")
        assert_near(adapted.weights(base), want, 1e-5)
        for server in (adapted, merged):
            assert server.prompt(ASKED)["prompt_token_ids"] == our_prompt(run, QUESTION).ids.tolist()
            stops = server.config.model_config.try_get_generation_config()["eos_token_id"]
            assert sum(map(server.prompt(ASKED)["prompt_token_ids"].count, stops)) == 2  # the ends of its two turns
    untrained = vllm.Server(f"vllm serve {base}{extra}").weights(base)
    assert max((weight - want[key]).abs().max() for key, weight in untrained.items()) > 1e-3


@pytest.mark.parametrize(
    ("family", "to", "settings"),
    [
        *((family, "vllm", ()) for family in (*VLLM_STACKED, *VLLM_AS_STORED, *VLLM_SPLIT)),
        *(
            (family, "vllm", (f"lora.targets=experts.{projection}", "lora.experts=per_expert"))
            for family in ("gpt_oss", "granitemoe", "mixtral")
            for projection in ("up_proj", "down_proj")
        ),
        ("gpt_oss", "peft", ("lora.experts=per_expert",)),
        ("qwen3_5_moe", "peft", ()),
    ],
)
def test_each_listed_familys_experts_get_their_adapters(vllm, text_file, tmp_path, family, to, settings):
    base = tmp_path / "base"
    (vision_moe if family in vision_moe.FAMILIES else moe_families).write_tiny(base, family)
    served.change_json(base / "config.json", **AS_RELEASED.get(family, {}))
    run = tunewright.train(tiny.spec_for(base, text_file, "train.max_steps=2", *settings), tmp_path / "run")
    extra = " --dtype float32 --enable-lora"
    merged, adapted = (tunewright.export(run, tmp_path / one, to=one, compare=False).serve for one in ("merged", to))
    assert_near(
        vllm.Server(adapted + extra).weights(base), vllm.Server(merged + extra).weights(tmp_path / "merged"), 1e-5
    )


def test_vllm_still_passes_over_phi_3s_attention_adapters(vllm, train, tmp_path):
    run = train("phi3", "lora.targets=qkv_proj")
    report = tunewright.export(run, out := tmp_path / "out", to="vllm")
    assert report.serve is None
    base, command = Path(run.spec.model.path), f"vllm serve {run.spec.model.path} --dtype float32 --enable-lora"
    assert_near(
        vllm.Server(f"{command} --lora-modules tuned={out}").weights(base), vllm.Server(command).weights(base), 0
    )


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [
        (("data.image_tokens=64",), 63),
        (("data.image_processor.max_num_patches=1200", "data.image_processor.image_mean=[0.1, 0.2, 0.9]"), 300),
        ((), 2080),
    ],
)
def test_images_become_the_tokens_of_training(vllm, train, tmp_path, settings, tokens):
    run = train("vision", "lora.targets=q_proj", "train.batch_size=2", *settings)
    page, stamp = write_page(tmp_path / "page.png", 1275, 1650), write_page(tmp_path / "stamp.png", 90, 40)
    assert our_prompt(run, QUESTION, [page]).media[0]["image_mask"].sum() == tokens
    for to in ("vllm", "merged"):
        server = vllm.Server(tunewright.export(run, tmp_path / to, to=to).serve)
        mean = run.spec.data.image_processor.get("image_mean", OPENAI_CLIP_MEAN)
        assert server.config.model_config.hf_config.norm_mean == mean
        for images in ([page], [stamp, page]):
            theirs, ours = server.prompt(with_images(*images)), our_prompt(run, QUESTION, images)
            assert theirs["prompt_token_ids"] == ours.ids.tolist()


def test_videos_become_the_tokens_of_training(vllm, checkpoint, tmp_path):
    """The frames are the same only if all are taken. Of a longer video, their number and size still are."""
    base = served.like_super_vl(checkpoint("vision"), tmp_path / "base")
    short, long = (f"video:{videos.write_video(tmp_path / f'{frames}.mp4', frames)}" for frames in (5, 40))
    spec = tiny.spec_for(base, "", "lora.targets=q_proj", "train.max_steps=1", "data.image_tokens=64")
    run = tunewright.train(spec, tmp_path / "run", data=[videos.video_row("Q", "A", tmp_path / "5.mp4")])
    encoder = Encoder(base, run.spec.data)
    asked = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": QUESTION}]}]
    for to in ("vllm", "merged"):
        server = vllm.Server(tunewright.export(run, tmp_path / to, to=to).serve)
        for video in (short, long):
            theirs = server.prompt(with_images(video))["prompt_token_ids"]
            ours = encoder.encode_prompt(Conversation(asked, None, (video,), frozenset())).ids.tolist()
            assert theirs.count(encoder.vision.token_id) == ours.count(encoder.vision.token_id)
            assert (theirs == ours) == (video == short)


def test_a_real_processor_keeps_to_the_budget(vllm, tmp_path):
    base = shutil.copytree(hub_model(SMOL_VLM), tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    page = write_page(tmp_path / "page.png", 1275, 1650)
    encoder, command = served.adapter_command(base, tmp_path / "adapter", "data.image_tokens=400")
    row = Conversation(
        [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}],
        None,
        (str(page),),
        frozenset(),
    )
    assert vllm.Server(command).prompt(with_images(page))["prompt_token_ids"] == encoder.encode_prompt(row).ids.tolist()


def test_images_are_refused_where_their_adapters_would_be_left_out(vllm, train, tmp_path):
    server = vllm.Server(tunewright.export(train("vision", "lora.projector=true"), tmp_path / "out", to="vllm").serve)
    assert server.prompt(ASKED)["prompt_token_ids"]
    with pytest.raises(Exception, match="At most 0 image"):
        server.prompt(with_images(write_page(tmp_path / "page.png", 90, 40)))


@pytest.mark.parametrize("name", served.PARSERS)
def test_the_parsers_read_what_the_model_is_trained_to_write(vllm, tmp_path, name):
    encoder, plan = served.serving_of(served.with_template(tmp_path, name))
    server, switch = vllm.Server(plan.command), encoder.format.switch
    as_real = (
        {"skip_special_tokens": False} if "deepseekv3" in name else {}
    )  # only our tokenizer has its tags as special

    def reply(turn, tools=None):
        """The model writes the tokens that carry loss. The last of them stops it."""
        reasons = bool(switch and switch.is_on and encoder.format.markup)
        turn = turn | ({"reasoning_content": REASONING} if reasons else {})
        row = encoder.encode(Conversation([*ASKED, turn], tools, (), frozenset([1])))
        return server.reply(encoder.decode(row.ids[row.loss_mask][:-1].tolist()), ASKED, tools=tools, **as_real)

    _, content, _ = reply({"role": "assistant", "content": ANSWER})
    assert content.strip() == ANSWER if served.PARSERS[name][1] else content.strip().endswith(ANSWER)
    _, _, (call,) = reply(probe_calls(1), PROBE_TOOLS)
    assert (call.name, json.loads(call.arguments)) == ("probe", {"key": ARGUMENT})


@pytest.mark.parametrize(
    ("settings", "written"),
    [
        ((), f"{REASONING}</think>{ANSWER}"),
        (("data.template_args.enable_thinking=false",), ANSWER),
        (({"data.prompt_template": "{prompt} {completion}"}, "data.template_args.use_prompt_template=true"), ANSWER),
    ],
)
def test_a_nemotrons_answer_is_never_taken_for_reasoning(vllm, checkpoint, tmp_path, settings, written):
    _, plan = served.serving_of(shutil.copytree(checkpoint("moe"), tmp_path / "model"), *settings)
    assert vllm.Server(plan.command).reply(written, ASKED)[1] == ANSWER


def test_the_flags_for_a_large_model_and_every_rank_are_accepted(vllm, checkpoint, tmp_path):
    base = shutil.copytree(checkpoint("even_vision"), tmp_path / "base")
    served.change_json(base / "model.safetensors.index.json", metadata={"total_size": 10**12})
    args = vllm.parse(served.adapter_command(base, tmp_path / "adapter", "model.revision=abc")[1])
    assert (args.tensor_parallel_size, args.pipeline_parallel_size, args.revision) == (4, 4, "abc")
    for rank in serving.VLLM_RANKS:
        assert vllm.parse(f"vllm serve model --enable-lora --max-lora-rank {rank}").max_lora_rank == rank
