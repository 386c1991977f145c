"""A transformers model behind the protocol.

Restarting position ids does not keep packed rows apart in every family. So, but for those that `fused` knows, a pack's
rows run side by side, padded on the right, where padding cannot reach a causal model's earlier tokens.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from tunewright.config.inert import check_inert
from tunewright.config.spec import Recompute, WeightFormat
from tunewright.data.encoder import Example
from tunewright.data.packing import MicroBatch
from tunewright.errors import CheckError, ModelError
from tunewright.kernels.documents import SequenceBoundaries
from tunewright.models.hf import fused
from tunewright.models.hf.pretrained import as_stored, has_own_head, load_pretrained, stored_name
from tunewright.models.hf.sites import find_parts, find_sites
from tunewright.models.layers import Adapter, Linear
from tunewright.models.protocol import Chooser, LoraTarget, Model, Output, Part
from tunewright.plan.activations import decoder_budget
from tunewright.plan.families import FUSED
from tunewright.weights import loading
from tunewright.weights.files import Checkpoint
from tunewright.weights.matrix import FORMATS, Plain
from tunewright.weights.pieces import Pieces
from tunewright.weights.source import RandomWeights, TensorInfo

_LEAST_FILL = 0.85  # of a padded batch's longest row


class _Enough(Exception):
    """Ends transformers' loop from within."""


class HuggingFace(Model):
    casts_in_use = False

    def __init__(
        self, folder: Path, checkpoint: Checkpoint | None, seed: int, device: torch.device, std: float | None = None
    ) -> None:
        super().__init__()
        self._renamed: dict[str, str] = {}
        self._held = self.dtype  # of the weights
        check_inert(folder)
        try:
            self._config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            vision = getattr(self._config, "vision_config", None) is not None
            self._auto = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
            self.net = self._build(torch.bfloat16)
        except (ValueError, KeyError, OSError) as error:
            raise ModelError(f"transformers cannot build the model in {folder}: {str(error).splitlines()[0]}") from None
        self._text = self._config.get_text_config()
        if checkpoint and _is_tied(self.net) and has_own_head(checkpoint, self.net):
            self._config.tie_word_embeddings = self._text.tie_word_embeddings = False
            self.net = self._build(torch.bfloat16)
        self._tied = _is_tied(self.net)
        self.vocabulary, self.layer_count = self._text.vocab_size, self._text.num_hidden_layers
        self._values = sum(parameter.numel() for parameter in self.net.parameters())
        draw = partial(_draw, std=std or 0.02)
        self.source = checkpoint or RandomWeights(loading.inventory(self.slots()), draw, seed, device)
        # transformers can neither draw weights from our seed nor read ModelOpt's files.
        self._pretrained = checkpoint if checkpoint and not checkpoint.quantized else None
        stored = {name: info.shape for name, info in self.source.tensors.items()}
        wanted = {name: info.shape for name, info in loading.inventory(self.slots()).items()}
        self.renames = self._pretrained is not None and stored != wanted  # or stacks, or drops
        if not self._pretrained:
            self._use_own_loader()
        elif getattr(self._config, "quantization_config", None):
            raise ModelError(f"{folder} is quantised, but not as ModelOpt's FP8 or NVFP4. Use the 16-bit model.")
        stacked = any(weight.dim() == 3 and "experts" in name for name, weight in self.net.named_parameters())
        self.quantizable = bool(self._mlp_sites()) and not stacked
        # These position encodings change with the longest row of a batch, so a row must not be padded.
        self._pads = not any(
            kind in str(getattr(self._text, "rope_parameters", "")) for kind in ("longrope", "dynamic")
        )
        self._fused = self._pads and fused.suits(self._config)
        self._least_fill = _LEAST_FILL if self._pads else 1

    def sites(self) -> dict[LoraTarget, nn.Module]:
        return find_sites(self.net, self._has_vision, self._renamed)

    def slots(self) -> list[loading.WeightSpec]:
        """A tied head is not stored."""
        tied = (self.net.get_output_embeddings(), "weight") if self._tied else None
        return [slot for slot in loading.find_slots(self.net) if (slot.owner, slot.attribute) != tied]

    def trainable(self) -> dict[loading.WeightSpec, Part]:
        parts = find_parts(self.net, self._has_vision)
        return {slot: parts[slot.owner] for slot in self.slots() if slot.owner in parts}

    @property
    def embeddings(self) -> nn.Module:
        return self.net.get_input_embeddings()

    def blocks(self) -> list[nn.Module]:
        stacks = (child for child in self.net.get_decoder().children() if isinstance(child, nn.ModuleList))
        return next((list(stack) for stack in stacks if len(stack) == self.layer_count), [])

    def branch_ends(self) -> list[nn.Module]:
        return [block.get_submodule(end) for block in self._plain_blocks() for end in ("self_attn.o_proj", "mlp")]

    def attention_layers(self) -> list[Any]:
        return [block.self_attn for block in self._plain_blocks()]

    def passes(self, rows: Sequence[Example]) -> list[list[int]]:
        if self._fused:
            return super().passes(rows)
        return _batches([len(row) for row in rows], [row.images for row in rows], self._least_fill)

    def stored_as(self) -> WeightFormat:
        return loading.stored_as(self.slots(), self.source) if self._pretrained is None else "bf16"

    def weight_bytes(self, storage: WeightFormat | None, dtype: torch.dtype) -> int:
        if self._pretrained:  # packing comes after loading, so it does not lower the peak
            return self._values * dtype.itemsize
        return sum(slot.nbytes(self.source, storage) for slot in self.slots()) * dtype.itemsize // 2

    def token_bytes(self, dtype: torch.dtype, tower_trained: bool) -> Mapping[Recompute, int]:
        sites = [site for site in self.sites() if site.part == "language" or tower_trained]
        kept = sum(sum(site.shape) * (1 if site.part == "language" else 16) for site in sites)
        values = decoder_budget(kept, self.layer_count, self._text.hidden_size, self._fused)
        return {mode: count * dtype.itemsize for mode, count in values.items()}

    def matmul_sites(self) -> dict[LoraTarget, nn.Module]:
        return self.sites() if self._fused else {}

    def fp8_sites(self) -> list[LoraTarget]:
        return list(self._mlp_sites()) if self._fused else []

    def load(
        self, storage: WeightFormat | None, dtype: torch.dtype, device: torch.device, streamed: Sequence[int] = ()
    ) -> None:
        self.dtype, self._held, self.device = dtype, dtype, device
        if self._pretrained is None:
            self._rebuild()
            loading.fill(self.slots(), self.source, storage, dtype, device)
            for slot in self.slots():
                if isinstance(slot.content, Tensor):
                    slot.content.data = slot.content.data.to(dtype)
            self.net.tie_weights()
            self.net.to(device)
        else:
            self.net = load_pretrained(self._auto, self._pretrained, dtype, device)
            weights = {site.name: layer.get_parameter("weight") for site, layer in self.sites().items()}
            self._renamed = {path: stored_name(self._pretrained, path, weight) for path, weight in weights.items()}
        self.net.requires_grad_(False).eval()
        if storage not in (None, "bf16"):
            self._pack(storage)
        self.check()
        if self._fused:
            fused.fuse(self.net)

    def outline(self, storage: WeightFormat | None, dtype: torch.dtype, device: torch.device) -> None:
        if self.renames:
            self.load(storage, dtype, torch.device("cpu"))
        else:
            self._held = dtype
            self._rebuild()
            for site, layer in self._mlp_sites().items():
                if isinstance(layer, nn.Linear) and storage not in (None, "bf16"):
                    self._replace(site)
            if self._fused:
                fused.fuse(self.net)
        for buffer in self.net.buffers():
            buffer.data = buffer.to(device)
        super().outline(storage, dtype, device)

    def train(self, mode: bool = True) -> Self:
        """Only dropout and recomputation act. In training mode other layers are not the ones that are served: PhiMoE
        draws its experts at random, and Gemma 3n and fused Mamba kernels read a weight past its adapter."""
        self.training, ends = mode, set(self.branch_ends())
        for module in self.net.modules():
            module.training = mode and (module in ends or _drops_or_recomputes(module))
        return self

    def forward(self, pack: MicroBatch, mtp_depth: int = 0) -> Output:
        if self.recompute != "none" and not self.net.is_activation_checkpointing:
            self.net.activation_checkpointing_enable()
        if self._fused:
            documents = SequenceBoundaries(pack.lengths, self.device)
            return Output(fused.run_stream(self.net, pack.ids.to(self.device), documents, self.dtype))
        rows, hidden = pack.ids.split(list(pack.lengths)), dict[int, Tensor]()
        for batch in _batches(pack.lengths, pack.media, self._least_fill):
            ids = pad_sequence([rows[index] for index in batch], batch_first=True).to(self.device)
            with self._at_the_head() as seen, self._autocast():
                self.net(input_ids=ids, use_cache=False, **self._media(pack, batch))
            hidden |= {index: row[: pack.lengths[index]] for index, row in zip(batch, seen[0], strict=True)}
        return Output(torch.cat([hidden[index] for index in range(len(rows))]))

    def logits(self, hidden: Tensor) -> Tensor:
        with self._autocast():
            logits = self.net.get_output_embeddings()(hidden)
        up, down = (getattr(self._text, key, None) or 1 for key in ("logit_scale", "logits_scaling"))
        scale = up / down * getattr(self._text, "lm_head_multiplier", 1)
        logits = logits if scale == 1 else logits * scale
        cap = getattr(self._text, "final_logit_softcapping", None) or getattr(self._text, "logits_soft_cap", None)
        return (logits / cap).tanh() * cap if cap else logits

    @torch.no_grad()
    def generate(
        self, prompts: MicroBatch, max_new_tokens: int, stop: Collection[int], pack_tokens: int | None = None
    ) -> list[list[int]]:
        rows, answers = prompts.ids.split(list(prompts.lengths)), {}
        self._be_greedy(max_new_tokens, stop)
        for batch in _batches(prompts.lengths, prompts.media, 0 if self._pads else 1):
            ids, mask = (
                pad_sequence(parts, batch_first=True, padding_side="left").to(self.device)
                for parts in ([rows[i] for i in batch], [torch.ones_like(rows[i]) for i in batch])
            )
            with fused.side_by_side(self.net):
                output = self.net.generate(input_ids=ids, attention_mask=mask, **self._media(prompts, batch))
            for index, tokens in zip(batch, output[:, ids.shape[1] :].tolist(), strict=True):
                answers[index] = tokens[: next((n + 1 for n, token in enumerate(tokens) if token in stop), None)]
        return [answers[index] for index in range(len(rows))]

    @torch.no_grad()
    def follow(self, prompt: MicroBatch, max_new_tokens: int, choose: Chooser) -> None:
        def force(_: Tensor, logits: Tensor) -> Tensor:
            if (token := choose(logits[0])) is None:
                raise _Enough
            return nn.functional.one_hot(torch.tensor([token], device=self.device), logits.shape[1]).float()

        self._be_greedy(max_new_tokens, ())
        ids, media = prompt.ids[None].to(self.device), self._media(prompt, [0])
        with fused.side_by_side(self.net), suppress(_Enough):
            self.net.generate(input_ids=ids, attention_mask=torch.ones_like(ids), logits_processor=[force], **media)

    def as_stored(self, weights: Pieces) -> dict[str, Tensor]:
        assert self._pretrained
        return as_stored(self._auto, self._pretrained, weights)

    @property
    def _has_vision(self) -> bool:
        return self._auto is transformers.AutoModelForImageTextToText

    def _plain_blocks(self) -> list[nn.Module]:
        """If each is attention and an MLP, whose outputs nothing normalises."""
        return self.blocks() if self._text.model_type in (*FUSED, "phi3") else []

    def _be_greedy(self, max_new_tokens: int, stop: Collection[int]) -> None:
        """This replaces the checkpoint's sampling settings, which would otherwise fill in whatever is left unsaid."""
        self.net.generation_config = transformers.GenerationConfig(
            max_new_tokens=max_new_tokens, do_sample=False, eos_token_id=sorted(stop) or None, pad_token_id=0
        )

    def _build(self, dtype: torch.dtype) -> Any:
        with init_empty_weights(include_buffers=False):
            net = self._auto.from_config(self._config, dtype=dtype, trust_remote_code=False)
        net.tie_weights()
        return net

    def _autocast(self) -> torch.autocast:
        """For float32 master weights."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype != self._held)

    def _rebuild(self) -> None:
        """Buffers are made in the dtype that a model is built with."""
        self.net = self._build(self._held).requires_grad_(False).eval()
        self._replace_quantised()

    def _replace_quantised(self) -> None:
        for site in self.sites():
            if f"{site.name}.weight_scale" in self.source.tensors:
                self._replace(site)

    def _use_own_loader(self) -> None:
        self._replace_quantised()
        try:
            loading.verify(self.source, loading.inventory(self.slots()), {})
        except ModelError as error:
            raise ModelError(
                f"{error} If the files are whole, use the 16-bit model: a quantised one of a family whose tensors "
                "transformers renames or stacks cannot be read."
            ) from None

    def _mlp_sites(self) -> dict[LoraTarget, nn.Module]:
        sites = self.sites().items()
        return {
            site: layer for site, layer in sites if (site.part, site.kind, site.default) == ("language", "mlp", True)
        }

    def _pack(self, storage: WeightFormat) -> None:
        for site, layer in self._mlp_sites().items():
            if isinstance(layer, nn.Linear):
                packed = self._replace(site)
                packed.weight = loading.convert(Plain(layer.weight.data), FORMATS[storage], self.dtype, site.name)
                packed.bias = layer.bias

    def _replace(self, site: LoraTarget) -> Linear:
        (outputs, inputs), (path,) = site.shape, site.modules
        bias = self.net.get_submodule(path).bias is not None
        self.net.set_submodule(path, layer := Linear(inputs, outputs, bias=bias, quantizable=site.kind == "mlp"))
        return layer

    def _media(self, pack: MicroBatch, batch: list[int]) -> dict[str, Tensor]:
        media = pack.media[batch[0]].items()
        return {name: x.to(self.device, self.dtype if x.is_floating_point() else x.dtype) for name, x in media}

    @contextmanager
    def _at_the_head(self, replacement: Tensor | None = None) -> Iterator[list[Tensor]]:
        """Collect the head's input, and hand it one position (or `replacement`) so that it makes few logits."""
        seen = []

        def intercept(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            seen.append(inputs[0])
            return inputs[0][:, :1].detach() if replacement is None else replacement

        with self.net.get_output_embeddings().register_forward_pre_hook(intercept):
            yield seen

    @torch.no_grad()
    def check(self) -> None:
        """Some families rescale their logits. Refuse one that does so in a way that `logits` does not know."""
        width = self.net.get_output_embeddings().in_features
        hidden = (10 * torch.arange(width, device=self.device).sin()).to(self.dtype)[None, None]
        with self._at_the_head(hidden), self._autocast(), fused.side_by_side(self.net):
            theirs = self.net(input_ids=torch.ones(1, 1, dtype=torch.long, device=self.device), use_cache=False).logits
        if (self.logits(hidden).float() - theirs).norm() > 0.02 * theirs.float().norm():
            raise CheckError(
                f"{self._config.model_type} changes its logits after the head in a way that is not supported."
            )


def _is_tied(net: Any) -> bool:
    return getattr(net.get_output_embeddings(), "weight", None) is net.get_input_embeddings().weight


def _drops_or_recomputes(module: nn.Module) -> bool:
    drops = isinstance(module, Adapter | nn.Dropout) or any("dropout" in name for name in vars(module))
    return drops or hasattr(module, "gradient_checkpointing")


def _batches(lengths: Sequence[int], images: Sequence[Sized], least_fill: float) -> list[list[int]]:
    """Rows with images run alone, and the others with rows of similar length."""
    batches: list[list[int]] = []
    for index in sorted((i for i, media in enumerate(images) if not media), key=lambda i: -lengths[i]):
        if batches and lengths[index] >= least_fill * lengths[batches[-1][0]]:
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches + [[index] for index, media in enumerate(images) if media]


def _draw(name: str, info: TensorInfo, generator: torch.Generator, *, std: float) -> Tensor:
    tensor = torch.empty(info.shape, device=generator.device)
    if len(info.shape) > 1:
        return tensor.normal_(0, std, generator=generator)
    return tensor.fill_(0 if name.endswith("bias") else 1)
