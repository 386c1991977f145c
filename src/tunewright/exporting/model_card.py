"""An export's model card: its base and licence, what was trained, and code that loads it.

A card gets published, so it holds no training row or sampled answer, no path but the base's, and only the settings
that serving needs.
"""

import math
import re
import shutil
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import yaml

from tunewright.config.quantization import read_quantization
from tunewright.exporting.adapters import peft_refuses
from tunewright.exporting.serving import TEMPLATE, ExportDraft, plan_serving
from tunewright.runs.figures import figures_of
from tunewright.runs.folder import Verdict, measure_of
from tunewright.training.objectives import objective_of

CARD = "README.md"
_LICENCE_FILE = re.compile(r"(licen[cs]e|notice|copying|use_policy)", re.IGNORECASE)  # matches the start of a name
# The classes with which transformers dequantizes a base, by its `quant_method`. PEFT cannot adapt quantized experts.
_DEQUANTIZERS = {"compressed-tensors": "CompressedTensorsConfig", "fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)


def write_model_card(export: ExportDraft, notes: Sequence[str], for_hub: bool) -> None:
    """Write the card, and copy the base's licence files beside it. Only a merge's card leaves out the `notes`."""
    terms = sorted(file for file in export.source.iterdir() if file.is_file() and _LICENCE_FILE.match(file.name))
    for file in terms:
        shutil.copyfile(file, export.draft / file.name)
    licence, model = _licence(export.source), export.spec.model
    metadata = _metadata(export, for_hub)
    has_code = export.to == "merged" or (export.to == "peft" and model.init != "random")
    text = _render(
        "card.md.jinja",
        export=export,
        spec=export.spec,
        front_matter=yaml.safe_dump(metadata | licence, sort_keys=False, allow_unicode=True, width=math.inf),
        verdict=Verdict.of(export.run, export.step),
        measure=measure_of(export.run),
        objective=objective_of(export.spec).description,
        sampling=objective_of(export.spec).sampling(export.spec),
        rewards=[Path(name).name for name in export.spec.grpo.reward],
        figures=_sampling_figures(export),
        licence=licence.get("license_name") or licence.get("license"),
        terms=[file.name for file in terms],
        layers=sorted({target.name.rpartition(".")[2] for target in export.factors if target.part == "language"}),
        notes=[note for note in notes if export.to != "merged" and CARD not in note],
        code=_loading_code(export) if has_code else None,
        needs_compressed_tensors=_quantization_method(export) == "compressed-tensors",
        serving=plan_serving(export, Path()),
    )
    (export.draft / CARD).write_text(text, encoding="utf-8")


def _sampling_figures(export: ExportDraft) -> dict[str, dict[str, str]]:
    """Describe the answers of the first step and of the exported one, in training and in validation."""
    kinds = ("step", "Sampled", 1), ("validation", "Validation", 0)
    events = export.run.events() if objective_of(export.spec).sampling(export.spec) else []
    return {
        f"{name}, step {event['step']}": figures_of(event)
        for kind, name, first in kinds
        for event in events
        if event["event"] == kind and "answer_length" in event and event["step"] in (first, export.step)
    }


def _metadata(export: ExportDraft, for_hub: bool) -> dict[str, Any]:
    is_refused = for_hub and Path(export.spec.model.path).is_dir()  # the hub takes only an id as `base_model`
    relation = "adapter" if export.is_adapter else "finetune"
    base = {"base_model": export.spec.model.path, "base_model_relation": relation}
    return (base if export.spec.model.init == "checkpoint" and not is_refused else {}) | {
        "library_name": "transformers" if export.to == "merged" else export.to,
        "pipeline_tag": "image-text-to-text"
        if "vision_config" in export.config and export.to != "gguf"
        else "text-generation",
        "tags": ["tunewright"],
    }


def _licence(source: Path) -> dict[str, Any]:
    """Return the licence fields from the front matter of the base's own card."""
    try:
        found = _FRONT_MATTER.match((source / CARD).read_text(encoding="utf-8-sig", errors="replace"))
        stated = yaml.safe_load(found[1]) if found else None
    except (OSError, ValueError, yaml.YAMLError, RecursionError):
        return {}
    stated = stated if isinstance(stated, dict) else {}
    return {key: stated[key] for key in ("license", "license_name", "license_link") if _is_text(stated.get(key))}


def _is_text(value: Any) -> bool:
    return bool(value) and all(isinstance(item, str) for item in (value if isinstance(value, list) else [value]))


def _quantization_method(export: ExportDraft) -> str:
    """Return the `quant_method` of an adapter's base, if it states one. compressed-tensors' NVFP4 is "packed"."""
    sections = (export.config, export.config.get("text_config") or {}) if export.is_adapter else ()
    stated = (section["quantization_config"] for section in sections if section.get("quantization_config"))
    method = next((str(one.get("quant_method", "")) for one in stated), "")
    if method == "compressed-tensors" and read_quantization(export.source / "config.json").weight_format == "nvfp4":
        return "packed"
    return method


def _loading_code(export: ExportDraft) -> str:
    encoder, source = export.encoder, export.source
    vision = encoder.vision if encoder else None
    is_quantized = "quantization_config" in export.config or (source / "hf_quant_config.json").exists()
    method = _quantization_method(export)
    return _render(
        "loading.py.jinja",
        adapter=export.is_adapter,
        task="IMAGE_TEXT_TO_TEXT" if "vision_config" in export.config else "CAUSAL_LM",
        quantized=export.is_adapter and bool(is_quantized or method) and method not in _DEQUANTIZERS,
        dequantizer=_DEQUANTIZERS.get(method),
        packed=method == "packed",
        refused=export.is_adapter and peft_refuses(export.factors, export.config),
        encoder=encoder,
        own_template=export.is_adapter and (export.draft / TEMPLATE).exists(),
        images=vision.loading_code if vision else None,
        has_image_files=any((source if export.is_adapter else export.draft).glob("*processor_config.json")),
        options=vision.options if vision and export.is_adapter else {},
        video=vision.video_options() if vision else {},
        video_frames=export.spec.data.video_frames,
    )


def _render(name: str, **values: Any) -> str:
    environment = jinja2.Environment(
        trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"repr": repr, "literal": _literal, "fenced": _fenced}
    return environment.from_string(files(__package__).joinpath(name).read_text(encoding="utf-8")).render(values)


def _literal(value: str | list[str]) -> str:
    """Format text as Markdown's inline code, so that none of it is read as markup."""
    if isinstance(value, list):
        return ", ".join(map(_literal, value))
    text = re.sub(r"\s", " ", value)
    ticks, space = "`" * (_longest_backticks(text) + 1), " " * ("`" in text)
    return f"{ticks}{space}{text}{space}{ticks}"


def _fenced(text: str, language: str) -> str:
    fence = "`" * max(3, _longest_backticks(text) + 1)
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def _longest_backticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
