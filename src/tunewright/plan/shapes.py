"""A model as the planner sees it: the sizes of its matrices, and what each layer costs for each token.

A family describes its model as a `ModelShape` made of `Block`s. The blocks of the shared layers (attention, MLP and
mixture of experts) are here. A family subclasses `Block` for any layer of its own.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Literal, Self

from tunewright.config.matrix_names import matches, matmul_format
from tunewright.config.spec import FullSpec, Matmul, Recompute, Spec, WeightFormat
from tunewright.plan.layout import Layout, ShardingRules

Role = Literal["layer", "embeddings", "head", "mtp_input", "tower", "projector"]
Storage = Literal[WeightFormat, "compressed"]  # to the user, BF16 that is compressed is still "bf16"
# The size of a compressed value was measured on Granite's experts.
BITS: dict[Storage, float] = {"bf16": 16, "compressed": 11.43, "fp8": 8, "nvfp4": 4.5, "mxfp4": 4.25}
EXPERT_CHUNK_TOKENS = 32768  # with recomputation, trained experts take a longer micro-batch in chunks of this size
RECENT_TOKENS = 3  # that decoding keeps beside a recurrent state, so as to write the state less often
PATCHES_PER_TOKEN = 4
_QUANTIZED_TO: tuple[WeightFormat, ...] = ("fp8", "nvfp4")  # MXFP4 is less exact than NVFP4, and hardly smaller


@dataclass(frozen=True)
class MatrixShape:
    """One weight matrix, or one stack of experts' matrices."""

    name: str  # within its block
    outputs: int
    inputs: int
    experts: int = 0  # how many matrices are stacked
    top_k: int = 1  # how many of them each token goes through
    tp_heads: int | None = None  # tensor parallelism splits the matrix if it divides this number; 0 means always
    quantizable: bool = False
    adapter: Literal["default", "if_named", "never"] = "default"
    adapted: bool = False
    matmul: Matmul = "bf16"  # the format that it multiplies in, if it is trained

    @property
    def values(self) -> int:
        return max(1, self.experts) * self.outputs * self.inputs

    def adapter_values(self, spec: Spec) -> int:
        copies = self.experts if self.experts and spec.lora.experts == "per_expert" else 1
        return self.adapted * copies * (spec.lora.rank * (self.outputs + self.inputs) + spec.lora.dora * self.outputs)


@dataclass(frozen=True)
class Activations:
    """How many values a block keeps for the backward pass, for each token in the residual stream."""

    whole: int  # without recomputation
    selective: int  # with selective recomputation
    input: int  # with full recomputation
    gradients: int  # that exist beside `whole` during the block's backward pass
    routed: int = 0  # the part of `whole` that grows with the tokens routed to this rank
    optional: int = 0  # what selective recomputation also keeps if there is memory to spare
    active: int = 0  # the part of `routed` that is the output of trained experts' activation, and likewise its input

    def kept(self, mode: Recompute) -> int:
        by_mode = {"expert_activation": self.whole - self.active, "selective": self.selective, "full": self.input}
        return by_mode.get(mode, self.whole)

    def working(self, mode: Recompute) -> int:
        """Return what the block needs beyond `kept` while its backward pass runs."""
        return self.whole - self.kept(mode) + self.gradients


@dataclass(frozen=True)
class Collective:
    """One exchange between ranks in a block's forward pass."""

    values: float  # that a rank sends for each of its tokens
    ranks: int  # the neighbouring ranks that the group spans


@dataclass(frozen=True, eq=False)
class Block:
    """A layer, or another part of the model. By default it keeps no activations and exchanges nothing."""

    role: Role
    matrices: tuple[MatrixShape, ...]
    small: int = 0  # values in norms, biases and convolutions
    constants: int = 0  # values that no method trains
    uses: int = 1  # how many times it runs in one forward pass
    trained: bool = False  # whether `method=full` trains it
    query_width: int = 0  # of its attention, if it has any

    selective_share: ClassVar[float] = 1  # how much of it selective recomputation runs again
    optional_share: ClassVar[float] = 0.7  # of that, which its optional activations save: the first matmul's share
    has_fp8_matmuls: ClassVar[bool] = False  # whether `train.matmul=fp8` speeds it up under LoRA
    sublayers: ClassVar[int] = 1

    @property
    def values(self) -> int:
        return sum(matrix.values for matrix in self.matrices) + self.small + self.constants

    @property
    def has_experts_layer(self) -> bool:
        """Whether it has a `models.common.moe.Experts`. No other stack of experts can be quantized."""
        return any(matrix.experts and matrix.quantizable for matrix in self.matrices)

    @property
    def learns(self) -> bool:
        return self.trained or any(matrix.adapted for matrix in self.matrices)

    def activations(self, spec: Spec, layout: Layout, longest: int) -> Activations:
        """Return what training keeps. `longest` is the length of the longest example."""
        return Activations(0, 0, 0, 0)

    def collectives(self, layout: Layout, longest: int, skew: float) -> list[Collective]:
        """Return the exchanges of a forward pass. `skew` is the busiest rank's routed tokens over the mean."""
        return []

    def state_values(self) -> int:
        """Return the size of the recurrent state that context parallelism passes between ranks."""
        return 0

    def cache_bytes(self, itemsize: int, length: int) -> int:
        """Return its part of the KV cache for one sequence of this length."""
        return 0


class TensorParallelBlock(Block):
    """A layer that tensor parallelism splits. Its first matrix reads the residual stream."""

    @property
    def width(self) -> int:
        return self.matrices[0].inputs

    def kept_inputs(self, layout: Layout) -> int:
        """Return the values that it keeps of its input, before and after the norm.

        A rank works on tp times its tokens at 1/tp of the width, so only the gathered input grows.
        """
        return (1 + layout.tp) * self.width

    def collectives(self, layout: Layout, longest: int, skew: float) -> list[Collective]:
        return sequence_exchanges(self.width, layout)


def sequence_exchanges(width: int, layout: Layout) -> list[Collective]:
    """Return tensor parallelism's all-gather before attention or an MLP, and its reduce-scatter afterwards."""
    return 2 * [Collective((layout.tp - 1) * width, layout.tp)] if layout.tp > 1 else []


def attention_matrices(width: int, heads: int, kv_heads: int, head_dim: int, prefix: str = "") -> list[MatrixShape]:
    return [
        MatrixShape(f"{prefix}q_proj", heads * head_dim, width, tp_heads=0),
        MatrixShape(f"{prefix}k_proj", kv_heads * head_dim, width, tp_heads=kv_heads),
        MatrixShape(f"{prefix}v_proj", kv_heads * head_dim, width, tp_heads=kv_heads),
        MatrixShape(f"{prefix}o_proj", width, heads * head_dim, tp_heads=0),
    ]


@dataclass(frozen=True, eq=False, kw_only=True)
class AttentionBlock(TensorParallelBlock):
    """A norm followed by `models.common.layers.Attention`."""

    kv_heads: int
    head_dim: int

    selective_share = 0

    @classmethod
    def of(cls, width: int, heads: int, kv_heads: int, head_dim: int) -> Self:
        matrices = tuple(attention_matrices(width, heads, kv_heads, head_dim))
        return cls("layer", matrices, small=width, query_width=heads * head_dim, kv_heads=kv_heads, head_dim=head_dim)

    def activations(self, spec: Spec, layout: Layout, longest: int) -> Activations:
        inputs, ranks = self.kept_inputs(layout), layout.tp * layout.cp
        queries = math.ceil(self.query_width / self.head_dim / ranks) * ranks * self.head_dim
        # Under context parallelism, the output exists on both sides of the exchange.
        with_copied_keys = inputs + (5 if layout.cp > 1 else 4) * queries
        with_shared_keys = inputs + 2 * queries + 2 * self.kv_heads * self.head_dim
        whole = with_copied_keys if layout.cp > 1 or self.kv_heads % layout.tp else with_shared_keys
        return Activations(whole, whole, self.width, with_copied_keys)

    def collectives(self, layout: Layout, longest: int, skew: float) -> list[Collective]:
        all_to_all = Collective(self.query_width * (1 - 1 / layout.cp), layout.tp * layout.cp)
        return super().collectives(layout, longest, skew) + (4 * [all_to_all] if layout.cp > 1 else [])

    def cache_bytes(self, itemsize: int, length: int) -> int:
        return 2 * itemsize * length * self.kv_heads * self.head_dim


class MlpBlock(TensorParallelBlock):
    """A norm followed by `models.common.layers.Mlp`."""

    selective_share = 0
    has_fp8_matmuls = True

    @classmethod
    def of(cls, width: int, inner: int) -> Self:
        up = MatrixShape("up_proj", inner, width, tp_heads=0, quantizable=True)
        down = MatrixShape("down_proj", width, inner, tp_heads=0, quantizable=True)
        return cls("layer", (up, down), small=width)

    def activations(self, spec: Spec, layout: Layout, longest: int) -> Activations:
        whole = self.kept_inputs(layout) + self.matrices[0].outputs
        return Activations(whole, whole, self.width, whole)


@dataclass(frozen=True)
class MoeConfig:
    """The sizes and routing options of a mixture of experts."""

    width: int
    experts: int
    top_k: int
    inner: int
    shared_inner: int  # of the shared expert
    latent: int | None = None  # the narrower width that the routed experts work in, if there is one
    normalize_top_k: bool = True
    routing_scale: float = 1.0

    @property
    def expert_width(self) -> int:
        return self.latent or self.width


@dataclass(frozen=True, eq=False, kw_only=True)
class MoeBlock(Block):
    """A norm followed by `models.common.moe.Moe`."""

    config: MoeConfig

    selective_share = 0.5  # only the routed experts are recomputed
    has_fp8_matmuls = True

    @classmethod
    def of(cls, config: MoeConfig) -> Self:
        width, inner, latent = config.width, config.inner, config.expert_width
        matrices = [
            MatrixShape("gate", config.experts, width, adapter="never"),
            MatrixShape("experts.up_proj", inner, latent, config.experts, config.top_k, quantizable=True),
            MatrixShape("experts.down_proj", latent, inner, config.experts, config.top_k, quantizable=True),
            MatrixShape("shared_experts.up_proj", config.shared_inner, width),
            MatrixShape("shared_experts.down_proj", width, config.shared_inner),
        ]
        if config.latent:
            matrices.append(MatrixShape("fc1_latent_proj", latent, width, adapter="if_named"))
            matrices.append(MatrixShape("fc2_latent_proj", width, latent, adapter="if_named"))
        return cls("layer", tuple(matrices), small=width, constants=config.experts, config=config)

    def activations(self, spec: Spec, layout: Layout, longest: int) -> Activations:
        config, exchanged = self.config, layout.ep > 1
        routing = 2 * config.experts + 20 * config.top_k
        dense = 2 * config.width + config.shared_inner + config.expert_width + routing
        hidden, latent = config.top_k * config.inner, config.top_k * config.expert_width
        routed, gradients = hidden, 2 * hidden + (2 if exchanged else 1) * latent
        adapted = any(matrix.experts and matrix.adapted for matrix in self.matrices)
        if self.trained or (adapted and spec.lora.experts == "per_expert"):
            # Both matmuls keep their inputs, and the second's input makes way for a gradient.
            routed += hidden + latent
            gradients -= 0 if exchanged else hidden
        elif adapted and exchanged:  # a shared adapter's terms then exist for each routed token
            routed += 2 * hidden + latent
            gradients += 2 * hidden
        elif adapted:
            dense += 2 * config.inner
        return Activations(dense + routed, dense, config.width, gradients, routed, active=hidden * self.trained)

    def collectives(self, layout: Layout, longest: int, skew: float) -> list[Collective]:
        return expert_exchanges(self.config.top_k * self.config.expert_width, layout, skew)


def expert_exchanges(routed_values: int, layout: Layout, skew: float) -> list[Collective]:
    """Return the all-to-all that takes a token's copies to their experts, and the one that brings them back."""
    sent = routed_values * (1 - 1 / layout.ep) * skew
    return 2 * [Collective(sent, layout.ep)] if sent else []


class VisionBlock(Block):
    """A whole vision encoder, or its projector. Its activations are counted as if every token were in an image."""

    def activations(self, spec: Spec, layout: Layout, longest: int) -> Activations:
        whole = self.learns * sum(matrix.outputs + matrix.inputs for matrix in self.matrices)
        if self.role == "projector":
            return Activations(whole, whole, whole, 0)
        inputs = PATCHES_PER_TOKEN * whole // 16  # a layer's input is a sixteenth of what it keeps
        return Activations(inputs + PATCHES_PER_TOKEN * whole, inputs, inputs, 0)


def vision_layer_matrices(width: int, inner: int) -> tuple[MatrixShape, ...]:
    sizes = {"qkv": (3 * width, width), "proj": (width, width), "fc1": (inner, width), "fc2": (width, inner)}
    return tuple(MatrixShape(name, *size) for name, size in sizes.items())


@dataclass(frozen=True)
class WeightSizes:
    """The bytes of a model's frozen weights in one format."""

    total: int
    layers: Sequence[int] = ()  # how much of that each layer can offload to host memory


@dataclass(frozen=True, eq=False)
class ModelShape:
    """All the blocks of a model. Blocks that are alike are one object, so that each is costed only once."""

    first: tuple[Block, ...]  # what the first stage of a pipeline holds beside its layers
    layers: tuple[Block, ...]
    last: tuple[Block, ...]  # and the last stage
    paths: Sequence[Sequence[str]]  # for each of `layers` and `last`, its names in the checkpoint and in transformers
    width: int
    vocabulary: int
    stored: WeightFormat = "bf16"  # how the checkpoint holds the quantizable matrices
    sharding: ShardingRules | None = None  # without rules, only FSDP2 can spread the model
    fused: bool = True  # whether it runs on our kernels
    can_offload: bool = False  # whether frozen layers can be compressed, and can stay in host memory
    has_hidden_dropout: bool = True
    has_attention_dropout: bool = False
    can_capture: bool = True  # whether training can use CUDA graphs
    measured: Mapping[Storage, WeightSizes] = field(default_factory=dict)  # exact sizes, from the checkpoint

    @property
    def has_mtp(self) -> bool:
        return any(block.role == "mtp_input" for block in self.last)

    @property
    def has_router(self) -> bool:
        """Whether it has our own mixture of experts, on which the `moe.*` settings act."""
        return any(isinstance(block, MoeBlock) for block in self.blocks)

    @cached_property
    def blocks(self) -> Counter[Block]:
        return Counter((*self.first, *self.layers, *self.last))

    @property
    def matrices(self) -> list[MatrixShape]:
        """Those of each distinct block."""
        return [matrix for block in self.blocks for matrix in block.matrices]

    @property
    def values(self) -> int:
        return sum(count * block.values for block, count in self.blocks.items())

    @property
    def stored_bytes(self) -> float:
        """The size of the checkpoint's files."""
        quantizable = sum(n * m.values for block, n in self.blocks.items() for m in block.matrices if m.quantizable)
        return 2 * self.values - quantizable * (16 - BITS[self.stored]) / 8

    def trained_values(self, spec: Spec) -> int:
        return sum(
            count * (block.values - block.constants if block.trained else 0)
            + count * sum(matrix.adapter_values(spec) for matrix in block.matrices)
            for block, count in self.blocks.items()
        )

    def weight_formats(self, spec: Spec) -> list[WeightFormat]:
        """Return the formats to choose from, the most exact first. None is wider than the checkpoint's own."""
        if spec.method == "full":
            return ["bf16"]
        if spec.model.weights != "auto":
            return [spec.model.weights]
        if not any(matrix.quantizable for matrix in self.matrices):
            return [self.stored]
        return [self.stored, *(name for name in _QUANTIZED_TO if BITS[name] < BITS[self.stored])]

    def storages(self, weight_format: WeightFormat) -> list[Storage]:
        """Return the ways in which one process can hold frozen weights of this format, the simplest first."""
        compressible = weight_format == self.stored == "bf16" and self.can_offload
        return [weight_format, "compressed"] if compressible else [weight_format]

    def stages(self, counts: tuple[int, ...] | None) -> list[Counter[Block]]:
        """Return the blocks of each pipeline stage, given each stage's number of layers."""
        if not counts:
            return [self.blocks]
        layers = iter(self.layers)
        stages = [Counter(next(layers) for _ in range(count)) for count in counts]
        stages[0].update(self.first)
        stages[-1].update(self.last)
        if self.has_mtp:
            stages[-1].update(block for block in self.first if block.role == "embeddings")
        return stages

    def as_trained(self, spec: Spec) -> Self:
        """Return the shape with the blocks that the job trains, or the matrices that it adapts, marked."""
        return self._changed(lambda block, paths: _as_trained(block, paths, spec))

    def as_frozen(self) -> Self:
        """Return the shape of the same model when nothing in it learns."""
        return self.as_trained(Spec(method="full", full=FullSpec(language=False, projector=False)))

    def with_matmul_formats(self, spec: Spec) -> Self:
        """Return the shape with the format that each trained matrix multiplies in marked."""

        def marked(block: Block, paths: Sequence[str], matrix: MatrixShape) -> MatrixShape:
            names = _matmul_names(block, paths, matrix)
            return replace(matrix, matmul=matmul_format(names, len(self.layers), spec.train)) if names else matrix

        def with_formats(block: Block, paths: Sequence[str]) -> Block:
            return replace(block, matrices=tuple(marked(block, paths, matrix) for matrix in block.matrices))

        return self._changed(with_formats)

    def matmul_names(self) -> list[Sequence[str]]:
        """Return the names of each matrix that can be trained in low precision."""
        names = (_matmul_names(block, paths, m) for block, paths in self._with_paths() for m in block.matrices)
        return list(filter(None, names)) if self.fused else []

    def _with_paths(self) -> Iterable[tuple[Block, Sequence[str]]]:
        return zip((*self.layers, *self.last), self.paths, strict=True)

    def _changed(self, change: Callable[[Block, Sequence[str]], Block]) -> Self:
        """Return the shape with a change made to each block, which is given with its paths."""
        first = tuple(change(block, ()) for block in self.first)
        others, count = tuple(change(block, paths) for block, paths in self._with_paths()), len(self.layers)
        return replace(self, first=first, layers=interned(others[:count]), last=others[count:])


def interned(blocks: Iterable[Block]) -> tuple[Block, ...]:
    """Return the same blocks, with one object for those that are alike."""
    seen: dict[object, Block] = {}
    return tuple(seen.setdefault((type(block), *vars(block).values()), block) for block in blocks)


def may_learn(role: Role, spec: Spec) -> bool:
    """Whether the job's settings let a block with this role change."""
    if role == "tower" or role == "projector":
        return spec.trains(role)
    return spec.method == "lora" or spec.full.language


def _as_trained(block: Block, paths: Sequence[str], spec: Spec) -> Block:
    def is_adapted(matrix: MatrixShape) -> bool:
        if spec.method == "full" or matrix.adapter == "never" or (matrix.experts and spec.lora.skips_experts):
            return False
        if block.role != "layer":
            return may_learn(block.role, spec)
        if spec.lora.targets is None:
            return matrix.adapter == "default" or (bool(matrix.experts) and spec.lora.experts != "auto")
        return any(matches(f"{path}.{matrix.name}", target) for path in paths for target in spec.lora.targets)

    matrices = tuple(replace(matrix, adapted=is_adapted(matrix)) for matrix in block.matrices)
    return replace(block, matrices=matrices, trained=spec.method == "full" and may_learn(block.role, spec))


def _matmul_names(block: Block, paths: Sequence[str], matrix: MatrixShape) -> Sequence[str]:
    """Return no names for the head, a router or a frozen matrix, since those take no format."""
    takes_format = block.role == "mtp_input" or (block.role == "layer" and matrix.adapter != "never")
    return [f"{path}.{matrix.name}" for path in paths] if takes_format and block.trained else []
