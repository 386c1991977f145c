"""A two-node job from NVIDIA's SDK, on the objects that the operator makes of NVIDIA's sample."""

import json
import shutil
import signal
import subprocess
from contextlib import suppress

import httpx2
import psycopg
import pytest
import yaml
from huggingface_hub import HfApi
from safetensors.torch import load

from tunewright.launch.kubernetes.attempt import object_name
from tunewright.launch.kubernetes.settings import PVC, VOLCANO_JOB
from tunewright.runs.folder import Run

from support import clients
from support.jobs import ROWS, lines
from support.kubelet import Kubelet
from support.manifests import NAME, plan, sample, secret
from support.namespace import Namespace
from support.postgres import postgres
from support.service import Client

HOME, STEPS = "/var/lib/tunewright/home", 40
OPTION = {"training_type": "sft", "finetuning_type": "lora", "num_gpus": 1, "num_nodes": 2, "micro_batch_size": 1}
MODEL = {"enabled": True, "model_path": "tiny", "num_parameters": 50_000, "max_seq_length": 512}


@pytest.fixture
def kubelet(kubernetes, tmp_path, checkpoint):
    """The sample, with a tiny model, a class that nodes can share, and none of NVIDIA's other services."""
    cluster = Namespace(kubernetes)
    alone = {"datastore": None, "entitystore": None, "mlflow": None, "otel": {"enabled": False}}
    resource, *maps = sample(**alone, trainingConfig={"workspacePVC": {"storageClass": "nfs"}})
    resource["metadata"]["namespace"], database = cluster.name, resource["spec"]["databaseConfig"]
    catalogue = next(one for one in maps if "models" in one["data"])
    catalogue["data"]["models"] = yaml.safe_dump({"test/tiny": MODEL | {"training_options": [OPTION]}})
    made = plan(resource, *maps, password := secret(password="hidden-password"))
    for child in made.children:
        del child["metadata"]["ownerReferences"]
    cluster.kubectl_apply(password, *made.pvcs, *made.children)

    with postgres() as server:
        with psycopg.connect(f"postgresql://test@127.0.0.1:{server.port}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE USER {database['credentials']['user']}")
            connection.execute(f"CREATE DATABASE {database['databaseName']} OWNER {database['credentials']['user']}")
        kubelet = Kubelet(cluster, tmp_path / "nodes", hosts=[database["host"]])
        kubelet.network.let_out(database["port"], server.port)
        shutil.copytree(checkpoint("llama"), kubelet.volume(f"{NAME}-home") / "home/models/tiny")
        subprocess.run(["chown", "-R", "1000:2000", kubelet.volume(f"{NAME}-home")], check=True)
        with kubelet:
            yield kubelet


def test_a_two_node_job_survives_an_eviction_and_a_dead_server(kubelet):
    cluster, url = kubelet.cluster, f"http://127.0.0.1:{kubelet.network.let_in(8000)}"

    def is_ready():
        with suppress(httpx2.TransportError), Client(url) as api:
            return api.get("/v1/health/ready").is_success

    def going(condition):
        status = jobs.status(job.id)
        assert status.status != "failed", (status.status_logs, kubelet.logs())
        return condition(status)

    def pods(suffix):
        return [pod for name, pod in kubelet.pods.items() if name.endswith(suffix) and "-train-" in name]

    kubelet.until(is_ready)
    nemo, hub = clients.sdk("1.5.0")(url), HfApi(endpoint=f"{url}/v1/hf", token=False)
    jobs, (server,) = nemo.customization.jobs, kubelet.pods.values()
    hub.create_repo("team/costs", repo_type="dataset")
    for path, rows in ("training/training.jsonl", ROWS), ("validation/validation.jsonl", ROWS[:4]):
        hub.upload_file(path_or_fileobj=lines(rows), path_in_repo=path, repo_id="team/costs", repo_type="dataset")
    nemo.datasets.create(name="costs", namespace="team", files_url="hf://datasets/team/costs")
    asked = {"finetuning_type": "lora", "epochs": STEPS // 5, "batch_size": 4, "learning_rate": 0.01}
    job = jobs.create(config="test/tiny", dataset="team/costs", output_model="team/tuned", hyperparameters=asked)
    workspace = Run(kubelet.volume(object_name(job.id)) / "run")

    kubelet.until(lambda: going(lambda _: pods("worker-0")))
    (first,), (worker,) = cluster.find(VOLCANO_JOB), pods("worker-0")
    assert (first["spec"]["minAvailable"], first["spec"]["schedulerName"]) == (2, "volcano")
    kubelet.until(lambda: workspace.events("step") or worker.phase == "Failed", pause=0.01)
    with worker.frozen():
        assert {path.name for path in worker.view(HOME).glob("*/*")} == {"tiny", job.id}
        assert not worker.view(f"{HOME}/jobs/{job.id}/train").exists()
        with pytest.raises(OSError, match="Read-only"):
            worker.view(f"{HOME}/models/tiny/new").touch()
        cluster.evict(worker.name)
        kubelet.until(lambda: worker.told and going(lambda status: status.steps_completed))

    kubelet.until(lambda: going(lambda _: len(pods("master-0")) == 2 and pods("master-0")[1].phase == "Running"))
    saved = workspace.last_step
    assert 0 < saved < STEPS
    assert going(lambda status: status.steps_completed) == saved
    kubelet.until(lambda: pods("worker-0")[1].phase == "Running")
    server.paused = True
    server.signal(signal.SIGKILL)
    kubelet.until(lambda: workspace.events("end"))
    server.paused = False
    kubelet.until(is_ready)
    kubelet.until(lambda: going(lambda status: status.status == "completed"))

    status, events = jobs.status(job.id), Run(kubelet.volume(f"{NAME}-home") / "home/jobs" / job.id / "run").events()
    assert (status.steps_completed, status.percentage_done) == (STEPS, 100)
    (restart,) = [entry.detail for entry in status.status_logs if entry.message == "Restarting"]
    assert "evicted" in restart
    assert f"from step {saved}." in restart
    assert events == workspace.events()
    assert [(one["step"], one["world_size"]) for one in workspace.events("resume")] == [(saved, 2)]
    assert [one["step"] for one in workspace.events("step")] == list(range(1, STEPS + 1))
    assert workspace.events("validation")[-1]["loss"] < workspace.events("validation")[0]["loss"]
    log = jobs.container_logs(job.id).entries[job.id].logs["train"]
    assert f"step {STEPS}/{STEPS}" in log
    assert "c10d" not in log

    with Client(url) as api:
        adapter = api.get(
            f"/v1/hf/team/tuned/resolve/{job.id}/adapter_model.safetensors", follow_redirects=True
        ).content
    assert adapter == (workspace.path.parent / "output/adapter_model.safetensors").read_bytes()
    assert any(tensor.any() for name, tensor in load(adapter).items() if "lora_B" in name)
    assert cluster.get(PVC, object_name(job.id))  # for the sample's hour
    assert len(cluster.find("Secret", labels="!lease")) == 1
    assert "hidden-password" not in json.dumps(cluster.find("Pod")) + kubelet.logs()
