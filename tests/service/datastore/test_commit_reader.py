import base64
import hashlib
import json
import random

import pytest
from fastapi import HTTPException
from hypothesis import given
from hypothesis import strategies as st

from tunewright.service.datastore import routes
from tunewright.service.datastore.local import Blob, CommitChanges
from tunewright.service.datastore.routes import CommitReader

from support.stores import file_line, line


def blob_of(content):
    return Blob(hashlib.sha256(content).hexdigest(), len(content))


class InMemory:
    def begin(self):
        self.content = b""

    def write(self, content):
        self.content += content

    def end(self):
        return blob_of(self.content)


def read(body, size):
    reader = CommitReader(InMemory())
    for start in range(0, len(body), size):
        reader.feed(body[start : start + size])
    return reader.finish()


def spelled(value, chance):
    """JSON with any order of keys, spacing and escapes."""
    if isinstance(value, str):
        spellings = ([json.dumps(one, ensure_ascii=only)[1:-1] for only in (True, False)] for one in value)
        escapes = (["\\/"] * (one == "/") + [f"\\u{ord(one):04X}"] * (ord(one) < 2**16) for one in value)
        return '"' + "".join(chance.choice(a * 3 + b) for a, b in zip(spellings, escapes, strict=True)) + '"'
    items = chance.sample(list(value.items()), len(value))
    gap = chance.choice(["", " ", "\t "])
    return "{" + ",".join(f"{gap}{spelled(key, chance)}{gap}:{gap}{spelled(item, chance)}" for key, item in items) + "}"


TRICKY = st.lists(st.sampled_from(['"content":"', "content", "{", "}", '"', ":", "é", "😀", " ", "a"]), min_size=1)
PATHS = st.lists(TRICKY.map(lambda parts: "".join(parts[:6])), min_size=1, max_size=3).map("x/".join)


@given(st.dictionaries(PATHS, st.binary(max_size=200), max_size=4), st.sets(PATHS, max_size=2), PATHS, st.integers())
def test_any_spelling_in_any_pieces_gives_the_same_changes(files, deleted, summary, seed):
    chance, summary = random.Random(seed), summary + "\\\n"
    lines = [{"key": "header", "value": {"summary": summary, "description": "content", "more": {"content": "?"}}}]
    lines += ({"key": "deletedFile", "value": {"path": path}} for path in sorted(deleted))
    for path, content in files.items():
        text = chance.choice([base64.b64encode, base64.encodebytes])(content).decode()
        lines.append({"key": "file", "value": {"path": path, "content": text, "encoding": "base64"}})
    texts = [spelled(one, chance) for one in lines]
    assert [json.loads(text) for text in texts] == lines
    body = (chance.choice(["\n", "\r\n", "\n\n"]).join(texts) + chance.choice(["", "\n"])).encode()
    expected = CommitChanges(deleted, {path: blob_of(content) for path, content in files.items()}, summary)
    for size in (1, 2, 5, chance.randint(3, 100), len(body)):
        assert read(body, size) == expected


def test_a_damaged_commit_is_refused_or_read_as_json_reads_it():
    chance, accepted = random.Random(0), 0
    for _ in range(1500):
        body = bytearray(file_line("a/b", chance.randbytes(chance.randrange(12))))
        for _ in range(chance.randint(1, 2)):
            place = chance.randrange(len(body))
            body[place : place + chance.randrange(3)] = chance.choices(b'"\\{}=:,\nuA/ \xff', k=chance.randrange(3))
        outcomes = []
        for size in (1, 7, 1000):
            try:
                outcomes.append(read(bytes(body), size).added)
            except HTTPException as error:
                outcomes.append(error.status_code)
        assert outcomes == outcomes[:1] * 3, body
        if outcomes[0] != 422:
            value, accepted = json.loads(body)["value"], accepted + 1
            assert outcomes[0] == {value["path"]: blob_of(base64.b64decode(value["content"]))}
    assert accepted > 50


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        *((line("file", path="a", content=text, encoding="base64"), "not base64") for text in ("AA==AAAA", "AAAA====")),
        *((line("file", path="a", content=text, encoding="base64"), "not base64") for text in ("AAA", "é", 'A"AA')),
        (line("file", path="a", content="AAAA", encoding="utf-8"), "encoding"),
        (line("file", path="a", encoding="base64"), "content"),
        (line("lfsFile", path="a", oid="0", size=1), "lfsFile"),
        (file_line("a").replace(b'"path"', b'"content": "", "path"'), "two contents"),
        (file_line("a")[:40], "breaks off in line 1"),
        (file_line("a") + file_line("b")[:-3], "Line 2"),
        (b"[" * 100_000, "Line 1"),
        (line("header", summary="a" * 300_000), "over 262,144 bytes"),
        (line("header", summary="\0"), "NUL"),
        (line("header", parentCommit=1), "should be strings"),
        (line("deletedFile", path=1), "not a valid header"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_commit_is_refused_with_its_cause(body, cause):
    for size in (4 + len(body) // 100, len(body)):
        with pytest.raises(HTTPException, match=cause):
            read(body, size)


def test_too_many_files_or_lines_are_refused_as_they_arrive(monkeypatch):
    monkeypatch.setattr(routes, "MAX_FILES", 2)
    for body in (b"".join(file_line(name) for name in "abc"), b"\n" * 200_004):
        with pytest.raises(HTTPException, match="413"):
            CommitReader(InMemory()).feed(body)
