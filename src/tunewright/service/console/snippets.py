"""A job as shell commands, and as code for NVIDIA's SDK."""

import json
import math
import shlex
from contextlib import suppress
from typing import Any

import yaml

from tunewright.config.spec import Spec, settings
from tunewright.errors import SpecError

_FLAGS = {"model.path": "--model", "data.path": "--data"}


def commands(spec: Spec, export: str, files_url: str, url: str | None, guarded: bool) -> str:
    """`files_url` is pinned, and `url` is the server's as its user knows it, or None with an external Data Store."""
    repository, _, rest = files_url.removeprefix("hf://").removeprefix("datasets/").partition("@")
    commit, _, within = rest.partition("/")
    data = f"data/{repository.partition('/')[2]}-{commit[:8]}"  # a download keeps whatever else is in its folder
    kind = "dataset" if files_url.startswith("hf://datasets/") else "model"
    ours = f"HF_ENDPOINT={shlex.quote(f'{url}/v1/hf')}" + ' HF_TOKEN="$TUNEWRIGHT_TOKEN"' * guarded
    download = [
        ours if url else 'HF_ENDPOINT="${DATA_STORE_URL:?}/v1/hf"',
        shlex.join(["hf", "download", repository, "--repo-type", kind, "--local-dir", data]),
        shlex.join(["--revision", commit]),
    ]
    spec, usual = spec.updated({"data.path": f"{data}/{within}".rstrip("/")}), settings(Spec())
    changed = {key: value for key, value in settings(spec).items() if value != usual[key]}
    flags = [shlex.join([flag, changed.pop(key)]) for key, flag in _FLAGS.items()]
    train = ["tunewright train --out run", *flags, *(shlex.quote(_setting(*change)) for change in changed.items())]
    lines = (download, train, [f"tunewright export run --to {export} --step best --out tuned"])
    return "\n\n".join(" \\\n  ".join(_filled(words)) for words in lines)


def sdk_code(request: dict[str, Any], url: str, guarded: bool) -> str:
    token = {"Authorization": _Code('"Bearer " + os.environ["TUNEWRIGHT_TOKEN"]')}
    client = {"base_url": url, "inference_base_url": url} | ({"default_headers": token} if guarded else {})
    return (
        "import os\n\n" * guarded
        + "from nemo_microservices import NeMoMicroservices\n\n"
        + f"client = NeMoMicroservices({_keywords(client)})\n"
        + f"job = client.customization.jobs.create({_keywords(request)})\n"
        + "print(job.id, job.output_model)"
    )


def _setting(key: str, value: Any) -> str:
    """Text that KEY=VALUE would take for something else, as a template's `{%`, is given inside its section."""
    plain = f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
    with suppress(SpecError):
        if settings(Spec().updated(plain))[key] == value:
            return plain
    section, _, name = key.partition(".")
    inside = yaml.safe_dump({name: value}, default_flow_style=True, sort_keys=False, width=math.inf)
    return f"{section}={inside.strip()}"


def _filled(words: list[str], width: int = 56) -> list[str]:
    lines = words[:1]
    for word in words[1:]:
        lines += [f"{lines.pop()} {word}"] if len(lines[-1]) + len(word) < width else [word]
    return lines


class _Code(str):
    """Python, rather than text to be quoted."""


def _keywords(arguments: dict[str, Any]) -> str:
    return "".join(f"\n    {name}={_literal(value, '    ')}," for name, value in arguments.items()) + "\n"


def _literal(value: Any, indent: str) -> str:
    if isinstance(value, dict) and value:
        inner = indent + "    "
        entries = "".join(f"\n{inner}{_literal(key, '')}: {_literal(part, inner)}," for key, part in value.items())
        return f"{{{entries}\n{indent}}}"
    if isinstance(value, _Code):
        return value
    quoted = repr(value)
    return f'"{quoted[1:-1]}"' if isinstance(value, str) and not {'"', "'"} & {*value} else quoted
