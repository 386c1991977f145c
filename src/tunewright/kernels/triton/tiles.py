"""Block sizes, and the loads and stores of tiles, which the kernels share.

`load_rows` and `store_rows` handle ragged tiles, which stop at the end of one expert's rows. From Hopper on they use
the Tensor Memory Accelerator (TMA). On older GPUs Triton would not prefetch such tiles, so there they use plain
pointers.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices


def block(size: int) -> int:
    """Return the smallest block size that covers `size` and that `tl.dot` accepts."""
    return max(16, triton.next_power_of_2(size))


def architecture() -> int:
    """Return the GPU's compute capability, such as 90 for Hopper, or 0 on Triton's interpreter."""
    return 0 if triton.knobs.runtime.interpret else triton.runtime.driver.active.get_current_target().arch


def with_dense_rows(x: Tensor) -> Tensor:
    """Make each row of `x` contiguous. The rows may lie apart, so a slice of columns is not copied."""
    return x if x[0].is_contiguous() else x.contiguous()


@triton.jit
def load_tile(
    base: tensor, rows: tensor, stride: tensor, valid: tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tensor:
    columns = tl.arange(0, BLOCK)[None, :]
    return tl.load(base + rows[:, None] * stride + columns, mask=valid[:, None] & (columns < WIDTH), other=0.0)


@triton.jit
def store_tile(
    base: tensor, rows: tensor, stride: tensor, valid: tensor, tile: tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    columns = tl.arange(0, BLOCK)[None, :]
    tl.store(base + rows[:, None] * stride + columns, tile, mask=valid[:, None] & (columns < WIDTH))


def in_tiles(x: Tensor, height: int, span: int) -> object:
    """Prepare x, [rows, WIDTH], for `load_rows` and `store_rows`: as a TMA descriptor, or as a plain tensor."""
    return create_ragged_descriptor(x.contiguous(), [height, span]) if architecture() >= 90 else x.contiguous()


@triton.jit
def load_rows(
    xs: tensor, start: tensor, end: tensor, column: tensor,
    WIDTH: tl.constexpr, HEIGHT: tl.constexpr, SPAN: tl.constexpr,
) -> tensor:  # fmt: skip
    """Load a tile. Whatever lies past the edge reads as zero, which a power-limited GPU multiplies faster."""
    if isinstance(xs, tensor):
        places, inside = _places(xs, start, end, column, WIDTH, HEIGHT, SPAN)
        tile = tl.load(places, mask=inside, other=0.0)
    else:
        first, second, row = to_ragged_indices(start, end - start, 0)
        tile = xs.load([first, second, row, column]).reshape(HEIGHT, SPAN)
    return tile


@triton.jit
def store_rows(xs: tensor, start: tensor, end: tensor, column: tensor, tile: tensor, WIDTH: tl.constexpr) -> None:
    if isinstance(xs, tensor):
        places, inside = _places(xs, start, end, column, WIDTH, tile.shape[0], tile.shape[1])
        tl.store(places, tile, mask=inside)
    else:
        first, second, row = to_ragged_indices(start, end - start, 0)
        xs.store([first, second, row, column], tile.to(xs.dtype).reshape(1, 1, tile.shape[0], tile.shape[1]))


@triton.jit
def _places(
    xs: tensor, start: tensor, end: tensor, column: tensor,
    WIDTH: tl.constexpr, HEIGHT: tl.constexpr, SPAN: tl.constexpr,
) -> tensor:  # fmt: skip
    rows, columns = (start + tl.arange(0, HEIGHT))[:, None], (column + tl.arange(0, SPAN))[None, :]
    return xs + rows.to(tl.int64) * WIDTH + columns, (rows < end) & (columns < WIDTH)
