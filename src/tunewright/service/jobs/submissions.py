"""Accepting a job. Whatever can be refused without reading the rows is refused here."""

from collections.abc import Sequence
from contextlib import suppress

from fastapi import HTTPException

from tunewright.errors import SpecError
from tunewright.plan.validate import check_settings
from tunewright.runs import atomic
from tunewright.service.catalogue.catalogue import Catalogue
from tunewright.service.catalogue.objects import Config, TrainingOption
from tunewright.service.jobs import environment, ledger, outputs
from tunewright.service.jobs.commands import Commands, spec_of
from tunewright.service.jobs.folder import JobFolder
from tunewright.service.jobs.hyperparameters import Hyperparameters
from tunewright.service.jobs.job import Job, Order
from tunewright.service.jobs.ledger import Ledger
from tunewright.service.jobs.objects import Accepted, DatasetReference, JobRequest, JobWarning, Snapshot
from tunewright.service.jobs.translation import translate
from tunewright.service.jobs.wording import in_api_terms
from tunewright.service.problems import Conflict, Invalid, NotFound, Unavailable
from tunewright.service.stores.protocols import DataStore, EntityStore
from tunewright.service.wire import DEFAULT_NAMESPACE, new_id

MOST_UNFINISHED = 10_000


class Submissions:
    def __init__(
        self, jobs: Ledger, catalogue: Catalogue, files: DataStore, entities: EntityStore, commands: Commands
    ) -> None:
        self._jobs, self._catalogue, self._files, self._entities = jobs, catalogue, files, entities
        self._commands = commands

    def draft(self, request: JobRequest) -> Job:
        """The job that `submit` would store. `commands.spec_of` gives its spec."""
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
        option, (dataset, files_url) = _option(config, given), self._dataset(request.dataset)
        namespace, base_model = request.namespace or DEFAULT_NAMESPACE, target.base_model or target.full_name
        output = request.output_model or f"{namespace}/{base_model.rpartition('/')[2].partition('@')[0]}"
        decided = {
            "id": job_id,
            "config": config.full_name,
            "config_snapshot": Snapshot(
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
        order = Order(
            settings=translation.settings,
            export=translation.export,
            files_url=files_url,
            target=target.full_name,
            teacher=self._catalogue.target(given.distillation.teacher).full_name if given.distillation else None,
            parameters=target.num_parameters,
            pod_spec=config.pod_spec.model_dump(exclude_none=True) if config.pod_spec else {},
            origin=self._catalogue.origin(target.full_name),
        )
        job = Job(accepted=Accepted(**dict(request) | decided), order=order)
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
        """The job's id, once it is safely stored."""
        job = self.draft(request)
        job.order.trace = environment.present_trace()
        job.warnings += [JobWarning(message=warning) for warning in warnings]
        job.warnings += environment.warnings(job, wandb_key)
        outputs.check_vacant(job, self._catalogue, self._files, self._entities)
        folder = JobFolder(self._commands.home, job.id)
        with folder.turn():  # so that the queue cannot end it before its model is registered
            try:
                folder.keep_key(wandb_key)
                self._store(job)
            except Exception:
                atomic.remove(folder.path)
                raise
            with suppress(Unavailable):  # the queue tries again
                outputs.register(job, self._entities, "created")
        return job.id

    def _store(self, job: Job) -> None:
        with self._jobs.database.write() as connection:
            if other := ledger.maker_of(connection, job.accepted.output_model):
                raise Conflict(f"The job {other} is already making {job.accepted.output_model}.")
            if ledger.count_unfinished(connection) >= MOST_UNFINISHED:
                raise HTTPException(429, f"{MOST_UNFINISHED:,} jobs are unfinished. Wait, or cancel some.")
            connection.execute(ledger.jobs.insert().values(ledger.columns_of(job)))

    def _dataset(self, given: str | DatasetReference) -> tuple[str, str]:
        """Its name, and its files as they are now."""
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


def _option(config: Config, given: Hyperparameters) -> TrainingOption:
    offered = {(option.training_type, option.finetuning_type): option for option in config.training_options}
    if option := offered.get((given.training_type, given.finetuning_type)):
        return option
    pairs = ", ".join(f"{training} with {finetuning}" for training, finetuning in offered) or "nothing"
    asked = f"training_type {given.training_type} with finetuning_type {given.finetuning_type}"
    raise Invalid(f"The config {config.full_name} has no option for {asked}. It has {pairs}.", "body", "config")
