"""Quantization, safetensors files, and loading."""

import json
import shutil
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from tunewright.errors import ModelError
from tunewright.kernels.quantization import dequantize_fp8, dequantize_nvfp4, quantize_fp8, quantize_nvfp4
from tunewright.models.registry import open_model
from tunewright.weights import loading
from tunewright.weights.io import Checkpoint, load_tensors, save_tensors
from tunewright.weights.matrix import DenseMatrix, Fp8Matrix, Nvfp4Matrix

from support import tiny
from support.kernel_cases import forced
from support.modelopt import E2M1, decode, decode_all, quantise, quantised_tensors
from support.oracle import assert_near, read_all, stock_logits, stock_model

EXPERT = "backbone.layers.1.mixer.experts.3.up_proj.weight"


@st.composite
def matrices(draw):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**30)))
    rows, blocks = draw(st.integers(1, 5)), draw(st.integers(1, 4))
    sizes = (3 * torch.randn(rows, blocks, 1, generator=generator)).exp() * 10.0 ** draw(st.integers(-8, 4))
    kept = torch.rand(rows, blocks, 1, generator=generator) > draw(st.sampled_from([0, 0.3, 1]))
    return (torch.randn(rows, blocks, 16, generator=generator) * sizes * kept).flatten(1)


@given(matrices())
def test_nvfp4_takes_the_nearest_code(matrix):
    _, block_scales, scale = parts = quantize_nvfp4(matrix)
    values = dequantize_nvfp4(*parts, torch.float32)
    torch.testing.assert_close(
        values, decode(quantised_tensors("w.weight", matrix, "nvfp4"), "w.weight"), rtol=3e-7, atol=0
    )
    step = (block_scales.double() * scale).repeat_interleave(16, dim=1)
    best = (matrix.abs()[..., None] - step[..., None] * E2M1).abs().amin(-1)
    assert ((values - matrix).abs() <= best + 1e-5 * step).all()
    assert (values - matrix).abs().max() <= matrix.abs().max() * 0.18


@given(matrices())
def test_fp8_is_within_half_a_step(matrix):
    values, scale = quantize_fp8(matrix)
    assert ((dequantize_fp8(values, scale, torch.float32) - matrix).abs() <= matrix.abs() / 15.9 + scale * 2**-10).all()


def test_nvfp4_bytes_and_ties():
    row = torch.tensor([[6, -0.5, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -5, 0, 1, 1.5, 2, 3, -6]]) * 448
    codes, block_scales, scale = quantize_nvfp4(row)
    assert bytes(codes[0].tolist()).hex(" ") == "97 20 42 64 e6 20 43 f5"
    assert (block_scales.item(), scale.item()) == (448, 1)


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="needs Triton's interpreter")
def test_triton_dequantizes_every_byte_as_the_reference_does():
    every_byte, scales = torch.arange(256, dtype=torch.uint8), torch.tensor([0.37, 2.1, 1e-4])
    e4m3 = every_byte.view(torch.float8_e4m3fn).expand(3, 1, 256).contiguous()
    codes = torch.stack([every_byte[torch.randperm(256)].repeat(8)[None] for _ in range(3)])
    for dequantize, parts in ((dequantize_fp8, (e4m3, scales)), (dequantize_nvfp4, (codes, e4m3, scales))):
        want = dequantize(*parts, torch.float32)
        with forced(fast=True):
            torch.testing.assert_close(dequantize(*parts, torch.float32), want, rtol=0, atol=0, equal_nan=True)


dtypes = st.sampled_from([torch.bfloat16, torch.float32, torch.float16, torch.int64, torch.uint8, torch.bool])


@given(
    st.dictionaries(
        st.text("ab.é 1", min_size=1), st.tuples(st.lists(st.integers(0, 4), max_size=3), dtypes), max_size=5
    )
)
def test_our_files_and_the_librarys_agree(tmp_path_factory, described):
    folder = tmp_path_factory.mktemp("files")
    tensors = {name: (9 * torch.rand(shape)).to(dtype) for name, (shape, dtype) in described.items()}
    save_tensors(folder / "ours", tensors)
    save_file(tensors, folder / "theirs")
    torch.testing.assert_close(load_file(folder / "ours"), tensors, rtol=0, atol=0)
    torch.testing.assert_close(load_tensors(folder / "theirs"), tensors, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "format_of"),
    [
        ("vision", None),
        ("moe", lambda name: "fp8" if "proj" in name else None),
        ("moe", lambda name: "nvfp4" if "experts.2" in name or "lm_head" in name else None),
        ("qwen2", lambda name: "nvfp4" if "mlp" in name else "fp8" if "attn" in name else None),
        ("llama", lambda name: "fp8" if "proj" in name else None),
    ],
)
def test_a_quantized_checkpoint_gives_its_decoded_twins_logits(checkpoint, text_file, tmp_path, name, format_of):
    folder = quantise(checkpoint(name), tmp_path, *filter(None, [format_of]))
    twin = shutil.copytree(checkpoint(name), tmp_path / "twin")
    tiny.write_shards(twin, decode_all(folder))
    examples, pack = tiny.packer(folder, text_file)
    pack = pack(examples[:2])
    for storage in (None, "bf16"):
        model = tiny.load(folder, storage=storage)
        assert_near(model.logits(model(pack).hidden), stock_logits(stock_model(twin), pack), 1e-5)
        assert any(isinstance(module, Fp8Matrix | Nvfp4Matrix) for module in model.modules()) == (storage is None)


@pytest.mark.parametrize(("storage", "kind"), [("fp8", Fp8Matrix), ("nvfp4", Nvfp4Matrix)])
def test_experts_are_quantized_a_few_at_a_time_as_they_load(checkpoint, monkeypatch, storage, kind):
    monkeypatch.setattr(loading, "_EXPERTS_AT_ONCE", 3)
    folder, counts, quantize = checkpoint("latent", torch.bfloat16), [], kind.of
    monkeypatch.setattr(kind, "of", lambda dense: counts.append(len(dense)) or quantize(dense))
    moe = tiny.load(folder, storage=storage).backbone.layers[1].mixer
    assert set(counts) == {3, 1}
    assert isinstance(moe.experts.up_proj.weight, kind) and isinstance(moe.shared_experts.up_proj.weight, DenseMatrix)
    want = decode(quantised_tensors(EXPERT, read_all(folder)[EXPERT], storage), EXPERT)
    assert_near(moe.experts.up_proj.weight.dense(torch.float32)[3], want, 1e-6)


def test_a_checkpoint_that_transformers_saved_loads(checkpoint, image_file, tmp_path):
    stock = stock_model(checkpoint("vision"))
    stock.save_pretrained(tmp_path)
    examples, pack = tiny.packer(checkpoint("vision"), image_file)
    model, pack = tiny.load(tmp_path), pack(examples[:1])
    assert not model.has_mtp
    assert_near(model.logits(model(pack).hidden), stock_logits(stock, pack), 1e-5)


@pytest.mark.parametrize(("name", "victim"), [("moe", EXPERT), ("llama", "model.layers.1.mlp.up_proj.weight")])
@pytest.mark.parametrize("fault", ["Missing", "Not expected", "Wrong shape"])
def test_a_wrong_tensor_is_named(checkpoint, tmp_path, name, victim, fault):
    folder = shutil.copytree(checkpoint(name), tmp_path / "model")
    tensors = read_all(folder)
    tensor = tensors.pop(victim)
    if fault == "Not expected":
        tensors |= {victim: tensor, (victim := victim.replace("layers.1", "layers.9")): tensor.clone()}
    elif fault == "Wrong shape":
        tensors[victim] = tensor.T
    tiny.write_shards(folder, tensors)
    with pytest.raises(ModelError, match=f"{fault}.*{victim}"):
        tiny.load(folder)


@pytest.mark.parametrize("misshapen", [False, True])
def test_a_wrong_expert_is_named_though_transformers_stacks_them(checkpoint, tmp_path, misshapen):
    folder = shutil.copytree(checkpoint("mixtral"), tmp_path / "model")
    tensors, victim = read_all(folder), "model.layers.1.block_sparse_moe.experts.2.w1.weight"
    tensor = tensors.pop(victim)
    tiny.write_shards(folder, tensors | ({victim: tensor.T} if misshapen else {}))
    with pytest.raises(ModelError, match=victim):
        tiny.load(folder)


@pytest.mark.parametrize("suffix", ["_scale", "_scale_2"])
@pytest.mark.parametrize("misshapen", [False, True])
def test_a_wrong_scale_is_named(checkpoint, tmp_path, suffix, misshapen):
    folder = quantise(checkpoint("moe"), tmp_path)
    tensors = read_all(folder)
    scale = tensors.pop(EXPERT + suffix)
    tiny.write_shards(folder, tensors | ({EXPERT + suffix: torch.stack([scale, scale])} if misshapen else {}))
    with pytest.raises(ModelError, match=f"{EXPERT}{suffix}[ ,]"):
        tiny.load(folder)


def test_damaged_files_are_named(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("moe"), tmp_path / "model")
    shard = folder / "model-00002-of-00003.safetensors"
    whole = shard.read_bytes()
    header = json.loads(whole[8 : 8 + int.from_bytes(whole[:8], "little")])
    last = max(header.keys() - {"__metadata__"}, key=lambda name: header[name]["data_offsets"])
    for content, message in ((whole[:-1], f"truncated.*{last}"), (whole[:50], "truncated"), (b"version https", "LFS")):
        shard.write_bytes(content)
        with pytest.raises(ModelError, match=f"{shard.name}.*{message}"):
            Checkpoint(folder)
    shard.unlink()
    with pytest.raises(ModelError, match=f"lacks the shard {shard.name}, which holds backbone"):
        Checkpoint(folder)


def test_a_folder_without_weights_needs_random_init(tmp_path):
    with pytest.raises(ModelError, match=r"model\.init=random"):
        tiny.load(tiny.write_folder(tmp_path, "moe"))


@pytest.mark.parametrize("name", ["vision", "llama"])
def test_random_weights_follow_the_seed_alone(tmp_path, name):
    def weights(*settings):
        torch.seed()
        model = tiny.load(tiny.write_folder(tmp_path, name), "model.init=random", *settings)
        return torch.cat([x.flatten() for key, x in model.named_parameters() if "mtp" not in key])

    assert torch.equal(weights(), weights("train.mtp_weight=0"))
    assert not torch.equal(weights(), weights("train.seed=1"))


def test_opening_a_model_reads_no_weight(checkpoint, monkeypatch):
    monkeypatch.delattr(Checkpoint, "_bytes")
    model = open_model(checkpoint("vision"), tiny.spec_for(""), tiny.CPU)
    assert model.weight_bytes("nvfp4", torch.float32) < model.weight_bytes("fp8", torch.float32)
