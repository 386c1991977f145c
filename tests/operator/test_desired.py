"""The pure function from a resource to its objects, and the CRD."""

import json
import subprocess
from itertools import pairwise

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import make_url

from tunewright.launch.kubernetes.settings import Cluster
from tunewright.operator.chart import crd
from tunewright.operator.spec import OWN_CRD_STATUS, ReconcileError
from tunewright.service.catalogue.schemas import read_catalogue

from support.manifests import IMAGE, NAME, RELEASES, SECRETS, container, everything, of_kind, plan, sample, secret
from support.outside import command_after, shared
from support.service import served, serving

OPAQUE = "x-kubernetes-preserve-unknown-fields"
ABSENT = {"name": "absent", "key": "a", "optional": True}


def planned(release="25.04", **changes):
    return plan(*sample(release, **changes), *SECRETS)


def bare(**spec):
    return {"apiVersion": "apps.tunewright/v1alpha1", "kind": "Customizer", "metadata": {"name": "bare"}, "spec": spec}


def server(made):
    return container(of_kind(made.children, "Deployment"))


def cluster(made):
    return Cluster.model_validate_json(of_kind(made.children, "ConfigMap")["data"]["cluster.json"])


def spec_schema(definition):
    return definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]


def leaves(schema, path=()):
    if inner := schema.get("items", schema).get("properties"):
        for name, one in inner.items():
            yield from leaves(one, (*path, 0, name) if "items" in schema else (*path, name))
    else:
        yield path, schema


def test_our_crd_takes_all_that_nvidias_does():
    def compare(ours, theirs, place):
        assert ours.get("type") == theirs.get("type"), place
        if ours.get(OPAQUE) and "properties" not in ours:
            return
        assert set(ours.get("required", ())) <= set(theirs.get("required", ())), place
        assert all(ours[key] == theirs[key] for key in ("enum", "minimum", "maximum", "minLength") if key in ours), (
            place
        )
        assert ours.get("properties", {}).keys() == theirs.get("properties", {}).keys(), place
        for name, inner in theirs.get("properties", {}).items():
            compare(ours["properties"][name], inner, f"{place}.{name}")
        if "items" in theirs:
            compare(ours["items"], theirs["items"], place)

    text = shared("reference/kubernetes/crds/apps.nvidia.com_nemocustomizers.yaml").read_text()
    compare(spec_schema(crd("NemoCustomizer")), spec_schema(yaml.load(text, yaml.CSafeLoader)), "spec")


def test_each_field_changes_an_object_or_is_reported():
    own = {"repository": "registry.test/own"}
    variable = [{"name": "A", "value": "1"}]
    full, *others = sample(**everything())
    full["spec"] |= {"image": full["spec"]["image"] | own, "env": variable}
    full["spec"]["trainingConfig"]["image"] |= own
    full["spec"]["modelDownloadJobs"] = {"hfSecret": {"name": "keys", "key": "hub"}}
    routed = {"hostDomainName": "a.test", "gateway": {"name": "g", "namespace": "n"}}
    bases = [
        full["spec"],
        *(
            full["spec"] | {"scale": {}, "expose": {"router": one}}
            for one in (routed, {"ingress": {"ingressClass": "c"}})
        ),
    ]

    def outcome(spec):
        try:
            return plan(full | {"spec": spec}, *others, *SECRETS)
        except ReconcileError as fault:
            return fault

    def changed(value, path, schema):
        if path:
            inner = (value or {})[path[0]] if path[0] == 0 and value else (value or {}).get(path[0])
            new = changed(inner, path[1:], schema)
            return [new] if path[0] == 0 else (value or {}) | {path[0]: new}
        kind = schema.get("type", "integer")
        if "enum" in schema:
            return [choice for choice in schema["enum"] if choice != value][-1]
        if kind == "boolean":
            return not (value or (value is None and name == "httpRoutesEnabled"))
        if kind == "array":
            return [{"x": "y"}] if schema["items"]["type"] == "object" else ["other"]
        return {"integer": 77, "string": "http-other", "object": {"x": "y"}}[kind]

    before, silent, reported = [outcome(base) for base in bases], set(), " ".join(planned().notes["Unsupported"])
    for path, schema in leaves(spec_schema(crd("Customizer"))):
        name, after = path[-1], []
        for base, old in zip(bases, before, strict=True):
            new = outcome(changed(base, path, schema))
            after.append(new != old and not (isinstance(new, ReconcileError) and new.reason == "InvalidSpec"))
        if not any(after):
            silent.add(".".join(map(str, path)))
    always = {"modelDownloadJobs.ngcAPISecret.key", "nemoDatastoreTools.image", "wandb.encryptionKey"}
    assert silent == always
    assert all(name in reported for name in ("ngcAPISecret", "nemoDatastoreTools", "wandb.encryptionKey"))


@pytest.mark.parametrize("release", RELEASES)
def test_the_server_gets_the_samples_catalogue_and_the_launcher_its_settings(release):
    made = planned(release)
    original = shared(f"reference/kubernetes/samples/{release}/nemocustomizer_config.yaml").read_text()
    assert read_catalogue(of_kind(made.children, "ConfigMap")["data"]["models.yaml"]) == read_catalogue(original)
    jobs = cluster(made)
    assert (jobs.image, jobs.image_pull_policy, jobs.pull_secrets) == (IMAGE, "IfNotPresent", ("ngc-secret",))
    assert (jobs.models.claim, jobs.workspace.storage_class) == ("finetuning-ms-models-pvc", "local-path")
    assert (jobs.ttl_seconds, len(jobs.network_env), jobs.tolerations[0]["key"]) == (3600, 7, "nvidia.com/gpu")
    flags = server(made)["args"]
    assert flags[flags.index("--timeout-hours") + 1] == "1.0"


def test_the_server_answers_plain_requests_at_its_names(tmp_path):
    flags = server(planned(expose={"ingress": everything()["expose"]["ingress"]}))["args"]
    hosts = tuple(name for flag, name in pairwise(flags) if flag == "--allow-host")
    (tmp_path / "models.yaml").write_text("models: {}")
    assert "--no-auth" in flags and "--no-auth" not in server(planned(**everything()))["args"]
    with serving(tmp_path / "home", allowed_hosts=hosts, models=tmp_path / "models.yaml") as client:
        for host in (NAME, f"{NAME}.nemo:8000", f"{NAME}.nemo.svc.cluster.local:8000", "tune.example.test"):
            assert client.get("/v1/customization/jobs", headers={"host": host}).status_code == 200


def test_a_second_name_is_added_to_the_first():
    router = {"hostDomainName": "a.test", "ingress": {"ingressClass": "c", "tlsSecretName": "tls"}}
    made = planned(expose={"service": {"name": "old", "type": "LoadBalancer"}, "router": router})
    services = {one["metadata"]["name"]: one["spec"]["type"] for one in made.children if one["kind"] == "Service"}
    assert services == {NAME: "LoadBalancer", "old": "ClusterIP"}
    ingress, hosts = of_kind(made.children, "Ingress")["spec"], [f"{NAME}.nemo.a.test", "old.nemo.a.test"]
    assert [rule["host"] for rule in ingress["rules"]] == ingress["tls"][0]["hosts"] == hosts
    assert {*hosts, f"{NAME}.nemo.svc", "old.nemo.svc"} <= set(server(made)["args"])
    assert cluster(made).callback_url == cluster(planned()).callback_url


def test_what_is_asked_in_vain_of_the_model_pvc_is_reported():
    resource, training, models = sample(trainingConfig={"modelPVC": {"size": "200Gi", "storageClass": "fast"}})
    models["data"]["models"] = models["data"]["models"].replace("model_uri: ngc://nvidia/nemo/llama-3_2-1b:2.0", "")

    def said(size):
        spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}}
        claim = {"kind": "PersistentVolumeClaim", "metadata": {"name": "finetuning-ms-models-pvc"}, "spec": spec}
        return " ".join(plan(resource, training, models, claim, *SECRETS).notes["Unsupported"])

    assert "modelPVC: storageClass, size cannot apply" in said("50Gi")
    assert "modelPVC: storageClass cannot apply" in said("204800Mi")
    assert "the files of meta/llama-3.2-1b are not looked for on modelPVC" in said("50Gi")


def test_secrets_travel_only_by_reference():
    text = json.dumps(vars(planned(**everything())))
    values = [value for one in SECRETS for value in one["data"].values()]
    assert "hidden" not in text and not any(value in text for value in values)


@given(st.text(min_size=1), st.text(min_size=1), st.sampled_from(["db.nemo", "::1", "[::1]", "127.0.0.1"]))
def test_any_user_and_database_name_reach_postgresql_as_written(user, name, host):
    resource = bare(
        databaseConfig={"host": host, "databaseName": name, "credentials": {"user": user, "secretName": "s"}}
    )
    variables = {one["name"]: one.get("value") for one in server(plan(resource, secret("s", password="p")))["env"]}
    url = make_url(variables["TUNEWRIGHT_DATABASE"])
    assert (url.username, url.password, url.host, url.database) == (user, None, host.strip("[]"), name)


def test_several_servers_need_a_home_that_they_can_share():
    def replicas(made):
        return of_kind(made.children, "Deployment")["spec"]["replicas"]

    many = {"modelPVC": {"volumeAccessMode": "ReadWriteMany"}}
    held = planned(replicas=3)
    assert replicas(held) == 1 and any("ReadWriteMany" in note for note in held.notes["Unsupported"])
    assert replicas(planned(replicas=3, trainingConfig=many)) == 3
    assert replicas(planned(replicas=3, trainingConfig=many, databaseConfig=None)) == 1
    assert replicas(plan(*sample(replicas=3, trainingConfig=many), *SECRETS, *held.pvcs)) == 1


def test_servers_of_two_releases_never_run_together():
    assert of_kind(planned(**everything()).children, "Deployment")["spec"]["strategy"] == {"type": "Recreate"}


def test_jobs_refer_to_the_trackers_secrets_and_to_no_other():
    referred = {one["name"]: one["valueFrom"] for one in cluster(planned(**everything())).env if "valueFrom" in one}
    assert referred == {"WANDB_API_KEY": {"secretKeyRef": {"name": "keys", "key": "apiKey", "optional": True}}}


def test_what_would_disappoint_a_job_is_reported():
    def said(**training):
        return " ".join(planned("latest", trainingConfig=training).notes["Unsupported"])

    assert "local-path does not" in said() and "spec.env" not in said()
    assert "local-path" not in " ".join(planned("25.04").notes["Unsupported"])  # its options have one node
    assert "local-path" not in said(workspacePVC={"volumeAccessMode": "ReadWriteMany"})
    assert "WANDB_TAGS may be overridden" in said(env=[{"name": "WANDB_TAGS", "value": "a"}])


def test_unknown_keys_and_models_are_reported():
    resource, training, models = sample(later={"x": 1}, otel={"sampler": "all"})
    training["data"]["training"] = (
        "\ufeffqueue: gpus\r\nannotations: {a: b}\r\npvc: {}\r\ncontainer_defaults: {ports: []}\r\n"
    )
    models["data"]["models"] = models["data"]["models"].replace("llama-3_2-1b:", "unheard-of:")
    made = plan(resource, training, models, *SECRETS)
    said = " ".join(made.notes["Unsupported"])
    assert (cluster(made).queue, cluster(made).annotations) == ("gpus", {"a": "b"})
    for place in ("spec.later", "spec.otel.sampler", "training.pvc", "container_defaults.ports", "unheard-of:2.0"):
        assert place in said


@pytest.mark.parametrize(
    ("changes", "meant"),
    [  # as NVIDIA's own guide spells them
        ({"wandbSecret": {"name": "a"}}, "wandb"),
        ({"trainingConfig": {"timeOut": 1}}, "timeout"),
        ({"trainingConfig": {"nodeSlector": {"a": "b"}}}, "nodeSelector"),
        ({"otel": {"OtlpEndpoint": "a"}}, "exporterOtlpEndpoint"),
        ({"otel": {"excludeUrls": ["a"]}}, "excludedUrls"),
        ({"otel": {"exporterConfig": {"traceExporter": "none"}}}, "tracesExporter"),
    ],
)
def test_a_misspelt_field_gets_the_nearest_name(changes, meant):
    assert f"(did you mean {meant}?) is unknown" in " ".join(planned(**changes).notes["Unsupported"])
    resource, *others = sample(**changes)
    with pytest.raises(ReconcileError, match=rf"\(did you mean {meant}\?\) is unknown"):
        plan(resource | {"status": OWN_CRD_STATUS}, *others, *SECRETS)


def test_a_misspelt_key_of_a_config_map_gets_the_nearest_name():
    resource, training, models = sample("latest")
    training["data"]["training"] = "containerDefaults: {}"
    models["data"] = {key: text.replace("model_path:", "model_pth:") for key, text in models["data"].items()}
    said = " ".join(plan(resource, training, models, *SECRETS).notes["Unsupported"])
    assert "containerDefaults (did you mean container_defaults?)" in said and "(did you mean model_path?)" in said


@pytest.mark.parametrize("release", RELEASES)
def test_an_enabled_gated_model_needs_a_token(release):
    def said(**changes):
        return " ".join(planned(release, **changes).notes["NeedsHubToken"])

    def token(**source):
        return [{"name": "HF_TOKEN", **source}]

    assert "https://huggingface.co/meta-llama/Llama-3" in said() and "70B" not in said()
    assert said(env=token(value="")) == said(env=token(valueFrom={"secretKeyRef": ABSENT}))
    assert "Remove HF_TOKEN from spec.env" in said(env=token(value="")) and "spec.env" not in said()
    assert not said(env=token(value="a")) and not said(modelDownloadJobs=everything()["modelDownloadJobs"])
    assert not said(modelConfig=None)


@pytest.mark.parametrize(
    ("source", "gated"),
    [
        ("model_uri: hf://meta-llama/Llama-3.2-1B@main", True),
        ("model_uri: hf://meta-llama/Llama-3.2-1B, hf_endpoint: 'http://store.test/v1/hf'", False),
        ("model_uri: 'ngc://nvidia/nemo/phi-4:1.0'", False),
        ("model_path: meta-llama/Llama-3.2-1B", False),
    ],
)
def test_only_a_gated_model_from_the_hub_needs_a_token(source, gated):
    data = {"customizationTargets": f"targets: {{a/b: {{enabled: true, num_parameters: 1, {source}}}}}"}
    made = plan(bare(modelConfig={"name": "m"}), {"kind": "ConfigMap", "metadata": {"name": "m"}, "data": data})
    assert bool(made.notes["NeedsHubToken"]) == gated


def test_the_log_level_reaches_the_server_and_the_jobs(tmp_path):
    def level(env):
        return {one["name"]: one.get("value") for one in env}["LOG_LEVEL"]

    made = planned(otel={"logLevel": "DEBUG"})
    assert (level(server(planned())["env"]), level(cluster(made).env)) == ("INFO", "INFO")
    assert level(server(planned(env=[{"name": "LOG_LEVEL", "value": "ERROR"}]))["env"]) == "ERROR"
    (tmp_path / "models.yaml").write_text("models: {}")
    with served(
        tmp_path / "home", "--models", tmp_path / "models.yaml", LOG_LEVEL=level(server(made)["env"])
    ) as client:
        client.get("/v1/customization/jobs?token=hidden")
    assert "GET /v1/customization/jobs gave 200" in client.log.read_text() and "hidden" not in client.log.read_text()


@pytest.mark.parametrize(
    ("changes", "reason", "words"),
    [
        ({"replicas": 2, "scale": everything()["scale"]}, "InvalidSpec", "replicas or scale.enabled"),
        ({"userID": 0}, "InvalidSpec", "root"),
        ({"trainingConfig": {"ttlSecondsAfterFinished": -1}}, "InvalidSpec", "ttl_seconds"),
        ({"trainingConfig": {"modelPVC": {"create": False}}}, "ClaimMissing", "modelPVC.create"),
        ({"databaseConfig": {"credentials": {"passwordKey": "pw"}}}, "SecretMissing", "has no key pw"),
        ({"databaseConfig": {"credentials": {"passwordKey": ""}}}, "SecretMissing", "has no key"),
        ({"trainingConfig": {"configMap": {"name": "nemo-model-config"}}}, "ConfigMapMissing", "no key training"),
        ({"modelConfig": {"name": "nemo-training-config"}}, "InvalidConfigMap", "holds no catalogue"),
    ],
)
def test_a_fault_names_its_cause(changes, reason, words):
    with pytest.raises(ReconcileError, match=words) as fault:
        planned(**changes)
    assert fault.value.reason == reason


_VALUES = st.sampled_from(["", "1", "a", "[]", "{}", "[{name: A}]", "{name: a, key: b}", "{1: 2020-01-01}", "&a [*a]"])
_PLACES = st.sampled_from(
    [
        "%s",
        "queue: %s",
        "container_defaults: {env: %s}",
        "container_defaults: {resources: %s}",
        "container_defaults: {env: [{name: A, valueFrom: %s}]}",
        "container_defaults: {env: [{name: A, valueFrom: {secretKeyRef: %s}}]}",
    ]
)


@given(_PLACES, _VALUES | st.text())
def test_any_training_file_is_used_or_refused(place, value):
    file = {"kind": "ConfigMap", "metadata": {"name": "t"}, "data": {"training": place % value}}
    try:
        assert cluster(plan(bare(trainingConfig={"configMap": {"name": "t"}}), file)).namespace == "nemo"
    except ReconcileError as fault:
        assert fault.reason in ("InvalidConfigMap", "SecretMissing")


def test_without_its_packages_the_operator_says_what_to_install():
    command = command_after("import sys; sys.modules['lightkube'] = None")
    done = subprocess.run([*command, "operator"], capture_output=True, text=True)
    assert done.returncode == 2 and "tunewright[kubernetes]" in done.stderr
