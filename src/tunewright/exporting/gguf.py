"""A merged model as a GGUF file, made by llama.cpp's own converter and quantizer, and its `Modelfile` for Ollama."""

import logging
import mmap
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from tunewright.config.hub import read_json
from tunewright.data.chat_template import PROBE_ANSWER, PROBE_QUESTION, USE_PROMPT_TEMPLATE, with_image_parts
from tunewright.data.encoder import Encoder
from tunewright.errors import DataError, DiskFull, ModelError
from tunewright.exporting.llama_cpp import LlamaCpp
from tunewright.exporting.serving import GGUF, TEMPLATE, stated_dtype
from tunewright.runs import atomic
from tunewright.weights.io import write_json

_TYPES = {"bfloat16": "bf16", "float16": "f16"}  # the converter's own choice would round float32
_ADDS_BOS = b"tokenizer.ggml.add_bos_token\7\0\0\0"  # a key in the file's header, and the type of a boolean
_SHOWN_LINES = 4  # of a failed program's output
_log = logging.getLogger("tunewright")
MODELFILE = "Modelfile"
_MIN_CONTEXT = 4096  # Ollama's usual default
_OWN_PROMPTS = ("gemma4", "laguna", "nemotron_h")  # for these, Ollama ignores a Modelfile's template
_PROBE = re.compile(r"probe text \d")
_SYSTEM_CHAT = ("system", "user", "assistant", "user", "assistant", "user")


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


@dataclass(frozen=True)
class _Markup:
    """The text that a chat template writes around the messages."""

    opening: str  # before the first question, if there is no system message
    around_system: tuple[str, ...]  # what replaces that if there is one; empty if the template takes none
    after_question: str
    after_answer: str
    after_last: str  # after the question that is to be answered
    around_lone: tuple[str, ...]  # `data.prompt_template` writes a lone question in another way

    @classmethod
    def learn(cls, encoder: Encoder) -> "_Markup":
        lone, chat = _texts_around(encoder, ["user"]), _texts_around(encoder, ["user", "assistant", "user"])
        if not (lone and chat):
            raise ModelError(
                "The chat template changes or drops messages, so Ollama's cannot match it. Use --to merged."
            )
        return cls(chat[0], _texts_around(encoder, ["system", "user"])[:2], chat[1], chat[2], chat[3], lone)

    @property
    def has_lone_form(self) -> bool:
        return self.around_lone != (self.opening, self.after_last)

    def fits_long_chats(self, encoder: Encoder) -> bool:
        turns = (*(self.after_question, self.after_answer) * 2, self.after_last)
        with_system = not self.around_system or _texts_around(encoder, _SYSTEM_CHAT) == (*self.around_system, *turns)
        return with_system and _texts_around(encoder, _SYSTEM_CHAT[1:]) == (self.opening, *turns)

    def as_go_template(self) -> str:
        text = _go(self.opening)
        if self.around_system:
            text = _either(".System", "{{ .System }}".join(map(_go, self.around_system)), text)
        after_question = _either("eq (len (slice $.Messages $i)) 1", _go(self.after_last), _go(self.after_question))
        after = _either('eq .Role "assistant"', _go(self.after_answer), after_question)
        text += '{{ range $i, $_ := .Messages }}{{ if ne .Role "system" }}{{ .Content }}' + after + "{{ end }}{{ end }}"
        if self.has_lone_form:
            lone = "{{ (index .Messages 0).Content }}".join(map(_go, self.around_lone))
            text = _either("eq (len .Messages) 1", lone, text)
        return text


def plan_modelfile(encoder: Encoder, model_type: str) -> tuple[str, list[str]]:
    """Return a Modelfile with which Ollama answers as `ask` does, and notes on where it cannot.

    Its chat template is in Go's language, so it is rebuilt from what the Jinja one renders.
    """
    markup, system = _Markup.learn(encoder), encoder.data.system
    lines = [f"FROM ./{GGUF}", f'TEMPLATE """{markup.as_go_template()}"""']
    # The template has the system prompt too, so one that Ollama would read differently is left to that.
    is_readable = system and system.replace("\n", "").isprintable() and '"""' not in system
    if system and is_readable and not markup.has_lone_form and system.join(markup.around_system) == markup.opening:
        lines.append(f'SYSTEM """{system}"""')
    lines += [f'PARAMETER stop "{token}"' for token in sorted(encoder.format.stop_tokens)]
    lines += ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]
    if encoder.max_length > _MIN_CONTEXT:  # Ollama would cut a longer prompt without a word
        lines.append(f"PARAMETER num_ctx {encoder.max_length}")

    notes = []
    if model_type.startswith(_OWN_PROMPTS):
        notes.append("Ollama writes this family's prompts in its own way, so its answers may differ. Use llama-server.")
    elif not markup.fits_long_chats(encoder):
        notes.append(
            "Ollama's template matches the trained one only for a first question. For chats, use llama-server."
        )
    if encoder.data.tools:
        notes.append("Ollama's template has no tools. For tool calls, use llama-server.")
    return "\n".join(lines) + "\n", notes


def _texts_around(encoder: Encoder, roles: Sequence[str]) -> tuple[str, ...]:
    """Return a prompt's text before, between and after these messages, or nothing if it lacks them in this order."""
    messages = [{"role": role, "content": f"probe text {number}"} for number, role in enumerate(roles)]
    try:
        prompt = encoder.template.serving_prompt(messages, None, {}).removeprefix(leading_bos(encoder))
    except DataError:
        return ()
    return tuple(_PROBE.split(prompt)) if _PROBE.findall(prompt) == [one["content"] for one in messages] else ()


def _either(condition: str, first: str, second: str) -> str:
    return first if first == second else "{{ if " + condition + " }}" + first + "{{ else }}" + second + "{{ end }}"


def _go(text: str) -> str:
    """Escape the characters that would open an action, end the Modelfile's string or be dropped from it."""
    return "".join(
        one if one == "\n" or (one.isprintable() and one not in '{"') else f'{{{{ "\\U{ord(one):08x}" }}}}'
        for one in text
    )
