"""`Model`: what the trainer, generation and the exporter ask of any model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import count, takewhile
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tunewright.config.matrix_names import matmul_format
from tunewright.config.spec import BLOCK_SCALED, Matmul, Recompute, Spec, TrainSpec, WeightFormat
from tunewright.data.encoder import Example, Vision
from tunewright.data.packing import MicroBatch
from tunewright.kernels.backend import send
from tunewright.kernels.matmul import check_native, is_native, keeping_casts
from tunewright.models.common.cuda_graphs import CudaGraphs
from tunewright.models.common.layers import Adapter, Linear
from tunewright.models.generation import Completion, Request, Scheduler, cache_length
from tunewright.models.registry import Family
from tunewright.plan.offloading import Offloading
from tunewright.plan.search import AMPLE_MICRO_BATCH_TOKENS
from tunewright.plan.shapes import BITS, ModelShape, Storage, WeightSizes
from tunewright.weights import loading
from tunewright.weights.io import RandomWeights, TensorInfo, WeightSource
from tunewright.weights.loading import WeightSpec
from tunewright.weights.matrix import Matrix, Region
from tunewright.weights.offload import LayerOffloader

if TYPE_CHECKING:
    from tunewright.distributed.fsdp import ModelSplit
    from tunewright.distributed.mesh import Meshes
    from tunewright.models.common.moe import LoadBalancer

# Checkpoints store these names. "tower" is the vision encoder, less the embedders if it has one for each kind of input.
Part = Literal["language", "mtp", "tower", "projector", "image_embedder", "video_embedder"]
LANGUAGE_PARTS: tuple[Part, ...] = ("language", "mtp")
Reader = Callable[[Region | None], Tensor]  # returns a region of a tensor, or all of it


@dataclass(frozen=True)
class LoraTarget:
    """A matrix, or one projection of a layer's routed experts, that can take an adapter."""

    name: str  # in the checkpoint, without ".weight" or an expert's number
    modules: tuple[str, ...]  # in transformers; several where it splits the rows into equal parts
    part: Part
    kind: str  # of the layer that it is in
    shape: tuple[int, ...]  # [out, in] or [experts, out, in]
    default: bool = True  # whether it is adapted without being named in lora.targets
    # These describe a stack of experts in a family that transformers runs.
    stacked: bool = False  # whether the checkpoint has all the experts in one tensor
    stored_as: tuple[str, ...] = ()  # otherwise, the last names of an expert's matrices, such as "w1" and "w3"
    transposed: bool = False  # whether transformers holds it as [experts, in, out]

    @property
    def experts(self) -> int:
        return self.shape[0] if len(self.shape) == 3 else 0

    @property
    def is_transformers_stack(self) -> bool:
        """Whether it is a stack of experts in a family that transformers runs."""
        return self.stacked or bool(self.stored_as)


@dataclass(frozen=True)
class ModelOutput:
    hidden: Tensor  # [T, width] for the tokens of the micro-batch's tree, ready for the head
    lookahead: tuple[Tensor, ...] = ()  # the same for each depth of multi-token prediction (MTP)
    expert_loads: Tensor | None = None  # [MoE layers, experts]: the tokens routed to each, without padding


class Model(nn.Module, ABC):
    """A model that is built without weights, so that its names and sizes can be checked before `load`."""

    source: WeightSource  # of its weights, as they are stored
    vocabulary: int
    layer_count: int
    has_mtp = False
    causal = True  # whether a token sees only those before it
    quantizable = True  # whether `model.weights` can quantize its experts or MLPs
    casts_weights = True  # whether its layers take a weight in any dtype
    shares_prefixes = False  # whether it takes a micro-batch whose examples have shared prefixes
    least_tokens_per_rank = 1  # under context parallelism

    # Loading and training set these.
    dtype = torch.bfloat16
    device = torch.device("meta")
    recompute: Recompute = "none"
    has_dropout = False  # which recomputation must then repeat
    spare_bytes: Callable[[int], int] | None = None  # the memory that a micro-batch of so many tokens leaves unused
    cast_bytes = 0  # that a step may spend on keeping the casts of master weights
    offloading = Offloading()  # how its offloaded layers share the GPU with activations
    balancer: LoadBalancer | None = None
    cuda_graphs: CudaGraphs | None = None

    def __init__(self, family: Family) -> None:
        super().__init__()
        self.family = family
        self._offloader: LayerOffloader | None = None

    # Running it

    @abstractmethod
    def forward(self, batch: MicroBatch, mtp_depth: int = 0, hidden: Tensor | None = None) -> ModelOutput:
        """Run the layers, but not the head. In a pipeline, `hidden` is the output of the stage before."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor: ...

    @abstractmethod
    def complete(self, scheduler: Scheduler) -> Iterator[None]:
        """Generate for the scheduler's requests until it has no more. It yields whenever some may have ended."""

    def generate(
        self, prompts: MicroBatch, max_new_tokens: int, stop: Collection[int],
        prefill_tokens: int | None = None, on_token: Callable[[Completion], object] | None = None,
    ) -> list[list[int]]:  # fmt: skip
        """Return each prompt's greedy continuation, up to and including its stop token.

        A family that can will read the prompts `prefill_tokens` at a time.
        """
        completions = [Completion(max_new_tokens, stop, on_token=on_token) for _ in prompts.lengths]
        requests = (Request(prompts.select([index]), [one]) for index, one in enumerate(completions))
        scheduler = Scheduler(
            lambda: next(requests, None), lambda _: len(completions), prefill_tokens or prompts.tokens
        )
        for _ in self.complete(scheduler):
            pass
        return [one.tokens for one in completions]

    def scheduler(self, poll: Callable[[], Request | None], most_slots: int, spare: int, token_bytes: int) -> Scheduler:
        """Return a scheduler that keeps the KV cache and a prefill within `spare` bytes.

        `token_bytes` is a plan's. That counts each layer's input, which only training keeps.
        """
        kept = self.layer_count * next(self.embeddings.parameters()).shape[-1] * self.dtype.itemsize
        token_bytes = max(token_bytes - kept, 1)
        prefill_tokens = max(1, min(spare // 4 // token_bytes, AMPLE_MICRO_BATCH_TOKENS))

        @cache
        def slots(length: int) -> int:
            room = spare - token_bytes * max(prefill_tokens, length)
            return min(max(room // self.cache_bytes(self.dtype, length), 1), most_slots)

        return Scheduler(poll, lambda length: slots(cache_length(length)), prefill_tokens)

    def sub_batches(self, examples: Sequence[Example]) -> list[list[int]]:
        """Return which of a micro-batch's examples go through the layers together."""
        return [list(range(len(examples)))]

    def keeping_casts(self, room: int) -> AbstractContextManager[None]:
        """Return a context in which the trained matrices do not change, and as many as fit are cast only once."""
        return keeping_casts((one.parts[0] for one in self.modules() if isinstance(one, Matrix)), room)

    def _routes_to_replay(self, batch: MicroBatch) -> Tensor | None:
        """Only the model that is being trained repeats the sampler's routing, and not a reference or a teacher."""
        routes = batch.computed_routes() if self.training else None
        return None if routes is None else send(routes, self.device)

    def _offloading_pass(self, tokens: int) -> AbstractContextManager[None]:
        """Return the context for a forward pass over so many tokens, in which any offloaded layers are fetched."""
        if not self._offloader:
            return nullcontext()
        lent = self.offloading.lent(tokens, self.spare_bytes(tokens) if self.spare_bytes else None)
        return self._offloader.forward_pass(self.offloading.buffers, lent)

    # Its parts

    @abstractmethod
    def lora_targets(self) -> dict[LoraTarget, nn.Module]: ...

    @abstractmethod
    def weight_specs(self) -> list[WeightSpec]: ...

    @property
    def reader(self) -> WeightSource:
        """The source's tensors, under the names that `weight_specs` uses."""
        return self.source

    @abstractmethod
    def trainable(self) -> dict[WeightSpec, Part]:
        """Return the weights that a gradient can reach."""

    @property
    @abstractmethod
    def embeddings(self) -> nn.Module: ...

    @abstractmethod
    def blocks(self) -> list[nn.Module]:
        """Return the layers that every forward pass goes through, whatever its examples are."""

    @abstractmethod
    def residual_branches(self) -> list[nn.Module]:
        """Return the modules whose outputs join the residual stream, or none if this family's are not known."""

    def matmul_targets(self) -> dict[LoraTarget, Linear]:
        """Return where `train.matmul` can act: the language model's linear layers, if they are our own."""
        language = {target: layer for target, layer in self.lora_targets().items() if target.part in LANGUAGE_PARTS}
        return {target: layer for target, layer in language.items() if isinstance(layer, Linear)}

    # Its memory

    @abstractmethod
    def shape(self, spec: Spec) -> ModelShape:
        """Describe the opened model to the planner, with what the job trains marked."""

    def stored_format(self) -> WeightFormat:
        """Return how the checkpoint stores the weights that `model.weights` can quantize."""
        return loading.stored_format(self.weight_specs(), self.reader)

    @abstractmethod
    def weight_bytes(self, storage: Storage | None, dtype: torch.dtype) -> int:
        """Return the memory for the weights, and for dequantizing the largest."""

    @property
    def host_bytes(self) -> int:
        """The host memory that its offloaded layers take, once it has loaded."""
        return self._offloader.host_bytes if self._offloader else 0

    @cached_property
    def _bits(self) -> dict[Storage, float]:
        """Each format's bits for a value. How well BF16 compresses depends on the checkpoint."""
        return BITS | {"compressed": loading.compressed_bits(self.weight_specs(), self.reader)}

    def _matrices_of(self, layers: Iterable[nn.Module]) -> list[list[WeightSpec]]:
        """Return the weights that each layer can offload."""
        matrices = {weight.owner: weight for weight in self.weight_specs() if isinstance(weight.content, Matrix)}
        return [[matrices[part] for part in layer.modules() if part in matrices] for layer in layers]

    def _with_sizes(
        self, shape: ModelShape, layers: Iterable[nn.Module], size: Callable[[WeightSpec, Storage], int]
    ) -> ModelShape:
        """Add to a shape the bytes that all the weights, and those that each layer can offload, take in each format."""
        weights, offloadable = self.weight_specs(), self._matrices_of(layers)

        def measure(storage: Storage) -> WeightSizes:
            sizes = {weight: size(weight, storage) for weight in weights}
            return WeightSizes(sum(sizes.values()), [sum(sizes[weight] for weight in layer) for layer in offloadable])

        return replace(shape, measured={name: measure(name) for name in BITS})

    @abstractmethod
    def token_bytes(self, dtype: torch.dtype) -> int:
        """Return an allowance for each token of a forward pass without gradients."""

    @abstractmethod
    def cache_bytes(self, dtype: torch.dtype, length: int) -> int:
        """Return what generation needs for each sequence of this length, its answer included."""

    # Loading it

    def hub_tensors(self) -> dict[str, TensorInfo]:
        """Return every tensor of an unquantized checkpoint of this model."""
        return loading.expected_tensors(self.weight_specs())

    def random_weights(self, seed: int, device: torch.device, std: float | None = None) -> WeightSource:
        return RandomWeights(self.hub_tensors(), partial(self.draw, std=std), seed, device)

    def draw(self, name: str, info: TensorInfo, generator: torch.Generator, *, std: float | None) -> Tensor:
        """Draw a tensor for `model.init=random`: normal matrices, zero biases, and ones for the norms."""
        tensor = torch.empty(info.shape, device=generator.device)
        if len(info.shape) > 1:
            return tensor.normal_(0, std or 0.02, generator=generator)
        return tensor.fill_(0 if name.endswith("bias") else 1)

    @abstractmethod
    def load(
        self,
        storage: Storage | None,
        dtype: torch.dtype,
        device: torch.device,
        offloaded: Sequence[int] = (),
    ) -> None:
        """Read the weights. Without a format they stay as stored. The `offloaded` layers stay in host memory."""

    def prepare_for_sharding(
        self, weight_format: WeightFormat | None, dtype: torch.dtype, device: torch.device
    ) -> None:
        """Take the place of `load` for a caller that reads each process's shards itself."""
        self.dtype, self.device = dtype, device

    def split(self, meshes: Meshes) -> ModelSplit | None:
        """Cut the model, before it has weights, down to this process's part. Only a family with `sharding` does."""
        return None

    def as_stored(self, changed: Mapping[str, Reader]) -> dict[str, Callable[[], Tensor]]:
        """Given readers of some weights, by their names, return readers of the checkpoint's tensors that hold them."""
        tensors, readers = self.source.dequantized_tensors(), dict[str, Callable[[], Tensor]]()
        for name, read in changed.items():
            each = (f"{loading.expert_name(name.removesuffix('.weight'), expert)}.weight" for expert in count())
            experts = list(takewhile(tensors.__contains__, each))  # if this is a stack, whose experts are stored apart
            for expert, stored in enumerate(experts):
                rows, columns = tensors[stored].shape
                readers[stored] = partial(read, (slice(expert, expert + 1), slice(0, rows), slice(0, columns)))
            readers |= {} if experts else {name: partial(read, None)}
        return readers

    def converted_name(self, target: LoraTarget) -> str | None:
        """Return the name in `reader` of a target's weight, if the checkpoint does not hold it as plain matrices."""
        return None

    def check_loaded(self) -> None:
        """Make the checks that need the weights. `load` calls this itself."""

    def check_tokenizer(self, vision: Vision | None) -> None:
        """Refuse image tokens that differ from those in the checkpoint's config."""

    # Setting it up for training

    def add_dropout(self, spec: Spec) -> None:
        """Turn on the dropout that the job asks for. Call this after the adapters are added."""
        self.has_dropout = spec.drops
        for module in self.modules():
            if isinstance(module, Adapter):
                module.dropout = spec.lora.dropout
        if probability := spec.train.hidden_dropout:
            for branch in self.residual_branches():
                branch.register_forward_hook(partial(_drop_output, probability))

    def multiply_in_fp8(self) -> None:
        """Switch the large frozen matmuls outside attention to FP8. Call this after the weights have loaded."""
        for target, layer in self.matmul_targets().items():
            layer.weight.fp8_matmuls = target.default and target.kind not in ("attention", "other")

    def set_matmul_formats(self, train: TrainSpec) -> None:
        """Give each trained matrix the format that it multiplies in. Call this after the weights have loaded."""
        native = set[tuple[Matmul, tuple[int, ...]]]()
        for target, layer in self.matmul_targets().items():
            if not layer.weight.frozen:
                matmul = layer.weight.matmul = matmul_format((target.name, *target.modules), self.layer_count, train)
                if matmul in BLOCK_SCALED and is_native(matmul, layer.weight.parts[0], self.dtype):
                    native.add((matmul, layer.weight.shape))
        for matmul, shape in sorted(native):
            check_native(matmul, shape, self.dtype, self.device)

    def matmul_formats(self) -> dict[str, tuple[Matmul, bool]]:
        """Return each matrix's format, and whether that format is emulated."""
        formats = {}
        for target, layer in self.matmul_targets().items():
            matmul = layer.weight.matmul
            formats[target.name] = matmul, matmul != "bf16" and not is_native(matmul, layer.weight.parts[0], self.dtype)
        return formats


def _drop_output(probability: float, layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
    return F.dropout(output, probability, layer.training)
