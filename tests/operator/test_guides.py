"""The guides' own commands, with the operator, the server and a job all in pods."""

import os
import re
import shutil
import signal
import subprocess

import pytest
import yaml

from tunewright.launch.kubernetes.attempt import object_name
from tunewright.launch.kubernetes.settings import PVC, VOLCANO_JOB
from tunewright.runs.folder import Run

from support import jobs
from support.kubelet import Kubelet
from support.manifests import NAME, sample
from support.namespace import Namespace
from support.outside import ROOT
from support.service import Client

IMPATIENT = "from tunewright.launch.kubernetes import pod; pod._RETRY_SECONDS = 3"
OPTION = {"training_type": "sft", "finetuning_type": "lora", "num_gpus": 1}
MODEL = {"enabled": True, "model_path": "tiny", "num_parameters": 50_000, "max_seq_length": 512}
OLD_MODELS = "finetuning-ms-models-pvc"


def commands(mention):
    """The guide's one block of shell commands that has these words."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.DOTALL)
    (block,) = [block for block in blocks if mention in block]
    return block.replace("REGISTRY", "registry.test")


@pytest.fixture(scope="module")
def kubelet(kubernetes, tmp_path_factory, checkpoint):
    """Installed beside NVIDIA's operator, as the migration guide has it."""
    cluster = Namespace(kubernetes)
    install = commands("helm install tunewright deploy/chart --skip-crds").replace("{nemo}", f"{{{cluster.name}}}")
    install = install.replace("--namespace tunewright --create-namespace", "--set operator.ownKindOnly=true")
    kubernetes.shell(install, cluster.name)
    kubernetes.kubectl("wait", "--for=condition=Established", "crd", "--all")
    models = {"models": yaml.safe_dump({"test/tiny": MODEL | {"training_options": [OPTION]}})}
    shared = {"create": True, "storageClass": "nfs", "subPath": "team/models"}
    ours = {"apiVersion": "apps.tunewright/v1alpha1", "kind": "Customizer", "metadata": {"name": "tuner"}}
    cluster.kubectl_apply(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "models"}, "data": models},
        ours | {"spec": {"modelConfig": {"name": "models"}, "trainingConfig": {"modelPVC": shared}}},
    )
    kubelet = Kubelet(cluster, tmp_path_factory.mktemp("guides") / "nodes", prelude=IMPATIENT)
    shutil.copytree(checkpoint("llama"), kubelet.volume("tuner-home") / "home/models/tiny")
    subprocess.run(["chown", "-R", "1000:2000", kubelet.volume("tuner-home")], check=True)
    with kubelet:
        kubelet.until(lambda: is_ready(cluster))
        yield kubelet
    kubernetes.helm("uninstall", "tunewright", "--namespace", cluster.name)
    cluster.delete("Customizer", "tuner")


def is_ready(cluster):
    resource = cluster.get("Customizer", "tuner")
    conditions = {one["type"]: one for one in resource.get("status", {}).get("conditions", [])}
    ready = conditions.get("Ready", {})
    return (ready.get("status"), ready.get("observedGeneration")) == ("True", resource["metadata"]["generation"])


def latest(kubelet, part):
    return next((pod for name, pod in reversed(list(kubelet.pods.items())) if part in name), None)


def test_a_job_whose_pod_gave_up_on_the_server_completes_and_its_workspace_can_be_read_and_removed(kubelet):
    cluster, server = kubelet.cluster, latest(kubelet, "tuner-")
    with Client(f"http://127.0.0.1:{kubelet.network.let_in(8000)}") as api:
        job = jobs.submit(api, jobs.upload(api), epochs=1)
        workspace = Run(kubelet.volume(object_name(job)) / "run")
        first = kubelet.until(lambda: (pod := latest(kubelet, "-train-")) and pod.phase == "Running" and pod)
        server.paused = True
        server.signal(signal.SIGKILL)
        kubelet.until(lambda: first.phase != "Running" and not is_ready(cluster))
        (container,) = cluster.get("Pod", first.name)["status"]["containerStatuses"]
        assert container["state"]["terminated"]["exitCode"] == os.EX_TEMPFAIL
        trained = workspace.events()
        assert workspace.events("end")

        server.paused = False
        kubelet.until(lambda: is_ready(cluster))
        for pod in (server, latest(kubelet, "tunewright-")):
            pod.renew_token()
        assert jobs.completed(api, job)["status_details"]["steps_completed"] == len(workspace.events("step")) == 5
        assert jobs.said(api, job).count("Restarting") == 1
    events = Run(kubelet.volume("tuner-home") / "home/jobs" / job / "run").events()
    assert events == workspace.events() and events[: len(trained)] == trained
    assert [event["event"] for event in events[len(trained) :]] == ["resume", "end"]

    rescue, _, _ = commands("rescue").replace("=ID", f"={job}").partition("kubectl cp")
    cluster.plane.shell(rescue, cluster.name)
    run = kubelet.until(lambda: (path := kubelet.pods["rescue"].view("/workspace/run")).exists() and path)
    assert Run(run).events() == events
    assert {path.stat().st_uid for path in run.rglob("*")} == {
        kubelet.pods["rescue"].spec["securityContext"]["runAsUser"]
    }
    cluster.delete("Pod", "rescue")

    cluster.plane.shell(commands("delete vcjob"), cluster.name)
    left = (VOLCANO_JOB, "Pod", PVC, "Secret", "Service")
    kubelet.until(lambda: not any(cluster.find(kind, labels="tunewright/job") for kind in left))
    assert {claim["metadata"]["name"] for claim in cluster.find(PVC)} >= {"tuner-home", "tuner-pvc"}


def test_the_old_address_is_taken_over_and_the_old_models_stay(kubelet):
    cluster, old = kubelet.cluster, sample()[0]
    cluster.kubectl_apply(old)
    uid = cluster.get("NemoCustomizer", NAME)["metadata"]["uid"]
    owned = {"ownerReferences": [{key: old[key] for key in ("apiVersion", "kind")} | {"name": NAME, "uid": uid}]}
    storage = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    cluster.create(PVC, {"metadata": owned | {"name": OLD_MODELS}, "spec": storage})
    cluster.create("Service", {"metadata": owned | {"name": NAME}, "spec": {"ports": [{"port": 8000}]}})
    before = latest(kubelet, "tuner-")

    cluster.plane.shell(commands("patch pvc").replace(" --namespace nemo", ""), cluster.name)
    kubelet.until(lambda: latest(kubelet, "tuner-") is not before and is_ready(cluster))
    assert [one["name"] for one in cluster.get("Service", NAME)["metadata"]["ownerReferences"]] == ["tuner"]
    assert "deletionTimestamp" not in cluster.get(PVC, OLD_MODELS)["metadata"]
    with Client(f"http://127.0.0.1:{kubelet.network.let_in(8000)}") as api:
        reply = api.get("/v1/customization/configs", headers={"host": f"{NAME}.{cluster.name}:8000"})
        assert [config["name"] for config in reply.json()["data"]] == ["tiny"]
