"""A question from one of the finance data sets, and the rows that it becomes."""

from dataclasses import dataclass

from tunewright.cookbook.rows import Row

_INSTRUCTION = "Work it out between <think> and </think>. Then give the answer alone, with its unit or scale."


@dataclass(frozen=True)
class Item:
    id: str
    task: str
    official: str  # the split that its authors put it in: train, dev or test
    document: str  # the report's name or, in BizBench, the passage
    question: str
    request: str  # what the model is asked to do, with any evidence
    trace: str
    answer: str
    images: tuple[str, ...] = ()
    heading: str | None = None  # the task as the model is told it, if not in full
    cropped: bool = False  # to the gold evidence
    evidence_missing: bool = False  # some of the marked evidence is on a page that the model is not shown

    @property
    def prompt(self) -> tuple[str, ...]:
        """All that the model is given."""
        return (self.heading or self.task, self.request, self.question, *self.images)

    def training_row(self) -> Row:
        target = f"<think>\n{self.trace}</think>{self.answer}"
        return {"messages": [self._user_turn(), {"role": "assistant", "content": [{"type": "text", "text": target}]}]}

    def test_row(self) -> Row:
        return {"messages": [self._user_turn()], "id": self.id, "task": self.task, "answer": self.answer}

    def _user_turn(self) -> Row:
        text = f"Task: {self.heading or self.task}\n{_INSTRUCTION}\n{self.request}\n\nQuestion: {self.question}"
        images = [{"type": "image", "image": image} for image in self.images]
        return {"role": "user", "content": [*images, {"type": "text", "text": text}]}


@dataclass(frozen=True)
class Dropped:
    what: str  # an id, or a file and line
    reason: str
