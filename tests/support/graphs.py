"""CUDA graphs for a CPU. Like a real graph, this repeats operations on the very tensors that it was captured with."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tunewright.models.common.cuda_graphs import CudaGraphs
from tunewright.plan import validate


class Recording(TorchDispatchMode):
    replays = 0

    def __init__(self, work):
        super().__init__()
        self.operations = []
        with self:
            work()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation is not torch.ops.aten._local_scalar_dense.default, "a capture cannot wait for a value"
        results = operation(*args, **(kwargs or {}))
        if not operation.is_view:
            self.operations.append((operation, args, kwargs or {}, results))
        return results

    @torch.no_grad()
    def replay(self):
        Recording.replays += 1
        for operation, args, kwargs, results in self.operations:
            for kept, new in zip(tree_leaves(results), tree_leaves(operation(*args, **kwargs)), strict=True):
                if kept is not None and kept.data_ptr() != new.data_ptr():
                    kept.data.copy_(new)


def record_on_cpu(out=None, patch=setattr):
    patch(CudaGraphs, "capture", lambda _, work: Recording(work))
    patch(validate, "_lacking_for_cuda_graphs", lambda *_: None)
