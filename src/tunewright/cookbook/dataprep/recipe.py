"""What dataprep is asked to make, and from what."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from tunewright.config.spec import DataSpec
from tunewright.data.files.source import is_on_hub

Progress = Callable[[str, int, int], None]  # what is being done, how many are done, and of how many


@dataclass(frozen=True)
class Recipe:
    official: bool  # hold out the official test sets and show whole pages, in place of the cookbook's rules
    names: dict[str, str]  # those of TRAIN_FILE, TEST_FILE, TATDQA_DIR and BIZBENCH_DIR that are set, as written
    home: Path  # where relative names start
    data: DataSpec
    hub_cache: Path
    token: str | None = field(repr=False)

    def path(self, key: str) -> Path | None:
        """None if it is not set, or names a hub data set."""
        name = self.names.get(key)
        return None if not name or (key.endswith("_FILE") and is_on_hub(name, self.home)) else self.home / name

    def is_here(self, key: str) -> bool:
        """Whether it is on this machine, with or without a :SPLIT after its name."""
        path = self.path(key)
        return path is not None and (path.exists() or Path(str(path).rpartition(":")[0] or path).exists())
