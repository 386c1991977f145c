"""transformers as the judge."""

import json
from functools import partial

import torch
import transformers
from safetensors.torch import load_file
from torch.nn import functional as F
from torch.nn.utils import parametrize


def stock_model(folder, dtype=torch.float32, **options):
    vision = "vision_config" in json.loads((folder / "config.json").read_text())
    auto = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
    model, report = auto.from_pretrained(folder, dtype=dtype, use_kernels=False, output_loading_info=True, **options)
    assert not report["missing_keys"]
    assert all("input_conditioner" in key or "mtp." in key for key in report["unexpected_keys"])
    return model.eval()


def stock_logits(model, pack):
    """Each document of the pack, run alone."""
    outputs = []
    for ids, media in zip(pack.ids.split(list(pack.lengths)), pack.media, strict=True):
        inputs = {name: x.to(model.device) for name, x in media.items() if name != "image_mask"}
        outputs.append(model(input_ids=ids[None].to(model.device), use_cache=False, **inputs).logits[0])
    return torch.cat(outputs)


def stock_loss(logits, pack):
    labels = torch.where(pack.loss_mask, pack.ids, -100).to(logits.device)
    return F.cross_entropy(logits[:-1].float(), labels[1:])  # no document's first token is supervised


class _Plus(torch.nn.Module):
    def __init__(self, update):
        super().__init__()
        self.update = update

    def forward(self, weight):
        return weight + self.update().to(weight.dtype)


def _update(adapter, part, parts):
    return (adapter.scale * adapter.b @ adapter.a).chunk(parts, dim=-2)[part]


def add_to_weights(stock, adapters):
    """Make each adapted weight W + scale * B A, with gradients flowing to the adapters' own factors."""
    stock.requires_grad_(False)
    for site, adapter in adapters.items():
        for part, path in enumerate(site.modules):
            owner, name = path.rsplit(".", 1) if site.experts else (path, "weight")
            update = partial(_update, adapter, part, len(site.modules))
            parametrize.register_parametrization(stock.get_submodule(owner), name, _Plus(update))


def read_all(folder):
    """A checkpoint's tensors, as the safetensors library reads them."""
    return {name: tensor for file in folder.glob("model*.safetensors") for name, tensor in load_file(file).items()}


def relative_error(got, want):
    return ((got.double() - want.double()).norm() / want.double().norm().clamp(min=1e-30)).item()


def assert_near(got, want, tolerance=1e-4):
    """Tensors, or dictionaries of them, each by name and relative to its own size."""
    got, want = (x if isinstance(x, dict) else {"value": x} for x in (got, want))
    assert got.keys() == want.keys()
    errors = {name: relative_error(got[name], want[name]) for name in want}
    assert not {name: error for name, error in errors.items() if not error <= tolerance}
    return max(errors.values())
