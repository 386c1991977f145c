"""A user's own function that scores answers, in the form of TRL's rewards: loading it, and calling it."""

import asyncio
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from tunewright.data.conversation import Conversation, Message, prompt_messages_in, text_of
from tunewright.data.files import column_name
from tunewright.data.schemas import ParsedRow
from tunewright.errors import SpecError

RewardFunction = Callable[..., Any]
_FORM = "Write it as f(prompts, completions, completion_ids, **columns), with a number or None for each completion."


@dataclass(frozen=True)
class RewardRow:
    """What a reward is told about the row that was answered."""

    prompt: str | list[Message]  # text if the row's own prompt is, as in TRL
    columns: Mapping[str, Any]

    @classmethod
    def of(cls, row: ParsedRow, prompt: Conversation, columns: Mapping[str, Any]) -> Self:
        read, values = row.fields.read, row.fields.values
        is_chat = "messages" in read or any(prompt_messages_in(values.get(name)) for name in read.get("prompt", ()))
        return cls(prompt.messages if is_chat else text_of(prompt.messages[-1]), columns)


@dataclass(frozen=True)
class Reward:
    name: str
    function: RewardFunction

    @classmethod
    def load(cls, given: str | RewardFunction) -> Self:
        """Take a function, or run the file that `FILE.py:FUNCTION` names. It may import the files beside it."""
        if callable(given):
            return cls(getattr(given, "__name__", type(given).__name__), given)
        path, _, name = given.rpartition(":")
        if not (path.endswith(".py") and name):
            raise SpecError(f"Name a function as FILE.py:FUNCTION, and not as {given}.")
        if not (file := Path(path).expanduser().absolute()).is_file():
            raise SpecError(f"There is no file {file}, so {given} cannot be loaded.")
        module = ModuleType(f"tunewright_reward_{file.stem}")
        module.__file__, sys.modules[module.__name__] = str(file), module
        if str(file.parent) not in sys.path:
            sys.path.append(str(file.parent))
        with _users_code(f"Loading {path}"):
            exec(compile(file.read_bytes(), file, "exec"), vars(module))
        if not callable(function := getattr(module, name, None)):
            own = [key for key, value in vars(module).items() if inspect.isfunction(value)]
            raise SpecError(f"{path} has no function {name}. It has {', '.join(own) or 'none'}.")
        return cls(f"{file.name}:{name}", function)

    def __call__(
        self, rows: Sequence[RewardRow], answers: Sequence[str], tokens: Sequence[Sequence[int] | None], **others: Any
    ) -> list[float | None]:
        """Score each row's answer in one call. None means that the reward does not apply to it.

        A column is passed under its own name, and in lower case with underscores. `others` are passed as they are.
        """
        named = [{column_name(key): value for key, value in row.columns.items()} | {**row.columns} for row in rows]
        given = {str(key): [row.get(key) for row in named] for key in dict.fromkeys(k for row in named for k in row)}
        given["prompts"] = [row.prompt for row in rows]
        given["completions"] = [
            answer if isinstance(row.prompt, str) else [{"role": "assistant", "content": answer}]
            for row, answer in zip(rows, answers, strict=True)
        ]
        given["completion_ids"] = [None if ids is None else list(ids) for ids in tokens]
        arguments = self._accepted(deepcopy(given) | others)
        with _users_code(self.name):
            if inspect.iscoroutine(values := self.function(**arguments)):
                with ThreadPoolExecutor(1) as pool:  # in a notebook, this thread already has an event loop
                    values = pool.submit(asyncio.run, values).result()
        try:
            rewards = [math.nan if value is None else float(value) for value in values]
        except (TypeError, ValueError, OverflowError):
            rewards = []
        if len(rewards) != len(rows) or isinstance(values, str | Mapping) or any(map(math.isinf, rewards)):
            raise SpecError(f"{self.name} returned {values!r:.80} for {len(rows):,} completions. {_FORM}")
        return [None if math.isnan(value) else value for value in rewards]

    def _accepted(self, given: dict[str, Any]) -> dict[str, Any]:
        """Keep the arguments that the function takes, and refuse one that needs others."""
        signature = inspect.signature(self.function)
        takes_any = any(one.kind == one.VAR_KEYWORD for one in signature.parameters.values())
        arguments = {key: value for key, value in given.items() if takes_any or key in signature.parameters}
        try:
            signature.bind(**arguments)
        except TypeError as error:
            raise SpecError(f"{self.name} cannot be called: {error}. It is given {', '.join(given)}. {_FORM}") from None
        return arguments


@contextmanager
def _users_code(what: str) -> Iterator[None]:
    """Keep what the user's code prints out of our results, and say where it failed."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
        place = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
        raise SpecError(f"{what} failed{place}: {type(error).__name__}: {error}") from error
