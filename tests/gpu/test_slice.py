"""Five layers of Super VL at true width, with its tower and MTP block. Needs 90 GiB of GPU memory and 55 GB of disk."""

import shutil
from collections import defaultdict
from statistics import mean

import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrize

import tunewright
from tunewright.benchmark.debug_model import super_vl_config, write_debug_model
from tunewright.data.packing import MicroBatch
from tunewright.kernels import attention
from tunewright.models.common.moe import Router
from tunewright.models.nemotron_h.family import NemotronHFamily
from tunewright.models.nemotron_h.model import NemotronH
from tunewright.models.registry import open_model
from tunewright.training.hardware import free_bytes
from tunewright.weights.io import write_index

from support import tiny
from support.kernel_cases import needs_fp8
from support.modelopt import decode, like_super_vl, quantised_tensors
from support.oracle import add_to_weights, assert_near, stock_logits, stock_loss, stock_model
from support.tiny import run_batch

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda")
SETTINGS = ("train.device=cuda", "lora.rank=32", "lora.alpha=32", "train.lr=1e-3")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The BF16 checkpoint holds the NVFP4 one's values, so transformers can judge both."""
    root, config = tmp_path_factory.mktemp("slice"), super_vl_config("MEM*E")
    folders = {name: write_debug_model(root / name, config, tiny.tokenizer()) for name in ("bf16", "nvfp4")}
    source, shards = NemotronH(NemotronHFamily(config)).random_weights(0, CUDA), defaultdict(list)
    for name, file in source.files.items():
        shards[file].append(name)
    infos, files = defaultdict(dict), defaultdict(dict)
    for file, names in shards.items():
        tensors = {"bf16": {}, "nvfp4": {}}
        for name in names:
            tensor = source.read(name, CUDA)
            storage = like_super_vl(name) if tensor.dim() == 2 else None
            packed = quantised_tensors(name, tensor, storage) if storage else {name: tensor}
            tensors["nvfp4"] |= packed
            tensors["bf16"][name] = decode(packed, name).to(tensor.dtype)
        for kind, folder in folders.items():
            save_file(tensors[kind], folder / file, {"format": "pt"})
            infos[kind] |= {name: tensor.to("meta") for name, tensor in tensors[kind].items()}
            files[kind] |= dict.fromkeys(tensors[kind], file)
    for kind, folder in folders.items():
        write_index(folder, infos[kind], files[kind])
    yield folders
    shutil.rmtree(root)


def ours(folder, dtype, streamed=(), storage=None, *settings):
    free_bytes(CUDA)
    model = open_model(folder, tiny.spec_for(folder, "", "train.mtp_weight=0", *settings), CUDA)
    model.load(storage, dtype, CUDA, streamed)
    model.recompute = "selective"
    if streamed:
        model.offloading = tiny.LENDING
    return model, tiny.adapt(model, *SETTINGS, "lora.projector=true")


@pytest.fixture(scope="module")
def pack(folders, image_file):
    examples, pack = tiny.packer(folders["bf16"], image_file)
    return pack(examples[:3])


@pytest.fixture(scope="module")
def judged(folders, pack):
    """The pack, and transformers' loss and adapter gradients for it in float32."""
    adapters = ours(folders["bf16"], torch.float32)[1]
    stock = stock_model(folders["bf16"], device_map="cuda")
    add_to_weights(stock, adapters)
    with parametrize.cached():
        loss = stock_loss(stock_logits(stock, pack), pack)
        loss.backward()
    return pack, loss.item(), tiny.gradients(adapters)


@pytest.mark.parametrize(
    ("kind", "dtype", "loss_tolerance", "gradient_tolerance"),
    [
        ("bf16", torch.float32, 1e-4, 1e-2),
        # In BF16 a token's last-ranked expert often changes, which moves that token's share of a gradient.
        ("bf16", torch.bfloat16, 5e-3, 0.2),
        ("nvfp4", torch.bfloat16, 5e-3, 0.2),
    ],
)
def test_loss_and_gradients_agree_with_transformers(
    folders, judged, kind, dtype, loss_tolerance, gradient_tolerance, record_property
):
    (pack, loss, gradients), (model, adapters) = judged, ours(folders[kind], dtype)
    got = run_batch(model, [pack]).loss
    record_property("losses", (got, loss))
    assert got == pytest.approx(loss, rel=loss_tolerance)
    record_property("gradient error", assert_near(tiny.gradients(adapters), gradients, gradient_tolerance))


@pytest.fixture(scope="module")
def choices(folders, judged):
    """The experts that float32 picks in each layer."""
    choose, made = Router.choose, []
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(Router, "choose", lambda *given: made.append(choose(*given)) or made[-1])
        ours(folders["bf16"], torch.float32)[0](judged[0])
    return made


@pytest.mark.parametrize(("matmul", "tolerance"), [("bf16", 0.04), pytest.param("fp8", 0.1, marks=needs_fp8)])
def test_without_routing_flips_gradients_are_close(
    folders, judged, choices, matmul, tolerance, monkeypatch, record_property
):
    (pack, loss, gradients), remaining = judged, iter(choices)
    monkeypatch.setattr(Router, "choose", lambda *_: next(remaining))
    model, adapters = ours(folders["nvfp4"], torch.bfloat16)
    if matmul == "fp8":
        model.multiply_in_fp8()
    record_property("losses", (got := run_batch(model, [pack]).loss, loss))
    assert got == pytest.approx(loss, rel=5e-3)
    record_property("gradient error", assert_near(tiny.gradients(adapters), gradients, tolerance))


@pytest.mark.parametrize("kind", ["bf16", "nvfp4"])
def test_offloading_changes_no_result(folders, pack, kind, record_property):
    """The pack is short, so the arithmetic would overtake a copy that it did not wait for."""
    found = []
    for streamed in ((), range(5)):
        model, adapters = ours(folders[kind], torch.bfloat16, streamed)
        loss = run_batch(model, [pack] * 2).loss
        found.append((loss, tiny.gradients(adapters)))
        del model, adapters
    assert found[1][0] == found[0][0]
    record_property("gradient error", assert_near(found[1][1], found[0][1], 0.01))  # attention's are not repeatable


@pytest.fixture
def repeatable(monkeypatch):
    """Take plain attention, since flash attention's backward pass adds in whatever order its blocks finish."""
    monkeypatch.setattr(attention, "is_fast", lambda _: False)
    with sdpa_kernel(SDPBackend.MATH):
        yield


def test_compressing_and_offloading_change_no_bit(image_file, tmp_path, repeatable):
    folder = write_debug_model(tmp_path, super_vl_config("MEM*E"), tiny.tokenizer())
    (examples, pack), found = tiny.packer(folder, image_file), defaultdict(list)
    for offloaded, storage in (((), "bf16"), ((), "compressed"), (range(5), "compressed")):
        model, adapters = ours(folder, torch.bfloat16, offloaded, storage, "model.init=random")
        for recompute in ("selective", "full"):
            model.recompute = recompute
            loss = run_batch(model, [pack(examples[:3]), pack(examples[3:])]).loss
            found[recompute].append((loss, tiny.gradients(adapters)))
        del model, adapters
    for plain, *others in found.values():
        torch.testing.assert_close(others, [plain] * 2, rtol=0, atol=0)


@torch.no_grad()
def test_generation_follows_the_uncached_model(folders, judged, record_property):
    (model, _), prompts = ours(folders["nvfp4"], torch.bfloat16), judged[0]
    shortfalls = []
    for row, answer in enumerate(model.generate(prompts, 16, stop=(), prefill_tokens=max(prompts.lengths))):
        prompt = prompts.select([row])
        ids = torch.cat([prompt.ids, torch.tensor(answer[:-1])])
        media = {name: F.pad(x, (0, 15)) if name == "image_mask" else x for name, x in prompt.media[0].items()}
        logits = model.logits(model(MicroBatch(ids, ids < 0, (len(ids),), (media,))).hidden[-16:]).float()
        shortfalls += (logits.amax(1) - logits[range(16), answer]).tolist()
    record_property("mean and largest shortfall", (mean(shortfalls), max(shortfalls)))
    assert mean(shortfalls) < 0.05  # a token at random would fall short of the best by 4


@pytest.mark.parametrize("kind", ["bf16", "nvfp4"])
def test_it_trains_and_merges(folders, image_file, tmp_path, kind, record_property):
    run = tunewright.train(tiny.spec_for(folders[kind], image_file, *SETTINGS, "train.max_steps=9"), tmp_path / "run")
    losses = [step["loss"] for step in run.events("step")]
    assert run.spec.model.weights == kind and losses[-1] < 0.7 * losses[0]
    report = tunewright.export(run, tmp_path / "merged", to="merged")
    shutil.rmtree(tmp_path)
    record_property(
        "result", (losses[0], losses[-1], report.update_kept, report.distance_to_trained, report.distance_to_base)
    )
    assert report.update_kept > 0.99 and report.distance_to_trained < 0.1 * report.distance_to_base
