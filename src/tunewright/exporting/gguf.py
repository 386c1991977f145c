"""Turning a merged model into a GGUF file, with llama.cpp's own converter and quantizer."""

import logging
import mmap
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import transformers

from tunewright.config.hub import read_json
from tunewright.data.chat_template import PROBE_ANSWER, PROBE_QUESTION, USE_PROMPT_TEMPLATE, with_image_parts
from tunewright.data.encoder import Encoder
from tunewright.errors import DiskFull, ModelError
from tunewright.exporting.llama_cpp import LlamaCpp
from tunewright.exporting.serving import GGUF, TEMPLATE, stated_dtype
from tunewright.runs import atomic
from tunewright.weights.io import write_json

_TYPES = {"bfloat16": "bf16", "float16": "f16"}  # the converter's own choice would round float32
_ADDS_BOS = b"tokenizer.ggml.add_bos_token\7\0\0\0"  # a key in the file's header, and the type of a boolean
_SHOWN_LINES = 4  # of a failed program's output
_log = logging.getLogger("tunewright")


def convert(llama: LlamaCpp, folder: Path, encoder: Encoder, name: str) -> None:
    """Replace the merged model in `folder` with a GGUF file of it."""
    _remove_code(folder)
    _state_special_tokens(folder, encoder)
    _write_template(folder, encoder)
    merged, whole = list(folder.iterdir()), folder / ("unquantized.gguf" if llama.quantization else GGUF)
    size, room = sum(file.stat().st_size for file in merged), shutil.disk_usage(folder).free
    if size > room:
        raise DiskFull(f"Converting needs {size / 1e9:.1f} GB, but {folder.parent} has {room / 1e9:.1f} GB free.")

    options = [f"--outfile={whole}", f"--outtype={_TYPES.get(stated_dtype(folder), 'f32')}", f"--model-name={name}"]
    if read_json(folder / "config.json").get("model_type", "").startswith("nemotron_h"):
        _write_nemotron_config(folder)
        if "--no-mtp" in llama.converter.read_text(encoding="utf-8"):
            options.append("--no-mtp")  # it changes no answer, and older runtimes refuse a file that has it
    _log.info("Converting the merged model with llama.cpp.")
    _run(llama.converter.name, [sys.executable, llama.converter, ".", *options], folder)  # it would record a path
    for entry in merged:
        atomic.remove(entry)
    _set_adds_bos(whole, bool(leading_bos(encoder)))
    if llama.quantizer and llama.quantization:
        _run(llama.quantizer.name, [llama.quantizer, whole, GGUF, llama.quantization], folder)
        whole.unlink()


def leading_bos(encoder: Encoder) -> str:
    """Return the BOS token if prompts begin with it. llama.cpp and Ollama add it themselves."""
    bos, prompt = encoder.tokenizer.bos_token or "", encoder.template.serving_prompt([PROBE_QUESTION], None, {})
    return bos if prompt.startswith(bos) and prompt.count(bos) == 1 else ""  # some open every turn with it


def _remove_code(folder: Path) -> None:
    """The converter trusts a checkpoint's code, so leave it none to run, here or on the hub."""

    def without_code(settings: dict[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in settings.items() if key != "auto_map"}
        return {key: without_code(value) if isinstance(value, dict) else value for key, value in kept.items()}

    for file in folder.rglob("*.py"):
        file.unlink()
    for file in folder.glob("*config.json"):
        if "auto_map" in str(settings := read_json(file)):
            write_json(file, without_code(settings))


def _state_special_tokens(folder: Path, encoder: Encoder) -> None:
    """Make the token that ends an answer the EOS token, since llama.cpp does not read `generation_config.json`."""
    tokenizer, file = encoder.tokenizer, folder / "tokenizer_config.json"
    stated = {"add_bos_token": tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id}
    if not encoder.data.template_args.get(USE_PROMPT_TEMPLATE):  # plain text ends with the tokenizer's own
        stated["eos_token"] = encoder.format.through_stop("", PROBE_ANSWER)
    write_json(file, (read_json(file) if file.exists() else {}) | stated)


def _write_template(folder: Path, encoder: Encoder) -> None:
    """llama.cpp's Jinja lacks numeric escapes in strings, and the `dict` with which we handle image parts."""
    template = (encoder.own_template or encoder.given_template or "").replace(with_image_parts(""), "")
    if system := encoder.data.system:
        literal = "".join(repr(one)[1:-1] if one in "\\\r\n" else one for one in system).replace("'", "\\'")
        template = template.replace(repr(system), f"'{literal}'")
    (folder / TEMPLATE).write_text(template, encoding="utf-8")


def _write_nemotron_config(folder: Path) -> None:
    """Spell out the language model's config, with no `model_type`, so that the converter reads it as it is.

    Through transformers, even a dense model would have a number of experts, and be converted as a mixture of them.
    """
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()
    pattern = config.hybrid_override_pattern
    dropped = "model_type|layer_types|layers_block_type" + ("" if "E" in pattern else "|.*expert.*|.*_group")
    stated = {key: value for key, value in config.to_dict().items() if not re.fullmatch(dropped, key)}
    stated |= {"architectures": ["NemotronHForCausalLM"], "rms_norm_eps": config.layer_norm_epsilon}
    write_json(folder / "config.json", stated | {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)})


def _set_adds_bos(file: Path, value: bool) -> None:
    """The converter follows the tokenizer in this, but training followed the chat template."""
    with file.open("r+b") as stream, mmap.mmap(stream.fileno(), 0) as content:
        if (start := content.find(_ADDS_BOS)) >= 0:
            content[start + len(_ADDS_BOS)] = value


def _run(program: str, command: list[str | Path], folder: Path) -> None:
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    result = subprocess.run(
        command, cwd=folder, env=offline, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    )
    if result.returncode:
        output = "\n".join(result.stdout.strip().splitlines()[-_SHOWN_LINES:])
        remedy = "A newer llama.cpp may support this model. Otherwise, export --to merged."
        if "ModuleNotFoundError" in output:
            remedy = "Install that module with pip, beside Tunewright."
        raise ModelError(f"llama.cpp's {program} failed with status {result.returncode}:\n{output}\n{remedy}")
