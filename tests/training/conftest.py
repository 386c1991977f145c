import pytest

from tunewright.training.trainer import Trainer


@pytest.fixture
def last_gradients(monkeypatch):
    """Those of the latest step, by their names in a checkpoint."""
    found, finish = {}, Trainer._reduce_gradients

    def keeping(trainer):
        norm = finish(trainer)
        found.clear()
        found.update({name: one.gradient.clone() for name, one in trainer.parallel.parameters.items()})
        return norm

    monkeypatch.setattr(Trainer, "_reduce_gradients", keeping)
    return found
