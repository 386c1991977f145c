"""The public `export`: it writes a draft folder, renames that once it is complete and checked, and may upload it.

Every export has a model card, which names its base and licence, says what was trained, and gives code that loads it.
A card gets published, so it holds no training row or sampled answer, no path but the base's, and only the settings
that serving needs.
"""

import math
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from fnmatch import fnmatch
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any, get_args

import jinja2
import yaml
from huggingface_hub import HfApi, errors

from tunewright.config import hub
from tunewright.errors import ModelError, RunError, SpecError, TunewrightError
from tunewright.exporting.adapters import applied_by, peft_refuses, write_peft, write_vllm
from tunewright.exporting.gguf import MODELFILE, convert, plan_modelfile
from tunewright.exporting.llama_cpp import LlamaCpp, Quantization
from tunewright.exporting.merge import OTHER_TEMPLATES, ExportReport, with_fidelity, write_merged
from tunewright.exporting.serving import TEMPLATE, ExportDraft, Format, plan_serving, write_stop_tokens
from tunewright.inference.engine import Engine
from tunewright.inference.trained import TrainedRun
from tunewright.runs import atomic
from tunewright.runs.folder import Run, Step, Verdict, figures_of, measure_of, read_inputs, record_export
from tunewright.tracking.uploader import upload_report
from tunewright.training.objectives import objective_of
from tunewright.training.report import write_run_report
from tunewright.training.warm_start import read_adapter
from tunewright.weights.io import Checkpoint

# Left over from another export, any of these would change what a library loads.
_LOADED = ("*.safetensors", "*.index.json", "*config.json", "chat_template.*")

CARD = "README.md"
_LICENCE_FILE = re.compile(r"(licen[cs]e|notice|copying|use_policy)", re.IGNORECASE)  # matches the start of a name
# The classes with which transformers dequantizes a base, by its `quant_method`. PEFT cannot adapt quantized experts.
_DEQUANTIZERS = {"compressed-tensors": "CompressedTensorsConfig", "fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)


def export(
    run: Run | str | Path,
    out: str | Path,
    *,
    to: Format,
    step: Step = None,
    base: str | Path | None = None,
    float32: bool = False,
    compare: bool = True,
    quantize: Quantization | None = None,
    llama_cpp: str | Path | None = None,
    push: str | None = None,
    public: bool = False,
) -> ExportReport:
    """Write one of the run's checkpoints to the new folder `out`.

    `base` is where the run's base model is now, and `float32` writes a merged model without rounding it.
    Unless `compare` is false, an adapter is run on its base, and compared with the trained model as a merge always is.
    `llama_cpp` is the checkout whose converter writes a GGUF file, and `push` names a repository to upload `out` to.
    """
    merges = to in ("merged", "gguf")
    if to not in get_args(Format):
        raise SpecError(f"Cannot export to {to!r}. Choose merged, peft, vllm or gguf.")
    if float32 and not merges:
        raise SpecError("--float32 is for --to merged and gguf.")
    if (quantize or llama_cpp) and to != "gguf":
        raise SpecError("--quantize and --llama-cpp are for --to gguf.")
    if public and push is None:
        raise SpecError("--public is for --push.")
    converter = LlamaCpp.find(llama_cpp, quantize) if to == "gguf" else None
    trained = TrainedRun.open(run if isinstance(run, Run) else Run(run), step, base)
    if trained.weights and not merges:
        raise SpecError(f"{trained.run.path} was fully fine-tuned, so it has no adapter. Export --to merged.")
    if to == "vllm" and trained.spec.lora.dora:
        raise SpecError(f"{trained.run.path} was trained with DoRA, which vLLM cannot apply. Export --to merged.")
    folder = Path(out).expanduser().resolve()
    source = trained.locate(weights=False) if merges else trained.check_base()
    config = hub.read_json(source / "config.json")
    # A run on pretokenized data needs no tokenizer. If the run used one, it is an error that it is missing now.
    has_tokenizer = any(source.glob("tokenizer*")) or "vocabulary" in read_inputs(trained.run)
    encoder = trained.encoder if has_tokenizer or converter else None
    vision = encoder.vision if encoder else None
    spec = trained.spec
    if base is not None:
        spec = spec.updated({"model": hub.pin(spec.model, source).model_dump()})
    if vision:
        spec = spec.updated({"data.image_processor": vision.options})
    modelfile, limits = _plan_gguf(trained, config, quantize) if converter else ("", [])

    with atomic.only_new_folder(folder) as draft:
        repository = None if push is None else _open_repository(push, public)  # so that a bad token wastes no merge
        if merges:
            report = write_merged(draft, trained, vision, float32)
        elif to == "peft":
            report = ExportReport(str(draft), trained.step, tuple(write_peft(draft, trained.factors, spec, config)))
        else:
            report = ExportReport(str(draft), trained.step, tuple(write_vllm(draft, trained.factors, spec, config)))
        if vision and not merges:
            trained.write_media_settings(draft)
        if encoder and encoder.own_template:
            (draft / TEMPLATE).write_text(encoder.own_template, encoding="utf-8")
            atomic.remove(draft / "chat_template.json")
            atomic.remove(draft / OTHER_TEMPLATES)
        if encoder:
            write_stop_tokens(source, draft, encoder.stop_ids)
        if converter:
            convert(converter, draft, trained.encoder, folder.name)
            (draft / MODELFILE).write_text(modelfile, encoding="utf-8")
            if quantize:  # what was measured is not true of this file
                report = replace(report, fidelity=None, distance_to_trained=None, distance_to_base=None)
            report = replace(report, notes=(*report.notes, *limits))
        exported = ExportDraft(to, draft, trained.run, trained.step, spec, trained.factors, source, config, encoder)
        _write_model_card(exported, limits if converter else report.notes, for_hub=bool(repository))
        serving = plan_serving(exported, folder)
        if compare and not merges:
            report = with_fidelity(report, trained, partial(_open_adapter, draft, trained, to, source))

    notes = [*report.notes, *serving.notes]
    if (form := spec.data.user_template) and not re.fullmatch(r"\{[^{}]+\}", form):  # a lone column is no form
        notes.append(f"It was trained on questions of the form {form!r}. A server's clients must send that form.")
    if spec.data.tools:
        notes.append("It was trained with data.tools. A server's clients must send those tools with each request.")
    if not has_tokenizer:
        notes.append(f"{source} has no tokenizer, so serving needs the one that made the training data.")
    if repository and Path(spec.model.path).is_dir():
        notes.append(f"The upload names its base by a local path, {spec.model.path}. --model can give its hub id.")
    report = replace(report, path=str(folder), notes=tuple(notes), serve=serving.command)
    with suppress(RunError):  # the export has succeeded, even if the run's folder is read-only
        record_export(trained.run, {"to": to} | asdict(report))
        write_run_report(trained.run)
        upload_report(trained.run)
    return replace(report, url=_upload(folder, repository, trained.step, public)) if repository else report


def _plan_gguf(trained: TrainedRun, config: dict[str, Any], quantize: Quantization | None) -> tuple[str, list[str]]:
    """Return the Modelfile, and notes on how the GGUF file may differ from the trained model."""
    for kind in ("images", "videos"):
        if any(data.get(kind) for start in trained.run.events("start") for data in start.get("data", ())):
            raise SpecError(f"The run was trained on {kind}, and a GGUF export takes only text. Export --to merged.")
    modelfile, notes = plan_modelfile(trained.encoder, config.get("model_type", ""))
    if trained.encoder.vision:
        notes.append("The GGUF file holds only the language model, so it takes no images.")
    if quantize:
        notes.append(
            f"Quantizing to {quantize.upper()} may change answers. Score the server with `tunewright eval --url`."
        )
    return modelfile, notes


def _open_adapter(folder: Path, trained: TrainedRun, reader: str, source: Path, longest: int) -> Engine:
    """Return an engine for the base as it is stored, with the adapters that the reader will take from the files."""
    try:
        if trained.spec.model.init == "checkpoint":
            Checkpoint(source)
    except ModelError:
        raise RunError("That needs the base's weights, which are not downloaded for it.") from None
    weight_format = trained.base(trained.device)[1].stored_format()
    Engine.for_check(trained, weight_format).choose_format(longest)  # before the adapters take any memory
    factors, scale = read_adapter(folder, trained.factors)
    ratio = scale / trained.spec.lora.scale
    factors = {target: (a, ratio * b, *rest) for target, (a, b, *rest) in applied_by(reader, factors).items()}
    return Engine.for_check(replace(trained, factors=factors), weight_format)


def _open_repository(name: str, public: bool) -> str:
    """Create the repository if need be, and return its full name. It must be private unless `public` is true."""
    with _explained(name), hub.time_limits():
        api = HfApi()
        name = api.create_repo(name, private=not public, exist_ok=True).repo_id
        is_private = api.repo_info(name).private
    if not (public or is_private):
        raise SpecError(f"{name} is public, so anyone could download the model. Add --public, or name another.")
    if public and is_private:
        raise SpecError(f"{name} is private. Leave out --public, or make it public in its settings on the hub.")
    return name


def _upload(folder: Path, name: str, step: int, public: bool) -> str:
    """Upload the folder to the repository, and return its address."""
    command = ["hf", "upload", name, str(folder), *([] if public else ["--private"])]  # it may create a repository
    retry = f" The export is complete. To upload it, run: {shlex.join(command)}"
    with _explained(name, retry):
        api = HfApi()
        others = [file for file in api.list_repo_files(name) if "/" not in file and not (folder / file).exists()]
        stale = [file for file in others if any(fnmatch(file, pattern) for pattern in _LOADED)]
        if stale and any(folder.glob("*.safetensors")):
            raise RunError(
                f"{name} holds {', '.join(stale[:3])} from another model, which would be loaded with this one. "
                f"Delete that model's files on the hub, or use another repository.{retry}"
            )
        api.upload_folder(repo_id=name, folder_path=folder, commit_message=f"Upload step {step}")
    return f"{api.endpoint}/{name}"


@contextmanager
def _explained(name: str, retry: str = "") -> Iterator[None]:
    """Explain a failure on the hub in our own words, since the hub client's messages may quote a token."""
    try:
        yield
    except TunewrightError:
        raise
    except errors.HFValidationError:
        raise SpecError(f"{name!r} is not a name that a repository can have. Write it as OWNER/NAME.") from None
    except Exception as error:  # the HTTP client's and the storage client's errors share no root
        fault = hub.network_fault(error).removesuffix(hub.AGAIN).rstrip()
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403):
            fault = "it refused access. Run `hf auth login` or set HF_TOKEN, with a token that may write there."
        raise RunError(f"Pushing {name} to the hub failed: {fault}{retry}") from None


# The model card


def _write_model_card(export: ExportDraft, notes: Sequence[str], for_hub: bool) -> None:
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
    if method == "compressed-tensors" and hub.read_quantization(export.source / "config.json").weight_format == "nvfp4":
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
