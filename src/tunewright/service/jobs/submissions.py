"""Accepting a job: validating its request, and translating Customizer's hyperparameters to the Spec's keys.

Whatever can be refused without reading the rows is refused here, and a hyperparameter either takes effect or is refused
by name. The queue later adds `model.path`, `distill.teacher`, `parallel.*` and `data.path`, which is the dataset's
folder. Training finds its files there, and holds out a validation share only if there are no validation files.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from fastapi import HTTPException

from tunewright.config.matrix_names import as_megatron_means
from tunewright.data.columns import PromptTemplate
from tunewright.errors import SpecError
from tunewright.plan.validate import check_settings
from tunewright.runs import atomic
from tunewright.service.api import DEFAULT_NAMESPACE, Conflict, Invalid, NotFound, Unavailable, new_id
from tunewright.service.catalogue.catalogue import Catalogue
from tunewright.service.catalogue.schemas import Config, TrainingOption
from tunewright.service.datastore.base import DataStore
from tunewright.service.entities import EntityStore
from tunewright.service.jobs import db, outputs
from tunewright.service.jobs.commands import Commands, JobFolder, current_trace, in_api_terms, spec_of, tracker_warnings
from tunewright.service.jobs.db import JobStore
from tunewright.service.jobs.job import JobInputs, JobRecord
from tunewright.service.jobs.schemas import (
    AcceptedJob,
    ConfigSnapshot,
    DatasetParameters,
    DatasetReference,
    DpoParameters,
    Hyperparameters,
    JobRequest,
    JobWarning,
    LoraParameters,
)

MAX_UNFINISHED = 10_000
SpecKeys = dict[str, Any]
_OBJECTIVES = {"sft": "sft", "dpo": "dpo", "distillation": "distill"}
_LLAMA_STACKS_LAYERS = ("lora_attn_modules", "apply_lora_to_mlp", "apply_lora_to_output")
_PRECISIONS: dict[str, SpecKeys] = {
    "bf16": {},
    "bf16-mixed": {},
    "fp32": {"train.dtype": "float32"},
    "fp8-mixed": {"train.matmul": "fp8"},
}


class Submissions:
    def __init__(
        self, jobs: JobStore, catalogue: Catalogue, files: DataStore, entities: EntityStore, commands: Commands
    ) -> None:
        self._jobs, self._catalogue, self._files, self._entities = jobs, catalogue, files, entities
        self._commands = commands

    def draft(self, request: JobRequest) -> JobRecord:
        """Build the job that `submit` would store, without storing it. `commands.spec_of` gives its spec."""
        config, target = self._catalogue.config(request.config)
        given, job_id = request.hyperparameters.resolved(), new_id("cust")
        try:
            translation = translate(
                given,
                request.dataset_parameters,
                max_seq_length=config.max_seq_length,
                precision=config.training_precision,
                prompt_template=config.prompt_template,
                chat_prompt_template=config.chat_prompt_template,
            )
        except SpecError as error:
            raise Invalid(str(error), "body", "hyperparameters") from None
        option = _training_option(config, given)
        dataset, files_url = self._dataset(request.dataset)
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
                prompt_template=config.prompt_template,
            ),
            "dataset": dataset,
            "hyperparameters": given,
            "namespace": namespace,
            "output_model": output if "@" in output else f"{output}@{job_id}",
        }
        inputs = JobInputs(
            settings=translation.settings,
            export=translation.export,
            files_url=files_url,
            target=target.full_name,
            teacher=self._catalogue.target(given.distillation.teacher).full_name if given.distillation else None,
            parameters=target.num_parameters,
            pod_spec=config.pod_spec.model_dump(exclude_none=True) if config.pod_spec else {},
            origin=self._catalogue.origin(target.full_name),
        )
        job = JobRecord(accepted=AcceptedJob(**dict(request) | decided), inputs=inputs)
        warnings = [*translation.warnings, *self._commands.warnings(job)]
        if config.dataset_schemas:
            warnings.append(("The config's dataset_schemas are not applied.", "Each row is checked by encoding it."))
        job.warnings = [JobWarning(message=message, explanation=explanation) for message, explanation in warnings]
        try:
            check_settings(spec_of(job))
        except SpecError as error:
            raise Invalid(in_api_terms(str(error), {}), "body", "hyperparameters") from None
        return job

    def submit(self, request: JobRequest, wandb_key: str | None, warnings: Sequence[str] = ()) -> str:
        """Validate and store a job, and return its id."""
        job = self.draft(request)
        job.inputs.trace = current_trace()
        job.warnings += [JobWarning(message=warning) for warning in warnings]
        job.warnings += tracker_warnings(job, wandb_key)
        outputs.check_output_is_free(job, self._catalogue, self._files, self._entities)
        folder = JobFolder(self._commands.home, job.id)
        with folder.try_lock():  # so that the queue cannot end it before its model is registered
            try:
                folder.keep_key(wandb_key)
                self._store(job)
            except Exception:
                atomic.remove(folder.path)
                raise
            with suppress(Unavailable):  # the queue tries again
                outputs.register_output(job, self._entities, "created")
        return job.id

    def _store(self, job: JobRecord) -> None:
        with self._jobs.database.write() as connection:
            if other := db.job_producing(connection, job.accepted.output_model):
                raise Conflict(f"The job {other} is already making {job.accepted.output_model}.")
            if db.count_unfinished(connection) >= MAX_UNFINISHED:
                raise HTTPException(429, f"{MAX_UNFINISHED:,} jobs are unfinished. Wait, or cancel some.")
            connection.execute(db.jobs.insert().values(db.columns_of(job)))

    def _dataset(self, given: str | DatasetReference) -> tuple[str, str]:
        """Return the dataset's name, and the URL of its files pinned to their current commit."""
        name: str | None
        if isinstance(given, str):
            name, files_url = given, None
        elif given.name or given.files_url:
            name, files_url = given.name and f"{given.namespace or DEFAULT_NAMESPACE}/{given.name}", given.files_url
        else:
            raise Invalid("A dataset needs a name or a files_url.", "body", "dataset")
        dataset = {"files_url": files_url} if files_url else self._entities.dataset(name or "")
        for field in ("limit", "split"):
            if dataset.get(field) not in (None, "train", "training"):
                raise Invalid(f"The dataset's {field} would be ignored. Clear it, and upload only the rows to use.")
        if not (dataset.get("hf_endpoint") or "/v1/hf").rstrip("/").endswith("/v1/hf"):  # the Data Store, by any name
            raise Invalid(
                "The dataset's hf_endpoint is never fetched. Clear it, and upload the files to the Data Store."
            )
        try:
            pinned = self._files.pin(dataset["files_url"])
        except NotFound as error:
            raise NotFound(f"{error.detail} A dataset's files must be in the Data Store. Upload them.") from None
        return name or pinned.removeprefix("hf://").removeprefix("datasets/").partition("@")[0], pinned


def _training_option(config: Config, given: Hyperparameters) -> TrainingOption:
    offered = {(option.training_type, option.finetuning_type): option for option in config.training_options}
    if option := offered.get((given.training_type, given.finetuning_type)):
        return option
    pairs = ", ".join(f"{training} with {finetuning}" for training, finetuning in offered) or "nothing"
    asked = f"training_type {given.training_type} with finetuning_type {given.finetuning_type}"
    raise Invalid(f"The config {config.full_name} has no option for {asked}. It has {pairs}.", "body", "config")


@dataclass(frozen=True)
class Translation:
    settings: SpecKeys
    export: Literal["peft", "merged"]
    warnings: tuple[tuple[str, str], ...]  # each a message and its explanation


def translate(
    hyperparameters: Hyperparameters,
    dataset_parameters: DatasetParameters | None,
    *,
    max_seq_length: int,
    precision: str | None,
    prompt_template: str | None,
    chat_prompt_template: str | None,
) -> Translation:
    """Turn hyperparameters into Spec keys, or raise `SpecError`. Unless they are `resolved`, the seed is random."""
    given = hyperparameters.resolved()
    _check_types(given)
    if given.lora:
        _check_other_keys(given.lora)
    settings = {
        "method": "lora" if given.uses_lora else "full",
        "objective": _OBJECTIVES[given.training_type],
        "data.format": "customizer",
        "data.confined": True,
        "data.max_length": max_seq_length,
        "data.validation": 0.1,
        "data.packing": given.sequence_packing_enabled,
        **_data_keys(dataset_parameters or DatasetParameters(), prompt_template, chat_prompt_template),
        **_precision_keys(precision),
        **_optimizer_keys(given),
        **_duration_keys(given),
        **(_lora_keys(given.lora) if given.uses_lora and given.lora else {}),
        **({f"train.{name}": share for name, share in given.sft} if given.sft else {}),
        **(_dpo_keys(given.dpo) if given.training_type == "dpo" and given.dpo else {}),
    }
    export: Literal["peft", "merged"] = "peft" if given.finetuning_type == "lora" else "merged"
    return Translation(
        {key: x for key, x in settings.items() if x is not None}, export, tuple(_translation_warnings(given))
    )


def _check_types(given: Hyperparameters) -> None:
    if given.finetuning_type == "p_tuning":
        raise SpecError("finetuning_type: p_tuning is not supported. Use lora, lora_merged or all_weights.")
    if given.training_type == "grpo":
        raise SpecError("training_type: grpo is not supported. Use sft, dpo or distillation.")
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
        if name not in ("use_dora", "quantize_base") or others[name]:
            keys = ", ".join(LoraParameters.model_fields)
            raise SpecError(f"lora.{name[:100]} would do nothing. Leave it out; the keys of lora are {keys}.")
    if others.get("rank", given.adapter_dim) != given.adapter_dim:
        raise SpecError("lora.rank would do nothing. Give the rank as lora.adapter_dim.")


def _data_keys(given: DatasetParameters, template: str | None, chat_template: str | None) -> SpecKeys:
    for name, value in given.model_dump(exclude={"tools", "max_skipped"}).items():
        if value:
            raise SpecError(f"dataset_parameters.{name} is for embedding models, which are not supported.")
    if chat_template and "{%" not in chat_template:  # the Spec would take it for a file's name
        raise SpecError("chat_prompt_template should be the text of a Jinja template that loops over `messages`.")
    if template:
        PromptTemplate.parse(template, "prompt_template")
    tools = [
        tool if tool.get("type") else {"type": "function", "function": tool["function"]} for tool in given.tools or ()
    ]
    return {
        "data.template": chat_template or None,
        "data.prompt_template": template or None,
        "data.tools": tools or None,
        "data.max_skipped": given.max_skipped,
    }


def _precision_keys(precision: str | None) -> SpecKeys:
    if precision and precision not in _PRECISIONS:
        raise SpecError(f"precision: training in {precision} is not supported. Use one of {', '.join(_PRECISIONS)}.")
    return _PRECISIONS[precision or "bf16"]


def _optimizer_keys(given: Hyperparameters) -> SpecKeys:
    if given.min_learning_rate and not given.uses_cosine:
        raise SpecError(f"min_learning_rate would do nothing with optimizer {given.optimizer}. Leave it out.")
    if (given.min_learning_rate or 0) > (given.learning_rate or 0):
        raise SpecError(f"min_learning_rate must not be above learning_rate, which is {given.learning_rate}.")
    return {
        "train.lr": given.learning_rate,
        "train.min_lr": given.min_learning_rate,
        "train.schedule": "cosine" if given.uses_cosine else "constant",
        "train.warmup_steps": given.warmup_steps,
        "train.optimizer": "adamw" if given.uses_adamw else "adam",
        "train.beta1": given.adam_beta1,
        "train.beta2": given.adam_beta2,
        "train.weight_decay": given.weight_decay,
    }


def _duration_keys(given: Hyperparameters) -> SpecKeys:
    interval = given.val_check_interval or 1.0
    if interval > 1 and interval != int(interval):
        raise SpecError("val_check_interval should be a whole number of steps, or a share of an epoch up to 1.")
    return {
        "train.epochs": given.epochs,
        "train.max_steps": max(given.max_steps or 0, 0) or None,
        "train.batch_size": given.batch_size,
        "train.seed": given.seed,
        "train.validate_every": int(interval) if interval > 1 else 0,
        "train.validate_epochs": min(interval, 1.0),
        "train.patience_epochs": 10,
        "train.min_gain": 0.001,
        "train.keep_checkpoints": 1,  # and the best, which is the one to publish
    }


def _lora_keys(given: LoraParameters) -> SpecKeys:
    return {
        "lora.rank": given.adapter_dim,
        "lora.alpha": given.alpha,
        "lora.dropout": given.adapter_dropout,
        "lora.targets": as_megatron_means(given.target_modules or None),
    }


def _dpo_keys(given: DpoParameters) -> SpecKeys:
    if not (given.preference_loss_weight or given.sft_loss_weight):
        raise SpecError("dpo.preference_loss_weight and dpo.sft_loss_weight are both 0, so nothing would be learned.")
    for name, weight in given.ineffective().values():
        raise SpecError(f"dpo.{name} would do nothing while dpo.{weight} is 0. Raise that, or leave this out.")
    return {
        "dpo.beta": given.ref_policy_kl_penalty,
        "dpo.preference_weight": given.preference_loss_weight,
        "dpo.sft_weight": given.sft_loss_weight,
        "dpo.average_preference": given.preference_average_log_probs,
        "dpo.average_sft": given.sft_average_log_probs,
        "train.max_grad_norm": given.max_grad_norm,
    }


def _translation_warnings(given: Hyperparameters) -> Iterator[tuple[str, str]]:
    others = (given.lora and given.lora.model_extra) or {}
    if ignored := ", ".join(f"lora.{name}" for name in _LLAMA_STACKS_LAYERS if name in others):
        yield f"Ignored: {ignored}.", "lora.target_modules chooses the layers."
    if not given.sequence_packing_enabled:
        yield (
            "With sequence_packing_enabled false, each row runs alone, which is slower.",
            "Packed rows do not see each other and a step has the same rows, so packing loses nothing.",
        )
