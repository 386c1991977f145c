"""A model as the planner sees it: the sizes of its matrices, and which of them a job adapts or trains."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from tunewright.config.architecture import Architecture, Language, LayerKind
from tunewright.config.spec import Matmul, Spec, WeightFormat
from tunewright.config.targets import matches

Kind = LayerKind | Literal["decoder", "embeddings", "head", "mtp_input", "tower", "projector"]
LAYERS = ("mamba", "attention", "mlp", "moe", "decoder")  # "decoder" is a whole layer of another family
BITS: dict[WeightFormat, float] = {"bf16": 16, "fp8": 8, "nvfp4": 4.5}


@dataclass(frozen=True)
class Matrix:
    name: str  # within its block
    outputs: int
    inputs: int
    experts: int = 0  # in a stack
    tp: Literal["outputs", "inputs", "kv_heads"] | None = None  # what tensor parallelism divides
    quantizable: bool = False
    adapter: Literal["default", "if_named", "never"] = "default"
    adapted: bool = False
    matmul: Matmul = "bf16"  # of a trained matrix

    @property
    def values(self) -> int:
        return max(1, self.experts) * self.outputs * self.inputs


@dataclass(frozen=True, eq=False)
class Block:
    """A layer, or another part of the model. Layers that are alike are one object, so each is costed once."""

    kind: Kind
    matrices: tuple[Matrix, ...]
    small: int = 0  # values in norms, biases and convolutions
    constants: int = 0  # values that no method trains
    uses: int = 1  # in one forward pass
    trained: bool = False
    scratch: int = 0  # values that it keeps for each token, beyond what its matrices account for
    scored_heads: int = 0  # those of its attention, if each keeps a score for every pair of a row's tokens

    @property
    def values(self) -> int:
        return sum(matrix.values for matrix in self.matrices) + self.small + self.constants

    @property
    def learns(self) -> bool:
        return self.trained or any(matrix.adapted for matrix in self.matrices)


@dataclass(frozen=True, eq=False)
class Shape:
    first: tuple[Block, ...]  # what the first stage of a pipeline has beside its layers
    layers: tuple[Block, ...]
    last: tuple[Block, ...]
    width: int
    vocabulary: int
    query_width: int
    chosen_experts: int = 0
    stored: WeightFormat = "bf16"  # how the checkpoint holds the packable matrices
    architecture: Architecture | None = None  # for Nemotron-H
    fused: bool = True  # whether it runs on our kernels

    @property
    def language(self) -> Language | None:
        return self.architecture.language if self.architecture else None

    @property
    def has_mtp(self) -> bool:
        return any(block.kind == "mtp_input" for block in self.last)

    @cached_property
    def blocks(self) -> Counter[Block]:
        return Counter((*self.first, *self.layers, *self.last))

    @property
    def values(self) -> int:
        return sum(count * block.values for block, count in self.blocks.items())

    def trained_values(self, spec: Spec) -> int:
        return sum(
            count * (block.values - block.constants if block.trained else 0)
            + count * sum(adapter_values(matrix, spec) for matrix in block.matrices)
            for block, count in self.blocks.items()
        )

    def storages(self, spec: Spec) -> list[WeightFormat]:
        """Those to choose from, the most exact first. Unpacking a packed checkpoint would gain no precision."""
        if spec.method == "full":
            return ["bf16"]
        if spec.model.weights != "auto":
            return [spec.model.weights]
        quantizable = any(matrix.quantizable for block in self.blocks for matrix in block.matrices)
        return [
            name for name, bits in BITS.items() if name == self.stored or (quantizable and bits < BITS[self.stored])
        ]

    def stages(self, counts: tuple[int, ...] | None) -> list[Counter[Block]]:
        """What each stage of a pipeline holds."""
        if not counts:
            return [self.blocks]
        layers = iter(self.layers)
        stages = [Counter(next(layers) for _ in range(count)) for count in counts]
        stages[0].update(self.first)
        stages[-1].update(self.last)
        if self.has_mtp:
            stages[-1].update(block for block in self.first if block.kind == "embeddings")
        return stages


def adapter_values(matrix: Matrix, spec: Spec) -> int:
    copies = matrix.experts if matrix.experts and spec.lora.experts == "per_expert" else 1
    return matrix.adapted * copies * spec.lora.rank * (matrix.outputs + matrix.inputs)


def is_wanted(kind: Kind, spec: Spec) -> bool:
    """Whether the job may change such a block."""
    return spec.trains(kind) if kind == "tower" or kind == "projector" else spec.method == "lora" or spec.full.language


def as_trained(block: Block, spec: Spec, *paths: str) -> Block:
    """With what the job adapts or trains marked. `paths` are the block's names, which `lora.targets` may spell out."""
    wanted = is_wanted(block.kind, spec)
    if spec.method == "full":
        return replace(block, trained=wanted)

    def adapted(matrix: Matrix) -> bool:
        if matrix.adapter == "never" or (matrix.experts and spec.lora.experts == "none"):
            return False
        if block.kind not in LAYERS:
            return wanted
        if spec.lora.targets is None:
            return matrix.adapter == "default"
        return any(matches(f"{path}.{matrix.name}", target) for path in paths for target in spec.lora.targets)

    return replace(block, matrices=tuple(replace(matrix, adapted=adapted(matrix)) for matrix in block.matrices))


def interned(blocks: Iterable[Block]) -> tuple[Block, ...]:
    """The same blocks, with one object for those that are alike."""
    seen: dict[object, Block] = {}
    return tuple(seen.setdefault(tuple(vars(block).values()), block) for block in blocks)
