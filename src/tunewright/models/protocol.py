"""What the trainer, the exporter and generation ask of any model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from tunewright.config.spec import Recompute, WeightFormat
from tunewright.data.encoder import Example
from tunewright.data.packing import MicroBatch
from tunewright.models.layers import Linear
from tunewright.weights.loading import WeightSpec
from tunewright.weights.source import Source

Part = Literal["language", "mtp", "tower", "projector"]
Chooser = Callable[[Tensor], int | None]  # from logits, [vocabulary], to the next token, or to None for no more


@dataclass(frozen=True)
class LoraTarget:
    """A matrix, or one projection of a layer's routed experts, that can take an adapter."""

    name: str  # in the checkpoint, without ".weight" or an expert's number
    modules: tuple[str, ...]  # in transformers; several where it splits the rows into equal parts
    part: Part
    kind: str  # of the layer that it is in
    shape: tuple[int, ...]  # [out, in] or [experts, out, in]
    default: bool = True  # adapted without being named in lora.targets

    @property
    def experts(self) -> int:
        return self.shape[0] if len(self.shape) == 3 else 0


@dataclass(frozen=True)
class Output:
    hidden: Tensor  # [T, width], ready for the head
    lookahead: tuple[Tensor, ...] = ()  # the same for each depth of multi-token prediction
    expert_loads: Tensor | None = None  # [MoE layers, experts]: tokens routed, without filler


class Model(nn.Module, ABC):
    """Built without weights, so that its sites and sizes are known before `load`."""

    source: Source
    vocabulary: int
    layer_count: int
    has_mtp = False
    quantizable = True  # whether `model.weights` can pack its experts or MLPs
    casts_in_use = True  # whether its layers take a weight in any dtype
    recompute: Recompute = "none"
    drops = False  # whether training asks for dropout, which recomputation must then repeat
    spare_bytes: Callable[[int], int] | None = None  # memory that a pack of so many tokens leaves unused
    dtype = torch.bfloat16
    device = torch.device("meta")

    @abstractmethod
    def sites(self) -> dict[LoraTarget, nn.Module]: ...

    @abstractmethod
    def slots(self) -> list[WeightSpec]: ...

    @abstractmethod
    def trainable(self) -> dict[WeightSpec, Part]:
        """The weights that a gradient can reach."""

    @property
    @abstractmethod
    def embeddings(self) -> nn.Module: ...

    @abstractmethod
    def blocks(self) -> list[nn.Module]:
        """Layers that each of `passes` goes through, whatever its rows are."""

    def branch_ends(self) -> list[nn.Module]:
        """Those whose outputs join the language model's residual stream. Empty if this family's are not known."""
        return []

    def attention_layers(self) -> list[Any]:
        """Those that obey their `attention_dropout`."""
        return []

    def passes(self, rows: Sequence[Example]) -> list[list[int]]:
        """Which of a pack's rows go through the layers together."""
        return [list(range(len(rows)))]

    @abstractmethod
    def stored_as(self) -> WeightFormat:
        """How the checkpoint stores the weights that `model.weights` can pack."""

    @abstractmethod
    def weight_bytes(self, storage: WeightFormat | None, dtype: torch.dtype) -> int:
        """Memory for the weights, and for unpacking the largest."""

    def layer_bytes(self, storage: WeightFormat | None) -> Sequence[int]:
        """How much of that each layer can leave in host memory. Empty for a family that cannot stream."""
        return ()

    @abstractmethod
    def token_bytes(self, dtype: torch.dtype, tower_trained: bool) -> Mapping[Recompute, int]:
        """An estimate of the activations that a token needs in training."""

    def cache_bytes(self, dtype: torch.dtype, length: int) -> int:
        """An estimate of what generation needs for each row of this length, its answer included."""
        return length * self.token_bytes(dtype, False)["full"]

    @abstractmethod
    def load(
        self, storage: WeightFormat | None, dtype: torch.dtype, device: torch.device, streamed: Sequence[int] = ()
    ) -> None:
        """Without a `storage`, weights stay as the checkpoint has them. `streamed` layers stay in host memory."""

    def outline(self, storage: WeightFormat | None, dtype: torch.dtype, device: torch.device) -> None:
        """In place of `load`, for a caller that fills the slots itself. Any that it could not fill from `source` are
        loaded on the host."""
        self.dtype, self.device = dtype, device

    def check(self) -> None:
        """What can be checked only once the slots are filled. `load` does it itself."""

    def matmul_sites(self) -> dict[LoraTarget, nn.Module]:
        """Where `train.matmul` acts with `method=full`: the language model's matrices, but for head and routers."""
        return {}

    def fp8_sites(self) -> list[LoraTarget]:
        """Where `train.matmul=fp8` acts with `method=lora`: the large products of Mamba layers, MLPs and experts."""
        return []

    def multiply_in_fp8(self) -> None:
        """Call this once the weights have loaded."""
        for layer in map(self.sites().get, self.fp8_sites()):
            assert isinstance(layer, Linear)
            layer.weight.fp8_products = True

    @abstractmethod
    def forward(self, pack: MicroBatch, mtp_depth: int = 0) -> Output: ...

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor: ...

    @abstractmethod
    def generate(
        self, prompts: MicroBatch, max_new_tokens: int, stop: Collection[int], pack_tokens: int | None = None
    ) -> list[list[int]]:
        """Each document's greedy continuation, up to and including its stop token. A family that can will read the
        prompts `pack_tokens` at a time."""

    @abstractmethod
    def follow(self, prompt: MicroBatch, max_new_tokens: int, choose: Chooser) -> None:
        """Continue one document with the tokens that `choose` gives. It is asked at most `max_new_tokens` times."""
