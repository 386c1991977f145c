"""`tunewright operator` as the chart installs it, under its own service account, on a real API server."""

import json
import os
import subprocess
import uuid

import pytest

from tunewright.launch.kubernetes.client import RESOURCES, KubernetesClient
from tunewright.launch.kubernetes.settings import PVC
from tunewright.operator.desired import CHILD_KINDS

from support.kubernetes import eventually
from support.manifests import (
    CHART,
    IMAGE,
    NAME,
    RELEASES,
    SECRETS,
    container,
    documents,
    everything,
    sample,
    secret,
)
from support.namespace import Namespace
from support.outside import command_after, shared

USER = "system:serviceaccount:operators:tunewright"
MODELS, FINALIZER = "finetuning-ms-models-pvc", "finalizer.nemocustomizer.apps.nvidia.com"
WITHOUT_GRACE = "from tunewright.operator import controller; controller._GRACE *= 0"


class Operator:
    def __init__(self, plane, log):
        self.plane, self.log, image = plane, log, IMAGE.split(":")
        options = [
            "--namespace=operators",
            "--create-namespace",
            "--set=image.repository={},image.tag={}".format(*image),
        ]
        plane.helm("upgrade", "--install", "tunewright", CHART, "--skip-crds", *options)
        own = container(KubernetesClient(plane.http, "operators").get("Deployment", "tunewright"))
        self._command = [*command_after(WITHOUT_GRACE), *own["command"][1:], *own["args"]]
        self._variables = os.environ | {"KUBECONFIG": str(plane.kubeconfig_of("operators", "tunewright"))}

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self._command, env=self._variables, stdout=log, stderr=log)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Team:
    """A namespace that admits only pods of the restricted standard, and a resource in it."""

    def __init__(self, plane, namespace):
        self.plane, self.namespace, self.api, self.kind = plane, namespace, Namespace(plane, namespace), None

    def kubectl(self, *arguments, **options):
        return self.plane.kubectl("--namespace", self.namespace, *arguments, **options)

    def apply(self, *objects):
        """The resource goes last, so that its first pass finds the rest."""
        placed = [one | {"metadata": one["metadata"] | {"namespace": self.namespace}} for one in objects]
        self.kind = next((one["kind"] for one in objects if "Customizer" in one["kind"]), self.kind)
        self.plane.apply(*sorted(placed, key=lambda one: "Customizer" in one["kind"]))

    def get(self, kind, name=NAME):
        return self.api.get(kind, name)

    def edit(self, kind, name=NAME, **changes):
        self.api.patch(self.api.path(kind, name), changes)

    def nudge(self):
        """Brings the next pass forward."""
        self.edit(self.kind, metadata={"labels": {"nudge": uuid.uuid4().hex}})

    def until(self, check):
        self.nudge()
        return eventually(check)

    def condition(self, kind):
        body = self.get(self.kind)
        current = [one for one in body.get("status", {}).get("conditions", ()) if one["type"] == kind]
        return next((one for one in current if one["observedGeneration"] == body["metadata"]["generation"]), {})

    def reaches(self, kind, reason):
        self.until(lambda: self.condition(kind).get("reason") == reason)
        return self.condition(kind)["message"]

    def pods(self):
        return self.api.find("Pod")

    def set_pod(self, status):
        name = eventually(self.pods)[0]["metadata"]["name"]
        self.api.set_status("Pod", name, **status)

    def become_ready(self):
        self.set_pod(
            {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}], "containerStatuses": None}
        )
        eventually(lambda: self.get("Deployment")["status"].get("availableReplicas"))
        return self.reaches("Ready", "Ready")

    def events(self):
        return {one["reason"]: one for one in self.api.find("Event") if one["source"]["component"] == "tunewright"}

    def requests(self):
        asked = [one for one in self.plane.requests() if one["user"]["username"] == USER]
        return [one for one in asked if one.get("objectRef", {}).get("namespace") == self.namespace]

    def writes_in_a_whole_pass(self):
        def passes():
            return sum(one["verb"] == "get" and "customizers" in one["requestURI"] for one in self.requests())

        start, before = len(self.requests()), passes()
        for count in (1, 2):
            self.until(lambda count=count: passes() >= before + count)
        return [
            (one["verb"], one["requestURI"]) for one in self.requests()[start:] if one["verb"] not in ("get", "list")
        ]

    def catalogue(self):
        return (made := self.get("ConfigMap")) and documents(made["data"]["models.yaml"])[0]["data"]

    def rolled_by(self):
        return self.get("Deployment")["spec"]["template"]["metadata"]["annotations"]["tunewright/inputs"]


def stand_in_crd(kind):
    group, version = RESOURCES[kind][0].split("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    versions = [{"name": version, "served": True, "storage": True, "schema": schema}]
    names = {"kind": kind, "plural": f"{kind.lower()}s"}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{names['plural']}.{group}"},
        "spec": {"group": group, "names": names, "scope": "Namespaced", "versions": versions},
    }


@pytest.fixture(scope="module")
def operator(kubernetes, tmp_path_factory):
    """NVIDIA's CRD is the one installed."""
    kubernetes.kubectl("apply", "--filename", CHART / "crds/customizers.yaml")
    kubernetes.kubectl("wait", "--for=condition=Established", "crd", "--all")
    running = Operator(kubernetes, tmp_path_factory.mktemp("operator") / "log")
    running.start()
    yield running
    running.process.terminate()
    assert running.process.wait(60) == 0
    assert set(running.log.read_text().splitlines()) == {"Watching NemoCustomizer and Customizer in all namespaces."}
    assert not [
        one for one in kubernetes.requests() if one["user"]["username"] == USER and one["responseStatus"]["code"] == 403
    ]


@pytest.fixture
def team(operator):
    made = Team(operator.plane, f"team-{uuid.uuid4().hex[:8]}")
    yield made
    made.api.delete(made.kind, NAME)


def test_nvidias_samples_apply_unchanged_and_become_ready(operator):
    team = Team(operator.plane, "nemo")
    team.kind = "NemoCustomizer"
    team.apply(secret(password="hidden"))
    for release in RELEASES:
        team.kubectl("apply", "--filename", shared(f"reference/kubernetes/samples/{release}"))
        team.until(lambda release=release: team.catalogue() == sample(release)[2]["data"])
        team.reaches("Ready", "NotReady")
        for old in team.pods():  # as a kubelet would see it go
            if old["metadata"]["annotations"]["tunewright/inputs"] != team.rolled_by():
                team.api.delete("Pod", old["metadata"]["name"])
        eventually(
            lambda: [one["metadata"]["annotations"]["tunewright/inputs"] for one in team.pods()] == [team.rolled_by()]
        )
        assert team.become_ready() == f'deployment "{NAME}" successfully rolled out'
        assert container(team.get("Deployment"))["image"] == IMAGE
        said = team.condition("Substituted")["message"]
        assert f"{IMAGE} runs in place of nvcr.io/" in said and "is hf://meta-llama/Llama-3.2-1B-Instruct" in said
        assert "no known equivalent" not in team.condition("Unsupported")["message"]
    status = team.get(team.kind)["status"]
    assert (status["state"], status["availableReplicas"]) == ("Ready", 1)
    assert team.condition("OpenAccess")["status"] == "True" and team.events()["OpenAccess"]["type"] == "Warning"
    assert team.writes_in_a_whole_pass() == []

    team.api.delete(team.kind, NAME)
    eventually(lambda: not any(team.get(kind) for kind in CHILD_KINDS))
    for name in (MODELS, f"{NAME}-home"):
        assert not {"ownerReferences", "deletionTimestamp"} & team.get(PVC, name)["metadata"].keys()


def test_the_sample_says_at_once_that_it_needs_a_token_and_its_fix_works(team):
    team.apply(*sample("latest"))
    team.reaches("Failed", "SecretMissing")  # the database's
    said = team.condition("NeedsHubToken")["message"]
    assert "meta/llama-3.2-1b-instruct@2.0 (https://huggingface.co/meta-llama/Llama-3.2-1B-Instruct)" in said
    assert team.events()["NeedsHubToken"]["type"] == "Warning"
    team.apply(secret(password="hidden"))
    team.reaches("Ready", "NotReady")
    assert team.condition("NeedsHubToken")["message"] == said
    team.plane.shell(f"HF_TOKEN=hidden; {said.split('`')[1]}", team.namespace)
    assert team.reaches("NeedsHubToken", "NoneMissing") == ""
    variables = {one["name"]: one.get("valueFrom") for one in container(team.get("Deployment"))["env"]}
    assert variables["HF_TOKEN"] == {"secretKeyRef": {"name": "hf-token", "key": "HF_TOKEN"}}


def test_a_misspelt_field_that_kubernetes_drops_gets_the_nearest_name(team):
    resource, *others = sample(trainingConfig={"timeOut": 60})
    team.apply(*others, secret(password="hidden"))
    team.kind, resource["metadata"]["namespace"] = resource["kind"], team.namespace
    team.kubectl("apply", "--validate=warn", "--filename=-", input=json.dumps(resource))
    assert "timeOut" not in team.get(team.kind)["spec"]["trainingConfig"]
    assert "spec.trainingConfig.timeOut (did you mean timeout?)" in team.reaches("Failed", "UnknownField")
    assert not team.get("Deployment")
    team.apply(sample(trainingConfig={"timeout": 60})[0])
    team.reaches("Ready", "NotReady")


def test_under_our_crd_a_misspelt_field_gets_the_nearest_name_and_changes_nothing(team):
    def ours(**changes):
        return sample(**changes)[0] | {"apiVersion": "apps.tunewright/v1alpha1", "kind": "Customizer"}

    team.apply(ours(trainingConfig={"timeOut": 60}), *sample()[1:], secret(password="hidden"))
    said = team.reaches("Failed", "UnknownField")
    assert said.startswith("spec.trainingConfig.timeOut (did you mean timeout?) is unknown.")
    assert [team.events()["UnknownField"][key] for key in ("type", "message")] == ["Warning", said]
    assert not any(team.get(kind) for kind in CHILD_KINDS) and not team.api.find(PVC)

    team.apply(ours(otel={"logLevel": "DEBUG"}))
    team.reaches("Ready", "NotReady")
    before = team.get("Deployment")["spec"]
    team.apply(ours(otel={"logLevel": None, "loglevel": "DEBUG"}, env=[{"name": "A", "vaule": "1"}]) | {"sepc": {}})
    said = team.reaches("Failed", "UnknownField")
    assert all(f"(did you mean {name}?)" in said for name in ("logLevel", "value", "spec"))
    team.apply(ours())
    team.reaches("Failed", "Ready")
    assert team.get("Deployment")["spec"] != before
    before = team.get("Deployment")["spec"]
    team.edit(team.kind, spec={"unheardOf": 1, "userID": 7})  # as a client that asks for no validation
    assert team.reaches("Failed", "UnknownField").startswith("spec.unheardOf is unknown.")
    assert team.get("Deployment")["spec"] == before


def test_deleted_and_edited_children_are_restored(team):
    team.apply(*sample(), secret(password="hidden"))
    team.reaches("Ready", "NotReady")

    def contents():
        found = {kind: team.get(kind) or {} for kind in ("Deployment", "Service", "ConfigMap", "Role", "RoleBinding")}
        ports = found.pop("Service").get("spec", {}).get("ports")
        return ports, [[one.get(key) for key in ("spec", "data", "rules", "subjects")] for one in found.values()]

    before = contents()
    team.kubectl("delete", "rolebinding,configmap", NAME)
    team.kubectl("set", "env", f"deployment/{NAME}", "EXTRA=1", "PGPASSWORD=plain")
    team.kubectl("scale", f"deployment/{NAME}", "--replicas=0")
    team.edit("Service", spec={"ports": [{"name": "api", "port": 9}]}, metadata={"annotations": {"theirs": "1"}})
    team.edit("Role", rules=[], metadata={"annotations": {"theirs": "1"}})
    eventually(lambda: contents() == before)  # with no nudge
    assert team.get("Role")["metadata"]["annotations"]["theirs"] == "1"

    for _ in range(2):
        team.edit("Role", rules=[])
        team.until(lambda: team.get("Role").get("rules"))
    team.edit("Role", rules=[])
    assert f"keeps changing Role {NAME}" in team.reaches("Failed", "Contested")
    assert not team.get("Role").get("rules")


def test_what_is_missing_or_wrong_shows_and_heals(team):
    resource, training, models = sample()
    team.apply(resource, training)
    assert "no ConfigMap nemo-model-config" in team.reaches("Failed", "ConfigMapMissing")
    team.apply(models)
    assert "no Secret customizer-pg-existing-secret" in team.reaches("Failed", "SecretMissing")
    assert team.get(team.kind)["status"]["state"] == "Failed" and team.events()["SecretMissing"]["type"] == "Warning"
    assert not team.get("Deployment")
    team.apply(secret(password="hidden"))
    team.reaches("Failed", "Ready")

    stopped = {"terminated": {"exitCode": 2, "message": "Starting\nError: Cannot use the database"}}
    common = {"name": "server", "ready": False, "restartCount": 1, "image": IMAGE, "imageID": ""}
    team.set_pod({"containerStatuses": [common | {"lastState": stopped}]})
    team.until(lambda: team.condition("Ready")["message"].endswith("saying: Error: Cannot use the database"))

    for change in (secret(password="other"), training | {"data": {"training": "queue: gpus"}}):
        before = team.rolled_by()
        team.apply(change)
        team.until(lambda before=before: team.rolled_by() != before)
    before = team.rolled_by()
    team.apply(models | {"data": {"models": "a/b: ["}})
    assert "nemo-model-config. The text of models is not valid YAML" in team.reaches("Failed", "InvalidConfigMap")
    assert team.rolled_by() == before
    team.apply(sample(modelConfig={"name": "elsewhere/models"})[0])
    assert "cannot be an object's name" in team.reaches("Failed", "InvalidSpec")
    team.apply(models, sample(expose={"service": {"type": "Open"}})[0])
    assert 'Unsupported value: "Open"' in team.reaches("Failed", "Refused")


def test_killing_the_operator_loses_nothing(team, operator):
    team.apply(*sample(), secret(password="hidden"))
    team.reaches("Ready", "NotReady")
    kept = {kind: team.get(kind)["metadata"]["uid"] for kind in ("Deployment", "ConfigMap", "ServiceAccount")}
    rolled_by = team.rolled_by()
    operator.kill()
    team.api.delete("Service", NAME)
    team.apply(sample(expose={"router": {"hostDomainName": "example.test", "ingress": {"ingressClass": "nginx"}}})[0])
    operator.start()
    eventually(lambda: team.get("Service") and team.get("Ingress"))
    assert team.get("Ingress")["spec"]["rules"][0]["host"] == f"{NAME}.{team.namespace}.example.test"
    assert {kind: team.get(kind)["metadata"]["uid"] for kind in kept} == kept and team.rolled_by() == rolled_by


def test_every_field_under_our_own_kind_and_back(team):
    resource, *others = sample(**everything())
    ours = {"apiVersion": "apps.tunewright/v1alpha1", "kind": "Customizer"}
    team.apply(resource | ours, *others, *SECRETS)
    team.reaches("Ready", "NotReady")
    assert "metrics waits for the Prometheus Operator" in team.condition("Unsupported")["message"]
    assert team.condition("OpenAccess")["status"] == "False"
    assert eventually(team.pods)[0]["spec"]["securityContext"]["runAsUser"] == 1234

    team.kubectl("scale", f"deployment/{NAME}", "--replicas=3")  # as the autoscaler would
    eventually(lambda: len(team.pods()) == 3)
    team.until(lambda: "3 of 3 servers up to date" in team.condition("Ready")["message"])
    assert team.writes_in_a_whole_pass() == []

    team.plane.apply(stand_in_crd("ServiceMonitor"))
    team.plane.kubectl("wait", "--for=condition=Established", "crd", "--all")
    assert team.until(lambda: team.get("ServiceMonitor"))["spec"]["endpoints"][0]["interval"] == "9s"

    gateway = {"hostDomainName": "example.test", "gateway": {"name": "door", "namespace": "edge"}}
    team.apply(sample(expose={"router": gateway})[0] | ours)
    team.until(lambda: "waits for the Gateway API" in team.condition("Unsupported").get("message", ""))
    assert not (team.get("Ingress") or team.get("HorizontalPodAutoscaler") or team.get("Service", "tuner"))
    assert not team.get("ServiceMonitor")
    assert "cannot change accessModes" in team.condition("Unsupported")["message"]
    deployment = team.get("Deployment")["spec"]
    assert deployment["replicas"] == 1 and "affinity" not in deployment["template"]["spec"]

    team.apply(sample(resources={"limit": {"cpu": "1"}})[0] | ours)
    assert "resources.limit" in team.reaches("Failed", "Refused")


def test_what_others_manage_is_left_alone_until_they_let_go(team):
    resource, *others = sample()
    resource["metadata"]["finalizers"] = [FINALIZER]
    team.apply(resource, *others, secret(password="hidden"))
    assert "kind Customizer" in eventually(lambda: team.events().get("ManagedByNvidia"))["message"]

    owner = {key: resource[key] for key in ("apiVersion", "kind")} | {"name": NAME, "controller": True}
    owned = {"name": NAME, "ownerReferences": [owner | {"uid": team.get(team.kind)["metadata"]["uid"]}]}
    pod = {"metadata": {"labels": {"app": NAME}}, "spec": {"containers": [{"name": "theirs", "image": "theirs"}]}}
    ports = [{"name": "api", "port": 8000}, {"name": "internal", "port": 9009}]
    storage = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    scaled = {"apiVersion": "apps/v1", "kind": "Deployment", "name": NAME}
    left = [
        {
            "kind": "Deployment",
            "metadata": owned,
            "spec": {"selector": {"matchLabels": {"app": NAME}}, "template": pod},
        },
        {"kind": "Service", "metadata": owned, "spec": {"selector": {"app": NAME}, "ports": ports}},
        {"kind": "HorizontalPodAutoscaler", "metadata": owned, "spec": {"maxReplicas": 2, "scaleTargetRef": scaled}},
        {"kind": PVC, "metadata": owned | {"name": MODELS}, "spec": storage},
        {"kind": "ConfigMap", "metadata": {"name": NAME}, "data": {"someone": "else's"}},
    ]
    items = [{"apiVersion": RESOURCES[one["kind"]][0]} | one for one in left]
    team.kubectl(
        "create",
        "--field-manager=manager",
        "-f",
        "-",
        input=json.dumps({"kind": "List", "apiVersion": "v1", "items": items}),
    )
    address = team.get("Service")["spec"]["clusterIP"]
    assert team.writes_in_a_whole_pass() == [] and "status" not in team.get(team.kind)

    team.edit(team.kind, metadata={"finalizers": None})
    assert f"ConfigMap {NAME} was made by someone else" in team.reaches("Failed", "NameTaken")
    assert team.get("ConfigMap")["data"] == {"someone": "else's"}
    team.api.delete("ConfigMap", NAME)
    team.reaches("Failed", "Ready")
    service = team.get("Service")["spec"]
    assert (service["clusterIP"], len(service["ports"])) == (address, 1) and "app" not in service["selector"]
    assert container(team.get("Deployment"))["image"] == IMAGE
    assert not team.get(PVC, MODELS)["metadata"].get("ownerReferences")
    assert not team.get("HorizontalPodAutoscaler")
