"""Answers on disk as they arrive, so that an interrupted evaluation continues."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from tunewright.inference.generation import Answer
from tunewright.runs import atomic


def key_for(*parts: object) -> str:
    """A key must cover all that decides an answer, so that a changed model, row or limit is never served an old one."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.answers: dict[str, Answer] = {}
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(ValueError, KeyError, TypeError):  # a line cut by a kill is simply generated again
                entry = json.loads(line)
                self.answers[entry["key"]] = Answer(entry["text"], entry["finished"])

    def add(self, key: str, answer: Answer) -> None:
        self.answers[key] = answer
        with atomic.writing(self._path), self._path.open("a") as stream:
            # The line break comes first, which also ends a line that was cut.
            stream.write("\n" + json.dumps({"key": key, "text": answer.text, "finished": answer.finished}))
