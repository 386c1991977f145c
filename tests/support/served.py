"""Tiny bases with the keys that vLLM reads in the real ones, and what vLLM's code confirmed about templates."""

import json
import shutil

import torch
import transformers

from tunewright import Spec
from tunewright.config.hub import read_json
from tunewright.data.encoder import Encoder
from tunewright.exporting.serving import ExportDraft, plan_serving, write_stop_tokens
from tunewright.runs.folder import Run

from support import templates

# A real template's tool parser and reasoning parser.
PARSERS = {
    "nemotron_3_super": ("qwen3_coder", "qwen3"),
    "qwen3_5_nothink": ("qwen3_coder", "qwen3"),
    "qwen3_coder": ("qwen3_coder", None),
    "qwen3": ("hermes", "qwen3"),
    "qwen2_5": ("hermes", None),
    "glm4moe": ("glm47", None),
    "glm5": ("glm47", None),
    "gemma4": ("gemma4", "gemma4"),
    "mistral_medium_3_5": ("mistral", None),
    "lfm2_2_5": ("lfm2", None),
    "olmo3_instruct": ("olmo3", None),
    "llama3_1": ("llama3_json", None),
    "deepseekv3": ("deepseek_v3", None),
    "deepseekv3_v5": ("deepseek_v31", None),
    "deepseekv4_1_flash": ("deepseek_v41", None),
}


def change_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def like_super_vl(source, folder):
    """With its image budget in the config too, and its image processor in both of transformers' files."""
    shutil.copytree(source, folder)
    processor = transformers.NemotronH_Omni_Reasoning_V3ImageProcessor()
    processor.save_pretrained(folder)
    (folder / "processor_config.json").write_text(
        json.dumps({"image_processor": json.loads(processor.to_json_string())})
    )
    config = json.loads((folder / "config.json").read_text())
    args = {"model": "vit_small_patch16_224", "min_num_patches": 1024, "max_num_patches": 13312}
    language = {"architectures": ["NemotronHForCausalLM"], "dtype": "float32", "max_position_embeddings": 2**20}
    change_json(
        folder / "config.json",
        vision_config=config["vision_config"] | {"args": args},
        llm_config=config["llm_config"] | language,
        norm_mean=processor.image_mean,
        norm_std=processor.image_std,
        force_image_size=512,
        patch_size=16,
        use_thumbnail=True,
        template="n5h_5p5_nanov2",
        ps_version="v2",
        image_tag_type="internvl",
    )
    return folder


def serving_of(folder, *settings):
    """How a merge would be served if it were this folder."""
    spec = Spec().updated({"model.path": folder}, *settings)
    encoder, config = Encoder(folder, spec.data), json.loads((folder / "config.json").read_text())
    write_stop_tokens(folder, folder, encoder.stop_ids)
    return encoder, plan_serving(
        ExportDraft("merged", folder, Run(folder), 1, spec, {}, folder, config, encoder), folder
    )


def adapter_command(base, folder, *settings):
    """The command for an adapter of this base, which need have no weights."""
    spec, config = Spec().updated({"model.path": base}, *settings), read_json(base / "config.json")
    folder.mkdir(exist_ok=True)
    (folder / "adapter_model.safetensors").write_bytes(b"factors")
    export = ExportDraft("vllm", folder, Run(folder), 1, spec, {}, base, config, Encoder(base, spec.data))
    return export.encoder, plan_serving(export, folder).command


def with_template(folder, name):
    templates.write_folder(folder, name)
    config = transformers.AutoConfig.from_pretrained(folder)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder
