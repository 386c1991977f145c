"""The conventions of quantized checkpoints, and the matrices that hold their weights."""

import json
import sys
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tunewright.config.hub import read_quantization
from tunewright.errors import ModelError
from tunewright.exporting.merge import ShardWriter
from tunewright.kernels.quantization import dequantize_mxfp4, quantize_mxfp4
from tunewright.models.registry import read_shape
from tunewright.weights import loading
from tunewright.weights.io import Checkpoint, TensorInfo, WeightSource
from tunewright.weights.matrix import FORMATS, DenseMatrix, Fp8Matrix, Mxfp4Matrix, ShardSpec, concatenated
from tunewright.weights.offload import LayerOffloader

from support import tiny
from support.kernel_cases import forced, use_exact_casts
from support.oracle import assert_near, read_all, stock_logits, stock_model
from support.quantized import CONVENTIONS, E4M3, quantization_config, quantized_tensors, write_quantized
from support.tiny import CPU

STACK, WEIGHT = "mlp.experts.gate_up_proj", "mlp.experts.0.gate_proj.weight"
OF_LINEARS = [convention for convention in CONVENTIONS if convention != "mxfp4"]
EXPERTS = 3
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)
interpreted = pytest.mark.skipif(
    sys.platform != "linux" or torch.cuda.is_available(), reason="needs Triton's interpreter"
)


def format_of(convention):
    return next(name for name in ("mxfp4", "nvfp4", "fp8") if name in convention)


def write(folder, tensors, stated=None):
    folder.mkdir(exist_ok=True)
    tiny.write_shards(folder, tensors)
    (folder / "config.json").write_text(json.dumps({"quantization_config": stated} if stated else {}))
    return folder


def release(folder, convention, **options):
    """Return a quantized checkpoint and its values. Blocks are partial, and only expert 0 has equal scales."""
    tensors = {STACK: torch.randn(EXPERTS, 160, 136), f"{STACK}_bias": torch.randn(EXPERTS, 136)}
    for expert in range(EXPERTS):
        gate = torch.randn(136, 160) * torch.linspace(1, 4, 160) * torch.linspace(3, 1, 136)[:, None]
        tensors[f"mlp.experts.{expert}.gate_proj.weight"] = gate
        tensors[f"mlp.experts.{expert}.up_proj.weight"] = -gate * (1 + 2.3 * expert)
    source = write(folder / "source", {name: tensor.bfloat16() for name, tensor in tensors.items()})
    quantized, twin = write_quantized(source, folder, convention, **options)
    return Checkpoint(quantized), read_all(twin)


class FusedExperts(WeightSource):
    """A view with one logical tensor for each expert, in which the gate and up projections are joined."""

    def __init__(self, stored):
        self.stored, self.is_stacked = stored, stored.weight_format(STACK) == "mxfp4"
        info = TensorInfo((136 if self.is_stacked else 272, 160), torch.bfloat16)
        self.tensors = {str(expert): info for expert in range(EXPERTS)}

    def weight_format(self, name):
        return self.stored.weight_format(STACK if self.is_stacked else WEIGHT)

    def matrix(self, name, device):
        if self.is_stacked:
            return self.stored.expert(STACK, int(name), device, transposed=True)
        names = [f"mlp.experts.{name}.{part}_proj.weight" for part in ("gate", "up")]
        return concatenated(self.stored.matrices(names, device))

    def read(self, name, device):
        return self.matrix(name, device).dense(torch.bfloat16)

    def fingerprint(self):
        return ""


def fused_stack(folder, convention, weight_format=None):
    """Return a layer's experts as they are loaded, and their values."""
    stored, twin = release(folder, convention)
    view, kind = FusedExperts(stored), FORMATS[weight_format or format_of(convention)]
    assert view.quantized
    halves = [twin[f"mlp.experts.{e}.{part}_proj.weight"] for e in range(EXPERTS) for part in ("gate", "up")]
    values = twin[STACK].mT if view.is_stacked else torch.cat(halves).view(EXPERTS, -1, 160)
    return loading.read_stack(tuple(view.tensors), view, kind, torch.float32, CPU), values


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_a_release_reads_as_its_twin_and_merges_to_bf16(tmp_path, convention):
    source, twin = release(tmp_path, convention)
    logical = source.dequantized_tensors()
    assert logical == {name: TensorInfo(tuple(x.shape), torch.bfloat16) for name, x in twin.items()}
    assert source.tensors.keys() == read_all(source.folder).keys() and source.quantized
    assert {source.weight_format(name) for name in logical} == {"bf16", format_of(convention)}
    for name, values in twin.items():
        assert_equal(source.matrix(name, CPU).dense(torch.float32), values.float())
        assert_equal(source.first_values(name, 200), values.flatten()[:200].float())
    (merged := tmp_path / "merged").mkdir()
    writer = ShardWriter(source, {}, False, torch.bfloat16, CPU)
    writer.write(merged)
    assert writer.verify(Checkpoint(merged)) == len(twin)
    assert_equal(read_all(merged), {name: values.bfloat16() for name, values in twin.items()})


@pytest.mark.parametrize("convention", OF_LINEARS)
def test_nemotron_gives_the_twins_logits(checkpoint, text_file, tmp_path, convention):
    folder, twin = write_quantized(checkpoint("moe"), tmp_path, convention, lambda name: "proj" in name, (8, 16))
    examples, pack = tiny.packer(folder, text_file)
    model, pack = tiny.load(folder, storage=None), pack(examples[:2])
    assert_near(model.logits(model(pack).hidden), stock_logits(stock_model(twin), pack), 1e-5)
    assert read_shape(folder / "config.json", tiny.spec_for(""), print).stored == format_of(convention)


def test_mxfp4_is_read_as_transformers_reads_it(tmp_path):
    blocks = torch.randint(256, (2, 5, 3, 16), dtype=torch.uint8)
    scales = torch.randint(100, 140, (2, 5, 3), dtype=torch.uint8)
    source = Checkpoint(write(tmp_path, {f"{STACK}_blocks": blocks, f"{STACK}_scales": scales}))
    assert_equal(source.matrix(STACK, CPU).dense(torch.bfloat16), convert_moe_packed_tensors(blocks, scales))
    assert_equal(tuple(source.expert(STACK, 1, CPU, transposed=True).parts), (blocks[1].flatten(1), scales[1]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu], ids=str)
def test_block_fp8_is_read_as_transformers_reads_it(tmp_path, dtype):
    parts, _ = quantized_tensors(WEIGHT, torch.randn(256, 384), "block-fp8", scale_dtype=dtype)
    matrix = Checkpoint(write(tmp_path, parts)).matrix(WEIGHT, CPU)
    want = Fp8Dequantize(None)._dequantize_one(parts[WEIGHT], parts[f"{WEIGHT}_scale_inv"], torch.float32)
    assert_equal(matrix.dense(torch.float32), want)
    assert sum(part.nbytes for part in matrix.parts) == 256 * 384 + 4 * 6


@pytest.mark.parametrize("convention", ["block-fp8", "compressed-tensors-fp8-block"])
@pytest.mark.parametrize("block", [(128, 128), (96, 80), (68, 144)])
def test_the_config_decides_between_blocks_that_give_the_same_grid(tmp_path, convention, block):
    source, twin = release(tmp_path, convention, block=block)
    assert_equal(source.matrix(WEIGHT, CPU).dense(torch.float32), twin[WEIGHT])


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("convention", ["mxfp4", "block-fp8", "modelopt-fp8"])
def test_one_expert_is_read_alone(tmp_path, monkeypatch, convention, transposed):
    source, twin = release(tmp_path, convention)
    read, counts = source._bytes, []
    monkeypatch.setattr(source, "_bytes", lambda name, count, *rest: counts.append(count) or read(name, count, *rest))
    expert = source.expert(STACK, 2, CPU, transposed)
    assert_equal(expert.dense(torch.float32), (twin[STACK][2].T if transposed else twin[STACK][2]).float())
    assert EXPERTS * sum(counts) == sum(x.nbytes for n, x in source.tensors.items() if STACK in n and "bias" not in n)
    kind = {"mxfp4": Mxfp4Matrix if transposed else DenseMatrix, "block-fp8": Fp8Matrix}.get(convention, DenseMatrix)
    assert type(expert) is kind and all(part.is_contiguous() for part in expert.parts)


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_fused_experts_keep_their_values_in_every_use(tmp_path, monkeypatch, convention):
    monkeypatch.setattr(loading, "_EXPERTS_AT_ONCE", 2)
    stack, values = fused_stack(tmp_path, convention)
    assert stack.parts[0].itemsize == 1 and stack.shape == values.shape
    offloader = LayerOffloader(CPU)
    (offloaded,) = offloader.add_layer([type(stack)(*(part.clone() for part in stack.parts))])
    ends, plain = torch.tensor([2, 2, 7], dtype=torch.int32), DenseMatrix(values)
    with offloader.forward_pass(2, ()):
        for matrix in stack, offloaded:
            assert_equal(matrix.dense(torch.float32), values)
            for backward in False, True:
                x = torch.randn(7, values.shape[1 if backward else 2])
                want = plain.raw_matmul(x, ends, backward=backward)
                assert_near(matrix.raw_matmul(x, ends, backward=backward), want, 1e-6)
                operand = matrix.operand(backward)
                rounded = operand.values.float() * operand.scales[:, None, None]
                assert_near(rounded, values.mT if backward else values, 0 if convention == "mxfp4" else 0.04)


@interpreted
@pytest.mark.parametrize("convention", CONVENTIONS[:5])
def test_triton_reads_fused_experts_as_the_reference_does(tmp_path, monkeypatch, convention):
    use_exact_casts(monkeypatch)
    stack, _ = fused_stack(tmp_path, convention)
    x, ends = torch.randn(7, 160), torch.tensor([2, 2, 7], dtype=torch.int32)

    def uses():
        operands = [stack.operand(transposed).values.float() for transposed in (False, True)]
        return stack.dense(torch.float32), stack.raw_matmul(x, ends), *operands

    want = uses()
    with forced(fast=True):
        got = uses()
    for ours, reference, tolerance in zip(got, want, (0, 1e-6, 1e-3, 1e-3), strict=True):
        assert_near(ours, reference, tolerance)


@interpreted
@pytest.mark.parametrize("block", [(128, 128), (5, 7), (1, 256), (16, 48)])
def test_triton_finds_the_scale_of_any_block(block):
    parts, values = quantized_tensors(STACK, torch.randn(2, 40, 512), "block-fp8", block)
    with forced(fast=True):
        assert_equal(Fp8Matrix.in_blocks(parts[STACK], parts[f"{STACK}_scale_inv"], block).dense(torch.float32), values)


@interpreted
def test_triton_dequantizes_every_mxfp4_byte_as_the_reference_does():
    scales = torch.arange(256, dtype=torch.uint8).view(2, 128, 1).repeat(1, 1, 16)
    codes = torch.arange(256, dtype=torch.uint8).repeat(2, 128, 1)
    want = dequantize_mxfp4(codes, scales, torch.float32)
    with forced(fast=True), pytest.warns(RuntimeWarning, match="overflow"):
        assert_equal(dequantize_mxfp4(codes, scales, torch.float32), want)


def test_a_block_of_zeros_does_not_set_the_operands_scale():
    values = 1e-4 * torch.randn(256, 128) * (torch.arange(256) < 128)[:, None]
    parts, values = quantized_tensors(WEIGHT, values, "block-fp8")
    operand = Fp8Matrix(parts[WEIGHT], parts[f"{WEIGHT}_scale_inv"]).operand(False)
    assert_near(operand.values.float() * operand.scales, values, 0.01)


@pytest.mark.parametrize("convention", ["block-fp8", "compressed-tensors-fp8-channel"])
def test_fp8_experts_convert_to_nvfp4(tmp_path, convention):
    stack, values = fused_stack(tmp_path, convention, "nvfp4")
    assert_equal(stack.dense(torch.float32), FORMATS["nvfp4"].of(values).dense(torch.float32))


@given(st.lists(st.integers(1, 12), min_size=1, max_size=3), st.sampled_from([*FORMATS, "blocks"]), st.data())
def test_concatenating_and_sharding_change_no_value(heights, kind, data):
    def matrix(rows):
        values = (torch.randn(rows, 96) * 10 ** torch.randn(())).bfloat16()
        if kind != "blocks":
            return FORMATS[kind].of(values)
        block = data.draw(st.integers(1, 8)), data.draw(st.sampled_from([16, 40, 128]))
        parts, _ = quantized_tensors(WEIGHT, values, "block-fp8", block)
        return Fp8Matrix.in_blocks(parts[WEIGHT], parts[f"{WEIGHT}_scale_inv"], block)

    torch.manual_seed(data.draw(st.integers(0, 99)))
    matrices = [matrix(rows) for rows in heights]
    whole, values = concatenated(matrices), torch.cat([one.dense(torch.float32) for one in matrices])
    assert type(whole) is type(matrices[0])
    assert_equal(whole.dense(torch.float32), values)
    if kind != "compressed":
        rows = range(data.draw(st.integers(0, len(values) - 1)), len(values))
        spec = ShardSpec(whole.shape, ((rows,), (range(32), range(64, 96))))
        assert_equal(whole.shard(spec).dense(torch.float32), spec.of(values))


@given(st.integers(0, 2**30), st.integers(-20, 20), st.sampled_from([torch.bfloat16, torch.float32]))
def test_mxfp4_is_torchaos_and_rounds_only_once(seed, power, dtype):
    noise = torch.Generator().manual_seed(seed)
    sizes = (3 * torch.randn(2, 5, 3, 1, generator=noise)).exp() * 2.0**power
    x = (torch.randn(2, 5, 3, 32, generator=noise) * sizes).flatten(2).to(dtype)
    x[0, 0] = 0
    scales, codes = to_mx(x, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode.RCEIL)
    values = dequantize_mxfp4(*quantize_mxfp4(x), torch.float32)
    assert_equal(values, to_dtype(codes, scales, torch.float4_e2m1fn_x2, 32, torch.float32))
    assert_equal(Mxfp4Matrix.of(values).dense(torch.float32), values)


@pytest.mark.parametrize(
    ("convention", "held"),
    [
        ("mxfp4", {None: "mxfp4", "fp8": "mxfp4", "nvfp4": "mxfp4", "bf16": "bf16", "compressed": "bf16"}),
        ("compressed-tensors-nvfp4", {None: "nvfp4", "fp8": "nvfp4", "mxfp4": "nvfp4", "compressed": "bf16"}),
        ("block-fp8", {None: "fp8", "nvfp4": "nvfp4", "mxfp4": "mxfp4", "compressed": "bf16"}),
    ],
)
def test_four_bits_never_become_other_four_bits(tmp_path, convention, held):
    view, owner = FusedExperts(release(tmp_path, convention)[0]), torch.nn.Module()
    owner.weight, owner.quantizable = DenseMatrix(torch.empty(0)), True
    weight = loading.WeightSpec(owner, "weight", "stack", tuple(view.tensors), view.tensors["0"])
    assert {wanted: weight.storage(view, wanted) for wanted in held} == held
    loading.load_weights([weight], view, None, torch.float32, CPU)
    assert weight.nbytes(view, None) == pytest.approx(sum(part.nbytes for part in owner.weight.parts), rel=0.02)


def test_mxfp4_needs_whole_blocks():
    with pytest.raises(ModelError, match="w has 48 columns, and MXFP4 needs a multiple of 32"):
        loading.convert(DenseMatrix(torch.ones(4, 48)), Mxfp4Matrix, torch.float32, "w")


def with_weights(**scheme):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": scheme}}}


@pytest.mark.parametrize(
    ("stated", "cause"),
    [
        ({"quant_method": "gptq", "bits": 4}, "with gptq"),
        ({"quant_method": "awq", "bits": 4}, "with awq"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "with bitsandbytes"),
        ({"load_in_8bit": True, "load_in_4bit": False}, "with bitsandbytes"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "ModelOpt's NVFP4_AWQ"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "INT8"}}}, "ModelOpt's INT8"),
        (with_weights(type="int", num_bits=4, group_size=128), "compressed-tensors' INT4"),
        (with_weights(type="int", num_bits=8), "compressed-tensors' INT8"),
        (with_weights(type="float", num_bits=4, group_size=32), "compressed-tensors' MXFP4"),
        (with_weights(type="float", num_bits=8) | {"transform_config": {"config_groups": {}}}, "rotations"),
        (with_weights(type="float", num_bits=8) | {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "malformed"),
        ("fp8", "malformed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_quantization_is_refused_by_its_config(tmp_path, stated, cause):
    write(tmp_path, {WEIGHT: torch.ones(2, 2)}, stated)
    with pytest.raises(ModelError, match=cause):
        Checkpoint(tmp_path)
    with pytest.raises(ModelError, match=cause):
        read_shape(tmp_path / "config.json", tiny.spec_for(""), print)


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_the_format_may_be_stated_in_the_text_config(tmp_path, convention):
    (file := tmp_path / "config.json").write_text(
        json.dumps({"text_config": {"quantization_config": quantization_config(convention)}})
    )
    assert read_quantization(file).weight_format == format_of(convention)


U8, I32, F32 = torch.uint8, torch.int32, torch.float32


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"qweight": (I32, 4, 32), "scales": (F32, 1, 32)}, "GPTQ or AWQ"),
        ({"weight": (U8, 512, 1), "weight.absmax": (F32, 16)}, "bitsandbytes"),
        ({"weight": (torch.int8, 4, 32), "SCB": (F32, 4)}, "is I8"),
        ({"weight_packed": (I32, 4, 4), "weight_scale": (F32, 4, 1)}, "int32"),
        ({"weight_packed": (U8, 4, 16), "weight_scale": (U8, 4, 1)}, "E4M3 scale for each 16"),
        ({"weight_packed": (U8, 4, 16), "weight_scale": (E4M3, 4, 2)}, "lacks m.weight_global_scale"),
        ({"weight": (E4M3, 4, 32), "weight_scale": (F32,), "pre_quant_scale": (F32, 32)}, "AWQ"),
        ({"weight": (E4M3, 4, 32)}, "lacks m.weight_scale"),
        ({"weight": (E4M3, 256, 256), "weight_scale_inv": (F32, 4, 4)}, "128 x 128"),
        ({"up_blocks": (U8, 2, 4, 1, 16)}, "lacks m.up_scales"),
        ({"up_blocks": (U8, 2, 4, 1, 16), "up_scales": (U8, 2, 4, 2)}, "MXFP4 needs"),
        ({"up_blocks": (U8, 2, 4, 1, 16), "up_scales": (U8, 2, 4, 1), "up": (F32, 2, 32, 4)}, "has both"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tensors_that_would_be_misread_are_refused_without_a_config(tmp_path, tensors, cause):
    write(tmp_path, {f"m.{name}": torch.ones(shape).to(dtype) for name, (dtype, *shape) in tensors.items()})
    with pytest.raises(ModelError, match=cause):
        Checkpoint(tmp_path).dequantized_tensors()


@pytest.mark.parametrize("damage", [torch.nan, -1.0])
def test_an_nvfp4_scale_that_the_kernels_would_misread_is_refused(tmp_path, damage):
    scales = torch.tensor([[448.0, 0.0], [1.0, damage]]).to(E4M3)
    tensors = {"m.weight": torch.ones(2, 16, dtype=U8), "m.weight_scale": scales, "m.weight_scale_2": torch.ones(())}
    write(tmp_path, tensors)
    with pytest.raises(ModelError, match=r"m\.weight_scale has a scale that is negative or not a number"):
        Checkpoint(tmp_path).matrix("m.weight", CPU)
