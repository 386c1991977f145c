"""Accepting a job: validating its request, and translating Customizer's hyperparameters to the Spec's keys.

Whatever can be refused without reading the rows is refused here, and a hyperparameter either takes effect or is refused
by name. The queue later adds `model.path`, `distill.teacher`, `parallel.*` and `data.path`, which is the dataset's
folder. Training finds its files there, and holds out a validation share only if there are no validation files.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tunewright.config.matrix_names import as_megatron_means
from tunewright.config.spec import Spec
from tunewright.data.columns import Columns, PromptTemplate
from tunewright.errors import SpecError
from tunewright.plan.validate import check_settings
from tunewright.runs import atomic
from tunewright.service.api import DEFAULT_NAMESPACE, Invalid, NotFound, Unavailable, new_id
from tunewright.service.catalogue.schemas import Config, TrainingOption
from tunewright.service.datastore import Location
from tunewright.service.jobs import outputs
from tunewright.service.jobs.commands import JobFolder, in_api_terms, spec_of, tracker_warnings
from tunewright.service.jobs.job import JobInputs, JobRecord
from tunewright.service.jobs.schemas import (
    AcceptedJob,
    ConfigSnapshot,
    DatasetParameters,
    DatasetReference,
    DpoParameters,
    GrpoParameters,
    Hyperparameters,
    JobRequest,
    JobWarning,
    LoraParameters,
)

if TYPE_CHECKING:
    from tunewright.service.container import Services

SpecKeys = dict[str, Any]
TRAINING_OBJECTIVES = {"sft": "sft", "dpo": "dpo", "distillation": "distill", "grpo": "grpo"}
_MOST_ANSWERS = 2**16  # in a step
_LLAMA_STACKS_LAYERS = ("lora_attn_modules", "apply_lora_to_mlp", "apply_lora_to_output")
_OURS = "tunewright."  # begins a custom field that is a setting, for which Customizer's API has no field
_DATASET_SETTINGS = re.compile(r"data\.(system|user_template|completion_template|columns\.\w{1,40})")
JOB_SETTINGS = re.compile(  # the console's script reads this pattern too
    r"train\.(?:patience_epochs|recompute|pack_tokens|offload|matmul)|(?:model|distill)\.weights|lora\.experts"
    r"|data\.(?:image_tokens|video_frames)|parallel\.(?:processes|tp|pp|cp|ep|shard|stages)"
)
_MOST_GPUS = 10_000  # on a cluster that does not say how many it has
_GPUS_PER_NODE = 8  # unless the config spans nodes, and so says how many each has
_PRECISIONS: dict[str, SpecKeys] = {
    "bf16": {},
    "bf16-mixed": {},
    "fp32": {"train.dtype": "float32"},
    "fp8-mixed": {"train.matmul": "fp8"},
}


def draft(services: "Services", request: JobRequest) -> JobRecord:
    """Build the job that `submit` would store, without storing it. `commands.spec_of` gives its spec."""
    config, target = services.catalogue.config(request.config)
    given, job_id = request.hyperparameters.resolved(), new_id("cust")
    try:
        settings = translate(given, request.dataset_parameters or DatasetParameters(), config)
    except SpecError as error:
        raise Invalid(str(error), "body", "hyperparameters") from None
    option = _training_option(config, given)
    dataset = find_dataset(services, request.dataset)
    settings |= dataset.settings | _settings_in(request.custom_fields, JOB_SETTINGS)
    if layout := {key: value for key, value in settings.items() if key.startswith("parallel.")}:
        option = _with_own_layout(option, layout, services.commands.most_gpus)
    if any(not key.startswith("data.columns.") for key in dataset.settings):  # these make a chat
        settings.pop("data.prompt_template", None)
    namespace, base_model = request.namespace or DEFAULT_NAMESPACE, target.base_model or target.full_name
    output = request.output_model or f"{namespace}/{base_model.rpartition('/')[2].partition('@')[0]}"
    decided = {
        "id": job_id,
        "config": config.full_name,
        "config_snapshot": ConfigSnapshot(
            base_model=base_model,
            precision=config.training_precision or "bf16",
            max_seq_length=config.max_seq_length,
            training_option=option,
            prompt_template=settings.get("data.prompt_template"),
        ),
        "dataset": dataset.name,
        "hyperparameters": given,
        "namespace": namespace,
        "output_model": output if "@" in output else f"{output}@{job_id}",
    }
    inputs = JobInputs(
        settings=settings,
        export=given.export,
        files_url=dataset.files_url,
        target=target.full_name,
        teacher=services.catalogue.target(given.distillation.teacher).full_name if given.distillation else None,
        parameters=target.num_parameters,
        pod_spec=config.pod_spec.model_dump(exclude_none=True) if config.pod_spec else {},
        origin=services.catalogue.origin(target.full_name),
    )
    job = JobRecord(accepted=AcceptedJob(**dict(request) | decided), inputs=inputs)
    job.warnings = [*translation_warnings(given), *services.commands.warnings(job)]
    if config.dataset_schemas:
        job.warn("The config's dataset_schemas are not applied.", "Each row is checked by encoding it.")
    try:
        check_settings(spec_of(job).updated({"distill.teacher": job.inputs.teacher}))
        Columns.of(spec_of(job).data)
    except SpecError as error:
        raise Invalid(in_api_terms(str(error), {}), "body", "hyperparameters") from None
    return job


def submit(services: "Services", request: JobRequest, wandb_key: str | None, warnings: Sequence[str]) -> str:
    """Validate and store a job, and return its id."""
    job = draft(services, request)
    TraceContextTextMapPropagator().inject(job.inputs.trace)  # this adds nothing unless tracing is on
    job.warnings += [JobWarning(message=warning) for warning in warnings]
    job.warnings += tracker_warnings(job, wandb_key)
    outputs.check_output_is_free(job, services.catalogue, services.data_store, services.entity_store)
    folder = JobFolder(services.settings.home, job.id)
    with folder.try_lock():  # so that the queue cannot end it before its model is registered
        try:
            folder.keep_key(wandb_key)
            services.jobs.add(job)
        except Exception:
            atomic.remove(folder.path)
            raise
        with suppress(Unavailable):  # the queue tries again
            outputs.register_output(job, services.entity_store, "created")
    return job.id


class FoundDataset(NamedTuple):
    name: str
    files_url: str  # pinned to its current commit
    settings: SpecKeys  # how its columns are read


def find_dataset(services: "Services", given: str | DatasetReference) -> FoundDataset:
    if isinstance(given, str):
        name, dataset = given, services.entity_store.dataset(given)
    elif given.name or given.files_url:
        name = f"{given.namespace or DEFAULT_NAMESPACE}/{given.name}" if given.name else ""
        dataset = {"files_url": given.files_url} if given.files_url else services.entity_store.dataset(name)
    else:
        raise Invalid("A dataset needs a name or a files_url.", "body", "dataset")
    for field in ("limit", "split"):
        if dataset.get(field) not in (None, "train", "training"):
            raise Invalid(f"The dataset's {field} would be ignored. Clear it, and upload only the rows to use.")
    if not (dataset.get("hf_endpoint") or "/v1/hf").rstrip("/").endswith("/v1/hf"):  # the Data Store, by any name
        raise Invalid("The dataset's hf_endpoint is never fetched. Clear it, and upload the files to the Data Store.")
    try:
        pinned = services.data_store.pin(dataset["files_url"])
    except NotFound as error:
        raise NotFound(f"{error.detail} A dataset's files must be in the Data Store. Upload them.") from None
    settings = dataset_settings(dataset.get("custom_fields"))
    return FoundDataset(name or Location.parse(pinned).repository.id, pinned, settings)


def dataset_settings(custom_fields: Mapping[str, Any] | None) -> SpecKeys:
    return _settings_in(custom_fields, _DATASET_SETTINGS)


def custom_settings(custom_fields: Mapping[str, Any] | None) -> SpecKeys:
    """Return the custom fields that are settings, by their keys in a spec."""
    return {name.removeprefix(_OURS): value for name, value in (custom_fields or {}).items() if name.startswith(_OURS)}


def _settings_in(custom_fields: Mapping[str, Any] | None, allowed: re.Pattern[str]) -> SpecKeys:
    found = custom_settings(custom_fields)
    if key := next((key for key in found if not allowed.fullmatch(key)), None):
        raise Invalid(f"The custom field {_OURS}{key[:100]} is not a setting that can be given there. Remove it.")
    return found


def _training_option(config: Config, given: Hyperparameters) -> TrainingOption:
    offered = {(option.training_type, option.finetuning_type): option for option in config.training_options}
    if option := offered.get((given.training_type, given.finetuning_type)):
        return option
    pairs = ", ".join(f"{training} with {finetuning}" for training, finetuning in offered) or "nothing"
    asked = f"training_type {given.training_type} with finetuning_type {given.finetuning_type}"
    raise Invalid(f"The config {config.full_name} has no option for {asked}. It has {pairs}.", "body", "config")


def _with_own_layout(option: TrainingOption, layout: SpecKeys, most: int | None) -> TrainingOption:
    """Drop the config's parallel degrees, since the job has its own, and take its number of GPUs if it gives one."""
    gpus = option.gpus
    if "parallel.processes" in layout:
        gpus = Spec().updated(layout).parallel.processes
        if gpus > (most := most or _MOST_GPUS):
            raise Invalid(f"The job asks for {gpus} GPUs, and a job here can have {most}.", "body", "custom_fields")
    nodes = math.ceil(gpus / (option.num_gpus if option.num_nodes > 1 else max(option.num_gpus, _GPUS_PER_NODE)))
    if gpus % nodes:
        raise Invalid(f"{gpus} GPUs cannot be spread evenly over {nodes} nodes.", "body", "custom_fields")
    kept = option.model_dump(include={"training_type", "finetuning_type", "micro_batch_size"})
    return TrainingOption(**kept, num_gpus=gpus // nodes, num_nodes=nodes)


def translate(given: Hyperparameters, data: DatasetParameters, config: Config) -> SpecKeys:
    """Turn resolved hyperparameters into Spec keys, or raise `SpecError`."""
    _check_types(given)
    if given.lora:
        _check_other_keys(given.lora)
    settings = {
        "method": "lora" if given.uses_lora else "full",
        "objective": TRAINING_OBJECTIVES[given.training_type],
        "lora.targets": as_megatron_means(given.lora.target_modules or None) if given.lora else None,
        **_data_keys(data, config),
        **_training_keys(given, config.training_precision or "bf16"),
    }
    if given.training_type == "dpo" and given.dpo:
        _check_dpo(given.dpo)
    if given.training_type == "grpo" and given.grpo:
        _check_grpo(given.grpo, given.batch_size or 1)
        settings["grpo.scale_rewards"] = "group" if given.grpo.normalize_rewards else "none"
    for section in filter(None, (given, data, given.lora, given.sft, given.dpo, given.grpo)):
        settings |= {key: getattr(section, name) for name, key in section.spec_keys().items()}
    return {key: value for key, value in settings.items() if value is not None}


def _check_types(given: Hyperparameters) -> None:
    if given.finetuning_type == "p_tuning":
        raise SpecError("finetuning_type: p_tuning is not supported. Use lora, lora_merged or all_weights.")
    chosen = {given.training_type, "lora" if given.uses_lora else None}
    for name, section in given.model_dump(exclude_none=True).items():
        if isinstance(section, dict) and section and name not in chosen:
            types = f"training_type {given.training_type} and finetuning_type {given.finetuning_type}"
            raise SpecError(f"{name}: these hyperparameters would do nothing with {types}. Leave them out.")
    if given.training_type == "distillation" and not given.distillation:
        raise SpecError("distillation.teacher is needed for training_type distillation. Name a target.")


def _check_other_keys(given: LoraParameters) -> None:
    """Check the extra keys of `lora`. llama-stack always sends its layer choices, so those only get a warning."""
    others = {name: value for name, value in (given.model_extra or {}).items() if value is not None}
    for name in others.keys() - {*_LLAMA_STACKS_LAYERS, "rank"}:
        if name != "quantize_base" or others[name]:
            keys = ", ".join(LoraParameters.model_fields)
            raise SpecError(f"lora.{name[:100]} would do nothing. Leave it out; the keys of lora are {keys}.")
    if others.get("rank", given.adapter_dim) != given.adapter_dim:
        raise SpecError("lora.rank would do nothing. Give the rank as lora.adapter_dim.")


def _data_keys(given: DatasetParameters, config: Config) -> SpecKeys:
    for name, value in given.model_dump(exclude={"tools", "max_skipped"}).items():
        if value:
            raise SpecError(f"dataset_parameters.{name} is for embedding models, which are not supported.")
    if config.chat_prompt_template and "{%" not in config.chat_prompt_template:  # the Spec would take it for a path
        raise SpecError("chat_prompt_template should be the text of a Jinja template that loops over `messages`.")
    if config.prompt_template:
        PromptTemplate.parse(config.prompt_template, "prompt_template")
    tools = [
        tool if tool.get("type") else {"type": "function", "function": tool["function"]} for tool in given.tools or ()
    ]
    return {
        "data.format": "customizer",
        "data.confined": True,
        "data.max_length": config.max_seq_length,
        "data.validation": 0.1,
        "data.template": config.chat_prompt_template or None,
        "data.prompt_template": config.prompt_template or None,
        "data.tools": tools or None,
    }


def _training_keys(given: Hyperparameters, precision: str) -> SpecKeys:
    if precision not in _PRECISIONS:
        raise SpecError(f"precision: training in {precision} is not supported. Use one of {', '.join(_PRECISIONS)}.")
    if given.min_learning_rate and not given.uses_cosine:
        raise SpecError(f"min_learning_rate would do nothing with optimizer {given.optimizer}. Leave it out.")
    if (given.min_learning_rate or 0) > (given.learning_rate or 0):
        raise SpecError(f"min_learning_rate must not be above learning_rate, which is {given.learning_rate}.")
    interval = given.val_check_interval or 1.0
    if interval > 1 and interval != int(interval):
        raise SpecError("val_check_interval should be a whole number of steps, or a share of an epoch up to 1.")
    return _PRECISIONS[precision] | {
        "train.schedule": "cosine" if given.uses_cosine else "constant",
        "train.optimizer": "adamw" if given.uses_adamw else "adam",
        "train.max_steps": max(given.max_steps or 0, 0) or None,
        "train.validate_every": int(interval) if interval > 1 else 0,
        "train.validate_epochs": min(interval, 1.0),
        "train.patience_epochs": 10,
        "train.min_gain": 0.001,
        "train.keep_checkpoints": 1,  # and the best, which is the one to publish
    }


def _check_dpo(given: DpoParameters) -> None:
    if not (given.preference_loss_weight or given.sft_loss_weight):
        raise SpecError("dpo.preference_loss_weight and dpo.sft_loss_weight are both 0, so nothing would be learned.")
    for name, weight in given.ineffective().items():
        raise SpecError(f"dpo.{name} would do nothing while dpo.{weight} is 0. Raise that, or leave this out.")


def _check_grpo(given: GrpoParameters, prompts: int) -> None:
    if given.environment:
        raise SpecError(
            "grpo.environment: NeMo Gym's environments are not run. Leave it out, and set grpo.reward to a metric that "
            "compares an answer with the row's own, such as boxed."
        )
    if given.num_prompts_per_step not in (None, prompts):
        raise SpecError("grpo.num_prompts_per_step and batch_size both count a step's prompts. Give only one.")
    if prompts * (given.num_generations_per_prompt or 1) > _MOST_ANSWERS:
        raise SpecError(f"batch_size times grpo.num_generations_per_prompt is over {_MOST_ANSWERS:,}. Lower one.")


def translation_warnings(given: Hyperparameters) -> Iterator[JobWarning]:
    others = (given.lora and given.lora.model_extra) or {}
    if ignored := ", ".join(f"lora.{name}" for name in _LLAMA_STACKS_LAYERS if name in others):
        yield JobWarning(message=f"Ignored: {ignored}.", explanation="lora.target_modules chooses the layers.")
    if not given.sequence_packing_enabled:
        yield JobWarning(
            message="With sequence_packing_enabled false, each row runs alone, which is slower.",
            explanation="Packed rows do not see each other and a step has the same rows, so packing loses nothing.",
        )
