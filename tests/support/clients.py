"""Other people's clients, in the versions that users have. Each is installed when it is first needed."""

import fcntl
import functools
import importlib
import os
import subprocess
import sys
from pathlib import Path

SDK = "1.5.0"
HUBS = ("0.36.0", "1.33.0", "installed")


def installed(package, version, *flags):
    """The folder that has this version, beside the environment's own packages. Their dependencies are in `dev`."""
    folder = Path(sys.prefix, "clients", f"{package}-{version}")
    folder.parent.mkdir(exist_ok=True)
    with (folder.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            draft = folder.with_name("partial")
            options = ["--quiet", "--no-deps", "--no-compile", "--upgrade", "--target", draft, *flags]
            subprocess.run([sys.executable, "-m", "pip", "install", *options, f"{package}=={version}"], check=True)
            draft.rename(folder)
    return folder


@functools.cache
def sdk(version=SDK):
    """Return `connect(url, **options)`, which gives a strict `NeMoMicroservices`."""
    sys.path.insert(0, str(installed("nemo-microservices", version)))
    package = importlib.import_module("nemo_microservices")
    assert package.__version__ == version

    def connect(url, **options):
        strict = {"inference_base_url": url, "max_retries": 0, "_strict_response_validation": True}
        return package.NeMoMicroservices(base_url=url, **strict | options)

    return connect


def with_hub(version, url, script, *arguments, folder):
    """What a script prints under that version of huggingface_hub, run in `folder` with HF_ENDPOINT on our `url`."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    variables |= {"HF_HOME": str(folder / "hf-home"), "HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
    variables |= {"HF_ENDPOINT": f"{url}/v1/hf", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    if version != "installed":
        variables["PYTHONPATH"] = str(installed("huggingface-hub", version))
        script = f"import huggingface_hub; assert huggingface_hub.__version__ == {version!r}\n{script}"
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout
