"""How a job is spread over its processes. `docs/parallel.md` explains each degree."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from tunewright.config.spec import ParallelSpec


@dataclass(frozen=True)
class Layout:
    """Ranks count through tp first, then cp, the data-parallel groups, and the stages. A group of `ep` or `shard`
    is a run of neighbours within a stage."""

    processes: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    shard: int = 1  # over how many processes a matrix is spread, unless tp or ep spreads it further
    stages: tuple[int, ...] | None = None  # each one's number of layers, when there are several

    @classmethod
    def given(cls, parallel: ParallelSpec) -> "Layout":
        """What is left unsaid is not split, but that weights are sharded over a whole stage. `rules` checks it."""
        tp, pp, cp, ep = (1 if n == "auto" else n for n in (parallel.tp, parallel.pp, parallel.cp, parallel.ep))
        pp = len(parallel.stages) if parallel.stages and parallel.pp == "auto" else pp
        shard = parallel.processes // pp if parallel.shard == "auto" else parallel.shard
        return cls(parallel.processes, tp, pp, cp, ep, shard, parallel.stages)

    @property
    def stage_size(self) -> int:
        return self.processes // self.pp

    @property
    def dp(self) -> int:
        """Groups of processes that take rows of their own."""
        return self.stage_size // (self.tp * self.cp)

    def shards(self, split: int = 1) -> int:
        """Into how many pieces FSDP2 cuts a matrix that is already split so many ways."""
        return self.shard // math.gcd(self.shard, split)

    def settings(self) -> dict[str, Any]:
        return {f"parallel.{key}": value for key, value in asdict(self).items()}

    def __str__(self) -> str:
        """The shortest settings that give these processes this layout."""
        said: dict[str, object] = {key: n for key in ("tp", "pp", "cp", "ep") if (n := getattr(self, key)) > 1}
        if self.shard != self.stage_size or not said:
            said["shard"] = self.shard
        if self.stages:
            said["stages"] = ",".join(map(str, self.stages))
        return " ".join(f"parallel.{key}={value}" for key, value in said.items())
