import json

import pytest
from typer.testing import CliRunner

import tunewright
from tunewright.cli import app
from tunewright.launch.kubernetes.settings import Cluster
from tunewright.operator.chart import generated

from support.manifests import CHART, RELEASES, container, documents, of_kind, sample

SERVICE = (
    "mode=service,service.tokenSecret=token,service.database=postgresql://u@db/n,service.passwordSecret=pg,"
    "service.modelConfig=models,service.ingress.host=a.test,service.ingress.tlsSecret=tls,image.pullSecrets={pull},"
    "service.jobs.settings.queue=gpus,service.args={--keep-days,7}"
)
BESIDE = "operator.namespaces={chart,default},operator.ownKindOnly=true"
ALONE = "mode=service,service.noAuth=true,service.jobs.enabled=false"


@pytest.fixture(scope="module")
def restricted(kubernetes):
    metadata = {"name": "chart", "labels": {"pod-security.kubernetes.io/warn": "restricted"}}
    kubernetes.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
    return "--namespace=chart"


def test_the_generated_files_are_current():
    for name, text in generated().items():
        assert (CHART / name).read_text() == text, "run: python -m tunewright.operator.chart deploy/chart"


@pytest.mark.parametrize("values", ["mode=operator", BESIDE, SERVICE, ALONE])
def test_the_chart_passes_lint_and_a_dry_run_on_the_server(kubernetes, restricted, values, monkeypatch):
    kubernetes.helm("lint", "--strict", CHART, "--set", values)
    text = kubernetes.helm("template", "release", CHART, restricted, "--set", values).stdout
    kubernetes.kubectl("create", "--dry-run=server", "--warnings-as-errors", "--filename=-", input=text)
    objects = documents(text)
    assert bool(of_kind(objects, "ClusterRole")) == (values == "mode=operator")

    calls, run = [], container(of_kind(objects, "Deployment"))
    for function in ("serve", "operate"):
        monkeypatch.setitem(vars(tunewright), function, lambda *_, **options: calls.append(options))
    done = CliRunner().invoke(app, run["command"][1:] + run["args"], env={"TUNEWRIGHT_TOKEN": "from-a-file\n"})
    assert done.exit_code == 0, done.output
    assert calls[0].get("own_kind_only", False) == (values == BESIDE)
    if values == SERVICE:
        assert calls[0]["token"] == "from-a-file" and "a.test" in calls[0]["allowed_hosts"]
        jobs = Cluster(**json.loads(of_kind(objects, "ConfigMap")["data"]["cluster.json"]))
        assert (jobs.queue, jobs.pull_secrets, jobs.callback_url) == (
            "gpus",
            ("pull",),
            "http://release.chart.svc:8000",
        )


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ("mode=service", "service.tokenSecret"),
        (f"{ALONE},service.database=postgresql://u:hidden@db/n", "service.passwordSecret"),
        ("mode=both", "operator or service"),
    ],
)
def test_unsafe_values_are_refused(kubernetes, values, words):
    done = kubernetes.helm("template", CHART, "--set", values, check=False)
    assert done.returncode and words in done.stderr and "hidden" not in done.stderr


def test_our_schema_takes_the_samples_and_refuses_a_wrong_value(kubernetes, restricted):
    kubernetes.kubectl("apply", "--filename", CHART / "crds/customizers.yaml")
    kubernetes.kubectl("wait", "--for=condition=Established", "crd", "--all")

    def attempt(release, **changes):
        ours = {"apiVersion": "apps.tunewright/v1alpha1", "kind": "Customizer", "metadata": {"name": "trial"}}
        text = json.dumps(sample(release, **changes)[0] | ours)
        return kubernetes.kubectl("create", restricted, "--dry-run=server", "--filename=-", input=text, check=False)

    assert [attempt(release).stderr for release in RELEASES] == [""] * 3
    assert "trainingConfig.timeout" in attempt("latest", trainingConfig={"timeout": "1h"}).stderr
