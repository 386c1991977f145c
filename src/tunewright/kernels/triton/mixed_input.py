"""Hopper's grouped matmul of BF16 or FP8 tokens with NVFP4 weights, which are dequantized in registers.

Tensor cores read only their left operand from registers, so a program computes the transpose of its tile: 128 outputs
by 64, 128 or 256 tokens. Two warp groups take 64 outputs each, while three more warps fill a ring of stages in shared
memory. That needs control of warps and layouts, so the kernel is written in Gluon, which has no interpreter.

A stage holds BK steps of the sum, which are 128 bytes of each token. In the backward pass the sum runs down the
weights' columns instead of along their rows.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import tensor
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.tools.ragged_tma import create_ragged_descriptor

from tunewright.kernels.triton.matmul import _expert_tiles, _launch_sizes, _load_tile_bounds
from tunewright.kernels.triton.quantization import UNIT

_STAGES = gl.constexpr(4)
_RAGGED = gl.constexpr(2**30)  # the number of rows that a ragged descriptor claims to have
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # which is its name in Triton 3.6

# Each takes 32-bit words that hold the bits of two BF16 values, or of two float16 values and four codes.
_SCALES_TO_BF16 = gl.constexpr(
    "{.reg .b32 c; mov.b32 c, 0x7B007B00; mul.rn.bf16x2 $0, $1, c; mul.rn.bf16x2 $0, $0, c;}"
)
_TIMES_SCALES = gl.constexpr("{.reg .b32 t; mul.rn.bf16x2 t, $2, $3; mov.b32 {$0, $1}, t;}")
_CODES_TO_E4M3 = gl.constexpr("""{
    .reg .b32 table, index, a, b; .reg .b16 x, y;
    // A constant would be copied to a register before each use, so it is multiplied by a 1 that ptxas cannot see.
    mov.u32 table, %lanemask_eq; popc.b32 table, table; mul.lo.u32 table, table, 0x52504C00;
    and.b32 index, $1, 0x70707070; prmt.b32 a, table, 0x5A585654, index;
    shr.u32 index, index, 16; prmt.b32 b, table, 0x5A585654, index;
    mul.rn.f16x2 a, a, $5; cvt.rn.satfinite.e4m3x2.f16x2 x, a;
    mul.rn.f16x2 b, b, $7; cvt.rn.satfinite.e4m3x2.f16x2 y, b;
    mov.b32 a, {x, y}; and.b32 b, $1, 0x80808080; or.b32 $0, a, b;
}""")


def grouped(
    routed: Tensor, row_scales: Tensor | None, codes: Tensor, block_scales: Tensor, scale: Tensor, ends: Tensor,
    backward: bool,
) -> Tensor:  # fmt: skip
    """Return routed @ matrices' or, with `backward`, routed @ matrices, in BF16. FP8 tokens have `row_scales`."""
    out = routed.new_empty(len(routed), 2 * codes.shape[2] if backward else codes.shape[1], dtype=torch.bfloat16)
    codes = codes.view(torch.int16 if backward or row_scales is not None else torch.uint8)
    box = [128 // routed.itemsize, 16] if backward else [64, 32]
    layout = gl.NVMMASharedLayout(box[1] * codes.itemsize, 8 * codes.itemsize, rank=2)
    _mixed_input[(_launch_sizes(routed.device)[0],)](
        _in_tiles(routed), _in_tiles(out), TensorDescriptor.from_tensor(codes.flatten(0, 1), box, layout),
        block_scales.view(torch.int32 if backward else torch.uint8), scale, row_scales,
        *_expert_tiles(ends, len(routed), 256, short=128), out.shape[1], routed.shape[1], backward,
    )  # fmt: skip
    return out


def _in_tiles(x: Tensor) -> TensorDescriptor:
    ragged = create_ragged_descriptor(x.contiguous(), [64, 128 // x.itemsize])
    layout = gl.NVMMASharedLayout(128, 8 * x.itemsize, rank=4)
    return TensorDescriptor(ragged.base, ragged.shape, ragged.strides, ragged.block_shape, layout)


@gluon.jit
def _mixed_input(
    xs: tensor, outs: tensor, codes: tensor, block_scales: tensor, scales: tensor, row_scales: tensor,
    tiles: tensor, count: tensor, N: gl.constexpr, K: gl.constexpr, BACKWARD: gl.constexpr,
) -> None:  # fmt: skip
    """Allocate shared memory, and give the warps their roles. A stage has a tile of weights for each warp group."""
    BK: gl.constexpr = xs.block_shape[3]
    ROWS: gl.constexpr = codes.block_shape[0]
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0, 1] if BACKWARD else [1, 0])
    SCALES: gl.constexpr = 1 if BACKWARD else BK // 16  # in a row, where the backward pass has four in one word
    full = gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(_STAGES):
        mbarrier.init(full.index(stage), count=3 + 2 * 32)  # three users of TMA, and each thread that loads scales
        mbarrier.init(empty.index(stage), count=2)
    ring = (
        gl.allocate_shared_memory(xs.dtype, [_STAGES, 1, 1, 256, BK], xs.layout),
        gl.allocate_shared_memory(codes.dtype, [2 * _STAGES, ROWS, codes.block_shape[1]], codes.layout),
        gl.allocate_shared_memory(block_scales.dtype.element_ty, [2 * _STAGES, ROWS, SCALES], PLAIN),
        full, empty,
    )  # fmt: skip
    results = gl.allocate_shared_memory(outs.dtype, [2, 1, 1, 256 if BK == 64 else 128, 64], outs.layout)
    gl.warp_specialize([
        (_multiply_tiles, (ring, tiles, count, outs, results, scales, row_scales, 0, N, K, BACKWARD)),
        (_multiply_tiles, (ring, tiles, count, outs, results, scales, row_scales, 1, N, K, BACKWARD)),
        (_load_tokens, (ring, tiles, count, xs, N, K)),
        (_load_weights, (ring, tiles, count, codes, block_scales, 0, N, K, BACKWARD)),
        (_load_weights, (ring, tiles, count, codes, block_scales, 1, N, K, BACKWARD)),
    ], worker_num_warps=[4, 1, 1, 1], worker_num_regs=[224, 56, 56, 56])  # fmt: skip


@gluon.jit
def _load_tokens(ring: tensor, tiles: tensor, count: tensor, xs: tensor, N: gl.constexpr, K: gl.constexpr) -> None:
    """Load only as many parts of 64 tokens as a tile has. What lies beyond gives results that are never stored."""
    tokens, _, _, full, empty = ring
    BK: gl.constexpr = tokens.shape[4]
    step = 0
    for turn in range(gl.program_id(0), gl.load(count) * (N // 128), gl.num_programs(0)):
        start, end = _load_tile_bounds(tiles, turn // (N // 128))[1:]
        parts = gl.minimum((end - start + 63) // 64, 4)
        for k in range(0, K, BK):
            stage = _wait(empty, step + _STAGES)
            for part in gl.static_range(4):
                mbarrier.expect(full.index(stage), (part + 1) * 64 * 128, pred=parts == part + 1)
            for part in gl.static_range(4):
                place, target = _ragged(start + 64 * part, end, k), tokens.index(stage).slice(64 * part, 64, 2)
                tma.async_copy_global_to_shared(xs, place, full.index(stage), target, pred=part < parts)
            step += 1


@gluon.jit
def _load_weights(
    ring: tensor, tiles: tensor, count: tensor, codes: tensor, block_scales: tensor, half: tensor,
    N: gl.constexpr, K: gl.constexpr, BACKWARD: gl.constexpr,
) -> None:  # fmt: skip
    """Load one warp group's weights. TMA cannot load the scales, whose rows need not be multiples of 16 bytes."""
    tokens, code_tiles, scale_tiles, full, empty = ring
    BK: gl.constexpr = tokens.shape[4]
    ACROSS: gl.constexpr = N // 64 if BACKWARD else K // BK  # tiles in a matrix's width
    step = 0
    for turn in range(gl.program_id(0), gl.load(count) * (N // 128), gl.num_programs(0)):
        expert, column = _load_tile_bounds(tiles, turn // (N // 128))[0].to(gl.int64), turn % (N // 128) * 2 + half
        first = expert * K * ACROSS + column if BACKWARD else (expert * N + column * 64) * ACROSS
        for k in range(K // BK):
            stage = _wait(empty, step + _STAGES)
            mbarrier.expect(full.index(stage), 64 * BK // 2)
            if BACKWARD:
                place = expert.to(gl.int32) * K + k * BK, column * 16
            else:
                place = expert.to(gl.int32) * N + column * 64, k * 32
            tma.async_copy_global_to_shared(codes, place, full.index(stage), code_tiles.index(2 * stage + half))
            _copy(scale_tiles.index(2 * stage + half), block_scales, first, ACROSS)
            async_copy.mbarrier_arrive(full.index(stage), increment_count=False)
            first += BK * ACROSS if BACKWARD else 1
            step += 1


@gluon.jit
def _copy(tile: tensor, source: tensor, first: tensor, ACROSS: gl.constexpr) -> None:
    """Start to copy a tile, a row for each thread at a time. `first` and ACROSS count in rows of the tile."""
    SPAN: gl.constexpr = tile.shape[1]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, SPAN], [32, 1], [1, 1], [1, 0])
    rows, columns = (
        gl.arange(0, tile.shape[0], gl.SliceLayout(1, LAYOUT)),
        gl.arange(0, SPAN, gl.SliceLayout(0, LAYOUT)),
    )
    places = rows[:, None] * (ACROSS * SPAN) + columns[None, :]
    async_copy.async_copy_global_to_shared(tile, source + first * SPAN + places)


@gluon.jit
def _multiply_tiles(
    ring: tensor, tiles: tensor, count: tensor, outs: tensor, results: tensor, scales: tensor, row_scales: tensor,
    half: tensor, N: gl.constexpr, K: gl.constexpr, BACKWARD: gl.constexpr,
) -> None:  # fmt: skip
    step = 0
    for turn in range(gl.program_id(0), gl.load(count) * (N // 128), gl.num_programs(0)):
        expert, start, end = _load_tile_bounds(tiles, turn // (N // 128))
        scale, target = gl.load(scales + expert), (outs, results.index(half), turn % (N // 128) * 128 + 64 * half)
        if end - start > 128:
            _multiply(ring, step, half, scale, row_scales, target, start, end, 256, K, BACKWARD)
        elif end - start > 64:
            _multiply(ring, step, half, scale, row_scales, target, start, end, 128, K, BACKWARD)
        else:
            _multiply(ring, step, half, scale, row_scales, target, start, end, 64, K, BACKWARD)
        step += K // ring[0].shape[4]
    tma.store_wait(0)


@gluon.jit
def _multiply(
    ring: tensor, first: tensor, half: tensor, scale: tensor, row_scales: tensor, target: tensor,
    start: tensor, end: tensor, BM: gl.constexpr, K: gl.constexpr, BACKWARD: gl.constexpr,
) -> None:  # fmt: skip
    """Compute 64 outputs of BM tokens. With the first step inside the loop, ptxas would wait after every matmul."""
    BK: gl.constexpr = ring[0].shape[4]
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BM, BK // 4])
    total = hopper.warpgroup_mma_init(gl.full([64, BM], 0, gl.float32, MMA))
    total = _add_stage(ring, total, first, half, MMA, BACKWARD, True)
    for k in range(1, K // BK):
        total = _add_stage(ring, total, first + k, half, MMA, BACKWARD, False)
    total = hopper.warpgroup_mma_wait(0, deps=[total])
    _release(ring[4], first + K // BK - 1)
    if BK == 64:
        total *= scale * 256
    else:
        rows = gl.minimum(start + gl.arange(0, BM, gl.SliceLayout(0, MMA)), end - 1)
        total *= (gl.load(row_scales + rows) * (scale * UNIT))[None, :]
    result = total.to(gl.bfloat16)
    if BACKWARD:  # undo the order in which `_read_columns` deals out the columns
        result = result.reshape(2, 2, 2, 8, BM).permute(0, 3, 1, 2, 4).reshape(64, BM)
    _store(target, result, start, end)


@gluon.jit
def _add_stage(
    ring: tensor, total: tensor, step: tensor, half: tensor, MMA: gl.constexpr, BACKWARD: gl.constexpr,
    FIRST: gl.constexpr,
) -> tensor:  # fmt: skip
    """Multiply a stage in two parts, each of which is dequantized while the tensor cores work on the one before."""
    tokens, code_tiles, scale_tiles, full, empty = ring
    SPAN: gl.constexpr = tokens.shape[4] // 2
    WORDS: gl.constexpr = gl.DotOperandLayout(0, MMA, 1)
    stage = _wait(full, step)
    code_tile, scale_tile = code_tiles.index(2 * stage + half), scale_tiles.index(2 * stage + half)
    parts: tensor = ()  # both are read at once, so that the second does not wait for shared memory
    for part in gl.static_range(2):
        if BACKWARD:
            parts += (_read_columns(code_tile.slice(part * SPAN, SPAN), scale_tile.slice(part * SPAN, SPAN), WORDS),)
        else:
            parts += (_read_rows(code_tile, scale_tile, part, WORDS),)
    for part in gl.static_range(2):
        codes, scales = parts[part]
        weights = _to_bf16(codes, scales) if SPAN == 32 else _to_e4m3(codes, scales)
        weights = gl.convert_layout(weights, gl.DotOperandLayout(0, MMA, SPAN // 16), assert_trivial=True)
        x = tokens.index(stage).reshape([256, 2 * SPAN]).slice(0, MMA.instr_shape[1]).slice(part * SPAN, SPAN, 1)
        total = hopper.warpgroup_mma(weights, x.permute([1, 0]), total, use_acc=not FIRST or part > 0, is_async=True)
        total = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=[total]))
        if part == 0 and not FIRST:
            _release(empty, step - 1)
    return total


@gluon.jit
def _read_rows(code_tile: tensor, scale_tile: tensor, PART: gl.constexpr, WORDS: gl.constexpr) -> tensor:
    """Return the arguments of `_to_bf16` or `_to_e4m3`, for half of a tile's columns."""
    BLOCKS: gl.constexpr = scale_tile.shape[1] // 2
    codes = code_tile.slice(PART * 16, 16, 1).load(WORDS).to(gl.uint16).to(gl.int32).reshape(64, BLOCKS, 16 // BLOCKS)
    scales = scale_tile.slice(PART * BLOCKS, BLOCKS, 1).load(gl.SliceLayout(2, codes.type.layout)).to(gl.int32)
    scales = (scales[:, :, None] * 0x10001 + gl.zeros_like(codes)).reshape(64, 16)
    if BLOCKS == 2:
        codes *= 0x1001
    else:
        codes, scales = _pick_bytes(codes << 4, codes, 0x5140), _interleave(scales, scales)
    return codes.reshape(64, 16), scales


@gluon.jit
def _read_columns(code_tile: tensor, scale_tile: tensor, WORDS: gl.constexpr) -> tensor:
    """Like `_read_rows`, for the transpose of a tile.

    Shared memory transposes 16 bits at a time, which are four columns. Two warps read the same four, and keep two each.
    """
    SPAN: gl.constexpr = code_tile.shape[0]
    FOURS: gl.constexpr = gl.BlockedLayout([1, 1, 1, SPAN // 16], [1, 1, 8, 4], [2, 2, 1, 1], [3, 2, 1, 0])
    TWOS: gl.constexpr = gl.BlockedLayout([1, SPAN // 16], [8, 4], [4, 1], [1, 0])
    READ: gl.constexpr = gl.full([2, 8, SPAN], 0, gl.int16, gl.SliceLayout(1, FOURS)).reshape(16, SPAN).type.layout
    fours = code_tile.permute([1, 0]).load(READ).reshape(2, 8, SPAN)
    fours = gl.convert_layout(fours, gl.SliceLayout(1, FOURS), assert_trivial=True)[:, None, :, :]
    fours = (fours + gl.full([2, 2, 8, SPAN], 0, gl.int16, FOURS)).reshape(32, SPAN)
    even, odd = _deinterleave(gl.convert_layout(fours, TWOS, assert_trivial=True))
    codes = gl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", [even, odd], gl.int32, True, 1)
    even, odd = _deinterleave(scale_tile.permute([1, 0]).load(TWOS) + gl.full([32, SPAN], 0, gl.int32, TWOS))
    twos = gl.arange(0, 32, gl.SliceLayout(1, even.type.layout))[:, None]
    scales = _pick_bytes(even, odd, 0x8480 + (twos // 16 * 2 + twos // 4 % 2) * 0x101)  # 8 picks a sign, which is 0
    if SPAN == 32:
        codes >>= twos & 8
        codes, scales = _as_rows(codes, codes >> 4, WORDS), _as_rows(scales, scales, WORDS)
    else:
        even, odd = _deinterleave(codes)
        twos = gl.arange(0, 32, gl.SliceLayout(1, even.type.layout))[:, None]
        codes = _pick_bytes(even, odd, 0x6420 + twos // 8 % 2 * 0x1111)
        codes, scales = (
            _as_rows(codes << 4, codes, WORDS),
            _as_rows(scales, scales, gl.DotOperandLayout(0, WORDS.parent, 2)),
        )
    return codes, scales


@gluon.jit
def _to_bf16(codes: tensor, scales: tensor) -> tensor:
    """Return each weight's code * scale / 256, exactly. Both come in the low bits of each half of a word.

    With its bits moved into a BF16, a code is too small by 2^126 and a scale by 2^120. The scale then gains 2^238.
    """
    codes = (codes & 0x000F000F).to(gl.uint32) * 0x1040 & 0x81C081C0
    scales = gl.inline_asm_elementwise(_SCALES_TO_BF16, "=r,r", [scales << 4], gl.int32, True, 1)
    even, odd = gl.inline_asm_elementwise(
        _TIMES_SCALES, "=h,=h,r,r", [codes, scales], (gl.bfloat16, gl.bfloat16), True, 1
    )
    return _interleave(even, odd)


@gluon.jit
def _to_e4m3(codes: tensor, scales: tensor) -> tensor:
    """Return each weight's code * scale / UNIT, rounded. A word has a code in the top of each byte, or two scales.

    A table gives the high byte of each code * 32 in float16, where a scale's bits are too small by 256.
    """
    scales = _interleave(scales << 7, scales << 7)
    codes = _interleave(codes, codes)
    codes = gl.convert_layout(_interleave(codes, codes), scales.type.layout, assert_trivial=True)
    return gl.inline_asm_elementwise(_CODES_TO_E4M3, "=r,r,r,r,r,r,r,r,r", [codes, scales], gl.float8e4nv, True, 4)


@gluon.jit
def _store(target: tensor, result: tensor, start: tensor, end: tensor) -> None:
    """Transpose a result through shared memory, in halves if it does not fit, and start to store it."""
    outs, buffer, column = target
    BM: gl.constexpr = result.shape[1]
    if result.shape[1] > buffer.shape[2]:
        first, second = result.reshape(64, 2, BM // 2).permute(0, 2, 1).split()
        _store(target, first, start, end)
        _store(target, second, start + BM // 2, end)
    else:
        tma.store_wait(0)
        _barrier()
        buffer.reshape([buffer.shape[2], 64]).slice(0, BM).store(result.permute(1, 0))
        hopper.fence_async_shared()
        _barrier()
        for row in gl.static_range(0, BM, 64):
            tma.async_copy_shared_to_global(outs, _ragged(start + row, end, column), buffer.slice(row, 64, 2))


@gluon.jit
def _wait(barriers: tensor, step: tensor) -> tensor:
    """Wait for a step's turn in the ring, and return its stage."""
    stage = step & (_STAGES - 1)
    mbarrier.wait(barriers.index(stage), (step.to(gl.uint32) // _STAGES & 1).to(gl.int32))
    return stage


@gluon.jit
def _release(empty: tensor, step: tensor) -> None:
    """One thread arrives for the whole warp group, so it must wait for the other warps."""
    _barrier()
    mbarrier.arrive(empty.index(step & (_STAGES - 1)))


@gluon.jit
def _ragged(start: tensor, end: tensor, column: tensor) -> tensor:
    return _RAGGED, end, _RAGGED - end + start, column


@gluon.jit
def _pick_bytes(a: tensor, b: tensor, indices: tensor) -> tensor:
    return gl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, indices], gl.int32, True, 1)


@gluon.jit
def _interleave(even: tensor, odd: tensor) -> tensor:
    return gl.join(even, odd).reshape(even.shape[0], 2 * even.shape[1])


@gluon.jit
def _deinterleave(x: tensor) -> tensor:
    return x.reshape(x.shape[0], x.shape[1] // 2, 2).split()


@gluon.jit
def _as_rows(upper: tensor, lower: tensor, LAYOUT: gl.constexpr) -> tensor:
    """Make a thread's two columns into the two rows of the left operand that it holds, which are eight apart."""
    rows = gl.join(upper, lower).reshape(4, 8, upper.shape[1], 2).permute(0, 3, 1, 2).reshape(64, upper.shape[1])
    return gl.convert_layout(rows, LAYOUT, assert_trivial=True)
