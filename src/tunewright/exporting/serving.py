"""What a server needs to serve an export: its stop tokens, and the `vllm serve` or `llama-server` command for it.

`make test-vllm` gives these commands to vLLM's own code.
"""

import json
import math
import shlex
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import torch
import transformers

from tunewright.config.hub import WEIGHT_FILES, read_json
from tunewright.config.spec import Spec
from tunewright.data.chat_template import PROBE_TOOLS, USE_PROMPT_TEMPLATE, probe_calls
from tunewright.data.encoder import Encoder
from tunewright.exporting.adapters import ADAPTER, vllm_reads_peft, vllm_takes_experts
from tunewright.models.lora import Factors
from tunewright.models.registry import find_family
from tunewright.plan.job import find_gpu
from tunewright.plan.memory import GIB
from tunewright.runs.folder import Run
from tunewright.weights.io import INDEX_FILE, Checkpoint, write_json

Format = Literal["merged", "peft", "vllm", "gguf"]

VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
TEMPLATE = "chat_template.jinja"
GGUF = "model.gguf"
_GENERATION = "generation_config.json"
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_MIN_GPU_BYTES = 80e9
_WEIGHT_SHARE = 0.8  # of a GPU's memory. vLLM takes about 0.9, and needs the rest for its KV cache
_GPUS_PER_NODE = 8
_DEFAULT_LENGTH = 32768
_RECURRENT_MARKS = ("mamba", "linear_attention", "hybrid_override_pattern")  # in a config
_MAMBA_SEQUENCES = 64  # vLLM does not start without room for each one's state, and its default is up to 1,024

# Families whose adapters vLLM refuses, or applies wrongly with no error: all of them, or those on these layers.
_WITHOUT_LORA = ("bloom", "falcon", "falcon_mamba", "gemma3n", "gemma3n_text", "mamba", "mamba2")
_MISAPPLIED = {
    "glm4": {"gate_up_proj"},
    "llama4": {"q_proj", "k_proj"},
    "llama4_text": {"q_proj", "k_proj"},
    "phi3": {"qkv_proj"},
}

# vLLM's tool parsers, by the text that a chat template renders for a call of the tool "probe".
_TOOL_PARSERS = {
    "<function=probe>": "qwen3_coder",
    '<tool_call>\n{"name"': "hermes",
    "<arg_key>": "glm47",
    "<|tool_call>call:": "gemma4",
    "to=functions.probe": "openai",
    "[TOOL_CALLS]": "mistral",
    "<|tool_call_start|>": "lfm2",
    "<function_calls>probe(": "olmo3",
    '{"name": "probe", "parameters"': "llama3_json",
    "probe\n```json": "deepseek_v3",
    "probe<\uff5ctool\u2581sep\uff5c>": "deepseek_v31",
    "<\uff5cDSML\uff5c invoke": "deepseek_v41",
}


@dataclass(frozen=True)
class ExportDraft:
    """An export whose weights, template and stop tokens have been written to `draft`."""

    to: Format
    draft: Path
    run: Run
    step: int
    spec: Spec
    factors: Factors
    source: Path  # the base's folder
    config: dict[str, Any]  # the base's
    encoder: Encoder | None  # a run on pretokenized data needs no tokenizer

    @property
    def is_adapter(self) -> bool:
        return self.to in ("peft", "vllm")

    @property
    def start(self) -> dict[str, Any]:
        """The run's first event, with the steps that the run has now, since it may have been trained for longer."""
        totals = [{"steps": event["steps"]} for event in self.run.events("resume") if "steps" in event]
        return next(iter(self.run.events("start")), {}) | next(reversed(totals), {})


@dataclass(frozen=True)
class ServingPlan:
    command: str | None  # None if vLLM would not serve the trained model
    notes: tuple[str, ...]


def plan_serving(export: ExportDraft, folder: Path) -> ServingPlan:
    """Build the command that serves the export once it is in `folder`, or say why vLLM cannot serve it."""
    if export.to == "gguf":
        return ServingPlan(shlex.join(["llama-server", "--model", str(folder / GGUF), *_llama_flags(export)]), ())
    if obstacle := _obstacle(export):
        return ServingPlan(None, (obstacle,))
    notes: list[str] = []
    words = ["vllm", "serve", *(_adapter_flags(export, folder) if export.is_adapter else _merged_flags(export, folder))]
    words += _size_flags(export, notes)
    if export.encoder:
        words += _image_flags(export) + _video_flags(export, notes) + _chat_flags(export, export.encoder, notes)
    if "auto_map" in export.config:
        words.append("--trust-remote-code")
    return ServingPlan(shlex.join(words), tuple(notes))


def write_stop_tokens(source: Path, folder: Path, stop_ids: Collection[int]) -> None:
    """Write a generation config with training's stop tokens, unless the base already stops at all of them."""
    settings, declared = _generation_settings(source), stop_tokens(source)
    if added := sorted({*stop_ids} - {*declared}):
        settings.pop("_from_model_config", None)
        write_json(folder / _GENERATION, settings | {"eos_token_id": declared + added})


def stop_tokens(model: Path) -> list[int]:
    """Return the tokens at which transformers and vLLM stop a model's answers."""
    declared = _generation_settings(model).get("eos_token_id")
    return declared if isinstance(declared, list) else [] if declared is None else [declared]


def _generation_settings(model: Path) -> dict[str, Any]:
    if (file := model / _GENERATION).exists():
        return read_json(file)
    config = read_json(model / "config.json")  # transformers then takes them from there
    config = _nested_language_config(config) | config
    return {key: config[key] for key in _TOKEN_IDS if config.get(key) is not None}


def stated_dtype(folder: Path) -> str:
    config = read_json(folder / "config.json")
    return str(config.get("dtype") or config.get("torch_dtype") or "float32")


def _obstacle(export: ExportDraft) -> str | None:
    """Return the reason why vLLM would not serve the trained model, if there is one."""
    if export.encoder and export.encoder.vision and (options := export.encoder.vision.unknown_to_vllm()):
        return f"vLLM cannot prepare images with data.image_processor.{options[0]}, as training did. Use transformers."
    if not export.is_adapter:
        return None
    if export.spec.lora.dora:
        return "vLLM cannot apply DoRA. To serve this run, export --to merged."
    family = export.config.get("model_type", "")
    layers = {target.name.rpartition(".")[2] for target in export.factors}
    if lost := layers if family in _WITHOUT_LORA else layers & _MISAPPLIED.get(family, set()):
        return f"vLLM cannot apply this family's adapters on {min(lost)}. To serve this run, export --to merged."
    if export.spec.model.init == "random":
        return "The base's weights were drawn at random and are in no file. To use this run, export --to merged."
    if export.spec.lora.rank > VLLM_RANKS[-1]:
        return f"vLLM takes no rank above {VLLM_RANKS[-1]}. To serve this run, export --to merged."
    if not vllm_takes_experts(export.factors, export.config):
        return "vLLM is not known to apply adapters to this family's experts. To serve this run, export --to merged."
    if export.to == "peft" and not vllm_reads_peft(export.factors, export.config):
        return "vLLM cannot read PEFT's layout of these adapters. To serve them, export --to vllm or merged."
    return None


def _adapter_flags(export: ExportDraft, folder: Path) -> list[str]:
    model, rank = export.spec.model, next(rank for rank in VLLM_RANKS if rank >= export.spec.lora.rank)
    words = [model.path, *(["--revision", model.revision] if model.revision else [])]
    words += ["--enable-lora", "--max-lora-rank", str(rank), "--lora-modules", f"tuned={folder}"]
    if (export.draft / TEMPLATE).exists():
        words += ["--chat-template", str(folder / TEMPLATE)]
    if (export.draft / _GENERATION).exists():
        words += ["--generation-config", str(folder)]
    return words


def _merged_flags(export: ExportDraft, folder: Path) -> list[str]:
    """Name the model, and its dtype if that is float32. vLLM would round it to 16 bits, which can undo training."""
    values = Counter[torch.dtype]()
    for info in Checkpoint(export.draft).tensors.values():
        values[info.dtype] += math.prod(info.shape)
    is_float32 = stated_dtype(export.draft) == "float32" and values.most_common(1)[0][0] == torch.float32
    return [str(folder), *(["--dtype", "float32"] if is_float32 else [])]


def _size_flags(export: ExportDraft, notes: list[str]) -> list[str]:
    """Size the server for the GPU that trained the run, or for one of 80 GB if that is larger."""
    text = _language_config(export)
    words = ["--max-model-len", str(_max_model_length(text, export.spec.data.max_length))]
    if any(mark in json.dumps(export.config) for mark in _RECURRENT_MARKS):
        words += ["--max-num-seqs", str(_MAMBA_SEQUENCES)]
    gpu, size = find_gpu(export.start.get("device", "")), _weight_bytes(export)
    memory = max(gpu.gib * GIB if gpu else 0, _MIN_GPU_BYTES)
    gpus = 2 ** max(math.ceil(math.log2(size / (_WEIGHT_SHARE * memory))), 0)
    if gpus > 1:
        notes.append(
            f"The weights take {size / 1e9:.0f} GB, so the command is for {gpus} GPUs of {memory / 1e9:.0f} GB."
        )
        # The tensor-parallel size must divide the numbers of attention heads and of Mamba's groups.
        across = math.gcd(gpus, _GPUS_PER_NODE, getattr(text, "num_attention_heads", 0), getattr(text, "n_groups", 0))
        words += ["--tensor-parallel-size", str(across)]
        words += ["--pipeline-parallel-size", str(gpus // across)] if gpus > across else []
    return words


def _language_config(export: ExportDraft) -> Any:
    """Return the language model's config with transformers' defaults filled in, as vLLM sees it."""
    try:
        return transformers.AutoConfig.from_pretrained(export.source, trust_remote_code=False).get_text_config()
    except Exception:  # it may raise anything on a config that was written for the checkpoint's own code
        return SimpleNamespace(**_nested_language_config(export.config) or export.config)


def _max_model_length(text: Any, trained: int) -> int:
    """Allow twice the trained length, for a prompt and its answer. vLLM's default may be a million tokens."""
    limit, rope = getattr(text, "max_position_embeddings", None), getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and trained <= (short := rope.get("original_max_position_embeddings", 0)):
        limit = short  # past it, vLLM gives every position the encoding of long texts
    wanted = max(_DEFAULT_LENGTH, 2 * trained)
    return min(wanted, limit or wanted)


def _weight_bytes(export: ExportDraft) -> int:
    """Return the size of the served weights. Of a base on the hub, only the index may have been downloaded."""
    folder = export.source if export.is_adapter else export.draft
    index = read_json(folder / INDEX_FILE) if (folder / INDEX_FILE).exists() else {}
    stated = index.get("metadata", {}).get("total_size")
    size = stated or sum(file.stat().st_size for file in folder.glob(WEIGHT_FILES))
    return size + ((export.draft / ADAPTER).stat().st_size if export.is_adapter else 0)


def _video_flags(export: ExportDraft, notes: list[str]) -> list[str]:
    if not (frames := export.spec.data.video_frames):
        return []
    notes.append(
        f"vLLM spreads a video's {frames} frames from its first to its very last, so they are a little later than "
        "training's. Score the server with `tunewright eval --url`."
    )
    return ["--media-io-kwargs", json.dumps({"video": {"num_frames": frames}})]


def _image_flags(export: ExportDraft) -> list[str]:
    """Return the flags for an adapter's image settings. A merged model has them in its own files."""
    if not (export.is_adapter and export.encoder and (vision := export.encoder.vision)):
        return []
    if any(target.part in ("tower", "projector") for target in export.factors):  # vLLM would ignore these
        return ["--limit-mm-per-prompt", json.dumps({"image": 0, "video": 0})]
    return vision.vllm_flags(export.config)


def _chat_flags(export: ExportDraft, encoder: Encoder, notes: list[str]) -> list[str]:
    words, arguments = [], export.spec.data.template_args
    if (parser := _reasoning_parser(export.config, encoder)) and (switch := encoder.format.switch):
        words += ["--reasoning-parser", parser]
        arguments = switch.arguments(switch.is_on) | arguments
    if arguments:  # vLLM's parsers do not see a template's own defaults
        words += ["--default-chat-template-kwargs", json.dumps(arguments)]
    if encoder.template.renders_calls:
        call = encoder.template.after_question(probe_calls(1), tools=PROBE_TOOLS)
        if parser := next((parser for mark, parser in _TOOL_PARSERS.items() if mark in call), None):
            words += ["--enable-auto-tool-choice", "--tool-call-parser", parser]
        else:
            notes.append("For requests with tools, add --enable-auto-tool-choice and this model's --tool-call-parser.")
    return words


def _llama_flags(export: ExportDraft) -> list[str]:
    """llama-server would sample, take memory for the model's whole context, and turn reasoning on."""
    length = _max_model_length(_language_config(export), export.spec.data.max_length)
    words = ["--jinja", "--temp", "0", "--ctx-size", str(length)]
    if export.encoder and (switch := export.encoder.format.switch) and switch.name == "enable_thinking":
        words += ["--reasoning", "on" if switch.is_on else "off"]
    return words


def _reasoning_parser(config: dict[str, Any], encoder: Encoder) -> str | None:
    """Choose a parser by the chat template. On a template without reasoning, one would swallow the whole answer."""
    switch, markup = encoder.format.switch, encoder.format.markup
    is_plain = encoder.data.template_args.get(USE_PROMPT_TEMPLATE)
    if is_plain or not (markup and switch and switch.name == "enable_thinking"):
        return None
    if markup.is_think_tags and "<|im_start|>" in encoder.format.controls:
        return find_family(config).reasoning_parser
    return "gemma4" if "<channel|>" in markup.closing else None


def _nested_language_config(config: dict[str, Any]) -> dict[str, Any]:
    return config.get("llm_config") or config.get("text_config") or {}
