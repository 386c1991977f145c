"""All that an estimate depends on, but for the choices that the planner makes."""

from dataclasses import dataclass

from tunewright.config.spec import Spec
from tunewright.plan.cards import Card
from tunewright.plan.memory import USABLE_SHARE
from tunewright.plan.rows import Rows
from tunewright.plan.shapes import Shape

_SHARE_AMONG_SEVERAL = 0.9  # NCCL has buffers of its own, and a step that runs out of memory cannot start again


@dataclass(frozen=True)
class Job:
    spec: Spec
    shape: Shape
    rows: Rows
    card: Card  # for its speeds
    device_bytes: int  # that each process has free
    host_bytes: int = 0  # that a process on its own could stream layers from
    teacher: Shape | None = None
    resumes: bool = False  # a run that has already taken steps with these settings

    @property
    def usable_bytes(self) -> float:
        return self.device_bytes * (USABLE_SHARE if self.spec.parallel.processes == 1 else _SHARE_AMONG_SEVERAL)

    @property
    def lora_alone(self) -> bool:
        """Such a job is planned by `memory.choose`, and may stream."""
        return self.spec.method == "lora" and self.spec.parallel.processes == 1

    @property
    def offloads(self) -> bool:
        """Whether activations leave the GPU's memory."""
        return self.spec.train.offload and not self.card.shares_memory

    @property
    def itemsize(self) -> int:
        return 4 if self.spec.train.dtype == "float32" else 2
