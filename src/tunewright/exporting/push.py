"""Uploading an export to the Hugging Face hub, or to another that `HF_ENDPOINT` names.

A failure is explained in our own words, since the hub client's messages may quote a token.
"""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import HfApi, errors

from tunewright.config import hub
from tunewright.errors import RunError, SpecError, TunewrightError

# Left over from another export, any of these would change what a library loads.
_LOADED = ("*.safetensors", "*.index.json", "*config.json", "chat_template.*")


def open_repository(name: str, public: bool) -> str:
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


def upload(folder: Path, name: str, step: int, public: bool) -> str:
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
