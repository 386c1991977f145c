"""Writes tests/data/megatron_files with Megatron-Core's own writer, which is too slow to import in every test run.

pip install --no-deps --target /tmp/megatron megatron-core==0.16.1
PYTHONPATH=/tmp/megatron python tests/support/megatron_files.py
"""

from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parents[1] / "data" / "megatron_files"
# Each document's sentences, by their lengths. No token occurs twice in a file, so each shows where it came from.
SHAPES = {
    "narrow": [[5], [1], [40], [3, 4, 2], [0], [17], [2], [9, 1, 30], [11]],
    "wide": [[23], [2, 2], [61], [7], [1], [14]],
}
FIRST_IDS = {"narrow": 3, "wide": 200, "large": 70_000}


def documents(name):
    ids = iter(range(FIRST_IDS[name], 2**20))
    return [[next(ids) for _ in range(sum(sentences))] for sentences in SHAPES.get(name, [[6]])]


def main():
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    def write(name, dtype, like, multimodal=False):
        builder = IndexedDatasetBuilder(f"{FOLDER / name}.bin", dtype=dtype, multimodal=multimodal)
        for ids, sentences in zip(documents(like), SHAPES.get(like, [[6]]), strict=True):
            builder.add_document(ids, sentences, [0] * len(sentences) if multimodal else None)
        builder.finalize(f"{FOLDER / name}.idx")

    write("narrow", np.uint16, "narrow")
    write("wide", np.int32, "wide")
    write("large", np.int32, "large")
    write("modal", np.int32, "large", multimodal=True)


if __name__ == "__main__":
    main()
