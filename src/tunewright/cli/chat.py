"""The `chat` command, which reads a user's turns from the terminal and streams the answers."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

import tunewright
from tunewright.cli.evaluation import BaseOrRelease, MaxNewTokens, ModelArgument, StepOption, warn_if_cut_off
from tunewright.cli.options import Json
from tunewright.cli.output import plain, print_json, say
from tunewright.errors import ERROR_STATUS, DataError, SpecError

_QUOTES = '"""'
_HELP = f"""\
/image FILE     Add an image to your next turn.
/video FILE     Add a video to your next turn.
/base, /tuned   Choose which model answers.
/retry          Answer your last turn again, as after /base.
/clear          Start a new conversation.
/exit           Leave, as Ctrl-D does. Ctrl-C stops an answer.
Put {_QUOTES} around a turn that has several lines or begins with a slash."""
_EXAMPLES = {"/image": "an image, as in /image page.png", "/video": "a video, as in /video clip.mp4"}
_Files = list[tuple[str, Path]]  # each with the command that adds it


def chat(
    model: ModelArgument,
    image: Annotated[list[Path] | None, Option(help="An image for the first turn. Repeatable.")] = None,
    video: Annotated[list[Path] | None, Option(help="A video for the first turn. Repeatable.")] = None,
    system: Annotated[str | None, Option(help="The system prompt, in place of the run's own.")] = None,
    from_base: Annotated[bool, Option("--base", help="Begin with the run's base, and not the tuned model.")] = False,
    step: StepOption = None,
    base: BaseOrRelease = None,
    max_new_tokens: MaxNewTokens = 512,
    temperature: Annotated[float, Option(help="The sampling temperature. 0 is greedy.")] = 0,
    top_p: Annotated[float, Option(help="Sample from the likeliest tokens that have this much probability.")] = 1,
    seed: Annotated[int | None, Option(help="Make the samples repeatable.")] = None,
    as_json: Json = False,
) -> None:
    """Talk with a run or a model, over several turns. Each line of standard input is a turn."""
    conversation = tunewright.Chat(
        model, step=step, base=base, system=system, max_new_tokens=max_new_tokens,
        temperature=temperature, top_p=top_p, seed=seed,
    )  # fmt: skip
    conversation.tuned = not from_base
    conversation.load()
    files = [*(("/image", file) for file in image or ()), *(("/video", file) for file in video or ())]
    session = _Session(conversation, files, max_new_tokens, as_json)
    if sys.stdin.isatty():
        say(_HELP, "dim", aside=True)
    for line in _turns(conversation):
        try:
            session.take(line)
        except (DataError, SpecError) as error:
            say(f"Error: {error}", "red", aside=True)
            if not sys.stdin.isatty():  # a script's later turns would build on this one
                raise Exit(ERROR_STATUS) from None
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            say("\nThe answer was stopped, and is left out of the conversation.", "yellow", aside=True)


class _Session:
    def __init__(self, conversation: "tunewright.Chat", files: _Files, max_new_tokens: int, as_json: bool) -> None:
        self._chat, self._files, self._max_new_tokens, self._as_json = conversation, files, max_new_tokens, as_json
        self._last: tuple[str, _Files, int] | None = None  # a turn's text and files, and the messages before it

    def take(self, line: str) -> None:
        """Carry out a command, or answer a turn."""
        command, _, rest = line.strip().partition(" ")
        if not command.startswith("/"):
            text = line.strip().removeprefix(_QUOTES).removesuffix(_QUOTES) if command.startswith(_QUOTES) else line
            self._last, self._files = (text.strip(), self._files, len(self._chat.messages)), []
            self._answer()
        elif command in _EXAMPLES:
            if not (file := Path(rest.strip().strip("'\"")).expanduser()).is_file():
                raise DataError(f"There is no file {file}. Name {_EXAMPLES[command]}.")
            self._files.append((command, file))
        elif command in ("/base", "/tuned"):
            self._chat.tuned = command == "/tuned"
        elif command == "/retry":
            self._answer()
        elif command == "/clear":
            self._chat.messages, self._files, self._last = [], [], None
        elif command == "/help":
            say(_HELP, aside=True)
        else:
            raise SpecError(f"There is no command {command}. These are the commands:\n{_HELP}")

    def _answer(self) -> None:
        if not self._last:
            raise SpecError("There is no turn to answer again.")
        text, files, before = self._last
        images, videos = ([file for command, file in files if command == kind] for kind in ("/image", "/video"))
        del self._chat.messages[before:]
        answer = self._chat.send(text, images=images, videos=videos, on_text=None if self._as_json else _show)
        if self._as_json:
            print_json(answer.summary())
        else:
            print(flush=True)
            warn_if_cut_off(answer.finished, self._max_new_tokens)


def _show(piece: str) -> None:
    print(plain(piece).plain, end="", flush=True)


def _turns(conversation: "tunewright.Chat") -> Iterator[str]:
    """Yield each turn or command, until the user leaves."""
    if prompts := sys.stdin.isatty() and sys.stdout.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` a history and line editing)
    with suppress(EOFError):
        while True:
            try:
                text = _read_turn(">>> " if conversation.tuned else "base >>> ", prompts)
            except KeyboardInterrupt:  # it may be meant for an answer that has just ended, and loading again is slow
                if not sys.stdin.isatty():
                    raise
                say("\nTo leave, type /exit or press Ctrl-D.", aside=True)
                continue
            if text.strip() in ("/exit", "/quit", "/bye"):
                return
            if text.strip():
                yield text
    if prompts:
        print()


def _read_turn(prompt: str, prompts: bool) -> str:
    """Read one line, or all the lines between triple quotes."""
    text = input(prompt if prompts else "").removeprefix("\ufeff")
    while text.lstrip().startswith(_QUOTES) and not text.strip()[len(_QUOTES) :].endswith(_QUOTES):
        try:
            text = text.removesuffix("\r") + "\n" + input("... " if prompts else "")
        except EOFError:
            raise DataError(f"The input ended inside a turn. Close it with {_QUOTES}.") from None
    return text
