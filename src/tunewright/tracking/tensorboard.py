"""TensorBoard: one event file for the run, with the report beside it."""

import json
import os
import time
from collections.abc import Sequence
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from tunewright.runs import atomic
from tunewright.runs.folder import REPORT
from tunewright.tracking import Point, Tracker

_FILE = "events.out.tfevents.tunewright"


class TensorBoard(Tracker):
    def locate(self) -> str:
        return str(Path(os.environ["TENSORBOARD_LOGGING_DIR"]).expanduser().resolve())

    def open(self) -> None:
        name = Path(self.state.place.get("folder") or f"{self.name}-{self.state.id[:8]}").name
        self._file = Path(self.state.destination) / name / _FILE
        with atomic.writing(self._file):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._file.touch()
            size = int(self.state.place.get("bytes", 0))
            if not self.state.sent or self._file.stat().st_size < size:
                self.state.forget()
                size = 0
            os.truncate(self._file, size)  # a killed uploader may have written more than it noted
        self.state.place = {"folder": name, "bytes": str(size)}
        self.state.link = str(self._file.parent)
        if not size:
            self._append([Event(wall_time=time.time(), file_version="brain.Event:2")])

    def send_parameters(self) -> None:
        plain = {
            key: value if isinstance(value, bool | int | float | str) else json.dumps(value)
            for key, value in self.history.parameters().items()
        }
        self._append([Event(wall_time=time.time(), summary=hparams_pb(plain, trial_id=self._file.parent.name))])

    def send(self, points: Sequence[Point]) -> None:
        self._append([Event(wall_time=point.time, step=point.step, summary=_summary(point)) for point in points])

    def send_report(self, page: bytes) -> None:
        atomic.write_text(self._file.with_name(REPORT), page.decode())

    def _append(self, events: Sequence[Event]) -> None:
        with atomic.writing(self._file), self._file.open("ab") as stream:
            for event in events:
                RecordWriter(stream).write(event.SerializeToString())
            self.state.place["bytes"] = str(stream.tell())


def _summary(point: Point) -> Summary:
    """TensorBoard reads text as Markdown, so sampled answers are indented to make a block of code."""
    values = [Summary.Value(tag=tag, simple_value=value) for tag, value in point.metrics.items()]
    if point.answers:
        values += text_pb(
            f"{point.series}/answers", "\n".join(f"    {line}" for line in point.answers.splitlines())
        ).value
    return Summary(value=values)
