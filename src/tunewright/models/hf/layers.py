"""Our layers and kernels inside transformers' families.

Our experts layer stands behind transformers' experts interface, which about 70 families share. The family's own module
stays where it is, with its biases and its activation. Only its two stacks move to our layer.

The families that `family.FUSED` lists also take a fast path. In them only attention and Gated DeltaNet mix tokens. With
our versions of those two, a micro-batch runs packed, without padding. Both use the family's own submodules, and in
generation they keep their state in our cache.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from transformers.activations import SiLUActivation
from transformers.integrations import moe

from tunewright.data.packing import MicroBatch
from tunewright.kernels.attention import attend
from tunewright.kernels.backend import send
from tunewright.kernels.delta_rule import delta_rule_prefill, delta_rule_step, gated_delta_rule
from tunewright.kernels.elementwise import gated_silu, norm_then_gate, rms_norm, rotate
from tunewright.kernels.experts import Activation, Routing, combine, dispatch, sort_by_expert
from tunewright.kernels.mamba import causal_conv, split_columns
from tunewright.kernels.sequences import SequenceBoundaries
from tunewright.models.common.context import ForwardContext, KvCache
from tunewright.models.common.decoding import never_wait
from tunewright.models.common.layers import Linear, project
from tunewright.models.common.moe import Experts, shared_adapter

_OUR_EXPERTS = "tunewright"  # the name of our implementation of the interface
_PACKED = "tunewright"  # transformers makes no mask for an attention that it does not know
_ONE_WINDOW = ("mistral", "mixtral")  # the other families give each layer its own sliding window
Autocast = Callable[[], AbstractContextManager[object]]


@dataclass
class CurrentPass:
    """What our layers must know of the forward pass. A family's code has no way to hand it to its MLPs and experts."""

    dtype: torch.dtype = torch.bfloat16
    context: ForwardContext = field(
        default_factory=lambda: ForwardContext(SequenceBoundaries([], torch.device("cpu")), 0)
    )
    new_context: Callable[..., ForwardContext] = ForwardContext  # which tensor parallelism replaces

    def keeping(self, token_bytes: int) -> ForwardContext:
        """Return the context for a layer that selective recomputation runs again, unless there is room to keep it."""
        context = self.context
        if context.recompute == "selective" and context.reserve(token_bytes):
            return replace(context, recompute="none")
        return context


# Experts


def find_experts(net: nn.Module) -> dict[str, Any]:
    """Return the modules that are behind the experts interface, by their paths."""
    return {path: module for path, module in net.named_modules() if hasattr(module, "has_gate")}


def stack_names(module: Any) -> dict[str, str]:
    """Return transformers' names for our two stacks."""
    return {"up_proj": "gate_up_proj" if module.has_gate else "up_proj", "down_proj": "down_proj"}


def install_experts(net: nn.Module, current: CurrentPass, *, keep_transposed: bool) -> None:
    """Give each experts module of a model without weights our layer, as its child `routed`.

    Our stacks are [experts, out, in]. With `keep_transposed`, those of a family that has [experts, in, out] stay so.
    """
    moe.ALL_EXPERTS_FUNCTIONS.register(_OUR_EXPERTS, _run_experts)
    for module in find_experts(net).values():
        count, width, inner = (module.down_proj.mT if module.is_transposed else module.down_proj).shape
        for name in stack_names(module).values():
            delattr(module, name)
        transposed = module.is_transposed and keep_transposed
        module.routed = Experts(count, width, inner, gated=module.has_gate, transposed=transposed)
        if module.has_post_expert_norm:  # FSDP2 gathers the stacks only when the layer itself is called
            module.routed.forward = partial(_with_post_norm, module)
        module.current, module.config._experts_implementation = current, _OUR_EXPERTS


def _run_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    current, layer = module.current, module.routed
    x, weights, count = hidden_states.to(current.dtype), top_k_weights.float(), module.num_experts
    routing = sort_by_expert(top_k_index, count)
    current.context.note_routed(module, top_k_index, count)
    with torch.autocast(x.device.type, enabled=False):
        if module.has_post_expert_norm:
            return layer(x, weights, routing).to(hidden_states.dtype)
        # The down projection's bias comes first, so that recomputation can stop before the experts' last matmul.
        bias = (
            _dense_weights(weights, top_k_index, count).to(x.dtype) @ module.down_proj_bias.to(x.dtype)
            if module.has_bias
            else None
        )
        hidden_bytes = top_k_index.shape[1] * layer.up_proj.outputs * x.itemsize
        context = current.context if layer.exchanges_tokens else current.keeping(hidden_bytes)
        y = layer(x, weights, routing, context, _activation(module))
    return (y if bias is None else y + bias).to(hidden_states.dtype)


def _dense_weights(weights: Tensor, chosen: Tensor, count: int) -> Tensor:
    """Return each token's routing weight for every expert, [T, experts]."""
    return weights.new_zeros(len(weights), count).scatter_add(1, chosen, weights)


def _activation(module: Any) -> Activation:
    """Describe the family's own function, and name its kernel if we have one."""
    bias = getattr(module, f"{stack_names(module)['up_proj']}_bias") if module.has_bias else None
    function: Callable[[Tensor], Tensor] = module._apply_gate if module.has_gate else module.act_fn
    if module.config.model_type == "gpt_oss":
        return Activation(function, "clamped_swiglu", module.alpha, module.limit, bias)
    is_usual = module.has_gate and type(module)._apply_gate is moe._default_apply_gate
    return Activation(function, "swiglu" if is_usual and _is_silu(module.act_fn) else None, bias=bias)


def _is_silu(function: object) -> bool:
    return isinstance(function, SiLUActivation | nn.SiLU) or function is nn.functional.silu


def _with_post_norm(module: Any, x: Tensor, weights: Tensor, routing: Routing) -> Tensor:
    """A norm of each expert's output comes before the routing weights, so nothing can be summed until after it."""

    def project(stack: Linear, name: str, routed: Tensor) -> Tensor:
        y = stack(routed, routing)
        y = y if (shared := shared_adapter(stack, routed)) is None else y + shared
        return y + getattr(module, f"{name}_bias")[routing.experts].to(y.dtype) if module.has_bias else y

    layer, names = module.routed, stack_names(module)
    active = _activation(module).function(project(layer.up_proj, names["up_proj"], dispatch(x, routing)))
    y = module._apply_post_expert_norm(project(layer.down_proj, "down_proj", active), routing.experts)
    return combine((y * weights.flatten()[routing.choices, None]).to(x.dtype), routing)


# The fused families


def fuse(decoder: Any, current: CurrentPass, autocast: Autocast) -> None:
    """Change the layers of a language model that has no weights yet. Each keeps its name and its tensors."""
    config = decoder.config
    for path, module in list(decoder.named_modules()):
        kind, leaf = type(module).__name__, path.rpartition(".")[2]
        if kind.endswith("RMSNorm"):
            decoder.set_submodule(path, _Norm(module, zero_centered=config.model_type.startswith("qwen3_5")))
        elif kind.endswith("Router"):
            module.forward = partial(_route, module, module.forward, current, autocast)
        elif isinstance(getattr(module, "gate_proj", None), nn.Module):
            module.forward = partial(_mlp, module, current)
        elif leaf == "linear_attn":
            module.forward = partial(_delta_net, module)
        elif leaf == "self_attn":
            window = getattr(config if config.model_type in _ONE_WINDOW else module, "sliding_window", None)
            module.local_heads, module.needed_keys = config.num_attention_heads, None  # tensor parallelism sets these
            module.forward = partial(_attention, module, len(decoder.rotary_emb.inv_freq), window)


def run_packed(net: Any, batch: MicroBatch, current: CurrentPass, autocast: Autocast) -> Tensor:
    """Return the head's input for each token."""
    return _run_decoder(net, *_embed(net, batch, current, autocast), current.context)


@dataclass
class FusedDecoder:
    """A fused model as continuous batching uses it."""

    net: Any
    current: CurrentPass
    autocast: Autocast
    logits: Callable[[Tensor], Tensor]
    device: torch.device
    dtype: torch.dtype
    offloads: bool

    def modules(self) -> Iterator[nn.Module]:
        return self.net.modules()

    def prefill(self, prompts: MicroBatch, cache: KvCache) -> Tensor:
        with self._passing(prompts.lengths, cache) as context:
            embedded, positions = _embed(self.net, prompts, self.current, self.autocast)
            hidden = _run_decoder(self.net, embedded, positions, context)
        # Images take fewer positions than tokens, so the answer's positions lag behind its length.
        latest = positions.flatten(0, -2).amax(0).split(list(prompts.lengths))
        cache.store(self.net, torch.stack([own.max() - len(own) for own in latest]))
        return self.logits(hidden[context.sequences.cu_seqlens[1:] - 1])

    def decode(self, ids: Tensor, cache: KvCache) -> Tensor:
        embedded, (offsets,) = self.net.get_input_embeddings()(ids).to(self.current.dtype), cache.layers[self.net]
        with self._passing([1] * len(ids), cache) as context:
            return self.logits(_run_decoder(self.net, embedded, (cache.lengths + offsets)[None], context))

    def can_capture(self) -> bool:
        """Between our layers, these families' own code neither waits for the GPU nor copies from the host."""
        return never_wait(self.modules(), self.device, self.dtype) and not self.offloads

    @contextmanager
    def _passing(self, lengths: Sequence[int], cache: KvCache) -> Iterator[ForwardContext]:
        """Afterwards the model forgets the context, which would keep the cache in memory."""
        before = self.current.context
        self.current.context = ForwardContext(SequenceBoundaries(lengths, self.device), sum(lengths), cache=cache)
        try:
            yield self.current.context
        finally:
            self.current.context = before


def cache_bytes(net: Any, itemsize: int, length: int) -> int:
    """Return the size of one sequence's cache, with its largest layer twice, since resizing copies one at a time."""
    sizes = []
    for path, layer in net.get_decoder().named_modules():
        if path.endswith(".self_attn"):
            sizes.append(2 * itemsize * length * layer.config.num_key_value_heads * layer.head_dim)
        elif path.endswith(".linear_attn"):
            state = layer.num_v_heads * layer.head_k_dim * layer.head_v_dim
            sizes.append(4 * state + itemsize * layer.conv1d.weight.numel())
    return sum(sizes) + max(sizes)


def _embed(net: Any, batch: MicroBatch, current: CurrentPass, autocast: Autocast) -> tuple[Tensor, Tensor]:
    """Return the embeddings of this process's tokens, and the positions of all the tokens."""
    sequences = current.context.sequences
    ids = send(batch.computed_ids(), sequences.device)
    embedded = net.get_input_embeddings()(ids[current.context.local]).to(current.dtype)
    if not any(batch.media):
        return embedded, sequences.path_positions[None]
    with autocast():
        return _with_images(net.model, batch, ids, embedded)


def _run_decoder(net: Any, embedded: Tensor, positions: Tensor, context: ForwardContext) -> Tensor:
    decoder, ours = net.get_decoder(), {"sequences": context.sequences, "kv_cache": context.cache}
    usual, decoder.config._attn_implementation = decoder.config._attn_implementation, _PACKED
    try:
        output = decoder(inputs_embeds=embedded[None], position_ids=positions, use_cache=False, **ours)
    finally:
        decoder.config._attn_implementation = usual
    return output.last_hidden_state[0]


def _with_images(model: Any, batch: MicroBatch, ids: Tensor, embedded: Tensor) -> tuple[Tensor, Tensor]:
    """Return Qwen3.5's embeddings with the images' in their places, and each token's three rotary positions."""
    positions, shown, places = [], [], []
    ids_and_places = (x.split(list(batch.lengths)) for x in (batch.ids, torch.from_numpy(batch.tree.first_places())))
    for example, own_places, media in zip(*ids_and_places, batch.media, strict=True):
        if not media:
            positions.append(torch.arange(len(example)).expand(3, 1, -1))
            continue
        # An answer may spell out the image token, so the processor's marks say where the images are. After a shared
        # prefix, they may be those of an example of another length.
        marks, grids = media["mm_token_type_ids"], media["image_grid_thw"]
        marks = F.pad(marks, (0, len(example) - marks.shape[1]))
        positions.append(model.get_rope_index(example[None], mm_token_type_ids=marks, image_grid_thw=grids)[0])
        if (image_places := own_places[marks[0] == 1]).max() >= 0:
            shown.append(media)
            places.append(image_places)
    pixels, grids = (
        torch.cat([one[name].to(ids.device) for one in shown]) for name in ("pixel_values", "image_grid_thw")
    )
    features = torch.cat(model.get_image_features(pixels, grids, return_dict=True).pooler_output).to(embedded.dtype)
    joined = torch.cat(places).to(ids.device)
    embedded = embedded.index_copy(0, joined[joined >= 0], features[joined >= 0])
    return embedded, torch.cat(positions, dim=2)[..., batch.tree.sources].to(ids.device)


class _Norm(nn.Module):
    def __init__(self, stock: Any, *, zero_centered: bool) -> None:
        super().__init__()
        self.weight, self.zero_centered = stock.weight, zero_centered
        self.eps = stock.eps if zero_centered else stock.variance_epsilon

    @property
    def scale(self) -> Tensor:
        return 1 + self.weight.float() if self.zero_centered else self.weight

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x.reshape(-1, x.shape[-1]), self.scale, self.eps).view(x.shape)


def _route(router: Any, forward: Callable[..., Any], current: CurrentPass, autocast: Autocast, *inputs: Tensor) -> Any:
    """Call a family's own router, whose weight may be a float32 master weight."""
    replayed = current.context.replayed(router)
    with autocast(), nullcontext() if replayed is None else _Choosing(replayed, len(router.weight)):
        return forward(*inputs)


class _Choosing(TorchFunctionMode):
    """Makes a router's top-k over its experts return the given ones. The family's own code then weights them."""

    def __init__(self, chosen: Tensor, experts: int) -> None:
        self._chosen, self._shape = chosen, (len(chosen), experts)

    def __torch_function__(self, function: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.topk, Tensor.topk) and args[0].shape == self._shape:
            return args[0].gather(1, self._chosen), self._chosen
        return function(*args, **kwargs or {})


def _mlp(layer: Any, current: CurrentPass, x: Tensor) -> Tensor:
    def mlp(x: Tensor) -> Tensor:
        return layer.down_proj(gated_silu(*project(x.flatten(0, -2), layer.gate_proj, layer.up_proj))).view(x.shape)

    return current.keeping(3 * layer.up_proj.weight.shape[0] * x.itemsize).run(mlp, x, recomputed_in="selective")


def _attention(
    layer: Any, half: int, window: int | None, hidden_states: Tensor, *,
    position_embeddings: tuple[Tensor, Tensor], sequences: SequenceBoundaries, kv_cache: KvCache | None, **_: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """hidden_states: [1, T, width]. The rotary embedding turns `half` pairs of each head's channels."""
    x, gate, (cos, sin) = hidden_states.squeeze(0), None, (one[0, :, :half] for one in position_embeddings)
    q, k, v = project(x, layer.q_proj, layer.k_proj, layer.v_proj)
    q = q.unflatten(1, (layer.local_heads, -1))
    k, v = k.unflatten(1, (-1, layer.head_dim)), v.unflatten(1, (-1, layer.head_dim))
    if layer.needed_keys is not None:
        k, v = k.index_select(1, layer.needed_keys), v.index_select(1, layer.needed_keys)
    if q.shape[2] > layer.head_dim:  # Qwen3.5 makes a gate for the output beside each head's query
        q, gate = q.chunk(2, dim=2)

    def rotated(x: Tensor, norm: _Norm | None) -> Tensor:
        return rotate(x, cos, sin, norm.scale, norm.eps) if norm else rotate(x, cos, sin)

    q, k = rotated(q, getattr(layer, "q_norm", None)), rotated(k, getattr(layer, "k_norm", None))
    options: dict[str, Any] = {"scale": layer.scaling, "window": window, "sinks": getattr(layer, "sinks", None)}
    if kv_cache:
        y = kv_cache.attend(layer, q, k, v, sequences, **options)
    else:
        y = attend(q, k, v, sequences, causal=True, dropout=layer.attention_dropout * layer.training, **options)
    return layer.o_proj((y if gate is None else y * gate.sigmoid()).flatten(1))[None], None


def _delta_net(
    layer: Any, hidden_states: Tensor, *, sequences: SequenceBoundaries, kv_cache: KvCache | None, **_: Any
) -> Tensor:
    projections = layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_a, layer.in_proj_b
    qkv, gate, decay, strength = project(hidden_states.squeeze(0), *projections)
    convolved = qkv, layer.conv1d.weight[:, 0], layer.conv1d.bias, sequences
    mixed = kv_cache.convolve(layer.conv1d, *convolved) if kv_cache else causal_conv(*convolved)[0]
    keys, values = (layer.num_k_heads, layer.head_k_dim), (layer.num_v_heads, layer.head_v_dim)
    q, k, v = split_columns(mixed, keys, keys, values)
    log_decay = -layer.A_log.float().exp() * F.softplus(decay.float() + layer.dt_bias)
    inputs = q, k, v, log_decay, strength.sigmoid()
    if not kv_cache:
        y = gated_delta_rule(*inputs, sequences)
    elif kv_cache.decoding:
        y = delta_rule_step(*inputs, *kv_cache.layers[layer])
    else:
        y, states = delta_rule_prefill(*inputs, sequences)
        kv_cache.store(layer, states)
    y = norm_then_gate(y, gate.view(y.shape), layer.norm.weight, layer.norm.variance_epsilon)
    return layer.out_proj(y.flatten(1))[None]
