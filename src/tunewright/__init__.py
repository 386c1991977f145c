"""Fine-tune Nemotron-H and Hugging Face models.

The names in `__all__` are the public API; every submodule is private. Each is imported when first used, so that
importing the package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tunewright.benchmark.debug_model import shrink
    from tunewright.benchmark.run import bench
    from tunewright.config.recipes import recipe, recipes
    from tunewright.config.spec import Spec
    from tunewright.cookbook.demo import demo
    from tunewright.cookbook.steps import run_cookbook, submit_cookbook
    from tunewright.data.inspection import check_data, show_data
    from tunewright.errors import TunewrightError
    from tunewright.evaluation.evaluate import evaluate
    from tunewright.evaluation.metrics import score
    from tunewright.exporting.export import export
    from tunewright.inference.engine import ask, generate
    from tunewright.launch.slurm import Jobs, Slurm
    from tunewright.operator import operate
    from tunewright.runs.folder import Run
    from tunewright.service.server import serve
    from tunewright.tracking.uploader import track
    from tunewright.training.launch import submit_training, train
    from tunewright.training.planning import plan_training

__all__ = [
    "Jobs",
    "Run",
    "Slurm",
    "Spec",
    "TunewrightError",
    "ask",
    "bench",
    "check_data",
    "demo",
    "evaluate",
    "export",
    "generate",
    "operate",
    "plan_training",
    "recipe",
    "recipes",
    "run_cookbook",
    "score",
    "serve",
    "show_data",
    "shrink",
    "submit_cookbook",
    "submit_training",
    "track",
    "train",
]

_HOMES = {
    "Jobs": "launch.slurm",
    "Run": "runs.folder",
    "Slurm": "launch.slurm",
    "Spec": "config.spec",
    "TunewrightError": "errors",
    "ask": "inference.engine",
    "bench": "benchmark.run",
    "check_data": "data.inspection",
    "demo": "cookbook.demo",
    "evaluate": "evaluation.evaluate",
    "export": "exporting.export",
    "generate": "inference.engine",
    "operate": "operator",
    "plan_training": "training.planning",
    "recipe": "config.recipes",
    "recipes": "config.recipes",
    "run_cookbook": "cookbook.steps",
    "score": "evaluation.metrics",
    "serve": "service.server",
    "show_data": "data.inspection",
    "shrink": "benchmark.debug_model",
    "submit_cookbook": "cookbook.steps",
    "submit_training": "training.launch",
    "track": "tracking.uploader",
    "train": "training.launch",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tunewright' has no attribute {name!r}")
    return getattr(import_module(f"tunewright.{_HOMES[name]}"), name)
