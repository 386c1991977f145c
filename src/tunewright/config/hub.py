"""A model's files: finding them in a folder or on the Hugging Face hub, and reading what their configs say.

The configs must leave the files as mere data, and state a quantization that we can read. The planner uses this too, so
it needs no torch. A failed download is explained in our own words, since the hub client's messages may quote a token.
"""

import errno
import json
import os
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from tunewright.config.spec import ModelSpec, WeightFormat
from tunewright.errors import ModelError, SpecError, TunewrightError

SIDE_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py", "*.md", "LICENSE*", "NOTICE*")
WEIGHT_FILES = "model*.safetensors"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
AGAIN = "Finished files are kept, so the next try continues the download."
_FULL = (errno.ENOSPC, errno.EDQUOT)
_UNWRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EFBIG, errno.ENOTDIR, errno.EEXIST, errno.EIO)
_SLOWER_LISTING = 3  # times the wait for a file's next bytes
_SETTINGS = ("config.json", "tokenizer_config.json", "special_tokens_map.json", "processor_config.json")
_OTHER_MODELS = ("adapter_config.json", "audio_tokenizer_config.json")
_REPLACED = ("tokenizer_file", "special_tokens_map_file")  # old tokenizer configs have these, and they are not read
_USUAL_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")

_USUAL_BLOCK = (128, 128)
_MODELOPT_ALGORITHMS = re.compile(r"(W4A16_)?NVFP4|W4A8_NVFP4_FP8|FP8|MIXED_PRECISION")


def locate(model: ModelSpec, *, weights: bool) -> Path:
    """Return the model's folder. A hub model is downloaded if need be, its weights only when asked for."""
    if not model.path:
        raise SpecError("No model is named. Give --model, or model.path: a hub id or a folder.")
    folder = Path(model.path).expanduser()
    if folder.is_dir():
        return folder.resolve()
    if folder.exists() or not _HUB_ID.fullmatch(model.path):
        raise ModelError(f"{model.path} is not a folder. Name the folder that holds config.json, or a hub id.")
    from huggingface_hub import snapshot_download

    patterns = [*SIDE_FILES, *([WEIGHT_FILES] if weights and model.init == "checkpoint" else [])]
    with downloading(model.path, ModelError):
        return Path(snapshot_download(model.path, revision=model.revision, allow_patterns=patterns))


def locate_config(model: ModelSpec) -> Path:
    """Return the model's config.json, which `model.path` may also name directly."""
    path = Path(model.path).expanduser()
    return path if path.is_file() else locate(model, weights=False) / "config.json"


def pin(model: ModelSpec, folder: Path) -> ModelSpec:
    """Return the same model, named so that it is found again from any directory and after the hub's copy changes."""
    local = Path(model.path).expanduser().is_dir()
    return model.model_copy(update={"path": str(folder)} if local else {"revision": folder.name})


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes(), object_hook=_decode_float)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} should hold a JSON object.")
    return content


def _decode_float(entry: dict[str, Any]) -> Any:
    """transformers writes infinity as {"__float__": "Infinity"}."""
    return float(entry["__float__"]) if entry.keys() == {"__float__"} else entry


@contextmanager
def downloading(name: str, kind: type[TunewrightError], folder: Path | None = None) -> Iterator[None]:
    """Explain any failure of the hub's client, which writes in `folder` or by default in its cache."""
    try:
        with time_limits():
            yield
    except TunewrightError:
        raise
    except Exception as error:  # the HTTP client's and the storage client's errors share no root
        failure = f"{name} is not on this machine, and fetching it from the hub failed: {network_fault(error)}"
        raise kind(_refusal(name, error) or _disk_fault(name, error, folder) or failure) from None


@contextmanager
def time_limits() -> Iterator[None]:
    """Give every request a time limit. The client has one for files, but would wait for a listing for ever."""
    from huggingface_hub import constants, get_session

    def limit(request: Any) -> None:
        usual, given = _SLOWER_LISTING * constants.HF_HUB_DOWNLOAD_TIMEOUT, request.extensions.get("timeout", {})
        request.extensions["timeout"] = {phase: seconds or usual for phase, seconds in given.items()}

    (hooks := get_session().event_hooks["request"]).append(limit)
    try:
        yield
    finally:
        hooks.remove(limit)


def network_fault(error: BaseException) -> str:
    """Return the cause and the remedy of a failure that is not the repository's or the disk's."""
    import httpx2
    from huggingface_hub import errors

    causes: list[Any] = list(_causes(error))
    messages = " ".join(map(str, causes)).lower()

    def any_is(*kinds: type) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    if any_is(errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set. Unset it, or download the files first on a machine with a network."
    if any_is(httpx2.LocalProtocolError, UnicodeEncodeError):
        return "the token holds a character that cannot be sent in a header. Correct HF_TOKEN."
    if responses := [cause.response for cause in causes if getattr(cause, "response", None) is not None]:
        status = responses[0].status_code
        if status in (401, 403):
            return f"it refused access (HTTP {status}). Check that HF_TOKEN may read this repository."
        if status == 429:
            return f"it is limiting requests (HTTP 429). Wait a few minutes. {AGAIN}"
        return f"it answered with HTTP {status}. Try again later. {AGAIN}"
    if any_is(httpx2.TimeoutException, TimeoutError) or "timed out" in messages:
        return f"it timed out. On a slow network, raise HF_HUB_DOWNLOAD_TIMEOUT and HF_HUB_ETAG_TIMEOUT. {AGAIN}"
    if any_is(ssl.SSLCertVerificationError):
        return "its certificate is not trusted. Name your organisation's certificates in SSL_CERT_FILE."
    if any_is(httpx2.ConnectError, httpx2.ProxyError):
        return f"it could not be reached. Check the network, and any HTTPS_PROXY or HF_ENDPOINT. {AGAIN}"
    if any_is(httpx2.TransportError) or "consistency check failed" in messages:
        return f"the connection broke. {AGAIN}"
    return f"its client raised {type(error).__name__}. Check the network, and any HF_ENDPOINT. {AGAIN}"


def _refusal(name: str, error: BaseException) -> str | None:
    from huggingface_hub import errors

    for cause in _causes(error):
        if isinstance(cause, errors.GatedRepoError):
            return f"{name} is gated. Accept its terms on the hub, and set HF_TOKEN."
        if isinstance(cause, errors.RevisionNotFoundError):
            return f"The hub has {name}, but not that revision of it. Name one of its branches, tags or commits."
        if isinstance(cause, errors.RepositoryNotFoundError):
            return f"{name} is not on this machine, or on the hub. Check the name and, if it is private, HF_TOKEN."
        if isinstance(cause, errors.HFValidationError):
            return f"{name} is not on this machine, and is not a name that the hub can have. Check it."
    return None


def _disk_fault(name: str, error: BaseException, folder: Path | None) -> str | None:
    from huggingface_hub import constants

    place, other = (folder, "") if folder else (constants.HF_HUB_CACHE, ", or set HF_HUB_CACHE to another folder")
    for number in (*_FULL, *_UNWRITABLE):
        # The client of the hub's Xet storage is written in Rust, and gives the number only in its message.
        if getattr(error, "errno", None) == number or f"(os error {number})" in str(error):
            cause = "the disk is full" if number == errno.ENOSPC else os.strerror(number).lower()
            remedy = "Free some space" if number in _FULL else "Make it writable"
            return f"Cannot download {name} to {place}: {cause}. {remedy}{other}. {AGAIN}"
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and its causes. The client reports most failures as a file that is missing from its cache."""
    while error:
        yield error
        error = error.__cause__ or error.__context__


def check_inert(folder: Path) -> None:
    """Refuse a folder that would make transformers load other files or code, even without `trust_remote_code`."""
    found = [f"the file {name}" for name in _OTHER_MODELS if (folder / name).exists()]
    for name in _SETTINGS:
        if (folder / name).exists():
            settings = read_json(folder / name)
            keys = (*_redirecting_keys(settings), *_other_files(folder / name, settings))
            found += [f"{key} in {name}" for key in keys]
    if found:
        raise ModelError(
            f"{folder} has {found[0]}, which would make transformers load other files or code. Only the folder's own "
            "safetensors weights are read, and no model's code is run. Remove it."
        )


def _other_files(file: Path, settings: dict[str, Any]) -> Iterator[str]:
    """Yield the keys that name an existing file elsewhere. A path on the author's own machine does no harm."""
    for key, value in settings.items():
        is_read = key.endswith("_file") and not (file.name == "tokenizer_config.json" and key in _REPLACED)
        exists = isinstance(value, str) and os.path.exists(value)  # noqa: PTH110 (it never raises)
        if is_read and exists and Path(value).absolute().parent != file.absolute().parent:
            yield key


def _redirecting_keys(settings: dict[str, Any]) -> Iterator[str]:
    """Yield the keys, at any depth, that point transformers at other code, weights or vocabularies."""
    pending = [settings]
    while pending:
        for key, value in pending.pop().items():
            elsewhere = key.endswith(("_implementation", "_implementation_internal", "fast_tokenizer_files"))
            other_weights = key == "transformers_weights" and value not in _USUAL_WEIGHTS
            other_model = key in ("configuration_files", "audio_tokenizer")
            other_words = key in ("vocab", "merges", "gguf_file", "init_inputs") and isinstance(value, str | list)
            if value and ((elsewhere and "/" in str(value)) or other_weights or other_model or other_words):
                yield key
            pending += [value] if isinstance(value, dict) else []


# Quantization


@dataclass(frozen=True)
class Quantization:
    weight_format: WeightFormat = "bf16"  # the narrowest, if the checkpoint has several
    blocks: tuple[tuple[int, int], ...] = (_USUAL_BLOCK,)  # the rows and columns that may share an FP8 scale


def read_quantization(config_file: Path) -> Quantization:
    """Describe the quantization that a config.json, or ModelOpt's file beside it, states. Refuse any other kind."""
    side_file = config_file.with_name("hf_quant_config.json")
    config = read_json(config_file) if config_file.exists() else {}
    try:
        stated = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config") or {}
        method = stated.get("quant_method") or ("bitsandbytes" if "load_in_4bit" in stated else "modelopt")
        if method.startswith("modelopt"):
            return _modelopt(read_json(side_file) if side_file.exists() else stated)
        if method == "compressed-tensors":
            return _compressed_tensors(stated)
        if method == "fp8":
            return Quantization("fp8", (_block(stated.get("weight_block_size") or _USUAL_BLOCK),))
        if method == "mxfp4":
            return Quantization("mxfp4")
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ModelError(f"The quantization_config in {config_file} is malformed. Download the model again.") from None
    refuse_quantization(f"The checkpoint is quantized with {method}")


def refuse_quantization(cause: str) -> NoReturn:
    raise ModelError(
        f"{cause}, which cannot be read. Weights must be floating-point, FP8 (E4M3), NVFP4 or gpt-oss's MXFP4. "
        "Use the model's unquantized release, with model.weights=nvfp4 if it must fit in 4 bits."
    )


def _modelopt(stated: dict[str, Any]) -> Quantization:
    algorithms = sorted(set(_algorithms(stated)))
    for algorithm in algorithms:
        if not _MODELOPT_ALGORITHMS.fullmatch(algorithm):
            refuse_quantization(f"The checkpoint is quantized with ModelOpt's {algorithm}")
    return Quantization("nvfp4" if "NVFP4" in str(algorithms) else "fp8" if "FP8" in algorithms else "bf16")


def _algorithms(section: dict[str, Any]) -> Iterator[str]:
    """Yield the algorithm of the whole model and, in mixed precision, that of each layer."""
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _algorithms(value)
        elif key == "quant_algo" and value:
            yield value.upper()


def _compressed_tensors(stated: dict[str, Any]) -> Quantization:
    if stated.get("transform_config"):
        refuse_quantization("The checkpoint has compressed-tensors' rotations (transform_config)")
    if (sparsity := (stated.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        refuse_quantization(f"The checkpoint is in compressed-tensors' {sparsity} format")
    schemes = [group["weights"] for group in (stated.get("config_groups") or {}).values() if group.get("weights")]
    for scheme in schemes:
        kind, bits = scheme.get("type", "int"), scheme["num_bits"]
        if kind != "float" or not (bits == 8 or (bits, scheme.get("group_size")) == (4, 16)):
            name = f"INT{bits}" if kind == "int" else f"MXFP{bits}" if scheme.get("group_size") == 32 else f"FP{bits}"
            refuse_quantization(f"The checkpoint is quantized with compressed-tensors' {name}")
    widths = {scheme["num_bits"] for scheme in schemes}
    blocks = {_block(scheme["block_structure"]) for scheme in schemes if scheme.get("block_structure")}
    return Quantization("nvfp4" if 4 in widths else "fp8" if widths else "bf16", tuple(blocks) or (_USUAL_BLOCK,))


def _block(stated: Any) -> tuple[int, int]:
    """Read a block's size, which older versions of compressed-tensors write as "128x128"."""
    height, width = map(int, stated.split("x") if isinstance(stated, str) else stated)
    if min(height, width) < 1:
        raise ValueError(stated)
    return height, width
