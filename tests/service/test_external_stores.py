import hashlib
import json
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import openai
import pytest

from tunewright.errors import SpecError
from tunewright.service.api import Invalid, NotFound, Unavailable
from tunewright.service.datastore import DamagedFile
from tunewright.service.external_stores import ExternalDataStore, ExternalEntityStore

from support.jobs import JOBS, request
from support.postgres import free_port
from support.service import serving
from support.stores import Dataset, files_in, write_files

SHA = "a" * 40


@pytest.fixture(scope="module")
def far(tmp_path_factory, no_models):
    with serving(tmp_path_factory.mktemp("far"), token="hidden/token", models=no_models) as client:
        client.headers["authorization"] = "Bearer hidden/token"
        yield client


@pytest.fixture(scope="module")
def near(tmp_path_factory, no_models, far):
    stores = {
        "data_store": far.url.replace("//", "//user:hidden%2Ftoken@") + "/v1/hf/",
        "entity_store": far.url.replace("//", "//hidden%2Ftoken@"),
    }
    with serving(tmp_path_factory.mktemp("near"), models=no_models, **stores) as client:
        yield client


@contextmanager
def scripted(replies):
    """A store that answers a path by its ending: with JSON, or a status and headers too. Yields its URL and a log."""
    log = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            while "transfer-encoding" in self.headers and (size := int(self.rfile.readline(), 16)):
                body += self.rfile.read(size + 2)[:-2]
            self.rfile.read(2 * ("transfer-encoding" in self.headers))
            log.append((self.path, self.headers.get("authorization"), body))
            reply = next((reply for ending, reply in replies.items() if self.path.endswith(ending)), {})
            status, headers, content = reply if isinstance(reply, tuple) else (200, {}, reply)
            self.send_response_only(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        do_GET = do_POST = do_PUT = answer

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", log
        finally:
            server.shutdown()


def entries(*paths):
    """As the hub lists them, with Git's own ids."""
    kinds = {path: "directory" if path.endswith("/") else "file" for path in paths}
    return [{"type": kind, "path": path.rstrip("/"), "size": 2, "oid": "b" * 40} for path, kind in kinds.items()]


def listing(*paths, **revision):
    return {f"/revision/{SHA}": {"sha": SHA} | revision, f"/tree/{SHA}?recursive=true": entries(*paths)}


def test_files_are_pinned_fetched_and_published(near, far, tmp_path):
    store, dataset, files = near.services.data_store, Dataset(far), {"training/é #?%.jsonl": b"{}", "empty": b""}
    commit = dataset.upload(files)
    pinned = store.pin(dataset.url)
    dataset.upload({"later": b""})
    store.fetch(pinned, tmp_path / "rows")
    assert (pinned, files_in(tmp_path / "rows")) == (f"{dataset.url}@{commit}", files)
    with pytest.raises(NotFound, match="no revision none"):
        store.pin(f"{dataset.url}@none")

    url, model = "hf://team/tuned@cust-1", {"weights": bytes(range(256)) * 10_000, 'a "b"': b"x"}
    store.publish(tmp_path / "rows", url)
    for _ in range(2):
        store.publish(write_files(tmp_path / "model", model), url)
    far.services.data_store.fetch(store.pin(url), tmp_path / "published")
    assert files_in(tmp_path / "published") == files | model


def test_our_file_routes_name_the_external_store(near, far):
    for reply in (near.post("/v1/hf/api/repos/create", json={"name": "a"}), near.get("/v1/datastore/namespaces")):
        assert (reply.status_code, reply.json()["detail"].endswith(f"Data Store at {far.url}.")) == (421, True)


def test_models_are_registered_there_and_listed_here(near, far):
    store, client = near.services.entity_store, openai.OpenAI(base_url=f"{near.url}/v1", api_key="any")
    model = {"namespace": "team", "name": "tuned@cust-1"}
    store.register(model | {"description": "Soon", "artifact": {"files_url": "x", "status": "created"}})
    assert "team/tuned@cust-1" not in [found.id for found in client.models.list()]
    for _ in range(2):
        store.register(model | {"artifact": {"files_url": "x", "status": "upload_completed"}})
    assert "team/tuned@cust-1" in [found.id for found in client.models.list()]
    assert store.model("team/tuned@cust-1") == far.get("/v1/models/team/tuned@cust-1").json()
    assert "description" not in store.model("team/tuned@cust-1")
    for _ in range(2):
        store.unregister("team/tuned@cust-1")
    assert far.get("/v1/models/team/tuned@cust-1").status_code == 404


def test_the_sdk_reaches_the_external_entity_store_through_us(near, far, sdk):
    client = sdk(near.url)
    space = client.namespaces.create().id
    made = client.datasets.create(namespace=space, name="d", files_url="hf://datasets/a/b")
    assert near.services.entity_store.dataset(f"{space}/d") == far.get(f"/v1/datasets/{space}/d").json()
    assert list(client.datasets.list(filter={"namespace": space})) == [made]
    assert client.datasets.update("d", namespace=space, description="New").description == "New"
    assert near.post("/v1/namespaces", json={"id": space}).status_code == 409
    assert near.post("/v1/datasets", json={}).status_code == 422
    assert client.namespaces.delete(space).id == space
    assert far.get(f"/v1/namespaces/{space}").status_code == 404


def test_a_name_leads_to_no_other_route(near):
    for name in ("..%2Fhealth/live", "%2E%2E/namespaces", "a/b%3Fc"):
        assert near.get(f"/v1/datasets/{name}").json()["detail"].startswith("There is no dataset")


def test_nvidia_s_models_get_openai_s_fields_and_a_loop_is_cut(tmp_path, no_models):
    model = {"name": "m", "namespace": "n", "created_at": "1970-01-02T00:00:00", "api_endpoint": {"api_key": "hidden"}}
    with (
        scripted({"/v1/models?sort=-created_at": {"data": [model]}}) as (url, _),
        serving(tmp_path, entity_store=url, models=no_models) as client,
    ):
        added = {"id": "n/m", "object": "model", "created": 86400, "owned_by": "n", "api_endpoint": {}}
        assert client.get("/v1/models").json()["data"] == [model | added]
        assert client.get("/v1/models?page=2").status_code == 503
    port = free_port()
    with serving(tmp_path, port=port, entity_store=f"http://127.0.0.1:{port}", models=no_models) as client:
        assert "no Entity Store of its own" in client.get("/v1/models").json()["detail"]


def test_a_store_that_is_away_or_refuses_us_is_named_without_its_password(far):
    with scripted({"": (500, {}, {"detail": "Bad password hidden-word"})}) as (failing, _):
        away = f"http://127.0.0.1:{free_port()}"
        for url, cause in [(away, "not answering"), (far.url, "credentials"), (failing, "Bad password")]:
            with closing(ExternalEntityStore(url.replace("//", "//me:hidden-word@"))) as store:
                with pytest.raises(Unavailable, match=f"Entity Store at {url} .*{cause}") as raised:
                    store.dataset("a/b")
                assert "hidden" not in str(raised.value)
    for url in ("me:hidden@host", "ftp://me:hidden@host", "http://me:hidden/x@host", "http://me:1/hidden@host"):
        with pytest.raises(SpecError) as raised:
            ExternalDataStore(url)
        assert "hidden" not in str(raised.value)


@pytest.mark.parametrize("names", [["../outside"], ["/outside"], ["a\\b"], [".git/config"], ["a", "a/b"]])
def test_a_store_s_file_names_are_not_trusted(tmp_path, names):
    with scripted(listing(*names)) as (url, _), closing(ExternalDataStore(url)) as store, pytest.raises(Invalid):
        store.fetch(f"hf://a/b@{SHA}", tmp_path / "inside")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("siblings", [{}, {"siblings": []}, {"siblings": [{"rfilename": "training/a.jsonl"}]}])
def test_every_page_of_the_tree_is_read_whatever_siblings_says(tmp_path, siblings):
    replies, paths = listing(**siblings), ["training/a.jsonl", "training/b.jsonl", "validation/deep/c.jsonl"]
    with scripted(replies) as (url, _), closing(ExternalDataStore(url)) as store:
        following = f'<{url}/v1/hf/api/datasets/a/b/tree/{SHA}?recursive=true&cursor=2>; rel="next"'
        replies[f"/tree/{SHA}?recursive=true"] = (200, {"link": following}, entries("training/", paths[0]))
        replies["cursor=2"] = entries(paths[1], "validation/")  # whose files it leaves to be asked for
        replies["/validation?recursive=true"] = entries("validation/deep/")
        replies["/validation/deep?recursive=true"] = entries(paths[2])
        store.fetch(f"hf://datasets/a/b@{SHA}", tmp_path / "rows")
    assert sorted(files_in(tmp_path / "rows")) == paths


def test_a_listing_that_is_cut_or_endless_and_a_damaged_file_are_refused(tmp_path):
    tree = f"/tree/{SHA}?recursive=true"
    for replies, kind, cause in [
        (listing("a", siblings=[{"rfilename": "a"}, {"rfilename": "b"}]), Invalid, "leaves out 'b'"),
        (listing() | {tree: (200, {"link": '<?recursive=true>; rel="next"'}, [])}, Unavailable, "Check its address"),
        (listing() | {tree: [entries("a")[0] | {"lfs": {"oid": "c" * 64}}]}, DamagedFile, "a of hf://a/b.* is damaged"),
    ]:
        with scripted(replies) as (url, _), closing(ExternalDataStore(url)) as store, pytest.raises(kind, match=cause):
            store.fetch(f"hf://a/b@{SHA}", tmp_path / "rows")
        assert not list(tmp_path.iterdir())


def test_a_download_that_breaks_off_leaves_no_folder(tmp_path):
    replies = listing("short") | {"short": (200, {"content-length": "99"}, "")}
    with scripted(replies) as (url, _), closing(ExternalDataStore(url)) as store, pytest.raises(Unavailable):
        store.fetch(f"hf://a/b@{SHA}", tmp_path / "rows")
    assert not list(tmp_path.iterdir())


def test_large_files_go_by_lfs_and_no_token_goes_astray(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "for-the-hub")
    pointer = {"oid": hashlib.sha256(b"weights").hexdigest(), "size": 7}
    with scripted({"/object": "weights"}) as (bucket, bucket_log):
        actions = {"upload": {"href": f"{bucket}/object"}, "verify": {"href": "/verify"}}
        replies = listing(".gitattributes", "large") | {
            "/preupload/1": {"files": [{"path": "large", "uploadMode": "lfs"}]},
            "/a/b.git/info/lfs/objects/batch": {"objects": [pointer | {"actions": actions}]},
            "/large": (302, {"location": f"{bucket}/object"}, ""),
        }
        with scripted(replies) as (url, log), closing(ExternalDataStore(url.replace("//", "//own@"))) as store:
            store.publish(write_files(tmp_path / "model", {"large": b"weights"}), "hf://a/b@1")
            verified, committed = log[-2][2], log[-1][2].splitlines()[1:]
            store.fetch(f"hf://a/b@{SHA}/large", tmp_path / "fetched")
    assert json.loads(verified) == pointer
    assert list(map(json.loads, committed)) == [
        {"key": "lfsFile", "value": {"path": "large", "algo": "sha256"} | pointer}
    ]
    assert files_in(tmp_path / "fetched") == {"large": b'"weights"'}
    assert bucket_log == [("/object", None, b"weights"), ("/object", None, b"")]
    assert {authorization for _, authorization, _ in log} == {"Bearer own"}


def test_a_job_never_follows_a_dataset_s_own_address(tmp_path, tiny_models):
    with scripted({}) as (url, log), serving(tmp_path, models=tiny_models) as api:
        for fields, cause in [
            ({"files_url": f"{url}/rows.jsonl"}, "does not fetch http:// URLs"),
            ({"hf_endpoint": url}, "hf_endpoint is never fetched"),
            ({"hf_endpoint": f"{url}/v1/hf"}, "The Data Store has no repository"),
        ]:
            dataset = api.post("/v1/datasets", json={"files_url": "hf://datasets/a/b"} | fields).json()
            assert cause in api.post(JOBS, json=request(dataset["name"])).text
    assert log == []
