"""A target's files: where they may come from, how they are downloaded and checked, and their digests.

A function whose name ends in `_problem` returns None, or what is wrong as the rest of a sentence about the folder.
"""

import hashlib
import json
import os
import re
import shutil
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from tunewright.config.hub import SIDE_FILES, WEIGHT_FILES, check_inert, network_fault, read_json, time_limits
from tunewright.errors import ModelError
from tunewright.runs import atomic
from tunewright.service.api import Invalid, NotFound, Unavailable, is_full_disk
from tunewright.service.catalogue.schemas import CatalogueFile, ModelSource, NewTarget, TargetRecord
from tunewright.service.datastore import DataStore
from tunewright.service.tasks import try_lock

PUBLIC_HUB = "https://huggingface.co"
_WORD = r"[A-Za-z0-9_][A-Za-z0-9_.@+-]{0,254}"
_RELATIVE_PATH = re.compile(rf"{_WORD}(/{_WORD})*")
_HF_URI = re.compile(r"hf://(?:models/(?=[^@]+/))?((\w[\w.+-]*)/\w[\w.+-]*)(?:@(\w[\w.@+-]*))?", re.ASCII)
# NGC's own checkpoints are in NeMo's format, so the models in NVIDIA's catalogues come from Hugging Face instead.
_NGC_EQUIVALENTS = {
    "llama-3-70b-instruct-nemo": "meta-llama/Meta-Llama-3-70B-Instruct",
    "llama-3_1-8b-instruct-nemo": "meta-llama/Llama-3.1-8B-Instruct",
    "llama-3_1-70b-instruct-nemo": "meta-llama/Llama-3.1-70B-Instruct",
    "llama-3_2-1b": "meta-llama/Llama-3.2-1B",
    "llama-3_2-1b-embedding-base": "nvidia/llama-nemotron-embed-1b-v2",
    "llama-3_2-1b-instruct": "meta-llama/Llama-3.2-1B-Instruct",
    "llama-3_2-3b-instruct": "meta-llama/Llama-3.2-3B-Instruct",
    "llama-3_3-70b-instruct": "meta-llama/Llama-3.3-70B-Instruct",
    "nemotron-nano-3_1-8b": "nvidia/Llama-3.1-Nemotron-Nano-8B-v1",
    "nemotron-super-3_3-49b": "nvidia/Llama-3_3-Nemotron-Super-49B-v1",
    "phi-4": "microsoft/phi-4",
}
_INDEX = "model.safetensors.index.json"
_VOCABULARIES = ("tokenizer.json", "*.model", "vocab.*", "*.tiktoken", "tekken.json")
_MAX_JSON_BYTES = 64 * 2**20
_UNTRAINABLE = {
    "llama_bidirec": "holds an embedding model, and those are not supported",
    "nemotron-nas": "holds a DeciLM model, which only its own code can build, and a model's code is never run",
}
_HASH_WHOLE_UP_TO = 2 * 2**30  # bytes of weights
_SAMPLE, _MAX_HEADER_BYTES = 1024, 2**27
_VOCABULARY = ("tokenizer*.json", "*_tokens*.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken", "tekken.json")
_PARTS = {  # by their names in a model's custom fields: what each is called, and its files
    "base_tensors": ("weights", (WEIGHT_FILES,)),
    "base_config": ("config.json", ("config.json",)),
    "base_tokenizer": ("tokenizer", _VOCABULARY),
    "base_processor": ("image processor", ("*processor_config.json",)),
    "base_template": ("chat template", ("chat_template.*", "additional_chat_templates/*", "*r_config.json")),
}
Stamp = tuple[Path, int, int, int]


class ModelFolders:
    """The folders that hold targets' files.

    The operator fills `models`. Downloads are kept apart, where no request can name them, and only they are ever
    deleted.
    """

    def __init__(self, home: Path) -> None:
        self.models = home / "models"
        self.downloads = self.models / ".downloads"

    def find(self, target: TargetRecord) -> Path | None:
        """Return the first folder that holds the whole model."""
        others = (self.models / folder for folder in (target.cached, target.source.folder) if folder)
        return next((one for one in (self.downloads / target.download, *others) if not folder_problem(one)), None)

    def with_status(self, target: TargetRecord, *, retry: bool = False) -> TargetRecord:
        """Return the target with the status that its files give it. `retry` makes a failed download pending."""
        if found := self.find(target):
            is_filled = target.source.is_remote and found == self.models / target.source.folder
            note = "Its files are those at model_path, so model_uri is not used." if is_filled else None
            return target.model_copy(update={"status": "ready", "status_detail": note, "model_type": "hf"})
        if not target.enabled:
            status = "created" if target.status in ("created", "ready", "failed") else "cancelled"
            return target.model_copy(update={"status": status, "status_detail": None})
        if not target.source.is_remote:
            detail = _no_source_message(target, folder_problem(self.models / target.source.folder) or "is changing")
            return target.model_copy(update={"status": "failed", "status_detail": detail})
        if target.status in ("pending", "downloading") or (target.status == "failed" and not retry):
            return target
        return target.model_copy(update={"status": "pending", "status_detail": None})

    def try_lock(self, download: str) -> AbstractContextManager[bool]:
        return try_lock(self.downloads / f"{download}.lock")

    @contextmanager
    def staging(self, download: str) -> Iterator[Path]:
        """Yield a path to download to.

        It becomes the target's folder if the block succeeds, and is kept for a retry if not.
        """
        (draft := self.downloads / f"{download}{atomic.PARTIAL}").mkdir(exist_ok=True)
        yield (folder := draft / "files")
        for path in (*folder.iterdir(), folder):
            atomic.sync(path)
        atomic.remove(self.downloads / download)  # an earlier one that has lost a file
        folder.rename(self.downloads / download)
        atomic.sync(self.downloads)
        atomic.remove(draft)

    def try_remove(self, download: str) -> bool:
        """Delete a download. Return False if another thread or server is working on it."""
        with self.try_lock(download) as locked:
            if locked:
                for suffix in ("", atomic.PARTIAL, ".lock"):
                    atomic.remove(self.downloads / f"{download}{suffix}")
        return locked


def declared_source(target: NewTarget, beside: Path) -> ModelSource:
    """Return the source of a target in the catalogue file, which may name any folder or hub.

    Relative paths start at `beside`.
    """
    uri, folder = target.model_uri, os.path.expanduser(model_path(target))  # noqa: PTH111 (it never raises)
    if uri and uri.startswith("file://"):
        uri = unquote(uri.removeprefix("file://"))
    if uri and "://" not in uri:
        return ModelSource(folder=str(beside / os.path.expanduser(uri)))  # noqa: PTH111
    source = _remote_source(target, folder)
    if source.store_url and target.hf_endpoint:
        return source.model_copy(update={"store_url": None, "endpoint": _custom_endpoint(target.hf_endpoint)})
    return source


def requested_source(target: NewTarget, declared: CatalogueFile) -> ModelSource:
    """Return a requested target's source, which must be in the models folder or on a hub that the operator allows."""
    if not _RELATIVE_PATH.fullmatch(folder := model_path(target)):
        raise Invalid("model_path should name a folder within the server's models folder.", "body", "model_path")
    source = _remote_source(target, folder)
    if not source.store_url:
        return source
    if not target.hf_endpoint or target.hf_endpoint.rstrip("/").endswith("/v1/hf"):  # the Data Store, by any name
        return source.model_copy(update={"repository": None, "revision": None})
    endpoint = _custom_endpoint(target.hf_endpoint)
    _check_allowed(source.repository or "", endpoint, declared)
    return source.model_copy(update={"store_url": None, "endpoint": endpoint})


def model_path(target: NewTarget) -> str:
    return target.model_path or target.full_name


def _no_source_message(target: TargetRecord, problem: str) -> str:
    folder = Path("HOME", "models", target.source.folder)
    if (target.model_uri or "").startswith("ngc://"):
        return (
            f"No Hugging Face equivalent of {target.model_uri} is known, and NGC's format cannot be read. "
            f"Set model_uri to hf://ORGANISATION/NAME and hf_endpoint to {PUBLIC_HUB}, or put its files in {folder}."
        )
    return f"{folder} {problem}. Put the model's files there, or set model_uri, such as to hf://NAMESPACE/NAME."


def _remote_source(target: NewTarget, folder: str) -> ModelSource:
    if not target.model_uri:
        return ModelSource(folder=folder)
    if target.model_uri.startswith("ngc://"):
        return ModelSource(folder=folder, repository=ngc_equivalent(target.model_uri))
    if not (found := _HF_URI.fullmatch(target.model_uri)):
        forms = "hf://NAMESPACE/NAME[@REVISION] or ngc://NAME. Only the server's catalogue may name a folder"
        raise Invalid(f"model_uri should be {forms}.", "body", "model_uri")
    url = "@".join(filter(None, [f"hf://{found[1]}", found[3]]))
    return ModelSource(folder=folder, store_url=url, repository=found[1], revision=found[3])


def _custom_endpoint(endpoint: str) -> str | None:
    """Return the endpoint, or None if it is the public hub or its mirror."""
    usual = (PUBLIC_HUB, os.environ.get("HF_ENDPOINT", "").rstrip("/"))
    return None if endpoint.rstrip("/") in usual else endpoint.rstrip("/")


def _check_allowed(repository: str, endpoint: str | None, declared: CatalogueFile) -> None:
    if not declared.hub.enabled:
        remedy = "Upload the model to the Data Store, or have hfTargetDownload enabled in the server's catalogue."
        raise Invalid(f"Requests may not download from a hub. {remedy}", "body", "hf_endpoint")
    if endpoint and endpoint not in {_custom_endpoint(one.hf_endpoint) for one in declared.targets if one.hf_endpoint}:
        raise Invalid(f"hf_endpoint must be {PUBLIC_HUB}, or one in the server's catalogue.", "body", "hf_endpoint")
    allowed = declared.hub.organisations
    if allowed and repository.partition("/")[0].lower() not in map(str.lower, allowed):
        raise Invalid(f"The server's allowedHfOrgs are {', '.join(allowed)}.", "body", "model_uri")


def ngc_equivalent(uri: str) -> str | None:
    """Return an NGC model's name on Hugging Face. The version is ignored, since all have the same weights."""
    return _NGC_EQUIVALENTS.get(uri.removeprefix("ngc://nvidia/nemo/").partition(":")[0])


def pinned_in_store(source: ModelSource, store: DataStore) -> str | None:
    """Return the model's pinned URL in the Data Store, or None if it should come from the hub instead."""
    try:
        return store.pin(source.store_url) if source.store_url else None
    except NotFound as error:
        if source.repository:
            return None
        raise ModelError(f"{error.detail} Without hf_endpoint, hf:// names a model in the Data Store.") from None


def download_from_store(store: DataStore, pinned_url: str, folder: Path) -> None:
    atomic.remove(folder)
    store.fetch(pinned_url, folder)
    _keep_only(folder, {file.name for file in folder.iterdir() if _is_model_file(file.name)})
    _raise_if(pinned_url, folder_problem(folder) or _config_problem(folder))


def find_in_hub_cache(source: ModelSource) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    if source.endpoint or not source.repository:
        return None
    with _explaining_hub_errors(source):
        config = try_to_load_from_cache(source.repository, "config.json", revision=source.revision)
    if not isinstance(config, str) or folder_problem(folder := Path(config).absolute().parent):
        return None
    _raise_if(source.repository, _config_problem(folder))
    return folder


def download_from_hub(source: ModelSource, folder: Path, report: Callable[[str], None]) -> None:
    """Download a model, keeping the files that an earlier attempt finished.

    `report` gets the progress, and may raise to stop.
    """
    from huggingface_hub import HfApi, RepoFile

    name = source.repository or ""
    hub = HfApi(source.endpoint, token=False if source.endpoint else None)  # HF_TOKEN is for the hub and its mirror
    with _explaining_hub_errors(source):
        commit = hub.model_info(name, revision=source.revision, timeout=30).sha
        listed = [entry for entry in hub.list_repo_tree(name, revision=commit) if isinstance(entry, RepoFile)]
    sizes = {file.path: file.size for file in listed if _is_model_file(file.path)}
    _raise_if(name, _listing_problem(set(sizes)))
    folder.mkdir(exist_ok=True)
    for broken_off in folder.rglob("*.incomplete"):
        broken_off.unlink()
    needed = sum(size for file, size in sizes.items() if not (folder / file).exists())
    if needed > (free := shutil.disk_usage(folder).free):
        raise Unavailable(f"It needs {needed / 1e9:.1f} GB more, and the server's disk has {free / 1e9:.1f} GB free.")

    def download(files: list[str]) -> None:
        for file in files:
            done = sum(size for other, size in sizes.items() if (folder / other).exists())
            report(f"{done / 1e9:.2f} of {sum(sizes.values()) / 1e9:.2f} GB is here.")
            with _explaining_hub_errors(source):
                hub.hf_hub_download(name, file, revision=commit, local_dir=folder)

    weights = sorted(file for file in sizes if file.endswith(".safetensors"))
    download([file for file in sizes if file not in weights])
    _raise_if(name, _config_problem(folder))
    download(weights)
    _keep_only(folder, set(sizes))
    _raise_if(name, folder_problem(folder))


def _keep_only(folder: Path, files: set[str]) -> None:
    for entry in folder.iterdir():
        if entry.name not in files or entry.is_dir():
            atomic.remove(entry)


def _raise_if(name: str, problem: str | None) -> None:
    if problem:
        raise ModelError(f"{name} {problem}.")


@contextmanager
def _explaining_hub_errors(source: ModelSource) -> Iterator[None]:
    """Replace the hub client's errors with our own, since its messages may quote a token or a mirror's password."""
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
        if is_full_disk(error):
            raise
        remedy = "Or name a mirror in HF_ENDPOINT, or fill its model_path."
        raise ModelError(f"{name} could not be downloaded from {hub}: {network_fault(error)} {remedy}") from None


def _is_model_file(name: str) -> bool:
    return "/" not in name and any(fnmatchcase(name, pattern) for pattern in (*SIDE_FILES, WEIGHT_FILES))


def folder_problem(folder: Path) -> str | None:
    """Check that the folder holds a whole model."""
    try:
        if not folder.is_dir():
            return "is not a folder"
        names = {file.name for file in folder.iterdir() if file.is_file()}
        return _listing_problem(names) or _missing_shard(folder, names)
    except OSError as error:
        return f"cannot be read ({error.strerror})"


def _listing_problem(names: set[str]) -> str | None:
    def has(*patterns: str) -> bool:
        return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)

    if has("adapter_config.json"):
        return "holds an adapter, not a whole model (train with lora_merged or all_weights to get one)"
    if not has("config.json"):
        return "has no config.json"
    if not has("*.safetensors"):
        return f"has no {WEIGHT_FILES}, and weights in other formats are never loaded"
    if has("model*-of-*.safetensors") and not has(_INDEX):
        return f"has no {_INDEX}"
    return None if has(*_VOCABULARIES) else "has no tokenizer"


def _config_problem(folder: Path) -> str | None:
    """Check the configs for anything that training would refuse, so that weights are not downloaded in vain."""
    try:
        for file in (*folder.glob("*config.json"), *folder.glob("special_tokens_map.json")):
            _read_config(file)
        check_inert(folder)
        return _UNTRAINABLE.get(str(_read_config(folder / "config.json").get("model_type")))
    except ModelError as error:
        return f"cannot be used. {str(error).replace(f'{folder}/', 'Its ').replace(str(folder), 'It').rstrip('.')}"


def _missing_shard(folder: Path, names: set[str]) -> str | None:
    if _INDEX not in names:
        return None
    if (shards := _shards(folder / _INDEX, (folder / _INDEX).stat().st_ctime_ns)) is None:
        return f"has a {_INDEX} that cannot be read"
    missing = shards - {name for name in names if name.endswith(".safetensors")}
    return f"lacks {min(map(ascii, missing))[:200]}, which its {_INDEX} names" if missing else None


@lru_cache(256)
def _shards(index: Path, version: int) -> frozenset[str] | None:
    try:
        return frozenset(_read_config(index)["weight_map"].values())
    except (ModelError, KeyError, AttributeError, TypeError):
        return None


def _read_config(file: Path) -> dict[str, Any]:
    if file.stat().st_size > _MAX_JSON_BYTES:
        raise ModelError(f"{file} is over the limit of {_MAX_JSON_BYTES // 2**20} MiB.")
    try:
        return read_json(file)
    except (RecursionError, TypeError):
        raise ModelError(f"{file} is not JSON that can be read.") from None


def weights_fingerprint(folder: Path) -> str:
    """Return the digest of 64 samples of each weight file, which release 0.1.0 stored with its adapters."""
    digest = hashlib.sha256()
    for file in sorted(folder.glob("*.safetensors")):
        with file.open("rb", buffering=0) as stream:
            size = file.stat().st_size
            digest.update(b"".join(os.pread(stream.fileno(), 4096, size * part // 64) for part in range(64)))
    return digest.hexdigest()[:32]


def digest_model_parts(folder: Path) -> dict[str, str]:
    """Return a digest of each part of the model. A part is read again only if one of its files has changed."""
    return {part: _digest(part, _stamps(folder, patterns)) for part, (_, patterns) in _PARTS.items()}


def changed_model_parts(folder: Path, known: Mapping[str, Any], *, own_template: bool) -> list[str]:
    """Name the parts whose digests differ from `known`. An adapter with its own template ignores the base's."""
    return [
        name
        for part, (name, patterns) in _PARTS.items()
        if part in known
        and not (own_template and part == "base_template")
        and known[part] != _digest(part, _stamps(folder, patterns))
    ]


def _stamps(folder: Path, patterns: Iterable[str]) -> tuple[Stamp, ...]:
    files = sorted({file for pattern in patterns for file in folder.glob(pattern) if file.is_file()})
    return tuple((file, (stat := file.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file in files)


@lru_cache(256)
def _digest(part: str, stamps: tuple[Stamp, ...]) -> str:
    digest, is_large = hashlib.sha256(), sum(size for _, size, _, _ in stamps) > _HASH_WHOLE_UP_TO
    for file, *_ in stamps:
        for piece in _samples(file) if is_large else _content(file, part):
            digest.update(piece)
    return digest.hexdigest()[:32]


def _content(file: Path, part: str) -> Iterator[bytes]:
    """Yield what to hash of a file. A config is normalized first, so that saving it again changes nothing."""
    if not file.name.endswith("config.json"):
        with file.open("rb") as stream:
            yield hashlib.file_digest(stream, "sha256").digest()
        return
    settings = read_json(file)
    template = settings.pop("chat_template", None)  # older checkpoints keep it in a tokenizer's or processor's config
    settings.pop("transformers_version", None)
    if meant := template if part == "base_template" else settings:
        yield json.dumps(meant, sort_keys=True).encode()


def _samples(file: Path) -> Iterator[bytes]:
    """Yield a safetensors file's header, and the start, middle and end of every tensor."""
    with file.open("rb", buffering=0) as stream:
        try:
            (length,) = struct.unpack("<Q", stream.read(8))
            yield (header := stream.read(min(length, _MAX_HEADER_BYTES)))
            spans = [entry["data_offsets"] for name, entry in json.loads(header).items() if name != "__metadata__"]
            for start, end in sorted(spans):
                size = min(_SAMPLE, end - start)
                for place in (start, (start + end - size) // 2, end - size):
                    yield os.pread(stream.fileno(), size, 8 + length + place)
        except (struct.error, ValueError, LookupError, TypeError, AttributeError, OverflowError):
            raise ModelError(f"The target's {file.name} is damaged. Fetch it again.") from None
