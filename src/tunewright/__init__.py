"""Fine-tune Nemotron-H and Hugging Face models.

The names in `__all__` are the public API; every submodule is private. Each is imported when first used, so that
importing the package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tunewright.benchmark.bench import bench as bench
    from tunewright.benchmark.debug_model import shrink as shrink
    from tunewright.config.importing import import_config as import_config
    from tunewright.config.recipes import recipe as recipe
    from tunewright.config.recipes import recipes as recipes
    from tunewright.config.spec import Spec as Spec
    from tunewright.cookbook.demo import demo as demo
    from tunewright.cookbook.steps import run_cookbook as run_cookbook
    from tunewright.cookbook.steps import submit_cookbook as submit_cookbook
    from tunewright.data.loader import check_data as check_data
    from tunewright.data.loader import show_data as show_data
    from tunewright.errors import StopTraining as StopTraining
    from tunewright.errors import TunewrightError as TunewrightError
    from tunewright.evaluation.compare import compare as compare
    from tunewright.evaluation.evaluate import evaluate as evaluate
    from tunewright.evaluation.scores import score as score
    from tunewright.exporting.export import export as export
    from tunewright.inference.engine import Chat as Chat
    from tunewright.inference.engine import ask as ask
    from tunewright.inference.engine import generate as generate
    from tunewright.launch.slurm import Jobs as Jobs
    from tunewright.launch.slurm import Slurm as Slurm
    from tunewright.operator import operate as operate
    from tunewright.runs.folder import Run as Run
    from tunewright.service.server import serve as serve
    from tunewright.tracking.uploader import track as track
    from tunewright.training.launch import submit_training as submit_training
    from tunewright.training.launch import train as train
    from tunewright.training.planning import plan_training as plan_training

_HOMES = {
    "Chat": "inference.engine",
    "Jobs": "launch.slurm",
    "Run": "runs.folder",
    "Slurm": "launch.slurm",
    "Spec": "config.spec",
    "StopTraining": "errors",
    "TunewrightError": "errors",
    "ask": "inference.engine",
    "bench": "benchmark.bench",
    "check_data": "data.loader",
    "compare": "evaluation.compare",
    "demo": "cookbook.demo",
    "evaluate": "evaluation.evaluate",
    "export": "exporting.export",
    "generate": "inference.engine",
    "import_config": "config.importing",
    "operate": "operator",
    "plan_training": "training.planning",
    "recipe": "config.recipes",
    "recipes": "config.recipes",
    "run_cookbook": "cookbook.steps",
    "score": "evaluation.scores",
    "serve": "service.server",
    "show_data": "data.loader",
    "shrink": "benchmark.debug_model",
    "submit_cookbook": "cookbook.steps",
    "submit_training": "training.launch",
    "track": "tracking.uploader",
    "train": "training.launch",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tunewright' has no attribute {name!r}")
    return getattr(import_module(f"tunewright.{_HOMES[name]}"), name)
