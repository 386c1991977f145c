"""Stands in for one namespace's scheduler, storage, DNS and kubelets. It runs each pod's real commands, with its user,
variables and volumes, as local processes. This Python environment is every image, and each pod has a node to itself."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
import uuid
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import UTC, datetime
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import psutil

from tunewright.launch.kubernetes.settings import NEEDS_GPU, PVC

from support import volcano
from support.network import Network
from support.outside import ROOT, command_after

_IMAGE = {"/usr", "/etc/ld.so.cache", "/etc/ssl", sys.prefix, sys.base_prefix, str(ROOT / "src")}
_VARIABLES = {"PATH": f"{sys.prefix}/bin:/usr/bin", "PYTHONPATH": str(ROOT / "src"), "OMP_NUM_THREADS": "1"}
_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
_RUNTIME = ["unshare", "--mount", "--uts", "--pid", "--kill-child", sys.executable, "-I", "-S"]


class Kubelet(ExitStack):
    """`hosts` are further names for loopback. `prelude` is Python that runs before each `tunewright` command."""

    def __init__(self, cluster, folder, hosts=(), prelude=None):
        super().__init__()
        self.cluster, self.folder, self.pods, self._hosts = cluster, folder, {}, {"localhost", *hosts}
        self.prelude = prelude
        self.network, self._ending, self._error = self.enter_context(Network()), threading.Event(), None
        self.network.let_out(cluster.plane.port, cluster.plane.port)
        folder.mkdir()
        (folder / "nsswitch.conf").write_text("hosts: files\n")

    def __enter__(self):
        self.callback(lambda: [pod.signal(signal.SIGKILL) for pod in self.pods.values()])
        (thread := threading.Thread(target=self._repeat)).start()
        self.callback(thread.join)
        self.callback(self._ending.set)
        return self

    def volume(self, claim):
        return self.folder / "claims" / claim

    def until(self, check, seconds=400, pause=0.2):
        """The first true result of `check()`. A failure shows what the pods have printed."""
        deadline = time.monotonic() + seconds
        while not (result := check()):
            if self._error:
                raise self._error
            assert time.monotonic() < deadline, self.logs()
            time.sleep(pause)
        return result

    def logs(self):
        return "\n".join(f"{log}:\n{log.read_text()[-3000:]}" for log in sorted(self.folder.glob("pods/*/*.log")))

    def _repeat(self):
        try:
            while not self._ending.wait(0.5):
                self._pass()
        except Exception as error:
            self._error = error

    def _pass(self):
        volcano.play(self.cluster)
        pods = self.cluster.find("Pod")
        if new := [pod for pod in pods if "nodeName" not in pod["spec"]]:
            self._name(pods)
        for pod in new:
            if self._attach(pod):
                self.cluster.bind(pod["metadata"]["name"], pod["metadata"]["uid"])
                self.pods[pod["metadata"]["name"]] = Pod(self, pod)
        for pod in (pod for pod in pods if "nodeName" in pod["spec"]):
            self.pods[pod["metadata"]["name"]].tend(pod["metadata"].get("deletionTimestamp"))

    def _attach(self, pod):
        """Only a ReadWriteMany volume can be on two nodes at once, and local-path offers none."""
        in_use = {
            name for other in self.pods.values() if other.phase in ("Pending", "Running") for name in other.claims
        }
        for name in _claims(pod):
            claim = self.cluster.get(PVC, name)
            if not claim or (name in in_use and "ReadWriteMany" not in claim["spec"]["accessModes"]):
                return False
            if (
                claim["spec"].get("storageClassName") == "local-path"
                and "ReadWriteMany" in claim["spec"]["accessModes"]
            ):
                return False
            self.cluster.set_status(PVC, name, phase="Bound")
        return True

    def _name(self, pods):
        services = {service["metadata"]["name"] for service in self.cluster.find("Service")}
        self._hosts |= {f"{name}.{self.cluster.name}.svc" for name in services} | set(map(_hostname, pods))
        self._hosts |= {
            f"{_hostname(pod)}.{name}" for pod in pods if (name := pod["spec"].get("subdomain")) in services
        }
        with (self.folder / "hosts").open("a") as hosts:  # running pods have this very file
            hosts.writelines(f"127.0.0.1 {name}\n" for name in self._hosts)


class Pod:
    def __init__(self, kubelet, body):
        self.body, self.spec, self.name, self.claims = body, body["spec"], body["metadata"]["name"], _claims(body)
        self._kubelet, self._cluster, self.folder = kubelet, kubelet.cluster, kubelet.folder / "pods" / self.name
        (self.folder / "root").mkdir(parents=True)
        (self._main,), self.phase, self.told = self.spec["containers"], "Pending", False
        self._waiting, self._states, self._process = [*self.spec.get("initContainers", []), self._main], {}, None
        self.paused, self._ready, self._lease = False, False, None

    def signal(self, number):
        if self._process and self._process.poll() is None:
            with suppress(psutil.Error):
                psutil.Process(self._process.pid).children()[0].send_signal(number)

    @contextmanager
    def frozen(self):
        """All but the container's first process, so that a quick job cannot outrun a test."""
        processes = psutil.Process(self._process.pid).children()[0].children(recursive=True)
        for process in processes:
            process.suspend()
        yield
        for process in processes:
            process.resume()

    def view(self, path):
        """A path as the running container sees it."""
        return Path(f"/proc/{psutil.Process(self._process.pid).children()[0].pid}/root{path}")

    def renew_token(self):
        """The old one stops working, as if it had expired: each is bound to a Secret that goes with it."""
        plane, old, self._lease = self._cluster.plane, self._lease, f"lease-{uuid.uuid4().hex}"
        self._cluster.create("Secret", {"metadata": {"name": self._lease, "labels": {"lease": ""}}})
        bound = "--bound-object-kind=Secret", f"--bound-object-name={self._lease}"
        token = plane.token_of(self._cluster.name, self.spec["serviceAccountName"], *bound)
        (account := self.folder / "account").mkdir(exist_ok=True)
        files = {
            "ca.crt": (plane.folder / "apiserver.crt").read_text(),
            "namespace": self._cluster.name,
            "token": token,
        }
        for name, text in files.items():
            (account / "new").write_text(text)
            (account / "new").replace(account / name)
        if old:
            self._cluster.delete("Secret", old)

    def tend(self, deadline):
        if self._process and (status := self._process.poll()) is not None:
            self._ended(status if status >= 0 else 128 - status)
        if self._ready != (ready := bool(self._process) and self.phase == "Running" and self._passes_probes()):
            self._ready = ready
            self._cluster.set_status("Pod", self.name, conditions=[{"type": "Ready", "status": str(ready)}])
        if deadline and not self._process:
            self.phase = "Gone"
            self._cluster.drop(self.name)
        elif deadline and (not self.told or datetime.now(UTC) > datetime.fromisoformat(deadline)):
            self.signal(signal.SIGKILL if self.told else signal.SIGTERM)
            self.told = True
        elif not self._process and self.phase in ("Pending", "Running") and not self.paused:
            self._start(self._waiting[0])

    def _passes_probes(self):
        """Until they first do. A kubelet calls the pod by its address."""
        ports = {port["name"]: port["containerPort"] for port in self._main.get("ports", [])}
        for probe in [] if self._ready else [value for key, value in self._main.items() if key.endswith("Probe")]:
            port = ports[probe["httpGet"]["port"]]
            with closing(HTTPConnection("127.0.0.1", port, timeout=probe["timeoutSeconds"])) as connection:
                try:
                    self._kubelet.network.inside(connection.connect)
                    connection.request("GET", probe["httpGet"]["path"], headers={"Host": f"10.244.0.7:{port}"})
                    if connection.getresponse().status >= 400:
                        return False
                except (OSError, HTTPException):
                    return False
        return True

    def _ended(self, status):
        self._process, container = None, self._waiting[0]
        if self.spec["restartPolicy"] == "Always":
            return
        end = {"exitCode": status, "finishedAt": datetime.now(UTC).strftime("%FT%TZ")}
        end |= {"message": (self.folder / f"{container['name']}.log").read_text()[-2048:]} if status else {}
        self._waiting.pop(0)
        self._report(container, "Failed" if status else "Pending" if self._waiting else "Succeeded", terminated=end)

    def _report(self, container, phase, **state):
        fixed = {"image": container["image"], "imageID": "", "ready": False, "restartCount": 0}
        self._states[container["name"]] = {"name": container["name"], "state": state, **fixed}
        main = [one for name, one in self._states.items() if name == self._main["name"]]
        others = [one for one in self._states.values() if one not in main]
        self._cluster.set_status("Pod", self.name, phase=phase, containerStatuses=main, initContainerStatuses=others)
        self.phase = phase  # last, so that a test that sees it finds it in the cluster too

    def _start(self, container):
        given = [one for one in container["volumeMounts"] if one["mountPath"] != _ACCOUNT]
        variables, mounts = self._variables(container), [self._mount(one) for one in given]
        mounts += [(path, path, True) for path in _IMAGE] + [("/dev", "/dev", False), ("/sys", "/sys", False)]
        mounts += [(f"/etc/{name}", self._kubelet.folder / name, True) for name in ("hosts", "nsswitch.conf")]
        if self.spec.get("automountServiceAccountToken", True):
            self.renew_token()
            mounts += [(_ACCOUNT, self.folder / "account", True)]
        variables |= {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(self._cluster.plane.port)}
        command = [_expand(word, variables) for word in container["command"] + container.get("args", [])]
        if command[0] == "tunewright" and (prelude := self._kubelet.prelude):
            command[:1] = command_after(prelude)
        order = {
            "root": self.folder / "root",
            "mounts": mounts,
            "read_only": container["securityContext"].get("readOnlyRootFilesystem", False),
            "hostname": _hostname(self.body),
            "directory": container.get("workingDir", "/"),
            "user": self.spec["securityContext"]["runAsUser"],
            "group": self.spec["securityContext"]["runAsGroup"],
            "program": shutil.which(command[0], path=_VARIABLES["PATH"]),
            "command": command,
            "variables": _VARIABLES | variables | {NEEDS_GPU: "0"},  # its CPUs stand in for GPUs
        }
        (file := self.folder / "order.json").write_text(json.dumps(order, default=str))
        with file.open() as stream, (self.folder / f"{container['name']}.log").open("a") as log:
            runtime = [*_RUNTIME, Path(__file__).with_name("container.py")]
            self._process = self._kubelet.network.inside(
                subprocess.Popen, runtime, stdin=stream, stdout=log, stderr=log
            )
        while self._process.poll() is None and not psutil.Process(self._process.pid).children():
            time.sleep(0.01)
        self._report(container, "Running" if container is self._main else "Pending", running={})

    def _variables(self, container):
        values = {}
        for source in container.get("envFrom", []):
            values |= self._cluster.secret(source["secretRef"]["name"])
        for one in container.get("env", []):
            match one.get("valueFrom"):
                case None:
                    values[one["name"]] = _expand(one.get("value", ""), values)
                case {"secretKeyRef": {"name": name, "key": key} as reference}:
                    if key in (found := self._cluster.secret(name)) or not reference.get("optional"):
                        values[one["name"]] = found[key]
                case source:
                    section, key = re.fullmatch(r"metadata\.(\w+)\['(.*)']", source["fieldRef"]["fieldPath"]).groups()
                    values[one["name"]] = self.body["metadata"][section][key]
        return values

    def _mount(self, mount):
        volume = next(one for one in self.spec["volumes"] if one["name"] == mount["name"])
        claim = volume.get("persistentVolumeClaim")
        top = self._kubelet.volume(claim["claimName"]) if claim else self.folder / "volumes" / volume["name"]
        top.mkdir(parents=True, exist_ok=True)
        user, group = (self.spec["securityContext"].get(key) for key in ("runAsUser", "fsGroup"))
        if claim and self._cluster.get(PVC, claim["claimName"])["spec"].get("storageClassName") == "nfs":
            os.chown(top, user, -1)  # by its administrator, since fsGroup does not apply
        elif group:
            os.chown(top, -1, group)
            top.chmod(0o2775)
        if not (source := top / mount.get("subPath", "")).exists():
            source.mkdir(parents=True)
            source.chmod(top.stat().st_mode)
        if "configMap" in volume:
            for name, text in self._cluster.get("ConfigMap", volume["configMap"]["name"])["data"].items():
                (top / name).write_text(text)
        return mount["mountPath"], source, mount.get("readOnly", False)


def _claims(pod):
    return [
        one["persistentVolumeClaim"]["claimName"] for one in pod["spec"]["volumes"] if "persistentVolumeClaim" in one
    ]


def _hostname(pod):
    return pod["spec"].get("hostname") or pod["metadata"]["name"]


def _expand(text, variables):
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: variables.get(found[1], found[0]) if found[1] else "$", text)
