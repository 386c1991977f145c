"""The base model's two steps: download and convert."""

import json
import logging
from functools import cached_property
from pathlib import Path
from typing import Any

from tunewright.cookbook.config import Config
from tunewright.data.encoder import Encoder
from tunewright.data.files.hub import Repository
from tunewright.errors import ModelError, RunError
from tunewright.models.base import Model
from tunewright.models.registry import open_model
from tunewright.runs import atomic
from tunewright.runs.folder import MARKER
from tunewright.training import hardware, identity
from tunewright.weights.io import Checkpoint

_OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack", ".nemo")
_log = logging.getLogger("tunewright")


class Base:
    def __init__(self, config: Config) -> None:
        self._config, self.folder = config, Path(config.spec.model.path)
        self._record = config.model_dir / ".cache" / "tunewright.json"  # beside the hub client's own

    def missing(self) -> dict[str, int]:
        """The files still to fetch, with their sizes. The hub is asked only if it has never been."""
        config = self._config
        if isinstance(config.model, Path) or self._is_a_copy():
            return {}
        sizes = self._recorded["sizes"] if self._recorded else self._wanted()
        found = {name: _size(self.folder / name) for name in sizes}
        # The user may edit a template or a config. Weights of another size were cut short.
        cut = {name for name in sizes if name.endswith(".safetensors") and found[name] != sizes[name]}
        return {name: size for name, size in sizes.items() if found[name] is None or name in cut}

    def describe(self) -> None:
        if not isinstance(self._config.model, Path) and self._is_a_copy():
            _log.warning(f"{self.folder} holds a model that Tunewright did not fetch. It is taken for HF_MODEL.")

    def download(self) -> bool:
        """Whether there was anything to fetch."""
        config, missing = self._config, self.missing()
        if isinstance(config.model, Path):
            self.require()
            _link(config.model_dir, config.model)
        if not missing:
            return False
        with atomic.writing(self.folder):
            self._record.parent.mkdir(parents=True, exist_ok=True)
            for name in missing:
                (self.folder / name).unlink(missing_ok=True)
        hub, sizes = self._repository, self._wanted()
        record = {"name": config.model, "revision": config.revision, "commit": hub.commit, "sizes": sizes}
        atomic.write_text(self._record, json.dumps({"format_version": 1} | record))
        _log.info(f"Fetching {sum(missing.values()) / 1e9:.1f} GB of {hub.name}, at commit {hub.commit[:8]}.")
        hub.fetch(missing, into=self.folder)
        return True

    def require(self) -> None:
        """Needs no network."""
        if isinstance(self._config.model, Path) and not (self.folder / "config.json").exists():
            raise ModelError(f"HF_MODEL names {self.folder}, which is not a folder with a config.json.")
        whole = isinstance(self._config.model, Path) or self._is_a_copy() or (self._recorded and not self.missing())
        if not whole:
            raise RunError(f"{self.folder} does not hold the whole model. Run the download step.")

    def open(self) -> Model:
        self.require()
        spec = self._config.spec  # only random weights depend on the device, and most steps have no GPU
        return open_model(
            self.folder, spec, hardware.choose_device(spec.train.device if spec.model.init == "random" else "cpu")
        )

    def convert(self) -> bool:
        """Check every tensor's name, shape and place, the tokenizer and the template. Whether that was news."""
        model, marks = self.open(), self._config.workspace / "base"
        Encoder(self.folder, self._config.spec.data)
        verified = json.dumps(identity.model_fingerprints(self.folder, model), indent=2) + "\n"
        _log.info(f"{len(model.source.tensors):,} tensors are as config.json describes. They need no conversion.")
        with atomic.writing(marks):
            marks.mkdir(parents=True, exist_ok=True)
            if (marks / MARKER).exists() and _size(file := marks / "verified.json") and file.read_text() == verified:
                return False
        atomic.write_text(marks / "verified.json", verified)
        if not (marks / MARKER).exists():  # NVIDIA's own conversion may be here
            atomic.write_text(marks / MARKER, "0")
        return True

    @property
    def _recorded(self) -> dict[str, Any] | None:
        try:
            record = json.loads(self._record.read_bytes())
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
    def _repository(self) -> Repository:
        config = self._config
        revision = self._recorded["commit"] if self._recorded else config.revision
        return Repository(str(config.model), "model", revision, config.recipe.hub_cache, config.token)

    def _wanted(self) -> dict[str, int]:
        sizes = self._repository.sizes
        if not any(name.endswith(".safetensors") for name in sizes):
            raise ModelError(f"{self._config.model} has no safetensors weights, and no others are read.")
        top = (name for name in sizes if "/" not in name or name.endswith(".jinja"))
        return {name: sizes[name] for name in top if not name.endswith(_OTHER_WEIGHTS)}

    def _is_a_copy(self) -> bool:
        """Whether somebody else put a model there. Only a download that they left unfinished is taken over."""
        if _link_mark(self.folder).exists() and self.folder.is_symlink():
            raise RunError(f"{self.folder} links to an earlier HF_MODEL. Remove the link, or choose another WORKSPACE.")
        if self._recorded or not (self.folder / "config.json").exists():
            return False
        try:
            return not (self._record.parent / "huggingface").exists() or bool(Checkpoint(self.folder))
        except ModelError:
            return False


def _size(file: Path) -> int | None:
    return file.stat().st_size if file.is_file() else None


def _link(link: Path, folder: Path) -> None:
    """For the layout's sake only. A real folder there is left alone."""
    with atomic.writing(link):
        if link.is_symlink() and link.resolve() != folder.resolve():
            link.unlink()
        if not link.exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(folder.resolve())
            _link_mark(link).touch()


def _link_mark(link: Path) -> Path:
    return link.with_name(f".{link.name}.link")
