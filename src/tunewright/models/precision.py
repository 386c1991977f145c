"""Giving a model's trained matrices their formats."""

from collections.abc import Collection

from tunewright.config.spec import Matmul, TrainSpec
from tunewright.kernels.trained_products import is_native
from tunewright.models.layers import Linear
from tunewright.models.protocol import LoraTarget, Model, Part
from tunewright.plan import precision


def check_formats(model: Model, train: TrainSpec, parts: Collection[Part]) -> None:
    """For the whole model, before it is loaded or split."""
    precision.check([_names(site) for site in model.matmul_sites() if site.part in parts], model.layer_count, train)


def set_formats(model: Model, train: TrainSpec) -> None:
    """For whatever part of the model is here, once its weights have loaded."""
    for site, layer in model.matmul_sites().items():
        assert isinstance(layer, Linear)
        if not layer.weight.frozen:
            layer.weight.matmul = precision.format_of(_names(site), model.layer_count, train)


def formats(model: Model) -> dict[str, tuple[Matmul, bool]]:
    """Each matrix's format, and whether that is emulated."""
    weights = {site.name: layer.weight for site, layer in model.matmul_sites().items() if isinstance(layer, Linear)}
    return {
        name: (weight.matmul, weight.matmul != "bf16" and not is_native(weight.matmul, weight.parts[0], model.dtype))
        for name, weight in weights.items()
    }


def _names(site: LoraTarget) -> precision.Names:
    return site.name, *site.modules
