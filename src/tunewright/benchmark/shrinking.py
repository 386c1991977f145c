"""A recipe at a size that any machine runs in seconds, with its features kept."""

import json
import math
import random
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

from tunewright.benchmark.stand_in import write_debug_model
from tunewright.config import recipes
from tunewright.config.spec import UNSET_LAYOUT, Spec
from tunewright.distributed.world import launched_size
from tunewright.errors import SpecError
from tunewright.plan.layout import Layout
from tunewright.runs import atomic

_LANGUAGE = {
    "model_type": "nemotron_h",
    "architectures": ["NemotronHForCausalLM"],
    "hybrid_override_pattern": "ME*E",
    "vocab_size": 288,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "ssm_state_size": 16,
    "n_groups": 2,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 64,
}
_TOWER = {
    "model_type": "radio",
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_img_size": 128,
    "video_temporal_patch_size": 2,
}
_ROWS, _LENGTH, _STEPS, _BATCH_SIZE = 48, 128, 3, 4


def shrink(spec: Spec, folder: str | Path) -> Spec:
    """Write a tiny model of a recipe's family into `folder`, with made-up rows unless its tokens are mock ones. Each
    kind of parallelism that the spec has is kept, at two."""
    if not spec.recipe.name:
        raise SpecError("--tiny shrinks a recipe. Name one with --recipe.")
    family = recipes.find(spec.recipe.name).family
    folder = _write(
        Path(folder).expanduser().absolute(),
        family,
        bool(spec.train.mtp_weight),
        family == "vision" and not spec.data.fill,
    )
    layout = _small_layout(Layout.given(spec.parallel))
    processes = launched_size() or layout.processes
    exceptions = {_one_layer(key): value for key, value in spec.train.matmul_exceptions.items()}
    return spec.updated(
        UNSET_LAYOUT if processes % layout.processes else layout.settings(),
        {"parallel.processes": processes},
        {"model": {"path": folder / "model", "revision": None, "init": "random"}},
        {} if spec.data.format == "mock" else recipes.NO_DATA | {"data.path": folder / "rows.jsonl", "data.blend": {}},
        {"data.max_length": _LENGTH},
        {"train.max_steps": _STEPS, "train.batch_size": _BATCH_SIZE, "train.matmul_exceptions": exceptions},
        {"train.pack_tokens": 2 * _LENGTH if spec.data.packing else None},
        {"train.save": True} | ({"train.device": "cpu"} if torch.cuda.device_count() < processes else {}),
    )


def _small_layout(layout: Layout) -> Layout:
    tp, pp, cp, ep = (min(2, degree, layout.processes) for degree in (layout.tp, layout.pp, layout.cp, layout.ep))
    stage = math.lcm(tp * cp, ep, min(2, max(1, layout.stage_size)))
    return Layout(pp * stage, tp, pp, cp, ep, stage, (1, 3) if pp > 1 else None)


def _one_layer(key: str) -> str:
    end, colon, _ = key.partition(":")
    return f"{end}:1" if colon else key


def _write(parent: Path, family: str, mtp: bool, images: bool) -> Path:
    """Under a launcher every process does this, and the first to finish wins."""
    folder = parent / "-".join([family, *["mtp"] * mtp, *["images"] * images])
    if not folder.exists():
        with atomic.writing(folder):
            parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=parent) as name:
                _write_model((draft := Path(name, "draft")) / "model", family, mtp)
                _write_rows(draft, images)
                with suppress(OSError):
                    draft.rename(folder)
    return folder


def _write_model(folder: Path, family: str, mtp: bool) -> None:
    config: dict[str, Any] = _LANGUAGE | {"num_nextn_predict_layers": int(mtp)}
    config |= {"hybrid_override_pattern": "M-*-"} if family == "dense" else {}
    config |= {"moe_latent_size": 32} if family in ("latent", "vision") else {}
    if family == "vision":
        omni = {"model_type": "nemotron_h_omni", "architectures": ["NemotronH_Omni_Reasoning_V3"]}
        sizes = {"vit_hidden_size": _TOWER["hidden_size"], "projector_hidden_size": 64}
        config = omni | sizes | {"llm_config": config, "vision_config": _TOWER}
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    write_debug_model(folder, config, transformers.TokenizersBackend(tokenizer_object=backend))
    if family == "vision":
        processor = transformers.NemotronH_Omni_Reasoning_V3ImageProcessor(min_num_patches=16, max_num_patches=64)
        processor.save_pretrained(folder)


def _write_rows(folder: Path, images: bool) -> None:
    rng, rows = random.Random(0), []
    for number in range(_ROWS):
        a, b, image = rng.randrange(100), rng.randrange(100), f"{number}.png" if images and number % 2 else None
        if image:
            Image.fromarray(np.random.default_rng(number).integers(0, 256, (64, 64, 3), np.uint8)).save(folder / image)
        rows.append(json.dumps({"prompt": f"{a}+{b}?", "completion": str(a + b)} | ({"image": image} if image else {})))
    (folder / "rows.jsonl").write_text("\n".join(rows) + "\n")
