"""A repository on the Hugging Face hub, held to one commit."""

import glob
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

import huggingface_hub
from huggingface_hub import errors

from tunewright.config.hub import downloading
from tunewright.errors import DataError


class Repository:
    """Opening lists its files, which shows that the hub serves it. A commit fetched before needs no network."""

    def __init__(
        self,
        name: str,
        kind: Literal["model", "dataset"],
        revision: str | None = None,
        cache: Path | None = None,
        token: str | None = None,
    ) -> None:
        self.name, self._kind, self._cache, self._token = name, kind, cache, token
        with suppress(OSError, ValueError, errors.CachedRepoTreeNotFoundError):
            if revision and huggingface_hub.file_download.REGEX_COMMIT_HASH.fullmatch(revision):
                files = huggingface_hub.get_cached_repo_tree(name, repo_type=kind, revision=revision, cache_dir=cache)
                self.commit, self.sizes = revision, {file.path: file.size for file in files}
                return
        with downloading(name, DataError, cache):
            api = huggingface_hub.HfApi(token=token)
            self.commit = str(api.repo_info(name, repo_type=kind, revision=revision).sha)
            tree = api.list_repo_tree(name, recursive=True, revision=self.commit, repo_type=kind)
            self.sizes = {file.path: file.size for file in tree if isinstance(file, huggingface_hub.RepoFile)}

    def fetch(self, names: Iterable[str], patterns: Iterable[str] = (), into: Path | None = None) -> Path:
        """The folder that holds these files, and any that match. What an earlier call fetched is not fetched again."""
        with downloading(self.name, DataError, into or self._cache):
            folder = huggingface_hub.snapshot_download(
                self.name,
                repo_type=self._kind,
                revision=self.commit,
                allow_patterns=[*map(glob.escape, names), *patterns],
                cache_dir=self._cache,
                local_dir=into,
                token=self._token,
            )
        return Path(folder)
