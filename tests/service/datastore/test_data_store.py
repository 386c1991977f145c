import errno
import hashlib
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from tunewright.service import datastore
from tunewright.service.api import Invalid, NotFound
from tunewright.service.datastore.local import LocalDataStore, StagingArea

from support.cluster import wait_for
from support.service import served, serving
from support.stores import Dataset, file_line, files_in, line, write_files


def stored(home, content):
    return list(home.glob(f"files/*/blobs/*/{hashlib.sha256(content).hexdigest()}"))


def drafts(home):
    return list(home.glob("files/*/incoming/*"))


@pytest.fixture
def home(api):
    return api.services.settings.home


def test_namespaces_come_from_a_form_and_go_only_when_empty(api):
    route = "/v1/datastore/namespaces"
    made = api.post(route, data={"namespace": "Team"})
    assert (made.status_code, made.json()["namespace"], made.json()["created_at"][-1]) == (201, "Team", "Z")
    assert api.post(route, data={"namespace": "Team"}).status_code == 409
    assert api.post(route, data={"namespace": "../x"}).status_code == 422
    assert made.json() == api.get(f"{route}/Team").json()
    assert made.json() in api.get(f"{route}/").json()
    Dataset(api)
    assert [api.delete(f"{route}/{name}").status_code for name in ("team", "Team", "Team")] == [409, 200, 404]


def test_a_download_has_ranges_and_is_never_a_page(api):
    dataset, page = Dataset(api), b"<script>alert(1)</script>"
    commit = dataset.upload({'a "b";é.html': page})
    head, whole = (dataset.download('a "b";é.html', method) for method in ("HEAD", "GET"))
    assert (head.content, whole.content) == (b"", page)
    for reply in (head, whole):
        assert reply.headers["content-disposition"].startswith("attachment;")
        assert {
            "content-type": "application/octet-stream",
            "x-content-type-options": "nosniff",
            "content-length": str(len(page)),
            "x-repo-commit": commit,
            "etag": f'"{hashlib.sha256(page).hexdigest()}"',
        }.items() <= reply.headers.items()
    part = dataset.download('a "b";é.html', range="bytes=8-")
    assert (part.status_code, part.content) == (206, page[8:])
    assert dataset.download('a "b";é.html', range="bytes=99-").status_code == 416
    assert dataset.download('a "b";é.html', **{"if-none-match": head.headers["etag"]}).status_code == 304
    assert dataset.download("..%2F..%2F..%2Fservice.db").headers["x-error-code"] == "EntryNotFound"


def test_a_commit_with_one_bad_path_stores_nothing(api, home):
    dataset = Dataset(api)
    dataset.upload({"file": b"", "folder/inner": b""})
    outside = ["", "..", "../x", "a/../../x", "/etc/x", "a//b", "./a", "a/", "a\\b", "C:/x", ".git/config", "a/.GIT/x"]
    unfit = ["a\0", "a\n", "\ud800", "é" * 128, "/".join(["a" * 250] * 5), "a/" * 32 + "a"]
    for path in [*outside, *unfit, "file/x", "folder", "good/x/y"]:
        assert dataset.commit(file_line("good") + file_line(path)).status_code == 422, path
    assert dataset.commit(file_line("good") + line("deletedFolder", path="fold")).status_code == 404
    assert api.post(f"{dataset.route}/commit/main?create_pr=1", content=file_line("good")).status_code == 422
    assert (dataset.paths(), drafts(home)) == (["file", "folder/inner"], [])

    swap = file_line("folder") + line("deletedFolder", path="folder/") + line("deletedFile", path="file")
    dataset.commit(swap + file_line("file/x")).raise_for_status()
    assert dataset.paths() == ["file/x", "folder"]


def test_a_revision_cannot_grow_past_its_limit(api, monkeypatch):
    monkeypatch.setattr(datastore, "MAX_FILES", 2)
    dataset = Dataset(api)
    dataset.upload({"a": b"", "b": b""})
    assert dataset.commit(file_line("c")).status_code == 413


def test_a_pin_keeps_its_version_and_fetching_links(api, home, tmp_path, monkeypatch):
    dataset, store, first = Dataset(api), api.services.data_store, {"training/a": b"first", "training2": b"", "b": b""}
    commit = dataset.upload(first)
    assert dataset.upload(first) == commit
    pins = [store.pin(dataset.url + ending) for ending in ("", "@main/training/", "/training/a")]
    assert pins[0] == f"{dataset.url}@{commit}"
    dataset.commit(file_line("training/a", b"second") + line("deletedFile", path="b")).raise_for_status()
    store.collect()
    for number, (pin, expected) in enumerate(zip(pins, [first, {"a": b"first"}, {"a": b"first"}], strict=True)):
        store.fetch(pin, tmp_path / str(number))
        assert files_in(tmp_path / str(number)) == expected
    assert (tmp_path / "1/a").samefile(*stored(home, b"first"))
    assert not (tmp_path / "1/a").stat().st_mode & 0o222

    def across_file_systems(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", across_file_systems)
    store.fetch(pins[0], tmp_path / "copied")
    store.publish(tmp_path / "copied", "hf://team/copied")
    assert api.get("/v1/hf/team/copied/resolve/main/training/a").content == b"first"

    for ending in ("-not", "@none", "/train"):
        with pytest.raises(NotFound):
            store.pin(dataset.url + ending)
    for url in ("file:///tmp/rows", "/tmp/rows", f"{api.url}/secret", f"{dataset.url}/../secret", "hf://../secret"):
        with pytest.raises(Invalid):
            store.pin(url)


def test_publishing_adds_to_a_revision_and_deleting_it_frees_the_disk(api, home, tmp_path):
    store, url = api.services.data_store, "hf://team/tuned@cust-1"
    store.publish(write_files(tmp_path / "other", {"config.json": b"shared"}), "hf://team/tuned@cust-2")
    store.publish(write_files(tmp_path / "old", {"weights": b"old weights", "notes": b"theirs"}), url)
    files = {"weights": b"new weights", "config.json": b"shared", "same.json": b"shared"}
    store.publish(write_files(tmp_path / "new", files), url)
    pinned = store.pin(url)
    store.publish(tmp_path / "new", url)
    assert store.pin(url) == pinned
    store.fetch(pinned, tmp_path / "fetched")
    files["notes"] = b"theirs"
    assert files_in(tmp_path / "fetched") == files
    assert (tmp_path / "new/weights").samefile(*stored(home, b"new weights"))

    api.delete("/v1/hf/api/models/team/tuned/branch/cust-1").raise_for_status()
    wait_for(lambda: not stored(home, b"new weights") + stored(home, b"old weights"), pause=0.02)
    assert stored(home, b"shared") and files_in(tmp_path / "fetched") == files


def test_two_servers_commit_and_collect_at_once_and_lose_nothing(api, home, no_models):
    with serving(home, database=api.services.settings.database, models=no_models) as second:
        datasets, done = [Dataset(server, "busy") for server in (api, second)], threading.Event()

        def collect():
            while not done.is_set():
                second.services.data_store.collect()

        def upload(number):
            content, passing = b"wanted again %d" % number, Dataset(api)
            passing.upload({"a": content})
            passing.delete()
            datasets[number % 2].upload({f"{number:02}": content})

        with ThreadPoolExecutor(7) as pool:
            collecting = pool.submit(collect)
            try:
                list(pool.map(upload, range(16)))
            finally:
                done.set()
            collecting.result()
    assert [datasets[0].download(f"{n:02}").content for n in range(16)] == [b"wanted again %d" % n for n in range(16)]


def test_collecting_waits_for_a_commit_that_is_under_way(api, home, monkeypatch):
    store, dataset, collecting = api.services.data_store, Dataset(api), []
    write = store.database.write

    def write_late():
        if stored(home, b"just in time") and not collecting and threading.current_thread().name.startswith("AnyIO"):
            collecting.append(threading.Thread(target=store.collect))
            collecting[0].start()
            collecting[0].join(0.3)
        return write()

    monkeypatch.setattr(store.database, "write", write_late)
    dataset.upload({"a": b"just in time"})
    collecting[0].join()
    assert dataset.download("a").content == b"just in time"


def test_a_server_on_another_database_collects_none_of_these_files(api, home, tmp_path):
    dataset = Dataset(api)
    dataset.upload({"a": b"not yours"})
    with serving(tmp_path, models=api.services.settings.models) as other:
        LocalDataStore(other.services.data_store.database, home).collect()
    assert dataset.download("a").content == b"not yours"


def test_a_full_disk_gives_507_and_the_store_then_works(api, home, monkeypatch):
    dataset, write = Dataset(api), StagingArea.write

    def write_to_a_full_disk(draft, content):
        write(draft, content[:10])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(StagingArea, "write", write_to_a_full_disk)
        reply = dataset.commit(file_line("large", bytes(5_000_000)))
    assert (reply.status_code, dataset.paths(), drafts(home)) == (507, [], [])
    assert "disk is full" in reply.headers["x-error-message"]
    nearly_full = shutil.disk_usage(home)._replace(free=1000)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: nearly_full)
        assert dataset.commit(file_line("small")).status_code == 507
        Dataset(api).delete()
    dataset.upload({"large": b"now"})
    assert dataset.download("large").content == b"now"


def test_an_upload_that_breaks_off_leaves_nothing(api, home):
    dataset = Dataset(api)

    def breaking():
        yield file_line("whole") + file_line("half", bytes(2_000_000))[:-100]
        wait_for(lambda: list(home.glob("files/*/incoming/*/next")), pause=0.02)
        raise InterruptedError

    with pytest.raises(InterruptedError):
        dataset.commit(breaking())
    wait_for(lambda: not drafts(home), pause=0.02)
    assert dataset.paths() == []


def test_sigkill_loses_no_finished_upload_and_leaves_no_half_one(tmp_path, no_models):
    home = tmp_path / "home"
    with (
        served(home, "--models", no_models, "--max-upload-gb", "0.003") as doomed,
        serving(home, models=no_models) as survivor,
    ):
        dataset = Dataset(doomed, "rows")
        dataset.upload({"finished": b"kept"})
        assert dataset.commit(iter([file_line("too large", bytes(4_000_000))])).status_code == 413

        def killing():
            yield file_line("whole") + file_line("half", bytes(2_000_000))[:-100]
            wait_for(lambda: list(home.glob("files/*/incoming/*/next")), pause=0.02)
            survivor.services.data_store.collect()
            assert len(drafts(home)) == 1  # its server lives
            doomed.process.kill()
            doomed.process.wait()

        with pytest.raises(httpx2.TransportError):
            dataset.commit(killing())
        survivor.services.data_store.collect()
        dataset = Dataset(survivor, "rows")
        assert (dataset.paths(), dataset.download("finished").content, drafts(home)) == (["finished"], b"kept", [])
