"""Nemotron-H behind the model protocol."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from tunewright.config.architecture import Architecture
from tunewright.config.spec import Recompute, WeightFormat
from tunewright.data.packing import MicroBatch, group
from tunewright.errors import ModelError
from tunewright.kernels.choice import is_fast
from tunewright.kernels.documents import SequenceBoundaries
from tunewright.kernels.experts import has_fast_product
from tunewright.models.layers import Linear
from tunewright.models.nemotron_h import names, random_init
from tunewright.models.nemotron_h.balancing import Balancer
from tunewright.models.nemotron_h.generation import decode, follow
from tunewright.models.nemotron_h.language import Backbone, Block, Mtp
from tunewright.models.nemotron_h.stream import Cache, Stream
from tunewright.models.nemotron_h.vision import Projector, Radio, images_of
from tunewright.models.protocol import Chooser, LoraTarget, Model, Output, Part
from tunewright.plan import activations
from tunewright.weights import loading
from tunewright.weights.matrix import Matrix
from tunewright.weights.source import RandomWeights, Source, TensorInfo
from tunewright.weights.streaming import Offloaded


class NemotronH(Model):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture, config, tower = architecture, architecture.language, architecture.tower
        self.vocabulary, self.layer_count = config.vocab_size, len(config.layers)
        self.backbone = Backbone(config)
        self.lm_head = Linear(config.hidden_size, config.vocab_size)
        self.mtp = Mtp(config) if config.mtp_layers else None
        self.tower = Radio(tower) if tower else None
        self.projector = Projector(architecture, tower) if tower else None
        self.new_stream: Callable[..., Stream] = Stream
        self.balancer: Balancer | None = None

    def hub_tensors(self) -> dict[str, TensorInfo]:
        """Every tensor of this architecture's BF16 release."""
        return loading.inventory(self.slots()) | names.unused_tensors(self.architecture.tower)

    def random_weights(self, seed: int, device: torch.device, std: float | None = None) -> Source:
        draw = partial(random_init.draw, layers=self.layer_count, std=std)
        return RandomWeights(self.hub_tensors(), draw, seed, device)

    def use(self, source: Source, mtp: bool) -> None:
        """Check the source against the architecture. MTP is kept if it is wanted and the source has it."""
        tower = self.architecture.tower
        if not any("mtp." in name for name in source.tensors):  # transformers saves without it, but leaves the config
            self.mtp = None
        scales = names.layer_scales(tower)
        optional = names.unused_tensors(tower) | names.other_spellings(tower) | scales
        loading.verify(source, loading.inventory(self.slots()), optional)
        for name in scales.keys() & source.tensors.keys():
            if (source.read(name, torch.device("cpu")) != 1).any():
                raise ModelError(f"{name} is not all ones, and the RADIO tower has no layer scale.")
        self.source, self.has_mtp = source, mtp and self.mtp is not None
        if not self.has_mtp:
            self.mtp = None

    def sites(self) -> dict[LoraTarget, nn.Module]:
        blocks = [(path, block.kind, block) for path, block in self.named_modules() if isinstance(block, Block)]
        groups: list[tuple[str, Part, str, nn.Module]] = [
            (path, "mtp" if path.startswith("mtp") else "language", kind, block) for path, kind, block in blocks
        ]
        if self.tower and self.projector:
            groups += [("tower.blocks", "tower", "tower", self.tower.blocks)]
            groups += [("projector", "projector", "projector", self.projector)]
        return {
            LoraTarget(
                name=names.hub_name(path, self.architecture),
                modules=names.transformers_names(path, self.architecture),
                part=part,
                kind=kind,
                shape=layer.weight.shape,
                default="latent" not in path,
            ): layer
            for prefix, part, kind, module in groups
            for path, layer in module.named_modules(prefix=prefix)
            if isinstance(layer, Linear)
        }

    def slots(self) -> list[loading.WeightSpec]:
        return list(loading.find_slots(self, partial(names.hub_name, architecture=self.architecture)))

    def trainable(self) -> dict[loading.WeightSpec, Part]:
        apart: dict[Part, nn.Module | None] = {"mtp": self.mtp, "tower": self.tower, "projector": self.projector}
        parts = {inner: part for part, outer in apart.items() if outer for inner in outer.modules()}
        parts |= {self.projector.tower_norm: "tower"} if self.projector else {}
        slots = (slot for slot in self.slots() if slot.attribute != "e_score_correction_bias")
        return {slot: parts.get(slot.owner, "language") for slot in slots}

    @property
    def embeddings(self) -> nn.Module:
        return self.backbone.embeddings

    def blocks(self) -> list[nn.Module]:
        return [module for module in self.modules() if isinstance(module, Block)]

    def branch_ends(self) -> list[nn.Module]:
        """Recomputation may call a part of a Mamba mixer, and not the mixer."""
        blocks = (block for block in self.blocks() if isinstance(block, Block))
        return [block.get_submodule("mixer.out_proj" if block.kind == "mamba" else "mixer") for block in blocks]

    def stored_as(self) -> WeightFormat:
        return loading.stored_as(self.slots(), self.source)

    def weight_bytes(self, storage: WeightFormat | None, dtype: torch.dtype) -> int:
        slots = self.slots()
        largest = max(len(slot.names) * math.prod(slot.info.shape) for slot in slots)
        return sum(slot.nbytes(self.source, storage) for slot in slots) + largest * dtype.itemsize

    def layer_bytes(self, storage: WeightFormat | None) -> Sequence[int]:
        return [sum(slot.nbytes(self.source, storage) for slot in layer) for layer in self._matrices_by_layer()]

    def token_bytes(self, dtype: torch.dtype, tower_trained: bool) -> Mapping[Recompute, int]:
        values = activations.token_budget(self.architecture, self.has_mtp, tower_trained)
        return {mode: count * dtype.itemsize for mode, count in values.items()}

    def cache_bytes(self, dtype: torch.dtype, length: int) -> int:
        return activations.cache_bytes(self.architecture.language, dtype.itemsize, length)

    def matmul_sites(self) -> dict[LoraTarget, nn.Module]:
        sites = {site: layer for site, layer in self.sites().items() if site.part in ("language", "mtp")}
        if self.mtp:
            name, joining = names.hub_name("mtp.eh_proj", self.architecture), self.mtp.eh_proj
            sites[LoraTarget(name, (), "mtp", "other", joining.weight.shape)] = joining
        return sites

    def fp8_sites(self) -> list[LoraTarget]:
        return [site for site in self.sites() if site.kind in ("mamba", "mlp", "moe") and "latent" not in site.name]

    def load(
        self, storage: WeightFormat | None, dtype: torch.dtype, device: torch.device, streamed: Sequence[int] = ()
    ) -> None:
        layers = [slots for layer, slots in enumerate(self._matrices_by_layer()) if layer in streamed]
        loading.fill(self.slots(), self.source, storage, dtype, device, layers)
        self.dtype, self.device = dtype, device

    def forward(self, pack: MicroBatch, mtp_depth: int = 0, entering: Tensor | None = None) -> Output:
        """`entering` is what earlier layers, held elsewhere, made of the pack."""
        spare = self.spare_bytes(len(pack.ids)) if self.spare_bytes else 0
        stream = self.new_stream(SequenceBoundaries(pack.lengths, self.device), pack.tokens, self.recompute, spare)
        ids, stream.balancer, stream.drops = pack.ids.to(self.device, non_blocking=True), self.balancer, self.drops
        hidden = [self.backbone(self._embed(ids, pack, stream) if entering is None else entering, stream)]
        loads = torch.stack(list(stream.expert_loads.values())) if stream.expert_loads else None
        for depth in range(1, mtp_depth + 1):
            assert self.mtp
            embedded = self.backbone.embeddings(stream.documents.ahead(ids, depth)[stream.own], self.dtype)
            hidden.append(self.mtp(embedded, hidden[-1], stream))
        stream.finished = True
        return Output(hidden[0], tuple(hidden[1:]), loads)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden)

    @torch.no_grad()
    def generate(
        self, prompts: MicroBatch, max_new_tokens: int, stop: Collection[int], pack_tokens: int | None = None
    ) -> list[list[int]]:
        cache = Cache(torch.tensor(prompts.lengths, device=self.device), max(prompts.lengths) + max_new_tokens)
        firsts = torch.empty_like(cache.lengths)
        for rows in group(prompts.lengths, pack_tokens or prompts.tokens):
            cache.reading = torch.tensor(rows, device=self.device)
            firsts[cache.reading] = self._read(prompts.select(rows), cache).argmax(-1)

        def advance(ids: Tensor, stream: Stream) -> Tensor:
            return self._advance(ids, stream).argmax(-1)

        return decode(firsts, cache, advance, max_new_tokens, stop, self._replayable())

    @torch.no_grad()
    def follow(self, prompt: MicroBatch, max_new_tokens: int, choose: Chooser) -> None:
        cache = Cache(torch.tensor(prompt.lengths, device=self.device), prompt.tokens + max_new_tokens)
        cache.reading = torch.zeros_like(cache.lengths)
        follow(self._read(prompt, cache), cache, self._advance, max_new_tokens, choose, self._replayable())

    def _read(self, prompts: MicroBatch, cache: Cache) -> Tensor:
        """Fill the cache. Returns the logits after each prompt."""
        stream = Stream(SequenceBoundaries(prompts.lengths, self.device), prompts.tokens, cache=cache)
        hidden = self.backbone(self._embed(prompts.ids.to(self.device), prompts, stream), stream)
        return self.logits(hidden[stream.documents.bounds[1:] - 1])

    def _advance(self, ids: Tensor, stream: Stream) -> Tensor:
        return self.logits(self.backbone(self.backbone.embeddings(ids, self.dtype), stream))

    def _replayable(self) -> bool:
        """Streaming waits for copies, and the reference product of experts for the size of each one's share."""
        layers = [layer for layer in self.backbone.modules() if isinstance(layer, Linear)]
        stacks: list[Sequence[int]] = [layer.weight.shape for layer in layers if len(layer.weight.shape) == 3]
        stacks += [layer.adapter.a.shape for layer in layers if layer.adapter and layer.adapter.per_expert]
        streamed = any(isinstance(layer.weight, Offloaded) for layer in layers)
        fast = self.device.type == "cuda" and is_fast(self.backbone.embeddings.weight, self.dtype)
        return fast and all(map(has_fast_product, stacks)) and not streamed

    def _embed(self, ids: Tensor, pack: MicroBatch, stream: Stream) -> Tensor:
        own = stream.own
        x = self.backbone.embeddings(ids[own], self.dtype)
        if not (images := [one for one in images_of(pack) if one.places[0] < own.stop and one.places[-1] >= own.start]):
            return x
        assert self.tower and self.projector
        patches = torch.cat([image.patches.to(self.device, non_blocking=True).to(self.dtype) for image in images])
        places = torch.cat([image.places for image in images]) - own.start
        inside = slice(*torch.searchsorted(places, torch.tensor([0, len(x)])).tolist())
        places = places[inside].to(self.device)
        features = self.projector(self.tower(patches, [image.grid for image in images], stream))
        return x.index_copy(0, places, features[inside])

    def _matrices_by_layer(self) -> list[list[loading.WeightSpec]]:
        matrices = {slot.owner: slot for slot in self.slots() if isinstance(slot.content, Matrix)}
        return [[matrices[part] for part in layer.modules() if part in matrices] for layer in self.backbone.layers]
