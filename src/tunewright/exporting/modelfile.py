"""Ollama's `Modelfile`. Its chat template is in Go's language, so it is rebuilt from what the Jinja one renders."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tunewright.data.encoder import Encoder
from tunewright.errors import DataError, ModelError
from tunewright.exporting.gguf import leading_bos
from tunewright.exporting.serving import GGUF

MODELFILE = "Modelfile"
_MIN_CONTEXT = 4096  # Ollama's usual default
_OWN_PROMPTS = ("gemma4", "laguna", "nemotron_h")  # for these, Ollama ignores a Modelfile's template
_PROBE = re.compile(r"probe text \d")
_SYSTEM_CHAT = ("system", "user", "assistant", "user", "assistant", "user")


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
    """Return a Modelfile with which Ollama answers as `ask` does, and notes on where it cannot."""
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
