"""An objective in one file: cross-entropy with label smoothing."""

from torch.nn import functional as F

from tunewright.training.objectives import Objective


class LabelSmoothing(Objective):
    description = "fine-tuning with label smoothing"

    def compute_loss(self, trainer, batch):
        return trainer.forward_backward(batch.micro_batches, smoothed_cross_entropy)


def smoothed_cross_entropy(inputs):
    logits = inputs.head(inputs.hidden).float()
    return F.cross_entropy(logits, inputs.targets, label_smoothing=0.1, reduction="sum") / inputs.batch_targets
