"""Dropout that a job asks for. It acts only in training, and draws on the generator that each step seeds."""

from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F

from tunewright.config.spec import Spec
from tunewright.errors import SpecError
from tunewright.models.layers import Adapter
from tunewright.models.protocol import Model


def check_dropout(model: Model, spec: Spec) -> None:
    """Before the weights load."""
    if spec.train.hidden_dropout and not model.branch_ends():
        raise SpecError("train.hidden_dropout is for Nemotron-H, Llama and its close kin, and Phi-3. Set it to 0.")
    if spec.train.attention_dropout and not model.attention_layers():
        raise SpecError("train.attention_dropout is for Llama and its close kin, and Phi-3. Set it to 0.")


def add_dropout(model: Model, spec: Spec) -> None:
    """Once the model has its layers and its adapters."""
    model.drops = spec.drops
    for module in model.modules():
        if isinstance(module, Adapter):
            module.dropout = spec.lora.dropout
    if share := spec.train.hidden_dropout:
        for end in model.branch_ends():
            end.register_forward_hook(partial(_drop_output, share))
    if share := spec.train.attention_dropout:
        for layer in model.attention_layers():
            layer.attention_dropout = share


def _drop_output(share: float, layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
    return F.dropout(output, share, layer.training)
