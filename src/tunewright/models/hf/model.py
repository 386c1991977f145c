"""A transformers model behind our `Model` interface.

Restarting the position ids does not keep packed sequences apart in every family. So, except in the fused ones, a
micro-batch's examples run as padded batches. Padding on the right cannot reach a causal model's tokens.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeGuard

import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from tunewright.config.hub import check_inert
from tunewright.config.matrix_names import ONLY_IF_NAMED
from tunewright.config.spec import Spec, WeightFormat
from tunewright.data.encoder import Example
from tunewright.data.packing import MicroBatch, join
from tunewright.errors import CheckError, ModelError, RunError
from tunewright.kernels.sequences import SequenceBoundaries
from tunewright.models import lora
from tunewright.models.base import LoraTarget, Model, ModelOutput, Part, Reader
from tunewright.models.common.decoding import DecodingBatch
from tunewright.models.common.layers import Adapter, Linear
from tunewright.models.generation import Completion, Scheduler, by_tuning, choose_tokens
from tunewright.models.hf import parallelize, stock
from tunewright.models.hf.family import TAKES_DROPOUT, depends_on_longest, is_fused
from tunewright.models.hf.layers import (
    CurrentPass,
    FusedDecoder,
    cache_bytes,
    find_experts,
    fuse,
    install_experts,
    run_packed,
    stack_names,
)
from tunewright.models.hf.stock import ConvertedWeights
from tunewright.models.registry import Family
from tunewright.plan.memory import inference_token_bytes
from tunewright.plan.shapes import ModelShape, Storage
from tunewright.weights import loading
from tunewright.weights.io import Checkpoint, TensorInfo
from tunewright.weights.loading import WeightSpec
from tunewright.weights.matrix import DenseMatrix

if TYPE_CHECKING:
    from tunewright.distributed.fsdp import ModelSplit
    from tunewright.distributed.mesh import Meshes

warnings.filterwarnings("ignore", "Triton is not supported", module=r"fla\.")  # transformers imports it on a CPU too
_LEAST_FILL = 0.85  # of a padded batch's longest example
_CLOSE = 1e-3  # what a config leaves out, such as biases and small norms, is less than this share


class _StopGenerating(Exception):
    """Ends transformers' loop from within."""


class TransformersModel(Model):
    casts_weights = False

    def __init__(self, family: Family, folder: Path, spec: Spec, device: torch.device) -> None:
        super().__init__(family)
        checkpoint = Checkpoint(folder) if spec.model.init == "checkpoint" else None
        self._current = CurrentPass()
        self._keeps_transposed = spec.method == "full" and spec.full.language  # so that they are saved in its shapes
        self._reader: ConvertedWeights | None = None
        dtype = torch.float32 if checkpoint else torch.bfloat16  # some of transformers' rules cast to the model's
        check_inert(folder)
        try:
            self._config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            net = stock.build(self._config, dtype)
        except (ValueError, KeyError, OSError) as error:
            raise ModelError(f"transformers cannot build the model in {folder}: {str(error).splitlines()[0]}") from None
        self._text = self._config.get_text_config()
        if checkpoint and stock.has_tied_head(net) and stock.has_own_head(checkpoint, net):
            self._config.tie_word_embeddings = self._text.tie_word_embeddings = False
            net = stock.build(self._config, dtype)
        self.vocabulary, self.layer_count = self._text.vocab_size, self._text.num_hidden_layers
        self._as_built = (net,)  # in a tuple, so that it is no submodule
        self.source = checkpoint or self.random_weights(spec.train.seed, device, spec.model.init_std)
        self.causal = getattr(self._text, "use_bidirectional_attention", None) not in (True, "all")
        self._pads = not depends_on_longest(self._text.to_dict())
        self._fused = self.shares_prefixes = is_fused(self._config.to_dict())
        self._build(torch.bfloat16, holds_mlps=True)
        self.quantizable = any(weight.quantizable for weight in self.weight_specs())

    @property
    def reader(self) -> ConvertedWeights:
        if self._reader is None or self._reader.stored is not self.source:
            stacks = {
                f"{path}.{name}": module.is_transposed and not self._keeps_transposed
                for path, module in find_experts(*self._as_built).items()
                for name in stack_names(module).values()
            }
            self._reader = ConvertedWeights(self.source, *self._as_built, stacks)
        return self._reader

    def hub_tensors(self) -> dict[str, TensorInfo]:
        (net,) = self._as_built
        tied, state = stock.tied_names(net), net.state_dict()
        return {name: TensorInfo(tuple(x.shape), x.dtype) for name, x in state.items() if name not in tied}

    def draw(self, name: str, info: TensorInfo, generator: torch.Generator, *, std: float | None) -> Tensor:
        """A buffer, such as a router's bias, keeps the values that it is built with."""
        with suppress(AttributeError):
            return self._as_built[0].get_buffer(name).clone()
        return super().draw(name, info, generator, std=std)

    def lora_targets(self) -> dict[LoraTarget, nn.Module]:
        """Return every linear layer that a gradient can reach, but the head, and every stack of experts.

        Layers that share a weight, as in Zamba, have one name in the checkpoint, and so only the last is a target.
        """
        head, parts, stacks = self.net.get_output_embeddings(), stock.find_parts(self.net), self._stacks()
        targets: dict[str, tuple[LoraTarget, nn.Module]] = {}
        for path, layer in self.net.named_modules():
            if layer in stacks:
                targets[path] = self._stack_target(layer, *stacks[layer]), layer
            elif _is_linear(layer) and layer is not head and layer in parts:
                kind = "attention" if "att" in path else "mlp" if "mlp" in path or "feed" in path else "other"
                weight = self.reader.ties.get(f"{path}.weight", f"{path}.weight")
                name = (self.reader.plain_name(weight) or weight).removesuffix(".weight")
                shape, default = tuple(layer.weight.shape), not path.endswith(ONLY_IF_NAMED)
                targets[weight] = LoraTarget(name, (path,), parts[layer], kind, shape, default), layer
        return dict(targets.values())

    def _stacks(self) -> dict[Linear, tuple[str, Any]]:
        """Return our stacks of experts, each with its name in transformers and the family's module."""
        return {
            module.routed.get_submodule(ours): (f"{path}.{name}", module)
            for path, module in find_experts(self.net).items()
            for ours, name in stack_names(module).items()
        }

    def _stack_target(self, layer: Linear, name: str, module: Any) -> LoraTarget:
        shape = module.num_experts, layer.outputs, layer.inputs
        target = LoraTarget(name, (name,), "language", "moe", shape, stacked=True, transposed=module.is_transposed)
        if not (found := self.reader.expert_names(name)):
            return target
        return replace(target, name=found[0] + name.rpartition(".")[2], stacked=False, stored_as=found[1])

    def converted_name(self, target: LoraTarget) -> str | None:
        if target.experts:
            return target.modules[0] if target.stacked else None
        if self._is_tied(name := f"{target.modules[0]}.weight"):
            raise RunError(f"Several layers share {name}, so one's adapter cannot be merged into it. Use --to peft.")
        return None if self.reader.plain_name(name) == f"{target.name}.weight" else name

    def _is_tied(self, name: str) -> bool:
        return name in self.reader.ties or name in self.reader.ties.values()

    def matmul_targets(self) -> dict[LoraTarget, Linear]:
        return {target: layer for target, layer in super().matmul_targets().items() if not layer.transposed}

    def weight_specs(self) -> list[WeightSpec]:
        """Leave out the further names of a tied weight. A stack has transformers' name."""
        stacks, weights = self._stacks(), []
        for weight in loading.find_weights(self.net):
            if weight.owner in stacks:
                name, module = stacks[weight.owner]
                names = tuple(f"{loading.expert_name(name, expert)}.weight" for expert in range(module.num_experts))
                weights.append(replace(weight, name=name, names=names))
            elif weight.name not in self.reader.ties:
                weights.append(weight)
        return weights

    def trainable(self) -> dict[WeightSpec, Part]:
        parts = stock.find_parts(self.net)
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

    def weight_bytes(self, storage: Storage | None, dtype: torch.dtype) -> int:
        weights = self.weight_specs()
        decoded = [math.prod(one.shape) for one in weights if one.storage(self.reader, storage) != "bf16"]
        return sum(self._size(one, storage, dtype) for one in weights) + max(decoded, default=0) * dtype.itemsize

    def _size(self, weight: WeightSpec, storage: Storage | None, dtype: torch.dtype) -> int:
        if weight.storage(self.reader, storage) == "bf16":
            return math.prod(weight.shape) * dtype.itemsize
        return weight.nbytes(self.reader, storage, self._bits)

    def token_bytes(self, dtype: torch.dtype) -> int:
        return inference_token_bytes(stock.measured_shape(self, self._config, Spec(method="full")), dtype.itemsize)

    def cache_bytes(self, dtype: torch.dtype, length: int) -> int:
        if self._fused:
            return cache_bytes(self.net, dtype.itemsize, length)
        # transformers reads all the prompts at once, so a forward pass's activations count beside the KV cache.
        return length * (self.token_bytes(dtype) + self.layer_count * self._text.hidden_size * dtype.itemsize)

    def shape(self, spec: Spec) -> ModelShape:
        """Return the shape that `plan` reads from the config if the built model bears it out, so both choose alike."""
        dtype = torch.float32 if spec.train.dtype == "float32" else torch.bfloat16
        shape = stock.measured_shape(self, self._config, spec)
        with suppress(ModelError):
            estimated = self.family.shape(spec, shape.stored, str).as_trained(spec)
            counts = (estimated.values, shape.values), (estimated.trained_values(spec), shape.trained_values(spec))
            if all(math.isclose(*pair, rel_tol=_CLOSE) for pair in counts):
                shape = estimated

        shape = self._with_sizes(shape, self.blocks(), partial(self._size, dtype=dtype))
        is_plain, can_offload = bool(self._plain_blocks()), any(self._matrices_of(self.blocks())) and self.quantizable
        return replace(shape, can_offload=can_offload, has_hidden_dropout=is_plain, has_attention_dropout=is_plain)

    def load(
        self,
        storage: Storage | None,
        dtype: torch.dtype,
        device: torch.device,
        offloaded: Sequence[int] = (),
    ) -> None:
        self._build(dtype, holds_mlps=storage not in (None, "bf16") or bool(offloaded))
        self.dtype, self.device, weights = dtype, device, self.weight_specs()
        layers = self._matrices_of(self.blocks()[number] for number in sorted(offloaded))
        self._offloader = loading.load_weights(weights, self.reader, storage, dtype, device, layers)
        for weight in weights:  # transformers' layers do not cast their weights, and ours are quicker if they need not
            if isinstance(weight.content, Tensor | DenseMatrix):
                held = weight.info.dtype if isinstance(weight.content, Tensor) else dtype
                weight.tensor.data = weight.tensor.to(held)
        stock.tie(self.net, self.reader.ties)
        self._load_buffers(device)
        self.check_loaded()

    def prepare_for_sharding(
        self, weight_format: WeightFormat | None, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._build(dtype, holds_mlps=weight_format not in (None, "bf16"))
        self._load_buffers(device)
        super().prepare_for_sharding(weight_format, dtype, device)

    def split(self, meshes: Meshes) -> ModelSplit | None:
        return parallelize.split(self.blocks(), self._current, meshes) if self._fused else None

    def _load_buffers(self, device: torch.device) -> None:
        for name, buffer in self.net.named_buffers():
            values = self.reader.read(name, device) if name in self.reader.tensors else buffer
            buffer.data = values.to(device, buffer.dtype)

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
        # Only our own layers can recompute selectively.
        recompute = "full" if self.recompute == "selective" and not self._fused else self.recompute
        if recompute == "full" and not self.net.is_activation_checkpointing:
            self.net.activation_checkpointing_enable()
        tree = batch.tree
        spare_bytes = self.spare_bytes(len(tree.sources)) if self.spare_bytes else 0
        sequences = SequenceBoundaries(tree.lengths, self.device, tree.parents)
        context = self._current.new_context(
            sequences, batch.computed_tokens, recompute, spare_bytes, has_dropout=self.has_dropout
        )
        context.routes = self._routes_to_replay(batch)
        self._current.dtype, self._current.context = self.dtype, context
        with self._offloading_pass(len(tree.sources)):
            if not self._fused:
                return ModelOutput(self._run_padded(batch))
            hidden = run_packed(self.net, batch, self._current, self._autocast)
        loads = list(context.expert_loads.values())
        return ModelOutput(hidden, expert_loads=torch.stack(loads) if loads else None)

    def _run_padded(self, batch: MicroBatch) -> Tensor:
        examples, outputs = batch.ids.split(list(batch.lengths)), dict[int, Tensor]()
        for indices in self._padded_batches(batch.lengths, batch.media):
            ids = pad_sequence([examples[index] for index in indices], batch_first=True).to(self.device)
            with self._at_the_head() as seen, self._autocast():
                self.net(input_ids=ids, use_cache=False, **self._media(batch, indices))
            outputs |= {index: example[: batch.lengths[index]] for index, example in zip(indices, seen[0], strict=True)}
        return torch.cat([outputs[index] for index in range(len(examples))])

    def logits(self, hidden: Tensor) -> Tensor:
        with self._autocast():
            logits = self.net.get_output_embeddings()(hidden)
        up, down = (getattr(self._text, key, None) or 1 for key in ("logit_scale", "logits_scaling"))
        scale = up / down * getattr(self._text, "lm_head_multiplier", 1)
        logits = logits if scale == 1 else logits * scale
        cap = getattr(self._text, "final_logit_softcapping", None) or getattr(self._text, "logits_soft_cap", None)
        return (logits / cap).tanh() * cap if cap else logits

    def complete(self, scheduler: Scheduler) -> Iterator[None]:
        self._current.dtype = self.dtype
        if not self._fused:
            return self._complete_padded(scheduler)
        where = self.device, self.dtype, bool(self._offloader)
        decoder = FusedDecoder(self.net, self._current, self._autocast, self.logits, *where)
        return DecodingBatch(decoder, scheduler).run()

    def _complete_padded(self, scheduler: Scheduler) -> Iterator[None]:
        """transformers' loop cannot take new prompts, so a batch runs to its end before the next is admitted.

        Its layers may arrange tokens in any way, so no mask would be safe, and the base and the tuned model take turns.
        """
        admitted = iter(scheduler.admit, [])
        for requests in (alike for some in admitted for alike in by_tuning(some)):
            completions = [one for request in requests for one in request.completions]
            prompts = join([request.prompt for request in requests for _ in request.completions])
            # Every row is padded to this length, which must fit in memory and in any table of positions.
            reach = max(prompts.lengths) + max(one.max_tokens for one in completions)
            table = (
                None if hasattr(self._text, "rope_parameters") else getattr(self._text, "max_position_embeddings", 0)
            )
            slots = max(scheduler.slots(reach), 1)
            for alike in self._padded_batches(prompts.lengths, prompts.media, 1 if table and reach > table else 0):
                for indices in (alike[start : start + slots] for start in range(0, len(alike), slots)):
                    with lora.applied(self.modules(), requests[0].tuned):
                        self._generate(prompts, indices, [completions[index] for index in indices])
                    yield

    def as_stored(self, changed: Mapping[str, Reader]) -> dict[str, Callable[[], Tensor]]:
        return self.reader.as_stored(changed)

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
    def _generate(self, prompts: MicroBatch, indices: list[int], completions: list[Completion]) -> None:
        """Continue some of the prompts, which are padded on the left, with the tokens that we choose."""

        def force(_: Tensor, logits: Tensor) -> Tensor:
            going = [row for row, one in enumerate(completions) if not one.done]
            choose_tokens([completions[row] for row in going], logits[going])
            if all(one.done for one in completions):
                raise _StopGenerating
            tokens = ids.new_tensor([[0 if one.done else one.tokens[-1]] for one in completions])
            return torch.zeros_like(logits).scatter_(1, tokens, 1)

        # This replaces the checkpoint's sampling settings, which would otherwise fill in whatever is left unset.
        most = max(one.max_tokens for one in completions)
        self.net.generation_config = transformers.GenerationConfig(max_new_tokens=most, do_sample=False, pad_token_id=0)
        examples = prompts.ids.split(list(prompts.lengths))
        ids, mask = (
            pad_sequence(parts, batch_first=True, padding_side="left").to(self.device)
            for parts in ([examples[i] for i in indices], [torch.ones_like(examples[i]) for i in indices])
        )
        with suppress(_StopGenerating):
            self.net.generate(
                input_ids=ids, attention_mask=mask, logits_processor=[force], **self._media(prompts, indices)
            )

    def _build(self, dtype: torch.dtype, *, holds_mlps: bool) -> None:
        """Build the model with our layers in it. With `holds_mlps`, a dense model's MLPs can take any format.

        Outside the fast path, any other linear layer stays transformers' own, since a family may read its weight.
        RWKV does that even to its MLPs.
        """
        self._weight_dtype, self.net = dtype, stock.build(self._config, dtype)
        is_dense = not any(weight.dim() == 3 and "experts" in name for name, weight in self.net.named_parameters())
        install_experts(self.net, self._current, keep_transposed=self._keeps_transposed)
        for target, layer in self.lora_targets().items():
            (path,), is_language = target.modules, target.part == "language"
            if isinstance(layer, nn.Linear) and not self._is_tied(f"{path}.weight") and self._text.model_type != "rwkv":
                quantizable = is_dense and is_language and target.kind == "mlp" and target.default
                is_quantized = is_dense and self.reader.weight_format(f"{path}.weight") != "bf16"
                if (self._fused and is_language) or (quantizable and holds_mlps) or is_quantized:
                    ours = Linear(layer.in_features, layer.out_features, quantizable=quantizable)
                    ours.bias = layer.bias
                    self.net.set_submodule(path, ours)
        if self._fused:
            fuse(self.net.get_decoder(), self._current, self._autocast)
        stock.tie(self.net, self.reader.ties)

    def _autocast(self) -> AbstractContextManager[object]:
        """Run in BF16 if the weights are float32 master weights."""
        return torch.autocast(self.device.type, torch.bfloat16) if self.dtype != self._weight_dtype else nullcontext()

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
        self.reader.release()
        self._current.dtype, width = self.dtype, self._as_built[0].get_output_embeddings().in_features
        if self._fused:  # these families are known
            return
        hidden = (10 * torch.arange(width, device=self.device).sin()).to(self.dtype)[None, None]
        with self._at_the_head(hidden) as seen, self._autocast():
            theirs = self.net(input_ids=torch.ones(1, 1, dtype=torch.long, device=self.device), use_cache=False).logits
        if seen[0].shape != hidden.shape:  # as in ProphetNet
            raise CheckError(
                f"{self._config.model_type} gives its head several states for a token, which is not supported."
            )
        if (self.logits(hidden).float() - theirs).norm() > 0.02 * theirs.float().norm():
            raise CheckError(
                f"{self._config.model_type} changes its logits after the head in a way that is not supported."
            )


def _is_linear(layer: nn.Module) -> TypeGuard[nn.Linear | Linear]:
    """DeepSeek V4 derives a block-diagonal layer from `nn.Linear`, to whose output an adapter's cannot be added."""
    return isinstance(layer, nn.Linear | Linear) and not hasattr(layer, "n_groups")


def _drops_or_recomputes(module: nn.Module) -> bool:
    drops = isinstance(module, Adapter | nn.Dropout) or any("dropout" in name for name in vars(module))
    return drops or hasattr(module, "gradient_checkpointing")
