"""PEFT as the judge of adapters' gradients."""

from peft import PeftModel

from tunewright.config.spec import Spec
from tunewright.exporting.adapters import write_peft
from tunewright.training.warm_start import InitialAdapters, _take

from support.oracle import stock_logits, stock_loss


def peft_loss_and_gradients(stock, adapters, pack, folder):
    """Train a copy of the adapters in PEFT, one row at a time. The gradients have the names that `tiny` gives them."""
    first = next(iter(adapters.values()))
    rank, factors = first.a.shape[-2], {target: (one.a.detach(), one.b.detach()) for target, one in adapters.items()}
    folder.mkdir()
    spec = Spec().updated({"lora.rank": rank, "lora.alpha": rank * first.scale})
    write_peft(folder, factors, spec, stock.config.to_dict())
    model = PeftModel.from_pretrained(stock, folder, is_trainable=True).eval()
    (loss := stock_loss(stock_logits(model, pack), pack)).backward()

    layers = {path: layer for path, layer in stock.named_modules() if hasattr(layer, "lora_A")}
    left = {path: (one.lora_A.default.weight.grad, one.lora_B.default.weight.grad) for path, one in layers.items()}
    found = {"loss": loss.detach()}
    for target, adapter in adapters.items():
        for letter, gradient in zip(
            "ab", _take(target, left, InitialAdapters(folder, left, first.scale, rank, rank)), strict=True
        ):  # PEFT has one for each expert
            found[f"{target.name}.{letter}"] = gradient.sum_to_size(getattr(adapter, letter).shape)
    assert not left
    return found
