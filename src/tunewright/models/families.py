"""From a folder to the model class that serves it."""

from pathlib import Path

import torch

from tunewright.config.architecture import read_architecture
from tunewright.config.hub import read_json
from tunewright.config.spec import Spec
from tunewright.models.hf.model import HuggingFace
from tunewright.models.nemotron_h.model import NemotronH
from tunewright.models.protocol import Model
from tunewright.weights.files import Checkpoint


def open_model(folder: Path, spec: Spec, device: torch.device) -> Model:
    """The model without its weights. The checkpoint's headers have been read and checked."""
    architecture = read_architecture(read_json(folder / "config.json"))
    checkpoint = Checkpoint(folder) if spec.model.init == "checkpoint" else None
    if architecture is None:
        return HuggingFace(folder, checkpoint, spec.train.seed, device, spec.model.init_std)
    model = NemotronH(architecture)
    model.use(
        checkpoint or model.random_weights(spec.train.seed, device, spec.model.init_std), mtp=spec.train.mtp_weight != 0
    )
    return model
