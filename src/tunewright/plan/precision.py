"""Which format each trained matrix multiplies in: `train.matmul`, but for `train.matmul_exceptions`."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from tunewright.config.spec import Matmul, Spec, TrainSpec
from tunewright.errors import SpecError
from tunewright.plan.cards import Card
from tunewright.plan.shapes import LAYERS, Block, Matrix, Shape, interned

Names = Sequence[str]  # of one matrix: in the checkpoint, then any that it has in transformers


def is_used(spec: Spec) -> bool:
    """Whether trained matrices are concerned. LoRA's frozen FP8 products are another matter."""
    return spec.method == "full" and (spec.train.matmul != "bf16" or bool(spec.train.matmul_exceptions))


def format_of(names: Names, layers: int, train: TrainSpec) -> Matmul:
    """`layers` is how many the whole trunk has."""
    matching = (matmul for key, matmul in train.matmul_exceptions.items() if _matches(key, names, layers))
    return next(matching, train.matmul)


def check(matrices: Collection[Names], layers: int, train: TrainSpec) -> None:
    """`matrices` are all that could take a format."""
    if not matrices:
        raise SpecError(
            "train.matmul and train.matmul_exceptions act on the trained language model of Nemotron-H, Llama and its "
            "close kin, and this job has none. Use train.matmul=bf16, without exceptions."
        )
    for key in train.matmul_exceptions:
        if not any(_matches(key, names, layers) for names in matrices):
            valid = {"mtp" for names in matrices if _matches("mtp", names, layers)}
            valid |= {names[0].rpartition(".")[2] for names in matrices}
            raise SpecError(
                f"train.matmul_exceptions: {key!r} matches nothing that this job trains in low precision. "
                f"Valid entries: first:N, last:N, {', '.join(sorted(valid))}."
            )


def check_shape(shape: Shape, spec: Spec) -> None:
    found = [names for block, paths in _named(shape) for m in block.matrices if (names := _names(block, paths, m))]
    check(found if shape.fused else [], len(shape.layers), spec.train)


def with_formats(shape: Shape, spec: Spec) -> Shape:
    """With each matrix's format marked."""
    if not is_used(spec):
        return shape
    count = len(shape.layers)

    def marked(block: Block, paths: Names, matrix: Matrix) -> Matrix:
        names = _names(block, paths, matrix)
        return replace(matrix, matmul=format_of(names, count, spec.train)) if names else matrix

    blocks = [replace(b, matrices=tuple(marked(b, paths, m) for m in b.matrices)) for b, paths in _named(shape)]
    return replace(shape, layers=interned(blocks[:count]), last=tuple(blocks[count:]))


def is_emulated(matmul: Matmul, card: Card) -> bool:
    return matmul != "bf16" and not (matmul == "fp8" and card.fp8)


def _matches(key: str, names: Names, layers: int) -> bool:
    in_mtp, number = ".mtp." in f".{names[0]}", re.search(r"\blayers\.(\d+)\.", names[0])
    end, _, count = key.partition(":")
    if not count:
        return in_mtp if key == "mtp" else any(f".{name}".endswith(f".{key}") for name in names)
    if in_mtp or not number:
        return False
    return int(number[1]) < int(count) if end == "first" else int(number[1]) >= layers - int(count)


def _named(shape: Shape) -> Iterator[tuple[Block, Names]]:
    """The layers and what follows them, each with its paths."""
    prefix = "language_model." if shape.architecture and shape.architecture.tower else ""
    for number, block in enumerate(shape.layers):
        paths = [f"{prefix}{stem}.layers.{number}.mixer" for stem in ("backbone", "model")]
        yield block, paths if shape.architecture else [f"model.layers.{number}"]
    number = 0
    for block in shape.last:
        yield block, [f"{prefix}mtp.layers.{number}{'.mixer' * (block.kind in LAYERS)}"]
        number += block.kind in LAYERS


def _names(block: Block, paths: Names, matrix: Matrix) -> Names:
    """None for the head or a router."""
    takes_format = block.kind == "mtp_input" or (block.kind in LAYERS and matrix.adapter != "never")
    return [f"{path}.{matrix.name}" for path in paths] if takes_format and block.trained else []
