"""The `vllm serve` command that fits an export."""

import json
import shlex
from pathlib import Path
from typing import Any

from tunewright.spec.architecture import read_architecture
from tunewright.spec.job import Spec

VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)


def serve_command(folder: Path, spec: Spec, config: dict[str, Any], *, adapter: bool, own_template: bool) -> str | None:
    """None if the rank is more than vLLM takes. `config` is the base model's."""
    words = ["vllm", "serve", spec.model.path if adapter else str(folder)]
    if adapter:
        if not (rank := next((rank for rank in VLLM_RANKS if rank >= spec.lora.rank), None)):
            return None
        words += ["--revision", spec.model.revision] if spec.model.revision else []
        words += ["--enable-lora", "--max-lora-rank", str(rank), "--lora-modules", f"tuned={folder}"]
        words += ["--chat-template", str(folder / "chat_template.jinja")] if own_template else []
        words += ["--mm-processor-kwargs", json.dumps(spec.data.image_processor)] if spec.data.image_processor else []
    if spec.data.template_args:  # vLLM's reasoning parser does not see a template's own defaults
        words += ["--default-chat-template-kwargs", json.dumps(spec.data.template_args)]
    if (architecture := read_architecture(config)) and "moe" in architecture.language.layers:
        words += ["--reasoning-parser", "nemotron_v3"]
    return shlex.join(words + (["--trust-remote-code"] if "auto_map" in config else []))
