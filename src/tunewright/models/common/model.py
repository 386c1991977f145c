"""`PackedModel`: a language model made of our own layers, which runs packed sequences without padding.

A family that subclasses it gets LoRA, every weight format, offloading, recomputation, FSDP2 and generation.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from tunewright.config.spec import Spec
from tunewright.data.packing import MicroBatch
from tunewright.kernels.backend import send
from tunewright.kernels.sequences import SequenceBoundaries
from tunewright.models.base import LoraTarget, Model, ModelOutput, Part
from tunewright.models.common.context import ForwardContext, KvCache
from tunewright.models.common.cuda_graphs import CudaGraphs
from tunewright.models.common.decoding import DecodingBatch, never_wait
from tunewright.models.common.layers import Backbone, Linear, ResidualLayer
from tunewright.models.common.moe import ROUTER_BIAS
from tunewright.models.generation import Scheduler
from tunewright.models.registry import Family
from tunewright.plan.memory import inference_token_bytes
from tunewright.plan.shapes import ModelShape, Storage, interned
from tunewright.weights import loading
from tunewright.weights.io import Checkpoint, WeightSource
from tunewright.weights.loading import WeightSpec


class PackedModel(Model):
    """A backbone and a head. By default, the checkpoint names each tensor by its path in the model."""

    def __init__(self, family: Family, backbone: Backbone) -> None:
        super().__init__(family)
        self.vocabulary, self.width = backbone.embeddings.weight.shape
        self.layer_count = len(backbone.layers)
        self.backbone = backbone
        self.lm_head = Linear(self.width, self.vocabulary)
        self.new_context: Callable[..., ForwardContext] = ForwardContext

    # Running it

    def forward(self, batch: MicroBatch, mtp_depth: int = 0, hidden: Tensor | None = None) -> ModelOutput:
        ids = send(batch.computed_ids(), self.device)
        spare_bytes = self.spare_bytes(len(ids)) if self.spare_bytes else 0
        context = self.new_context(
            SequenceBoundaries(batch.tree.lengths, self.device, batch.tree.parents),
            batch.computed_tokens,
            self.recompute,
            spare_bytes,
            balancer=self.balancer,
            has_dropout=self.has_dropout,
            routes=self._routes_to_replay(batch),
        )
        with self._offloading_pass(len(ids)):
            hidden = self.embed(ids, batch, context) if hidden is None else hidden
            context.graphs = self._graphs_for(batch, mtp_depth, hidden)
            hidden = self.backbone(hidden, context)
            loads = torch.stack(list(context.expert_loads.values())) if context.expert_loads else None
            lookahead = self.predict_ahead(batch, hidden, context, mtp_depth)
        context.finished = True
        return ModelOutput(hidden, lookahead, loads)

    def _graphs_for(self, batch: MicroBatch, mtp_depth: int, embedded: Tensor) -> CudaGraphs | None:
        if not (self.cuda_graphs and self.training and torch.is_grad_enabled()):
            return None
        shape = tuple(batch.tree.lengths), tuple(batch.tree.parents), mtp_depth, embedded.requires_grad
        return self.cuda_graphs if self.cuda_graphs.begin_pass(shape) else None

    def embed(self, ids: Tensor, batch: MicroBatch, context: ForwardContext) -> Tensor:
        """Return the embeddings of this process's tokens."""
        return self.embeddings(ids[context.local]).to(self.dtype)

    def predict_ahead(
        self, batch: MicroBatch, hidden: Tensor, context: ForwardContext, depth: int
    ) -> tuple[Tensor, ...]:
        """Return the head's input for each depth of multi-token prediction, in a family that has it."""
        return ()

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden)

    # Generating

    def complete(self, scheduler: Scheduler) -> Iterator[None]:
        return DecodingBatch(self, scheduler).run()

    def prefill(self, prompts: MicroBatch, cache: KvCache) -> Tensor:
        context = ForwardContext(SequenceBoundaries(prompts.lengths, self.device), prompts.tokens, cache=cache)
        hidden = self.backbone(self.embed(prompts.ids.to(self.device), prompts, context), context)
        return self.logits(hidden[context.sequences.cu_seqlens[1:] - 1])

    def decode(self, ids: Tensor, cache: KvCache) -> Tensor:
        context = ForwardContext(SequenceBoundaries([1] * len(ids), ids.device), len(ids), cache=cache)
        return self.logits(self.backbone(self.embeddings(ids).to(self.dtype), context))

    def can_capture(self) -> bool:
        return never_wait(self.backbone.modules(), self.device, self.dtype) and not self._offloader

    # Its parts

    def checkpoint_name(self, path: str) -> str:
        """Return the checkpoint's name for the module or tensor at a path in the model."""
        return path

    def lora_target(self, path: str, layer: Linear, part: Part, kind: str) -> LoraTarget:
        """Describe the linear layer at a path in the model."""
        return LoraTarget(self.checkpoint_name(path), (path,), part, kind, layer.weight.shape)

    def lora_targets(self) -> dict[LoraTarget, nn.Module]:
        return {
            self.lora_target(path, layer, "mtp" if path.startswith("mtp") else "language", block.kind): layer
            for prefix, block in self.named_modules()
            if isinstance(block, ResidualLayer)
            for path, layer in block.named_modules(prefix=prefix)
            if isinstance(layer, Linear)
        }

    def weight_specs(self) -> list[WeightSpec]:
        return list(loading.find_weights(self, self.checkpoint_name))

    def trainable(self) -> dict[WeightSpec, Part]:
        return {weight: "language" for weight in self.weight_specs() if weight.attribute != ROUTER_BIAS}

    @property
    def embeddings(self) -> nn.Module:
        return self.backbone.embeddings

    def blocks(self) -> list[nn.Module]:
        return [module for module in self.modules() if isinstance(module, ResidualLayer)]

    def residual_branches(self) -> list[nn.Module]:
        return [module.mixer for module in self.modules() if isinstance(module, ResidualLayer)]

    # Its memory

    def shape(self, spec: Spec) -> ModelShape:
        spec = spec if self.has_mtp else spec.updated({"train.mtp_weight": 0})
        shape = self.family.shape(spec, self.stored_format(), str).as_trained(spec)
        return self._with_sizes(
            shape, self.backbone.layers, lambda weight, storage: weight.nbytes(self.source, storage, self._bits)
        )

    def weight_bytes(self, storage: Storage | None, dtype: torch.dtype) -> int:
        weights = self.weight_specs()
        largest = max(math.prod(weight.shape) for weight in weights)
        return sum(weight.nbytes(self.source, storage, self._bits) for weight in weights) + largest * dtype.itemsize

    def token_bytes(self, dtype: torch.dtype) -> int:
        return inference_token_bytes(self.family.shape(Spec(), "bf16", str), dtype.itemsize)

    def cache_bytes(self, dtype: torch.dtype, length: int) -> int:
        """Count one more layer of each kind than there are, since dropping sequences copies a layer at a time."""
        layers = Counter(interned(self.family.shape(Spec(), "bf16", str).layers))
        return sum((count + 1) * layer.cache_bytes(dtype.itemsize, length) for layer, count in layers.items())

    # Loading it

    def open_weights(self, folder: Path, spec: Spec, device: torch.device) -> Self:
        """Take the weights from the folder's checkpoint or from the seed, as `model.init` says. None is read yet."""
        if spec.model.init == "checkpoint":
            source: WeightSource = Checkpoint(folder)
        else:
            source = self.random_weights(spec.train.seed, device, spec.model.init_std)
        self.use(source, mtp=spec.train.mtp_weight != 0)
        return self

    def use(self, source: WeightSource, mtp: bool) -> None:
        """Check the source's tensors against the model. An MTP block is kept only if `mtp` is true."""
        loading.verify_tensors(source, self.hub_tensors(), {})
        self.source = source

    def load(
        self,
        storage: Storage | None,
        dtype: torch.dtype,
        device: torch.device,
        offloaded: Sequence[int] = (),
    ) -> None:
        layers = self._matrices_of(self.backbone.layers[number] for number in sorted(offloaded))
        self._offloader = loading.load_weights(self.weight_specs(), self.source, storage, dtype, device, layers)
        self.dtype, self.device = dtype, device
