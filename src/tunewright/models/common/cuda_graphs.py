"""CUDA graphs for training, which replay a part of a layer with one launch in place of dozens.

Attention, Mamba and the routers each get one graph for the forward pass and one for the backward pass. The experts and
every exchange between processes stay outside, since their sizes depend on the routing.
"""

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

Scope = Callable[[Tensor], Sequence[Tensor]]  # a part of a layer, which uses the weights of one module
_MOST_CAPTURES = 8  # in a run; an epoch's last batch may cost two
_log = logging.getLogger("tunewright")


class CudaGraphs:
    """The graphs for micro-batches of one shape. A pass that has another shape captures them all again.

    They share one pool of memory, so a layer's activations lie where earlier layers had their temporaries. That is safe
    only because each forward pass is followed by its own backward pass, which goes through the layers in reverse.
    """

    def __init__(self, *, weights_move: bool) -> None:
        """FSDP2 gathers a weight at a new address each time. A graph then reads a copy, which similar layers share."""
        self.weights_move = weights_move
        self.captures = 0
        self._shape: Hashable = None
        self._graphs: list[_Graph] = []  # in the order of a forward pass
        self._position = 0
        self._static: dict[Hashable, Any] = {}
        self.pool: Any = None

    def begin_pass(self, shape: Hashable) -> bool:
        """Return whether this pass uses graphs. `shape` is all that decides which kernels it launches."""
        self._position = 0
        if shape != self._shape:
            self._shape, self._graphs, self._static, self.pool = shape, [], {}, None
            self.captures += 1
            if self.captures == _MOST_CAPTURES + 1:
                _log.warning("The micro-batches keep changing shape, so the rest of this run uses no CUDA graphs.")
        return self.captures <= _MOST_CAPTURES

    def run(self, module: nn.Module, scope: Scope, x: Tensor) -> Sequence[Tensor]:
        """Return `scope(x)`. The results are valid until the end of this layer's backward pass."""
        weights = list(module.parameters())
        if not any(one.requires_grad for one in (x, *weights)):
            return scope(x)
        if self._position == len(self._graphs):
            self._graphs.append(_Graph(self, module, scope, x))
        self._position += 1
        return _Replay.apply(self._graphs[self._position - 1], x, *weights)

    def static_weight(self, number: int, weight: Tensor) -> nn.Parameter:
        """Return what a graph reads in place of a module's weight. Its gradient too has a fixed address."""
        key = (number, weight.shape, weight.dtype, weight.requires_grad) if self.weights_move else id(weight)
        if key not in self._static:
            static = nn.Parameter(weight.detach().clone() if self.weights_move else weight.data, weight.requires_grad)
            static.grad = torch.zeros_like(static) if weight.requires_grad else None
            self._static[key] = static
        return self._static[key]

    def static_gradient(self, number: int, output: Tensor) -> Tensor | None:
        """Return where a backward pass reads an output's gradient. Only one runs at a time, so they share it."""
        key = number, output.shape, output.dtype
        return self._static.setdefault(key, torch.zeros_like(output)) if output.requires_grad else None

    def capture(self, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
        """Other threads may use the GPU meanwhile, as the one that pins the next batch does."""
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), self.pool, capture_error_mode="thread_local"):
            work()
        self.pool = graph.pool()
        return graph


class _Graph:
    """One use of a module, forward and backward. Every tensor that it reads or writes has a fixed address."""

    def __init__(self, graphs: CudaGraphs, module: nn.Module, scope: Scope, x: Tensor) -> None:
        self._module, self._weights_move = module, graphs.weights_move
        self._scope = scope  # which holds the sequences' boundaries, and so keeps them where the graphs read them
        self._x = x.detach().clone().requires_grad_(x.requires_grad)
        self._weights = [graphs.static_weight(*numbered) for numbered in enumerate(module.parameters())]
        self._outputs: list[Tensor] = []  # whose autograd graph keeps the activations from being freed
        self._dys = self._warm_up(graphs)
        with _using_weights(module, self._weights):
            self._forward = graphs.capture(lambda: self._outputs.extend(scope(self._x)))
            self._backward = graphs.capture(lambda: _backward(self._outputs, self._dys))

    def _warm_up(self, graphs: CudaGraphs) -> list[Tensor | None]:
        """Compile the kernels and send their indices, which a capture cannot. Return room for outputs' gradients."""
        x = self._x.detach().requires_grad_(self._x.requires_grad)
        apart = [nn.Parameter(one.data, one.requires_grad) for one in self._module.parameters()]
        with torch.random.fork_rng([x.device] if x.is_cuda else []), _using_weights(self._module, apart):
            outputs = self._scope(x)
            dys = [graphs.static_gradient(*numbered) for numbered in enumerate(outputs)]
            _backward(outputs, dys)
        return dys

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        self._x.copy_(x)
        self._fetch_weights()
        self._forward.replay()
        return tuple(y.detach() for y in self._outputs)

    def backward(self, dys: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Return the gradients of the input and the weights. A weight that stays put gets its own in place."""
        for static, dy in zip(self._dys, dys, strict=True):
            if static is not None:
                static[...] = 0 if dy is None else dy
        self._fetch_weights()
        for weight, static in zip(self._module.parameters(), self._weights, strict=True):
            if static.grad is not None and weight.grad is not static.grad:
                static.grad.zero_()
                if not self._weights_move:
                    weight.grad = static.grad if weight.grad is None else static.grad.add_(weight.grad)
        self._backward.replay()
        dweights = (one.grad.clone() if self._weights_move and one.grad is not None else None for one in self._weights)
        return [None if self._x.grad is None else self._x.grad.detach(), *dweights]

    def _fetch_weights(self) -> None:
        if self._weights_move:
            torch._foreach_copy_([*self._weights], [*self._module.parameters()])


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: _Graph, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.graph = graph
        ctx.set_materialize_grads(False)
        return graph.forward(x)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        graph, ctx.graph = ctx.graph, None  # so that a loss that is still held keeps no graph's memory
        return None, *graph.backward(dys)


def _backward(outputs: Sequence[Tensor], dys: Sequence[Tensor | None]) -> None:
    reached = [y for y in outputs if y.requires_grad]
    torch.autograd.backward(reached, [dy for dy in dys if dy is not None], retain_graph=True)


@contextmanager
def _using_weights(module: nn.Module, weights: Sequence[nn.Parameter]) -> Iterator[None]:
    """Replace a module's weights. Our matmuls look theirs up again in backward, which `functional_call` misses."""
    own = dict(module.named_parameters())

    def assign(parameters: Sequence[nn.Parameter]) -> None:
        for path, parameter in zip(own, parameters, strict=True):
            owner, _, name = path.rpartition(".")
            setattr(module.get_submodule(owner), name, parameter)

    assign(weights)
    try:
        yield
    finally:
        assign([*own.values()])
