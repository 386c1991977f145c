import torch

from tunewright.kernels.casts import keeping_casts
from tunewright.weights.matrix import DenseMatrix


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
