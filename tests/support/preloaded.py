"""What the server that forks the tests' children imports, once for them all."""

import gc
import os
from importlib import import_module

from tunewright.tracking import TRACKER_PREFIXES

for name in [name for name in os.environ if name.startswith(TRACKER_PREFIXES)]:
    del os.environ[name]  # those of the test that happened to start it
os.environ["WANDB_MODE"] = "disabled"

for name in (
    "pytest",
    "support.mishaps",
    "support.ranks",
    "support.tiny",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.nemotron_h_omni.configuration_nemotron_h_omni",
    "transformers.models.nemotron_h_omni.image_processing_nemotron_h_omni",
):
    import_module(name)
gc.freeze()  # or a child's first collection would search all this, and so copy every page of it
