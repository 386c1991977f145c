"""Rewards: a user's own function in the form of TRL's, and the weighted rewards that reinforcement learning uses."""

import asyncio
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any, Self

from tunewright.config.spec import Spec
from tunewright.data.chat_template import THINK
from tunewright.data.files import column_name
from tunewright.data.metrics import score_text, scored_part
from tunewright.data.questions import RewardRow
from tunewright.errors import RewardError, SpecError

if TYPE_CHECKING:
    from tunewright.data.encoder import Example
    from tunewright.training.sampler import Rollout

RewardFunction = Callable[..., Any]
_FORM = "Write it as f(prompts, completions, completion_ids, **columns), with a number or None for each completion."
_FROM_PYTHON = "python"
_given: dict[str, RewardFunction] = {}  # the functions that `train` has been called with, by their names in the spec
_event_loop = cache(asyncio.new_event_loop)  # a client or a semaphore works only in the loop that first used it


@dataclass(frozen=True)
class Reward:
    name: str
    function: RewardFunction

    @classmethod
    def load(cls, given: str | RewardFunction, modules: dict[Path, ModuleType] | None = None) -> Self:
        """Take a function, or run the file that `FILE.py:FUNCTION` names, unless it is among `modules` already."""
        if callable(given):
            return cls(getattr(given, "__name__", type(given).__name__), given)
        path, _, name = given.rpartition(":")
        if path == _FROM_PYTHON:
            if given not in _given:
                raise SpecError(
                    f"The reward {name} is a function that this process was not given. Pass it to tunewright.train as "
                    "`reward`, or, for a job that starts other processes, name it as FILE.py:FUNCTION."
                )
            return cls(name, _given[given])
        if not (path.endswith(".py") and name):
            raise SpecError(f"Name a function as FILE.py:FUNCTION, and not as {given}.")
        if not (file := Path(path).expanduser().absolute()).is_file():
            raise SpecError(f"There is no file {file}, so {given} cannot be loaded.")
        modules = {} if modules is None else modules
        module = modules[file] = modules.get(file) or _run_file(file)
        if not callable(function := getattr(module, name, None)):
            own = [key for key, value in vars(module).items() if inspect.isfunction(value)]
            raise SpecError(f"{path} has no function {name}. It has {', '.join(own) or 'none'}.")
        return cls(f"{file.name}:{name}", function)

    def __call__(
        self, rows: Sequence[RewardRow], answers: Sequence[str], tokens: Sequence[Sequence[int] | None], **others: Any
    ) -> list[float | None]:
        """Score each row's answer in one call. None or NaN means that the reward does not apply to it."""
        values = self.raw(rows, answers, tokens, **others)
        return [None if value is None or math.isnan(value) else value for value in values]

    def raw(
        self, rows: Sequence[RewardRow], answers: Sequence[str], tokens: Sequence[Sequence[int] | None], **others: Any
    ) -> list[float | None]:
        """Do the same, but keep any NaN."""
        arguments = self.arguments(rows, answers, tokens, **others)
        with _users_code(self.name):
            if inspect.iscoroutine(values := self.function(**arguments)):
                with ThreadPoolExecutor(1) as pool:  # in a notebook, this thread already has an event loop
                    values = pool.submit(_event_loop().run_until_complete, values).result()
        try:
            rewards = [None if value is None else float(value) for value in values]
        except (TypeError, ValueError, OverflowError):
            rewards = []
        if len(rewards) != len(rows) or isinstance(values, str | Mapping) or {math.inf, -math.inf} & {*rewards}:
            raise RewardError(f"{self.name} returned {values!r:.80} for {len(rows):,} completions. {_FORM}")
        return rewards

    def arguments(
        self, rows: Sequence[RewardRow], answers: Sequence[str], tokens: Sequence[Sequence[int] | None], **others: Any
    ) -> dict[str, Any]:
        """A column is passed under its own name, and in lower case with underscores. `others` keep their names."""
        named = [{column_name(key): value for key, value in row.columns.items()} | {**row.columns} for row in rows]
        given = {str(key): [row.get(key) for row in named] for key in dict.fromkeys(k for row in named for k in row)}
        given["prompts"] = [row.prompt for row in rows]
        given["completions"] = [
            answer if isinstance(row.prompt, str) else [{"role": "assistant", "content": answer}]
            for row, answer in zip(rows, answers, strict=True)
        ]
        given["completion_ids"] = [None if ids is None else list(ids) for ids in tokens]
        return self._accepted(deepcopy(given) | others)

    def _accepted(self, given: dict[str, Any]) -> dict[str, Any]:
        """Keep the arguments that the function takes, and refuse one that needs others."""
        signature = inspect.signature(self.function)
        takes_any = any(one.kind == one.VAR_KEYWORD for one in signature.parameters.values())
        arguments = {key: value for key, value in given.items() if takes_any or key in signature.parameters}
        try:
            signature.bind(**arguments)
        except TypeError as error:
            listed = ", ".join(given)
            raise RewardError(f"{self.name} cannot be called: {error}. It is given {listed}. {_FORM}") from None
        return arguments


class Rewards:
    """A run's rewards, each of which is a metric or a function. An answer's reward is their weighted sum."""

    def __init__(self, names: Sequence[str], weights: Sequence[float] | None) -> None:
        modules = dict[Path, ModuleType]()  # so that one file's functions share its state
        rewards = [Reward.load(name, modules) if ":" in name else name for name in names]
        short = [one.name if isinstance(one, Reward) else one for one in rewards]
        self._rewards = dict(zip(short if len({*short}) == len(short) else names, rewards, strict=True))
        self._weights = dict(zip(self._rewards, weights or [1.0] * len(names), strict=True))
        self._columns: dict[str, None] = {}  # of all the rows, so that a function is always given the same ones

    def check_callable(self, prompts: Iterable["Example"]) -> None:
        """Refuse a function that needs a column which no row has, without calling it."""
        if functions := [one for one in self._rewards.values() if isinstance(one, Reward)]:
            self._columns = dict.fromkeys(name for prompt in prompts for name in _scoring(prompt)["columns"])
        for function in functions:
            function.arguments([RewardRow("", self._columns)], [""], [()], **_extras(0, 0))

    def score(self, prompts: Sequence["Example"], rollouts: Sequence["Rollout"], step: int, steps: int) -> None:
        """Give each rollout its rewards. `prompts` has the row of each."""
        for name, reward in self._rewards.items() if rollouts else ():
            if isinstance(reward, Reward):
                values = self._call(reward, prompts, rollouts, _extras(step, steps))
            else:
                values = [_metric(reward, *pair) for pair in zip(prompts, rollouts, strict=True)]
            for rollout, value in zip(rollouts, values, strict=True):
                rollout.rewards[name] = value
                if value is not None:
                    rollout.reward = (rollout.reward or 0.0) + self._weights[name] * value

    def _call(
        self, reward: Reward, prompts: Sequence["Example"], rollouts: Sequence["Rollout"], extras: dict[str, Any]
    ) -> list[float | None]:
        """If the function fails, call it on each answer alone, to find one that it fails on."""
        rows = [RewardRow(_scoring(one)["prompt"], self._columns | _scoring(one)["columns"]) for one in prompts]
        texts, tokens = [one.text for one in rollouts], [one.tokens for one in rollouts]

        def failure(index: int, cause: object) -> RewardError:
            return RewardError(f"On the row of {prompts[index].origin}, with the answer {texts[index]!r}: {cause}")

        try:
            values = reward.raw(rows, texts, tokens, **extras)
        except RewardError as error:
            for index in range(len(rows)):
                try:
                    reward.raw([rows[index]], [texts[index]], [tokens[index]], **extras)
                except RewardError as own:
                    if type(own.__cause__) is type(error.__cause__):
                        raise failure(index, own) from own.__cause__
            origins = ", ".join(dict.fromkeys(prompt.origin for prompt in prompts))
            raise RewardError(
                f"On the rows of {origins} together, but on no answer alone: {error}"
            ) from error.__cause__
        for index, value in enumerate(values):
            if value is not None and math.isnan(value):
                raise failure(index, f"{reward.name} returned NaN. Return None where a reward does not apply.")
        return values


def _run_file(file: Path) -> ModuleType:
    """Run a file of rewards as a module. It may import the files beside it."""
    module = ModuleType(f"tunewright_reward_{file.stem}")
    module.__file__, sys.modules[module.__name__] = str(file), module
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    with _users_code(f"Loading {file}"):
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    return module


def _scoring(prompt: "Example") -> Mapping[str, Any]:
    assert prompt.scoring
    return prompt.scoring


def _metric(name: str, prompt: "Example", rollout: "Rollout") -> float:
    """Return 1 for a right answer and else 0. It is wrong if it was cut off, or never ends its reasoning."""
    row, opened = _scoring(prompt), THINK * prompt.text.rstrip().endswith(THINK)
    answer = scored_part(opened + rollout.text)
    return score_text(name, row["reference"], answer, None, row["task"]).em * rollout.finished


def _extras(step: int, steps: int) -> dict[str, Any]:
    """Return the part of TRL's `trainer_state` that a reward needs to change as the run goes on."""
    return {"trainer_state": SimpleNamespace(global_step=step, max_steps=steps)}


@contextmanager
def with_rewards(spec: Spec, given: "RewardFunction | str | Sequence[RewardFunction | str] | None") -> Iterator[Spec]:
    """Yield the spec with these as its rewards. Functions are known by their names for the length of the block."""
    rewards = [given] if callable(given) or isinstance(given, str) else list(given or ())
    names, functions = list[str](), dict[str, RewardFunction]()
    for reward in rewards:
        if callable(reward):
            name = f"{_FROM_PYTHON}:{Reward.load(reward).name}"
            name += f"_{len(names) + 1}" * (name in names)
            functions[name] = reward
        names.append(name if callable(reward) else reward)
    _given.update(functions)
    try:
        yield spec if given is None else spec.updated({"grpo.reward": names})
    finally:
        for name in functions:
            _given.pop(name, None)


@contextmanager
def _users_code(what: str) -> Iterator[None]:
    """Keep what the user's code prints out of our results, and say where it failed."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
        place = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
        raise RewardError(f"{what} failed{place}: {type(error).__name__}: {error}") from error
