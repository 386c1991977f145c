"""A transformers model behind our `Model` interface.

Restarting the position ids does not keep packed sequences apart in every family. So, except in those that `fused`
handles, a micro-batch's examples run as padded batches. Padding on the right cannot reach a causal model's tokens.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence, Sized
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeGuard

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from tunewright.config.hub import check_inert
from tunewright.config.spec import Spec, WeightFormat
from tunewright.data.encoder import Example
from tunewright.data.packing import MicroBatch
from tunewright.errors import CheckError, ModelError
from tunewright.kernels.sequences import SequenceBoundaries
from tunewright.models import lora
from tunewright.models.base import Chooser, LoraTarget, Model, ModelOutput, Part
from tunewright.models.common.layers import Adapter, Linear
from tunewright.models.hf import fused
from tunewright.models.hf.family import TAKES_DROPOUT, transformer_shape
from tunewright.models.hf.loading import as_stored, find_parts, has_own_head, load_pretrained, stored_name
from tunewright.models.registry import Family
from tunewright.plan.memory import inference_token_bytes
from tunewright.plan.shapes import (
    BITS,
    Block,
    MatrixShape,
    ModelShape,
    Role,
    Storage,
    VisionBlock,
    WeightSizes,
    may_learn,
)
from tunewright.weights import loading
from tunewright.weights.io import Checkpoint, ShardedCheckpoint
from tunewright.weights.loading import WeightSpec
from tunewright.weights.matrix import FORMATS, DenseMatrix

# Routers, and a layer that Mamba never calls
_ONLY_IF_NAMED = (".gate", ".router", ".router.classifier", ".shared_expert_gate", ".dt_proj")
_LEAST_FILL = 0.85  # of a padded batch's longest example
_CLOSE = 1e-3  # what a config leaves out, such as biases and small norms, is less than this share


class _StopGenerating(Exception):
    """Ends transformers' loop from within."""


class TransformersModel(Model):
    casts_weights = False

    def __init__(self, family: Family, folder: Path, spec: Spec, device: torch.device) -> None:
        super().__init__(family)
        checkpoint = Checkpoint(folder) if spec.model.init == "checkpoint" else None
        self._renamed: dict[str, str] = {}  # the checkpoint's name for each linear layer, once it has loaded
        self._weight_dtype = self.dtype
        check_inert(folder)
        try:
            self._config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            self._vision = getattr(self._config, "vision_config", None) is not None
            self._auto = transformers.AutoModelForImageTextToText if self._vision else transformers.AutoModelForCausalLM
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
        self.source = checkpoint or self.random_weights(spec.train.seed, device, spec.model.init_std)
        # transformers can neither draw weights from our seed nor read ModelOpt's files.
        self._pretrained = checkpoint if checkpoint and not checkpoint.quantized else None
        stored = {name: info.shape for name, info in self.source.tensors.items()}
        wanted = {name: info.shape for name, info in self.hub_tensors().items()}
        self.renames_tensors = self._pretrained is not None and stored != wanted  # or stacks them, or drops some
        if not self._pretrained:
            self._use_own_loader()
        elif getattr(self._config, "quantization_config", None):
            raise ModelError(f"{folder} is quantized, but not as ModelOpt's FP8 or NVFP4. Use the 16-bit model.")
        stacked = any(weight.dim() == 3 and "experts" in name for name, weight in self.net.named_parameters())
        self.quantizable = bool(self._mlp_targets()) and not stacked
        # These position encodings change with the longest example of a batch, so an example must not be padded.
        rope = str(getattr(self._text, "rope_parameters", ""))
        self._pads = "longrope" not in rope and "dynamic" not in rope
        self._fused = self._pads and fused.can_fuse(self._config)

    def lora_targets(self) -> dict[LoraTarget, nn.Module]:
        """Return every linear layer that a gradient can reach, but the head."""
        head, parts = self.net.get_output_embeddings(), find_parts(self.net, self._vision)
        targets: dict[LoraTarget, nn.Module] = {}
        for path, layer in self.net.named_modules():
            if _is_linear(layer) and layer is not head and layer in parts:
                kind = "attention" if "att" in path else "mlp" if "mlp" in path or "feed" in path else "other"
                name, default = self._renamed.get(path, path), not path.endswith(_ONLY_IF_NAMED)
                targets[LoraTarget(name, (path,), parts[layer], kind, tuple(layer.weight.shape), default)] = layer
        return targets

    def weight_specs(self) -> list[WeightSpec]:
        """Leave out a tied head, which is not stored."""
        tied = (self.net.get_output_embeddings(), "weight") if self._tied else None
        return [weight for weight in loading.find_weights(self.net) if (weight.owner, weight.attribute) != tied]

    def trainable(self) -> dict[WeightSpec, Part]:
        parts = find_parts(self.net, self._vision)
        return {weight: parts[weight.owner] for weight in self.weight_specs() if weight.owner in parts}

    @property
    def embeddings(self) -> nn.Module:
        return self.net.get_input_embeddings()

    def blocks(self) -> list[nn.Module]:
        stacks = (child for child in self.net.get_decoder().children() if isinstance(child, nn.ModuleList))
        return next((list(stack) for stack in stacks if len(stack) == self.layer_count), [])

    def residual_branches(self) -> list[nn.Module]:
        return [block.get_submodule(end) for block in self._plain_blocks() for end in ("self_attn.o_proj", "mlp")]

    def add_dropout(self, spec: Spec) -> None:
        super().add_dropout(spec)
        if probability := spec.train.attention_dropout:
            for block in self._plain_blocks():
                block.self_attn.attention_dropout = probability

    def sub_batches(self, examples: Sequence[Example]) -> list[list[int]]:
        if self._fused:
            return super().sub_batches(examples)
        return self._padded_batches([len(example) for example in examples], [example.images for example in examples])

    def stored_format(self) -> WeightFormat:
        return "bf16" if self._pretrained else super().stored_format()

    def weight_bytes(self, storage: Storage | None, dtype: torch.dtype) -> int:
        if self._pretrained:  # quantizing comes after loading, so it does not lower the peak
            return self._values * dtype.itemsize
        return sum(weight.nbytes(self.source, storage) for weight in self.weight_specs()) * dtype.itemsize // 2

    def token_bytes(self, dtype: torch.dtype) -> int:
        return inference_token_bytes(self.measured_shape(Spec(method="full")), dtype.itemsize)

    def cache_bytes(self, dtype: torch.dtype, length: int) -> int:
        """transformers reads all the prompts at once, so a forward pass's activations count beside the KV cache."""
        return length * (self.token_bytes(dtype) + self.layer_count * self._text.hidden_size * dtype.itemsize)

    def shape(self, spec: Spec) -> ModelShape:
        """Return the shape that `plan` reads from the config if the built model bears it out, so both choose alike."""
        dtype = torch.float32 if spec.train.dtype == "float32" else torch.bfloat16
        sizes = {name: WeightSizes(self.weight_bytes(name, dtype)) for name in BITS}
        shape = replace(self.measured_shape(spec), measured=sizes)
        with suppress(ModelError):
            estimated = self.family.shape(spec, "bf16", str).as_trained(spec)
            counts = (estimated.values, shape.values), (estimated.trained_values(spec), shape.trained_values(spec))
            if shape.stored == "bf16" and all(math.isclose(*pair, rel_tol=_CLOSE) for pair in counts):
                shape = estimated
        is_plain = bool(self._plain_blocks())
        return replace(shape, fused=self._fused, has_hidden_dropout=is_plain, has_attention_dropout=is_plain)

    def measured_shape(self, spec: Spec) -> ModelShape:
        """Count the built model's weights. The language model's that are outside its layers go with the head."""
        targets, parts, stored = self.lora_targets(), self.trainable(), self.stored_format()
        adapted = {targets[target] for target in lora.select(targets, spec.lora)} if spec.method == "lora" else set()
        linear = {layer for target, layer in targets.items() if target.part == "language"}
        layers = [set(block.modules()) for block in self.blocks()] or [linear]
        numbers = {module: number for number, layer in enumerate(layers) for module in layer}
        top_k = getattr(self._text, "num_experts_per_tok", None) or 2

        groups: dict[tuple[Role, int], list[WeightSpec]] = defaultdict(list)
        for weight in self.weight_specs():
            if weight.owner in numbers:
                groups["layer", numbers[weight.owner]].append(weight)
            else:
                part = parts.get(weight, "tower")  # or anything else that the language model does not need
                groups[part if part == "tower" or part == "projector" else "head", 0].append(weight)

        def matrix(weight: WeightSpec) -> MatrixShape:
            *stack, outputs, inputs = weight.shape
            name = ".".join(weight.name.removesuffix(".weight").split(".")[-2:])
            quantizable = weight.quantizable and stored != "bf16"  # a 16-bit checkpoint is loaded whole in any case
            shape = MatrixShape(name, outputs, inputs, quantizable=quantizable, adapted=weight.owner in adapted)
            return replace(shape, experts=stack[0], top_k=top_k) if stack else shape

        def block(role: Role, weights: list[WeightSpec]) -> Block:
            matrices = tuple(matrix(weight) for weight in weights if _is_matrix(weight))
            small = sum(math.prod(weight.shape) for weight in weights if not _is_matrix(weight))
            kind = VisionBlock if role in ("tower", "projector") else Block
            return kind(role, matrices, small, trained=spec.method == "full" and may_learn(role, spec))

        blocks = [block(role, weights) for (role, _), weights in groups.items()]
        width = self.embeddings.get_parameter("weight").shape[1]
        return transformer_shape(self.family.config, blocks, width, width, self.vocabulary, stored)

    def load(
        self,
        storage: Storage | None,
        dtype: torch.dtype,
        device: torch.device,
        offloaded: Sequence[int] = (),
    ) -> None:
        self.dtype, self._weight_dtype, self.device = dtype, dtype, device
        if self._pretrained is None:
            self._rebuild(dtype)
            loading.load_weights(self.weight_specs(), self.source, storage, dtype, device)
            for weight in self.weight_specs():
                if isinstance(weight.content, Tensor):
                    weight.content.data = weight.content.data.to(dtype)
            self.net.tie_weights()
            self.net.to(device)
        else:
            self.net = load_pretrained(self._auto, self._pretrained, dtype, device)
            weights = {target.name: layer.get_parameter("weight") for target, layer in self.lora_targets().items()}
            self._renamed = {path: stored_name(self._pretrained, path, weight) for path, weight in weights.items()}
        self.net.requires_grad_(False).eval()
        self._quantize(storage)
        self.check_loaded()
        if self._fused:
            fused.fuse(self.net)

    def prepare_for_sharding(
        self, weight_format: WeightFormat | None, dtype: torch.dtype, device: torch.device
    ) -> None:
        if self.renames_tensors:
            self.load(weight_format, dtype, torch.device("cpu"))
        else:
            self._rebuild(dtype)
            self._quantize(weight_format)
            if self._fused:
                fused.fuse(self.net)
        for buffer in self.net.buffers():
            buffer.data = buffer.to(device)
        super().prepare_for_sharding(weight_format, dtype, device)

    def train(self, mode: bool = True) -> Self:
        """Put only dropout and recomputation into training mode.

        Other layers would then differ from the ones that are served. PhiMoE draws its experts at random, and Gemma 3n
        and the fused Mamba kernels read a weight directly, past its adapter.
        """
        self.training, ends = mode, set(self.residual_branches())
        for module in self.net.modules():
            module.training = mode and (module in ends or _drops_or_recomputes(module))
        return self

    def forward(self, batch: MicroBatch, mtp_depth: int = 0, hidden: Tensor | None = None) -> ModelOutput:
        if self.recompute != "none" and not self.net.is_activation_checkpointing:
            self.net.activation_checkpointing_enable()
        if self._fused:
            sequences = SequenceBoundaries(batch.lengths, self.device)
            return ModelOutput(fused.run_packed(self.net, batch.ids.to(self.device), sequences, self.dtype))
        examples, outputs = batch.ids.split(list(batch.lengths)), dict[int, Tensor]()
        for indices in self._padded_batches(batch.lengths, batch.media):
            ids = pad_sequence([examples[index] for index in indices], batch_first=True).to(self.device)
            with self._at_the_head() as seen, self._autocast():
                self.net(input_ids=ids, use_cache=False, **self._media(batch, indices))
            outputs |= {index: example[: batch.lengths[index]] for index, example in zip(indices, seen[0], strict=True)}
        return ModelOutput(torch.cat([outputs[index] for index in range(len(examples))]))

    def logits(self, hidden: Tensor) -> Tensor:
        with self._autocast():
            logits = self.net.get_output_embeddings()(hidden)
        up, down = (getattr(self._text, key, None) or 1 for key in ("logit_scale", "logits_scaling"))
        scale = up / down * getattr(self._text, "lm_head_multiplier", 1)
        logits = logits if scale == 1 else logits * scale
        cap = getattr(self._text, "final_logit_softcapping", None) or getattr(self._text, "logits_soft_cap", None)
        return (logits / cap).tanh() * cap if cap else logits

    def generate(
        self, prompts: MicroBatch, max_new_tokens: int, stop: Collection[int], prefill_tokens: int | None = None
    ) -> list[list[int]]:
        answers = {}
        for indices in self._padded_batches(prompts.lengths, prompts.media, least_fill=0):
            output = self._generate(prompts, indices, max_new_tokens, stop)
            for index, tokens in zip(indices, output.tolist(), strict=True):
                answers[index] = tokens[: next((n + 1 for n, token in enumerate(tokens) if token in stop), None)]
        return [answers[index] for index in sorted(answers)]

    def follow(self, prompt: MicroBatch, max_new_tokens: int, choose: Chooser) -> None:
        def force(_: Tensor, logits: Tensor) -> Tensor:
            if (token := choose(logits[0])) is None:
                raise _StopGenerating
            return nn.functional.one_hot(torch.tensor([token], device=self.device), logits.shape[1]).float()

        with suppress(_StopGenerating):
            self._generate(prompt, [0], max_new_tokens, (), logits_processor=[force])

    def as_stored(self, weights: ShardedCheckpoint) -> dict[str, Tensor]:
        assert self._pretrained
        return as_stored(self._auto, self._pretrained, weights)

    def _padded_batches(
        self, lengths: Sequence[int], images: Sequence[Sized], least_fill: float = _LEAST_FILL
    ) -> list[list[int]]:
        """Group the examples by similar length. One with images runs alone."""
        least_fill = least_fill if self._pads else 1
        batches: list[list[int]] = []
        for index in sorted((i for i, media in enumerate(images) if not media), key=lambda i: -lengths[i]):
            if batches and lengths[index] >= least_fill * lengths[batches[-1][0]]:
                batches[-1].append(index)
            else:
                batches.append([index])
        return batches + [[index] for index, media in enumerate(images) if media]

    def _plain_blocks(self) -> list[Any]:
        """Return the layers if each is attention and an MLP whose outputs nothing normalizes, and otherwise none."""
        return self.blocks() if self._text.model_type in TAKES_DROPOUT else []

    @torch.no_grad()
    def _generate(
        self, prompts: MicroBatch, indices: list[int], max_new_tokens: int, stop: Collection[int], **options: Any
    ) -> Tensor:
        """Return the greedy continuations of some of the prompts, which are padded on the left."""
        # This replaces the checkpoint's sampling settings, which would otherwise fill in whatever is left unset.
        self.net.generation_config = transformers.GenerationConfig(
            max_new_tokens=max_new_tokens, do_sample=False, eos_token_id=sorted(stop) or None, pad_token_id=0
        )
        examples = prompts.ids.split(list(prompts.lengths))
        ids, mask = (
            pad_sequence(parts, batch_first=True, padding_side="left").to(self.device)
            for parts in ([examples[i] for i in indices], [torch.ones_like(examples[i]) for i in indices])
        )
        with fused.stock_attention(self.net):
            output = self.net.generate(input_ids=ids, attention_mask=mask, **self._media(prompts, indices), **options)
        return output[:, ids.shape[1] :]

    def _build(self, dtype: torch.dtype) -> Any:
        with init_empty_weights(include_buffers=False):
            net = self._auto.from_config(self._config, dtype=dtype, trust_remote_code=False)
        net.tie_weights()
        return net

    def _autocast(self) -> torch.autocast:
        """Run in BF16 if the weights are float32 master weights."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype != self._weight_dtype)

    def _rebuild(self, dtype: torch.dtype) -> None:
        """Build the model again in the dtype of its weights, which also decides that of its buffers."""
        self._weight_dtype = dtype
        self.net = self._build(dtype).requires_grad_(False).eval()
        self._replace_quantized()

    def _replace_quantized(self) -> None:
        for target in self.lora_targets():
            if f"{target.name}.weight_scale" in self.source.tensors:
                self._replace(target)

    def _use_own_loader(self) -> None:
        self._replace_quantized()
        try:
            loading.verify_tensors(self.source, self.hub_tensors(), {})
        except ModelError as error:
            raise ModelError(
                f"{error} If the files are whole, use the 16-bit model: a quantized one of a family whose tensors "
                "transformers renames or stacks cannot be read."
            ) from None

    def _mlp_targets(self) -> dict[LoraTarget, nn.Module]:
        language = {target: layer for target, layer in self.lora_targets().items() if target.part == "language"}
        return {target: layer for target, layer in language.items() if target.kind == "mlp" and target.default}

    def _quantize(self, storage: Storage | None) -> None:
        """Put our own layers in place of the MLPs', and quantize their weights if those have loaded."""
        for target, layer in self._mlp_targets().items():
            if isinstance(layer, nn.Linear) and storage not in (None, "bf16"):
                quantized = self._replace(target)
                if not layer.weight.is_meta:
                    dense = DenseMatrix(layer.weight.data)
                    quantized.weight = loading.convert(dense, FORMATS[storage], self.dtype, target.name)
                    quantized.bias = layer.bias

    def _replace(self, target: LoraTarget) -> Linear:
        (outputs, inputs), (path,) = target.shape, target.modules
        bias = self.net.get_submodule(path).bias is not None
        self.net.set_submodule(path, layer := Linear(inputs, outputs, bias=bias, quantizable=target.kind == "mlp"))
        return layer

    def _media(self, batch: MicroBatch, indices: list[int]) -> dict[str, Tensor]:
        media = batch.media[indices[0]].items()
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
    def check_loaded(self) -> None:
        """Some families rescale their logits. Refuse one that does so in a way that `logits` does not know."""
        width = self.net.get_output_embeddings().in_features
        hidden = (10 * torch.arange(width, device=self.device).sin()).to(self.dtype)[None, None]
        with self._at_the_head(hidden), self._autocast(), fused.stock_attention(self.net):
            theirs = self.net(input_ids=torch.ones(1, 1, dtype=torch.long, device=self.device), use_cache=False).logits
        if (self.logits(hidden).float() - theirs).norm() > 0.02 * theirs.float().norm():
            raise CheckError(
                f"{self._config.model_type} changes its logits after the head in a way that is not supported."
            )


def _is_linear(layer: nn.Module) -> TypeGuard[nn.Linear | Linear]:
    """DeepSeek V4 derives a block-diagonal layer from `nn.Linear`, to whose output an adapter's cannot be added."""
    return isinstance(layer, nn.Linear | Linear) and not hasattr(layer, "n_groups")


def _is_matrix(weight: WeightSpec) -> bool:
    return len(weight.shape) == 2 or (len(weight.shape) == 3 and "experts" in weight.name)


def _is_tied(net: Any) -> bool:
    return getattr(net.get_output_embeddings(), "weight", None) is net.get_input_embeddings().weight


def _drops_or_recomputes(module: nn.Module) -> bool:
    drops = isinstance(module, Adapter | nn.Dropout) or any("dropout" in name for name in vars(module))
    return drops or hasattr(module, "gradient_checkpointing")
