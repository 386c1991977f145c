"""Getting one model's files, from the Data Store or a hub."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tunewright.config.hub import network_fault, time_limits
from tunewright.errors import ModelError
from tunewright.runs import atomic
from tunewright.service import problems
from tunewright.service.catalogue import checkpoints
from tunewright.service.catalogue.sources import Source
from tunewright.service.problems import NotFound, Unavailable
from tunewright.service.stores.protocols import DataStore


def pinned_in_store(source: Source, store: DataStore) -> str | None:
    """None if the hub is to be asked instead."""
    try:
        return store.pin(source.store_url) if source.store_url else None
    except NotFound as error:
        if source.repository:
            return None
        raise ModelError(f"{error.detail} Without hf_endpoint, hf:// names a model in the Data Store.") from None


def from_store(store: DataStore, pinned_url: str, folder: Path) -> None:
    atomic.remove(folder)
    store.fetch(pinned_url, folder)
    _keep_only(folder, {file.name for file in folder.iterdir() if checkpoints.is_wanted(file.name)})
    _refuse(pinned_url, checkpoints.fault(folder) or checkpoints.objection(folder))


def in_hub_cache(source: Source) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    if source.endpoint or not source.repository:
        return None
    with _explained(source):
        config = try_to_load_from_cache(source.repository, "config.json", revision=source.revision)
    if not isinstance(config, str) or checkpoints.fault(folder := Path(config).absolute().parent):
        return None
    _refuse(source.repository, checkpoints.objection(folder))
    return folder


def from_hub(source: Source, folder: Path, report: Callable[[str], None]) -> None:
    """Files that an earlier attempt finished are kept. `report` is told the progress, and may raise to stop it."""
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    name = source.repository or ""
    hub = HfApi(source.endpoint, token=False if source.endpoint else None)  # HF_TOKEN is for the hub and its mirror
    with _explained(source):
        commit = hub.model_info(name, revision=source.revision, timeout=30).sha
        listed = [entry for entry in hub.list_repo_tree(name, revision=commit) if isinstance(entry, RepoFile)]
    sizes = {file.path: file.size for file in listed if checkpoints.is_wanted(file.path)}
    _refuse(name, checkpoints.absence(set(sizes)))
    folder.mkdir(exist_ok=True)
    for broken_off in folder.rglob("*.incomplete"):
        broken_off.unlink()
    _check_room(folder, sum(size for file, size in sizes.items() if not (folder / file).exists()))

    def download(files: list[str]) -> None:
        for file in files:
            done = sum(size for other, size in sizes.items() if (folder / other).exists())
            report(f"{done / 1e9:.2f} of {sum(sizes.values()) / 1e9:.2f} GB is here.")
            with _explained(source):
                hub.hf_hub_download(name, file, revision=commit, local_dir=folder)

    weights = sorted(file for file in sizes if file.endswith(".safetensors"))
    download([file for file in sizes if file not in weights])
    _refuse(name, checkpoints.objection(folder))
    download(weights)
    _keep_only(folder, set(sizes))
    _refuse(name, checkpoints.fault(folder))


def _keep_only(folder: Path, files: set[str]) -> None:
    for entry in folder.iterdir():
        if entry.name not in files or entry.is_dir():
            atomic.remove(entry)


def _refuse(name: str, fault: str | None) -> None:
    if fault:
        raise ModelError(f"{name} {fault}.")


def _check_room(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise Unavailable(f"It needs {needed / 1e9:.1f} GB more, and the server's disk has {free / 1e9:.1f} GB free.")


@contextmanager
def _explained(source: Source) -> Iterator[None]:
    """The client's own words are never passed on: they may quote a token, or a mirror's password."""
    from huggingface_hub import errors

    name, hub = source.repository, source.endpoint or "the hub"
    try:
        with time_limits():
            yield
    except errors.GatedRepoError:
        remedy = "Accept its terms on the hub, and start the server with that account's token in HF_TOKEN."
        raise ModelError(f"{name} is gated. {remedy}") from None
    except errors.RevisionNotFoundError:
        raise ModelError(f"{name} has no revision {source.revision} on {hub}. Correct model_uri.") from None
    except errors.RepositoryNotFoundError:
        places = f"the Data Store or on {hub}" if source.store_url else f"the models of {hub}"
        remedy = "Check the name. For a private model, start the server with HF_TOKEN."
        raise ModelError(f"{name} is not in {places}. {remedy}") from None
    except errors.HFValidationError:
        raise ModelError(f"{name} is not a name that a hub can have. Correct model_uri.") from None
    except Exception as error:
        if problems.is_full_disk(error):
            raise
        remedy = "Or name a mirror in HF_ENDPOINT, or fill its model_path."
        raise ModelError(f"{name} could not be downloaded from {hub}: {network_fault(error)} {remedy}") from None
