"""The cookbook's base model, and its two steps: download and convert."""

import json
import logging
from functools import cached_property
from pathlib import Path
from typing import Any

from tunewright.cookbook.config import CookbookConfig
from tunewright.data.encoder import Encoder
from tunewright.data.sources import HubRepository
from tunewright.errors import ModelError, RunError
from tunewright.models.base import Model
from tunewright.models.registry import open_model
from tunewright.runs import atomic
from tunewright.runs.folder import MARKER
from tunewright.training import hardware, identity
from tunewright.weights.io import Checkpoint

_OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack", ".nemo")
_log = logging.getLogger("tunewright")


class BaseModelFolder:
    """The folder of the base model: a local one, a download, or a copy that the user put in the workspace."""

    def __init__(self, config: CookbookConfig) -> None:
        self._config, self.folder = config, config.model_path
        self._record_file = config.model_dir / ".cache" / "tunewright.json"
        self._hub_records = self._record_file.with_name("huggingface")  # the Hub client's own
        self._link_mark = config.model_dir.with_name(f".{config.model_dir.name}.link")  # shows that a link is ours

    def missing(self) -> dict[str, int]:
        """Return the files still to fetch, with their sizes. The Hub is asked only before the first download."""
        if self._config.is_local or self.was_copied_in():
            return {}
        sizes = self._download_record["sizes"] if self._download_record else self._files_to_fetch()
        return {name: size for name, size in sizes.items() if not _is_whole(self.folder / name, size)}

    def download(self) -> bool:
        """Fetch the missing files, and return whether there were any."""
        config = self._config
        if config.is_local:
            self.require()
            self._link(config.model_dir)
        if not (missing := self.missing()):
            return False
        is_download = self._download_record or self._hub_records.exists()
        if not is_download and (theirs := [name for name in missing if (self.folder / name).exists()]):
            raise RunError(
                f"The download would replace {self.folder / theirs[0]}. Move it, or choose another MODEL_DIR."
            )
        with atomic.writing(self.folder):
            self._record_file.parent.mkdir(parents=True, exist_ok=True)
            for name in missing:
                (self.folder / name).unlink(missing_ok=True)
        hub, sizes = self._repository, self._files_to_fetch()
        record = {"name": config.model, "revision": config.revision, "commit": hub.commit, "sizes": sizes}
        atomic.write_text(self._record_file, json.dumps({"format_version": 1} | record))
        _log.info(f"Fetching {sum(missing.values()) / 1e9:.1f} GB of {hub.name}, at commit {hub.commit[:8]}.")
        hub.fetch(missing, into=self.folder)
        return True

    def require(self) -> None:
        """Raise unless the whole model is there. This needs no network."""
        if self._config.is_local and not (self.folder / "config.json").exists():
            raise ModelError(f"HF_MODEL names {self.folder}, which is not a folder with a config.json.")
        if not (self._config.is_local or self.was_copied_in() or (self._download_record and not self.missing())):
            raise RunError(f"{self.folder} does not hold the whole model. Run the download step.")

    def open(self) -> Model:
        """Open the model without reading its weights."""
        self.require()
        spec = self._config.spec  # only random weights depend on the device, and most steps have no GPU
        return open_model(
            self.folder, spec, hardware.choose_device(spec.train.device if spec.model.init == "random" else "cpu")
        )

    def convert(self) -> bool:
        """Check the tensors, the tokenizer and the chat template, and return False if they had been checked before.

        NVIDIA's step converts the weights to another format. Tunewright needs no conversion, so it only records the
        check.
        """
        model, base = self.open(), self._config.workspace / "base"
        Encoder(self.folder, self._config.spec.data)
        verified = json.dumps(identity.model_fingerprints(self.folder, model), indent=2) + "\n"
        _log.info(f"{len(model.source.tensors):,} tensors are as config.json describes. They need no conversion.")
        file = base / "verified.json"
        with atomic.writing(base):
            base.mkdir(parents=True, exist_ok=True)
            if (base / MARKER).exists() and file.is_file() and file.read_text() == verified:
                return False
        atomic.write_text(file, verified)
        if not (base / MARKER).exists():  # NVIDIA's own conversion may be here
            atomic.write_text(base / MARKER, "0")
        return True

    @property
    def _download_record(self) -> dict[str, Any] | None:
        """The name, commit and file sizes of an earlier download, which must be of the configured model."""
        try:
            record = json.loads(self._record_file.read_bytes())
        except (OSError, ValueError):
            return None
        config = self._config
        if record["name"] != config.model or config.revision not in (None, record["revision"], record["commit"]):
            raise RunError(
                f"{self.folder} holds {record['name']} at commit {record['commit'][:8]}, but HF_MODEL or HF_REVISION "
                "now names another. Choose another WORKSPACE or MODEL_DIR, or remove that folder."
            )
        return record

    @cached_property
    def _repository(self) -> HubRepository:
        config = self._config
        revision = self._download_record["commit"] if self._download_record else config.revision
        return HubRepository(config.model, "model", revision, config.hub_cache, config.token)

    def _files_to_fetch(self) -> dict[str, int]:
        """Return the sizes of the top-level files and the chat templates, without weights in other formats."""
        sizes = self._repository.sizes
        if not any(name.endswith(".safetensors") for name in sizes):
            raise ModelError(f"{self._config.model} has no safetensors weights, and no others are read.")
        top = (name for name in sizes if "/" not in name or name.endswith(".jinja"))
        return {name: sizes[name] for name in top if not name.endswith(_OTHER_WEIGHTS)}

    def was_copied_in(self) -> bool:
        """Return whether the user put the model there. An unfinished Hub download does not count, and is resumed."""
        if self._link_mark.exists() and self.folder.is_symlink():
            raise RunError(f"{self.folder} links to an earlier HF_MODEL. Remove the link, or choose another WORKSPACE.")
        if self._download_record or not (self.folder / "config.json").exists():
            return False
        try:
            return not self._hub_records.exists() or bool(Checkpoint(self.folder))
        except ModelError:
            return False

    def _link(self, link: Path) -> None:
        """Link MODEL_DIR to a local model, so that the workspace has NVIDIA's layout. The user's own is left alone."""
        with atomic.writing(link):
            if self._link_mark.exists() and link.is_symlink() and link.resolve() != self.folder.resolve():
                link.unlink()
            if not (link.exists() or link.is_symlink()):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(self.folder.resolve())
                self._link_mark.touch()


def _is_whole(file: Path, size: int) -> bool:
    """Return whether a file was fetched. The user may edit a template or a config, so only weights need their size."""
    return file.is_file() and (file.suffix != ".safetensors" or file.stat().st_size == size)
