"""Putting a job's export in the Data Store, with nothing of this server's in it and nothing of its users' lost."""

import filecmp
import json
import shlex
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tunewright.errors import TunewrightError
from tunewright.inference.orders import VLLM_FOLDER
from tunewright.runs import atomic
from tunewright.runs.folder import read_exports
from tunewright.service.console.scratch import scratch
from tunewright.service.jobs import outputs
from tunewright.service.jobs.folder import JobFolder
from tunewright.service.jobs.job import Job
from tunewright.service.problems import NotFound
from tunewright.service.stores.files.digests import sha256_of, weights_digest
from tunewright.service.stores.protocols import DataStore

_CARD, _CARD_BESIDE_THEIRS, _REPLACED = "README.md", "MODEL_CARD.md", "replaced"


@dataclass(frozen=True)
class Published:
    fields: dict[str, str]  # for the model's custom fields
    notes: list[str]


def publish(job: Job, folder: JobFolder, files: DataStore) -> Published:
    """Safe to repeat. vLLM's layout has a branch of its own, so that nobody has to download both."""
    url, for_vllm = outputs.files_url(job), folder.output.with_name(f"{folder.output.name}-{VLLM_FOLDER}")
    if (folder.output / VLLM_FOLDER).is_dir():
        (folder.output / VLLM_FOLDER).rename(for_vllm)
    exports, fields, notes = {url: folder.output}, dict[str, str](), list[str]()
    if for_vllm.is_dir():
        fields["vllm_files_url"] = outputs.vllm_files_url(job)
        exports[fields["vllm_files_url"]] = for_vllm
    for address, export in exports.items():
        _hide_paths(job, folder, export)
        notes += _make_way(export, address, files, folder.home)
        files.publish(export, address)
    if digest := weights_digest(files.digests(files.pin(url))):
        fields["published_weights"] = digest
    return Published(fields, notes)


def _hide_paths(job: Job, folder: JobFolder, export: Path) -> None:
    """An export names its base, its data and itself by the folders of this server, or of a pod."""
    if (config := export / "adapter_config.json").exists():
        base = dict(zip(("base_model_name_or_path", "revision"), job.order.origin, strict=True))
        atomic.write_text(config, json.dumps(json.loads(config.read_bytes()) | base, indent=2) + "\n")
    if (card := export / _CARD).exists():
        text = card.read_text("utf-8")
        for path, name in sorted(_public_names(job, folder).items(), key=lambda entry: -len(entry[0])):
            for spelled in (shlex.quote, lambda plain: plain.replace("'", "''"), str):  # for a shell, YAML and prose
                text = text.replace(spelled(path), spelled(name))
        model, revision = job.order.origin
        command = shlex.join(["vllm", "serve", model])
        if revision and "--revision" not in text:
            text = text.replace(f"{command} ", f"{command} --revision {shlex.quote(revision)} ")
        atomic.write_text(card, text)


def _public_names(job: Job, folder: JobFolder) -> dict[str, str]:
    names = {**job.model_folders, str(folder.data): job.accepted.dataset, str(folder.run.path): job.id}
    names |= dict.fromkeys((str(folder.output), str(folder.output / VLLM_FOLDER)), ".")
    names |= {path: job.order.origin[0] for path, target in job.model_folders.items() if target == job.order.target}
    with suppress(TunewrightError):  # these are as the commands saw them
        spec = folder.run.spec
        names |= {spec.distill.teacher or "": job.order.teacher or "", spec.data.path: job.accepted.dataset}
        names |= {spec.model.path: job.order.origin[0], **{one["path"]: "." for one in read_exports(folder.run)}}
    return {path: name for path, name in names.items() if path} | {f"{folder.home}/": ""}


def _make_way(export: Path, url: str, files: DataStore, home: Path) -> list[str]:
    """For the files that users have put on the branch under our names. Their card stays, and the others move."""
    try:
        digests = files.digests(pinned := files.pin(url))
    except NotFound:
        return []
    for name in sorted(file.name for file in export.iterdir() if file.is_file() and file.name in digests):
        if digests[name] and digests[name] == sha256_of(export / name):
            continue
        with scratch(home) as place:
            files.fetch(f"{pinned}/{name}", place / "theirs")
            if filecmp.cmp(theirs := place / "theirs" / name, export / name, shallow=False):
                continue
            if name == _CARD:
                (export / name).replace(export / _CARD_BESIDE_THEIRS)
            else:
                (export / _REPLACED).mkdir(exist_ok=True)
                theirs.replace(export / _REPLACED / name)
    notes = [f"{url} already had {file.name}, which is now in {_REPLACED}/." for file in export.glob(f"{_REPLACED}/*")]
    if (export / _CARD_BESIDE_THEIRS).exists():
        notes.append(f"{url} already had a {_CARD}, so the model card is {_CARD_BESIDE_THEIRS}.")
    return notes
