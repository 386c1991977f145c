"""Following a run's events."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunewright.errors import RunError
from tunewright.runs.folder import EVENTS, EventTail, Run

VALUES = st.integers() | st.floats(allow_nan=False) | st.text(st.characters() | st.just("\udce9"), max_size=5)


@given(st.lists(VALUES, max_size=12), st.integers(1, 60), st.integers(1, 60))
def test_however_it_is_written_and_read_each_event_comes_once(tmp_path_factory, values, written, read):
    events, folder = [{"event": "note", "value": value} for value in values], tmp_path_factory.mktemp("run")
    text, tail, seen = "".join(f"{json.dumps(event)}\n" for event in events), EventTail(Run(folder)), []
    with (folder / EVENTS).open("a") as stream:
        for start in range(0, len(text), written):
            print(text[start : start + written], end="", file=stream, flush=True)
            while (found := tail.read(read)) != ([], False):
                seen += found[0]
    assert seen == events


def test_it_starts_again_after_a_resume_and_names_damage(tmp_path):
    file, tail = tmp_path / EVENTS, EventTail(Run(tmp_path))
    file.write_text('{"step": 1}\n{"step": 2}\n')
    tail.read()
    file.write_text('{"step": 1}\n{"step": 3}\n')
    assert [tail.read(1), tail.read(1)] == [([{"step": 1}], True), ([{"step": 3}], False)]
    file.write_text('{"step": 1}\n{"step": 3}\nstep 4\n')
    with pytest.raises(RunError, match=f"{EVENTS} is damaged"):
        tail.read()
