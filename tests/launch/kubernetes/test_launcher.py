"""The launcher under the server's own rights, on a real API server. No pod runs: the tests write their statuses."""

import errno
import json
import os
import random
import re
import socket
import sys

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tunewright.errors import DISK_FULL_STATUS, RANK_KILLED_STATUS, RunError, SpecError, Unanswered
from tunewright.launch.kubernetes import client, launcher
from tunewright.launch.kubernetes import pod as in_pod
from tunewright.launch.kubernetes.attempt import object_name
from tunewright.launch.kubernetes.client import KubernetesClient
from tunewright.launch.kubernetes.launcher import job_state
from tunewright.launch.kubernetes.pod import CALLBACK_PREFIX, TOKEN_VARIABLE, URL_VARIABLE, CallbackClient, Uploader
from tunewright.launch.kubernetes.settings import NEEDS_GPU, PVC, SERVER_RULES, VOLCANO_JOB, Cluster
from tunewright.runs.folder import MARKER, Run, RunWriter
from tunewright.service.jobs import outputs
from tunewright.service.jobs.commands import Commands
from tunewright.training import hardware

from support import jobs, volcano
from support.kubernetes import eventually
from support.namespace import Namespace
from support.postgres import free_port
from support.service import Client, serving

TRACKER = {"name": "MLFLOW_TRACKING_TOKEN", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "mlflow"}}}
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def zone(name):
    return {REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": [{"key": name, "operator": "Exists"}]}]}}


class Service:
    def __init__(self, api, cluster, home):
        self.api, self.cluster, self.home = api, cluster, home
        self.commands: Commands = api.services.commands

    def submit(self, nodes=1, files=None, **config):
        option = {"training_type": "sft", "finetuning_type": "lora", "micro_batch_size": 1, "num_gpus": 2}
        config |= {"target": "test/tiny", "max_seq_length": 64, "training_options": [option | {"num_nodes": nodes}]}
        name = self.api.post("/v1/customization/configs", json=config).raise_for_status().json()["name"]
        return jobs.submit(self.api, jobs.upload(self.api, files), f"default/{name}")

    def find(self, kind, job):
        return self.cluster.find(kind, labels=f"tunewright/job={job}")

    def pods(self, job, step="train", count=1):
        def waiting():
            volcano.play(self.cluster)
            pods = [pod for pod in self.find("Pod", job) if pod["status"]["phase"] == "Pending"]
            return len(pods := [pod for pod in pods if f"-{step}-" in pod["metadata"]["name"]]) == count and pods

        return eventually(waiting)

    def end(self, pod, code):
        status = ended(code)["status"]
        status["containerStatuses"][0] |= {"image": "i", "imageID": "", "ready": False, "restartCount": 0}
        self.cluster.set_status("Pod", pod["metadata"]["name"], **status)

    def says(self, job, pattern):
        def last():
            return self.api.get(f"{jobs.JOBS}/{job}/status").json()["status_logs"][-1].get("detail") or ""

        eventually(lambda: re.search(pattern, last()), 30)

    def variables(self, pod):
        return self.cluster.secret(pod["spec"]["containers"][0]["envFrom"][0]["secretRef"]["name"])

    def link(self, pod, monkeypatch):
        for name in (URL_VARIABLE, TOKEN_VARIABLE):
            monkeypatch.setenv(name, self.variables(pod)[name])


def ended(code, time="2999-01-01T00:00:00Z", name="run", **more):
    state = {"terminated": {"exitCode": code, "finishedAt": time, **more}}
    status = {"phase": "Failed" if code else "Succeeded", "containerStatuses": [{"name": name, "state": state}]}
    return {"metadata": {"name": "p"}, "status": status}


@pytest.fixture(scope="module")
def account(kubernetes):
    cluster, named = Namespace(kubernetes), {"metadata": {"name": "server"}}
    rbac = {"apiVersion": "rbac.authorization.k8s.io/v1", **named}
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "server"}
    subject = {"kind": "ServiceAccount", "name": "server", "namespace": cluster.name}
    cluster.kubectl_apply(
        {"apiVersion": "v1", "kind": "ServiceAccount", **named},
        rbac | {"kind": "Role", "rules": SERVER_RULES},
        rbac | {"kind": "RoleBinding", "roleRef": role, "subjects": [subject]},
    )
    return cluster, kubernetes.kubeconfig_of(cluster.name, "server")


@pytest.fixture(scope="module")
def service(account, tmp_path_factory, checkpoint):
    (cluster, kubeconfig), folder, port = account, tmp_path_factory.mktemp("service"), free_port()
    settings = {
        **{"namespace": cluster.name, "callback_url": f"http://127.0.0.1:{port}", "image": "registry.test/ours"},
        "env": [TRACKER],
        **{"ttl_seconds": 0, "models": {"claim": "models", "sub_path": "sub"}, "node_selector": {"pool": "gpu"}},
        **{"affinity": {"nodeAffinity": zone("ours")}, "network_env": [{"name": "NCCL_IB_SL", "value": "0"}]},
    }
    (folder / "cluster.yaml").write_text(yaml.safe_dump(settings))
    option = {"training_type": "sft", "finetuning_type": "lora", "num_gpus": 1}
    model = {"model_uri": str(checkpoint("llama")), "num_parameters": 1, "max_seq_length": 64}
    (folder / "models.yaml").write_text(yaml.safe_dump({"test/tiny": model | {"training_options": [option]}}))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("KUBECONFIG", str(kubeconfig))
        monkeypatch.setenv("PGPASSWORD", "hidden")
        monkeypatch.setenv(TRACKER["name"], "hidden")
        monkeypatch.setattr(launcher, "_POLL_SECONDS", 0)
        jobs.mime_commands(monkeypatch)
        options = {"models": folder / "models.yaml", "kubernetes": folder / "cluster.yaml", "max_upload_gb": 0.001}
        with serving(folder / "home", port=port, token="admin", **options) as api:
            api.headers["authorization"] = "Bearer admin"
            yield Service(api, cluster, folder / "home")


def test_the_reason_for_waiting_and_a_cancel_reach_the_api(service):
    job, cluster = service.submit(nodes=2), service.cluster
    service.says(job, "has 0 of 2 pods. The PVC .* is not bound. .* offers ReadWriteMany")
    (claim,), (pod, _) = service.find(PVC, job), service.pods(job, count=2)
    assert claim["spec"]["accessModes"] == ["ReadWriteMany"]
    subject = {"uid": claim["metadata"]["uid"], "namespace": cluster.name}
    cluster.create(
        "Event", {"metadata": {"name": "e"}, "involvedObject": subject, "type": "Warning", "message": "No NFS"}
    )
    name, condition = pod["metadata"]["name"], {"type": "PodScheduled", "status": "False", "message": "0/3 have a GPU"}
    cluster.set_status("Pod", name, conditions=[condition])
    service.says(job, "is unschedulable: 0/3 have a GPU. .* not bound: No NFS")
    waiting = {"name": "fetch", "state": {"waiting": {"reason": "ImagePullBackOff", "message": "no such image"}}}
    cluster.set_status("Pod", name, conditions=[], initContainerStatuses=[waiting])
    service.says(job, "ImagePullBackOff: no such image")

    (main,) = pod["spec"]["containers"]
    assert main["resources"]["limits"] == {"nvidia.com/gpu": "2"}
    assert {"name": "NCCL_IB_SL", "value": "0"} in main["env"]
    assert {"name": NEEDS_GPU, "value": "1"} in main["env"] and TRACKER in main["env"]
    (first,) = pod["spec"]["initContainers"]
    assert [one["name"] for one in first["env"]] == [URL_VARIABLE, TOKEN_VARIABLE] and "envFrom" not in first
    assert {"name": "models", "emptyDir": {}} in pod["spec"]["volumes"]  # two nodes cannot share the claim
    assert "hidden" not in str(service.variables(pod))
    assert service.variables(pod)[TOKEN_VARIABLE] not in json.dumps(service.find(VOLCANO_JOB, job))
    service.api.post(f"{jobs.JOBS}/{job}/cancel").raise_for_status()
    eventually(lambda: not any(service.find(kind, job) for kind in (VOLCANO_JOB, "Pod", "Secret")))


def test_a_pod_spec_narrows_the_choice_of_nodes_and_gains_nothing(service):
    asked = {
        "annotations": {"nmp/kind": "tuning", "iam.amazonaws.com/role": "admin"},
        "node_selectors": {"pool": "system", "disk": "fast"},
        "node_affinity": zone("theirs"),
        "tolerations": [{"key": "team", "operator": "Exists"}, {"operator": "Exists"}],
    }
    job = service.submit(pod_spec=asked)
    (pod,) = service.pods(job)
    assert pod["metadata"]["annotations"] == {"nmp/kind": "tuning"}
    assert pod["spec"]["nodeSelector"] == {"pool": "gpu", "disk": "fast"}
    assert [one["key"] for one in pod["spec"]["tolerations"] if "kubernetes.io" not in one["key"]] == ["team"]
    (term,) = pod["spec"]["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]
    assert [one["key"] for one in term["matchExpressions"]] == ["ours", "theirs"]
    (mount,) = [one for one in pod["spec"]["containers"][0]["volumeMounts"] if one["name"] == "models"]
    assert (mount["readOnly"], mount["subPath"].rpartition("/")[0]) == (True, "sub/tunewright")
    warnings = str(service.api.post(f"{jobs.JOBS}/{job}/cancel").json()["warnings"])
    assert "the annotation iam.amazonaws.com/role, the node selector pool, the toleration of every taint" in warnings


def test_pods_exchange_files_and_the_result_is_published_before_the_clean_up(
    service, tmp_path, monkeypatch, checkpoint
):
    files = {"training/rows.jsonl": jobs.lines(jobs.ROWS), "images/é %?#.png": b"x" * 999, "empty": b""}
    job, cleaning = (
        service.submit(files=files),
        (service.api.services.jobs, service.commands._kubernetes, service.home),
    )
    (pod,), there = service.pods(job), service.home / "jobs" / job
    service.link(pod, monkeypatch)
    (tmp_path / ".data.partial/training").mkdir(parents=True)
    (tmp_path / ".data.partial/training/rows.jsonl").write_bytes(files["training/rows.jsonl"][:50])
    monkeypatch.setattr(in_pod.signal, "signal", lambda *_: None)
    in_pod.fetch(tmp_path, tmp_path / "models")
    assert {name: (tmp_path / "data" / name).read_bytes() for name in files} == files
    (weights,) = tmp_path.glob("models/*/model.safetensors")
    assert weights.read_bytes() == (checkpoint("llama") / weights.name).read_bytes()

    service.link(pod, monkeypatch)
    uploader, run, chance = Uploader(CallbackClient(), tmp_path), Run(tmp_path / "run"), random.Random(0)
    run.path.mkdir()
    for turn in range(20):
        if chance.random() < 0.3:  # as a resume does
            (run.path / "events.jsonl").write_text("".join(f"{json.dumps(e)}\n" for e in run.events()[: turn // 3]))
        RunWriter(run).log("checkpoint", step=turn)
        uploader.send_run()
        assert Run(there / "run").events() == run.events()
    uploader.buffer_log(b"a line\n")
    uploader.send_log()
    assert service.api.get(f"{jobs.JOBS}/{job}/container-logs").json()["entries"][job]["logs"]["train"] == "a line\n"

    service.end(pod, 0)
    (pod,) = service.pods(job, "export")
    assert not pod["spec"]["containers"][0]["resources"] and NEEDS_GPU not in str(pod)
    assert "nvidia.com/gpu" in [one["key"] for one in pod["spec"]["tolerations"]]
    with pytest.raises(RunError, match="401"):
        uploader._server.log(b"late")
    outputs.remove_old_workspaces(*cleaning)
    assert "deletionTimestamp" not in service.find(PVC, job)[0]["metadata"]
    service.link(pod, monkeypatch)
    monkeypatch.setattr(in_pod, "CHUNK_BYTES", 1000)
    (tmp_path / "output").mkdir()
    (tmp_path / "output/weights").write_bytes(content := chance.randbytes(3500))
    Uploader(CallbackClient(), tmp_path).send_output()
    service.end(pod, 0)
    repository = jobs.completed(service.api, job)["output_model"].partition("@")[0]
    outputs.remove_old_workspaces(*cleaning)
    eventually(lambda: not any(service.find(kind, job) for kind in (PVC, VOLCANO_JOB, "Pod", "Secret")))
    assert service.api.get(f"/v1/hf/{repository}/resolve/{job}/weights", follow_redirects=True).content == content


def test_a_token_reaches_only_its_own_step_and_within_limits(service):
    job, other = service.submit(), service.submit()
    service.end(service.pods(job)[0], 0)
    service.pods(other)
    variables = service.variables(service.pods(job, "export")[0])
    with Client(variables[URL_VARIABLE], headers={"authorization": f"Bearer {variables[TOKEN_VARIABLE]}"}) as pod:

        def put(name, offset=0, size=1):
            return pod.put("files", params={"name": name, "offset": offset}, content=b"x" * size).status_code

        assert [put("output/a"), put("output/a", 1), put("output/a", 1), put("output/a", 9)] == [204, 204, 204, 409]
        assert [put("output/a/b"), put("output/big", size=2**23), put("run/report.html", size=2**24 + 1)] == [
            409,
            413,
            413,
        ]
        for name in ("spec.yaml", "wandb.key", "output/../spec.yaml", f"../{other}/output/a", "run/.lock", "output/"):
            assert put(name) == 403, name
        for name in ("../spec.yaml", str(service.home / "home.json"), "training", "x" * 999):
            assert pod.get("inputs/data", params={"name": name}).status_code == 404, name
        for path in (f"{CALLBACK_PREFIX}/{other}/train/inputs", f"{CALLBACK_PREFIX}/{job}/train/inputs", jobs.JOBS):
            assert pod.get(service.api.url + path).status_code == 401
        assert service.api.get(f"{variables[URL_VARIABLE]}/inputs").status_code == 401
    for one in (job, other):
        service.api.post(f"{jobs.JOBS}/{one}/cancel")


def test_without_volcano_a_plain_job_restarts_after_an_eviction_and_fails_of_its_own_error(service, monkeypatch):
    monkeypatch.setitem(client.RESOURCES, VOLCANO_JOB, ("batch.volcano.sh/absent", "jobs"))
    job = service.submit(nodes=2)
    first = service.pods(job, count=2)
    (name,) = [one["metadata"]["name"] for one in service.find("Service", job)]
    hosts = sorted(f"{pod['spec']['hostname']}.{pod['spec']['subdomain']}" for pod in first)
    assert {"name": "MASTER_ADDR", "value": hosts[0]} in first[0]["spec"]["containers"][0]["env"]
    service.cluster.evict(first[1]["metadata"]["name"])
    eventually(lambda: "Restarting" in jobs.said(service.api, job))
    second = service.pods(job, count=2)
    assert not service.cluster.get("Job", name)
    service.link(second[0], monkeypatch)
    CallbackClient().log(b"Error: The loss is not finite.\n")
    for pod in second:
        service.end(pod, 2)
    assert jobs.until(service.api, job)["status_details"]["status_logs"][-1]["detail"] == "The loss is not finite."


def test_a_full_workspace_fails_the_job_and_is_kept_while_it_has_a_checkpoint(service, monkeypatch, tmp_path):
    job, ledger = service.submit(), service.api.services.jobs
    (tmp_path / "marker").write_text("3")
    for _ in range(2):
        (pod,) = service.pods(job)
        service.link(pod, monkeypatch)
        (line := CallbackClient()).log(b"Error: No space left on device.\n")
        list(line.upload(f"run/{MARKER}", tmp_path / "marker"))
        service.end(pod, DISK_FULL_STATUS)
    last = jobs.until(service.api, job)["status_details"]["status_logs"][-1]
    assert "workspacePVC.size" in last["detail"]

    def is_kept():
        outputs.remove_old_workspaces(ledger, service.commands._kubernetes, service.home)
        return job in service.commands._kubernetes.workspaces()

    eventually(lambda: ledger.get(job).stage == "kept")
    assert is_kept()
    assert not outputs._is_worth_keeping(ledger.get(job), tmp_path)  # a home with no checkpoint
    with ledger.editing(job) as (stored, _):
        stored.status = "cancelled"
    assert is_kept()
    service.api.delete(f"{jobs.JOBS}/{job}/files").raise_for_status()
    assert not is_kept()


def test_a_full_quota_holds_up_new_jobs_and_not_those_that_have_their_volume(service):
    job, quotas, full = service.submit(), "ResourceQuota", {"persistentvolumeclaims": "1"}
    (pod,) = service.pods(job)
    service.cluster.create(quotas, {"metadata": {"name": "full"}, "spec": {"hard": full}})
    try:
        service.cluster.set_status(quotas, "full", hard=full, used=full)
        eventually(lambda: "exceeded quota" in trial_pvc(service.cluster))
        service.says(other := service.submit(), "exceeded quota")
        service.end(pod, 0)
        service.pods(job, "export")
    finally:
        service.cluster.delete(quotas, "full")
    service.pods(other)
    for one in (job, other):
        service.api.post(f"{jobs.JOBS}/{one}/cancel")


def trial_pvc(cluster):
    """The API server's refusal, if any."""
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "trial"}, "spec": spec}
    flags = "--namespace", cluster.name, "--dry-run=server", "--filename=-"
    return cluster.plane.kubectl("create", *flags, input=json.dumps(claim), check=False).stderr


def test_pods_give_up_on_a_server_that_has_gone(monkeypatch, tmp_path):
    monkeypatch.setattr(in_pod, "_RETRY_SECONDS", 0)
    monkeypatch.setattr(in_pod.signal, "signal", lambda *_: None)
    monkeypatch.setattr(in_pod, "COMMAND", ["echo"])
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv(URL_VARIABLE, f"http://127.0.0.1:{deaf.getsockname()[1]}")
        monkeypatch.setenv(TOKEN_VARIABLE, "token")
        assert in_pod.run(tmp_path, 1, ["done"]) == os.EX_TEMPFAIL
        monkeypatch.setenv(TOKEN_VARIABLE, "token")
        with pytest.raises(SystemExit, match=str(os.EX_TEMPFAIL)):
            in_pod.fetch(tmp_path, tmp_path)


def test_a_pod_that_holds_gpus_does_not_fall_back_on_the_cpu(monkeypatch):
    monkeypatch.setattr(hardware.torch.cuda, "is_available", lambda: False)
    assert hardware.choose_device("auto").type == "cpu"
    monkeypatch.setenv(NEEDS_GPU, "1")
    with pytest.raises(RunError, match="driver"):
        hardware.choose_device("auto")


def test_a_submission_that_is_cut_short_anywhere_makes_one_job(service, monkeypatch):
    create, made = KubernetesClient.create, set()

    def create_and_lose_the_reply(api, kind, body):
        create(api, kind, body)
        if kind not in made:
            made.add(kind)
            raise Unanswered("Kubernetes is not answering.")

    monkeypatch.setattr(KubernetesClient, "create", create_and_lose_the_reply)
    job = service.submit()
    service.says(job, "has 0 of 1 pods")
    assert [len(service.find(kind, job)) for kind in (PVC, "Secret", VOLCANO_JOB)] == [1, 1, 1]
    service.api.post(f"{jobs.JOBS}/{job}/cancel")


def test_an_object_that_kubernetes_refuses_fails_the_job(service, monkeypatch):
    own = service.commands._kubernetes
    monkeypatch.setattr(own, "cluster", own.cluster.model_copy(update={"tolerations": ({"kee": "gpu"},)}))
    job = service.submit()
    assert jobs.until(service.api, job)["status"] == "failed"
    service.says(job, "unknown field .*kee")


RUNNING = {"metadata": {"name": "q"}, "status": {"phase": "Running"}}


@pytest.mark.parametrize(
    ("pods", "phase", "reason"),
    [
        ([ended(0), RUNNING], "running", ""),
        ([ended(2), RUNNING], "running", ""),
        ([ended(2, "2020-01-01T00:00:00Z"), RUNNING], "interrupted", "did not answer"),
        ([ended(2), ended(137, reason="OOMKilled")], "interrupted", "out of memory"),
        ([ended(143), ended(0)], "interrupted", "signal 15"),
        ([ended(2), ended(75)], "interrupted", "lost contact"),
        ([ended(2, name="fetch", message="Error: No room.\n"), RUNNING], "failed", "its files: No room"),
        ([RUNNING | {"status": {"phase": "Failed", "reason": "Evicted"}}, ended(2)], "interrupted", "Evicted"),
    ],
)
def test_an_error_is_told_from_a_mishap(pods, phase, reason):
    state = job_state({"metadata": {}}, pods, 2)
    assert (state.phase, reason in state.reason) == (phase, True)


@pytest.mark.parametrize(
    ("pods", "phase", "failure"),
    [
        ([ended(2), ended(2)], "failed", "error"),
        ([ended(2, "2020-01-01T00:00:00Z"), ended(DISK_FULL_STATUS)], "failed", "disk_full"),
        ([ended(2), ended(RANK_KILLED_STATUS)], "failed", "killed"),
        ([ended(DISK_FULL_STATUS, name="fetch"), RUNNING], "failed", "disk_full"),
        ([ended(DISK_FULL_STATUS), ended(os.EX_TEMPFAIL)], "interrupted", "disk_full"),
        ([ended(2), ended(137, reason="OOMKilled")], "interrupted", "killed"),
        ([ended(2), ended(os.EX_TEMPFAIL)], "interrupted", None),
        ([ended(2, message="Error: No space left on device."), ended(2)], "failed", "error"),
    ],
)
def test_the_kind_of_a_failure_comes_from_exit_statuses(pods, phase, failure):
    state = job_state({"metadata": {}}, pods, 2)
    assert (state.phase, state.failure) == (phase, failure)


def test_both_containers_report_a_full_disk_in_their_exit_status(service, monkeypatch, tmp_path):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (pod,) = service.pods(job := service.submit())
    service.link(pod, monkeypatch)
    monkeypatch.setattr(in_pod.signal, "signal", lambda *_: None)
    monkeypatch.setattr(CallbackClient, "download", full)
    with pytest.raises(SystemExit, match=str(DISK_FULL_STATUS)):
        in_pod.fetch(tmp_path, tmp_path / "models")

    service.link(pod, monkeypatch)
    script = "from tunewright.errors import DiskFull, exit_status; raise SystemExit(exit_status(DiskFull()))"
    monkeypatch.setattr(in_pod, "COMMAND", [sys.executable, "-c"])
    assert in_pod.run(tmp_path, 1, [script]) == DISK_FULL_STATUS
    service.api.post(f"{jobs.JOBS}/{job}/cancel")


@given(st.binary(max_size=80).map(lambda raw: raw.decode("latin-1")))
def test_any_id_gives_a_valid_name_of_its_own(job_id):
    assert re.fullmatch(r"[a-z][a-z0-9-]{,62}", f"{object_name(job_id)}-train-abcdef-worker-99999")
    assert object_name(job_id + "a") != object_name(job_id + "A")


@given(st.binary(max_size=40) | st.lists(st.sampled_from(b"{}[]:-&*!, \nab1"), max_size=40).map(bytes))
def test_a_bad_file_of_settings_is_refused_by_name(tmp_path_factory, content):
    (file := tmp_path_factory.getbasetemp() / "cluster.yaml").write_bytes(content)
    with pytest.raises(SpecError, match=r"cluster\.yaml"):
        Cluster.load(file)


def test_an_eviction_is_named_though_another_pod_has_already_followed_it():
    ended = {"name": "run", "state": {"terminated": {"exitCode": 143}}}
    master = {"metadata": {"name": "master"}, "status": {"phase": "Failed", "containerStatuses": [ended]}}
    worker = {
        "metadata": {"name": "worker", "deletionTimestamp": "2026-01-01T00:00:00Z"},
        "status": {"phase": "Running"},
    }
    assert job_state({"metadata": {}}, [master, worker], 2).reason == "the pod worker was evicted or deleted"
    assert job_state({"metadata": {}}, [master], 2).reason == "one of its pods was evicted or deleted"
    assert job_state({"metadata": {}}, [master], 1).reason == "the pod master got signal 15"
