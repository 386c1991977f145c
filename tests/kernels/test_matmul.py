import torch

import tunewright
from tunewright.kernels.matmul import keeping_casts
from tunewright.models import base
from tunewright.weights.matrix import DenseMatrix

from support import tiny


def test_only_the_casts_that_fit_are_kept_and_only_until_the_weights_may_change():
    matrices = [DenseMatrix(torch.randn(rows, 8)).requires_grad_() for rows in (4, 16, 8)]

    def casts():
        with torch.no_grad():
            return [matrix.dense(torch.bfloat16) for matrix in matrices]

    with keeping_casts([matrix.parts[0] for matrix in matrices], room=2 * 8 * (16 + 4)):
        assert [first is second for first, second in zip(casts(), casts(), strict=True)] == [True, True, False]
        assert matrices[1].dense(torch.bfloat16).requires_grad
    matrices[1].parts[0].data.zero_()
    assert not casts()[1].any()


def test_a_step_that_runs_out_of_memory_gives_up_only_the_casts(checkpoint, text_file, tmp_path, monkeypatch):
    rooms = []

    def failing(weights, room):
        rooms.append(room)
        if room:
            raise torch.OutOfMemoryError
        return keeping_casts(weights, room)

    spec = tiny.spec_for(checkpoint("moe"), text_file, "method=full", "train.dtype=bfloat16", "train.max_steps=2")
    usual = tunewright.train(spec, tmp_path / "usual").events("step")
    monkeypatch.setattr(base, "keeping_casts", failing)
    retried = tunewright.train(spec, tmp_path / "retried").events("step")
    assert [bool(room) for room in rooms] == [True, False, False]
    assert [(step["loss"], step["packs"]) for step in retried] == [(step["loss"], step["packs"]) for step in usual]
