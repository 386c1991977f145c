"""A real Kubernetes control plane on loopback. It has no scheduler and no kubelet, so pods stay pending."""

import fcntl
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tunewright.launch.kubernetes.client import connect

from support.outside import ROOT, absent, shared
from support.postgres import free_port

PACKAGES = ("kubernetes-server=1.34", "kubernetes-client=1.34", "etcd", "kubernetes-helm")
CONTROLLERS = "garbagecollector,namespace,serviceaccount,deployment,replicaset,job,ttl-after-finished,pvc-protection"


def programs():
    """The folder of conda-forge's builds, which are installed when they are first needed."""
    folder = Path(sys.prefix, "kubernetes")
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "installed").exists():
            if not shutil.which("micromamba"):
                absent("micromamba, which installs Kubernetes, is not on the PATH")
            options = ["--yes", "--quiet", "--prefix", folder, "--override-channels", "--channel", "conda-forge"]
            subprocess.run(["micromamba", "create", *options, *PACKAGES], check=True)
            (folder / "installed").touch()
    return folder / "bin"


def eventually(check, seconds=90):
    """The first true result of `check()`."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"still {result!r} after {seconds} s"
        time.sleep(0.2)
    return result


class ControlPlane:
    """`kubeconfig` and `http` are the administrator's."""

    def __init__(self, folder):
        self.folder, self.programs, self.port = folder, programs(), free_port()
        self.url, self._token = f"https://127.0.0.1:{self.port}", secrets.token_hex()
        self.kubeconfig = self._write_kubeconfig("admin", self._token)

    def kubectl(self, *arguments, **options):
        return self._run("kubectl", "--cache-dir", self.folder / "cache", *arguments, **options)

    def helm(self, *arguments, **options):
        return self._run("helm", *arguments, **options)

    def apply(self, *objects):
        """As a user does, so that a misspelt field is refused."""
        text = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        self.kubectl("apply", "--filename", "-", input=text)

    def shell(self, script, namespace):
        """As an administrator at the repository's root, whose context has this namespace."""
        kubeconfig = self._write_kubeconfig(f"admin.{namespace}", self._token, namespace)
        variables = {"HOME": str(self.folder), "PATH": f"{self.programs}:/usr/bin", "KUBECONFIG": str(kubeconfig)}
        done = subprocess.run(
            ["sh", "-ec", script], capture_output=True, text=True, env=variables, cwd=ROOT, timeout=300
        )
        assert not done.returncode, done.stdout + done.stderr

    def token_of(self, namespace, account, *flags):
        return self.kubectl("create", "token", account, "--namespace", namespace, *flags).stdout.strip()

    def kubeconfig_of(self, namespace, account):
        """A file that gives the rights of this service account and no more."""
        return self._write_kubeconfig(f"{namespace}.{account}", self.token_of(namespace, account), namespace)

    def requests(self):
        """All that service accounts have asked so far, as the API server's audit log has it."""
        return [json.loads(line) for line in (self.folder / "audit.log").read_text().split("\n")[:-1]]

    def start(self, stack):
        rules = [{"level": "Metadata", "userGroups": ["system:serviceaccounts"], "omitStages": ["RequestReceived"]}]
        policy = self.folder / "audit.json"
        policy.write_text(json.dumps({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": rules}))
        key, tokens = self.folder / "accounts.key", self.folder / "tokens.csv"
        subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
        tokens.write_text(f"{self._token},admin,admin,system:masters\n")
        store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._serve(
            stack,
            "etcd",
            data_dir=self.folder / "etcd",
            listen_client_urls=store,
            advertise_client_urls=store,
            listen_peer_urls=peer,
            initial_advertise_peer_urls=peer,
            initial_cluster=f"default={peer}",
        )
        self._serve(
            stack,
            "kube-apiserver",
            etcd_servers=store,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=self.port,
            endpoint_reconciler_type="none",
            cert_dir=self.folder,
            token_auth_file=tokens,
            authorization_mode="RBAC",
            audit_policy_file=policy,
            audit_log_path=self.folder / "audit.log",
            enable_admission_plugins="OwnerReferencesPermissionEnforcement",
            service_cluster_ip_range="10.96.0.0/24",
            service_account_issuer=self.url,
            service_account_key_file=key,
            service_account_signing_key_file=key,
        )
        eventually(lambda: time.sleep(0.5) or self.kubectl("get", "--raw", "/readyz", check=False).returncode == 0, 180)
        self.http = connect(str(self.kubeconfig))
        self.http.timeout = 60
        for path in sorted(shared("reference/kubernetes/crds").glob("*.yaml")):  # NVIDIA's and Volcano's
            self.kubectl("create", "--validate=false", "--filename", path)
        self.kubectl("wait", "--for=condition=Established", "crd", "--all")
        self._serve(
            stack,
            "kube-controller-manager",
            kubeconfig=self.kubeconfig,
            secure_port=0,
            leader_elect="false",
            service_account_private_key_file=key,
            root_ca_file=self.folder / "apiserver.crt",
            controllers=CONTROLLERS,
        )

    def _serve(self, stack, program, **flags):
        command = [self.programs / program, *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items())]
        log = stack.enter_context((self.folder / f"{program}.log").open("w"))
        process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log, env={"GOGC": "400"}))
        stack.callback(process.kill)

    def _run(self, program, *arguments, check=True, **options):
        command = [self.programs / program, "--kubeconfig", self.kubeconfig, *map(str, arguments)]
        variables = {"HOME": str(self.folder), "PATH": os.environ["PATH"]}
        done = subprocess.run(command, capture_output=True, text=True, env=variables, timeout=180, **options)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def _write_kubeconfig(self, user, token, namespace="default"):
        cluster = {"server": self.url, "certificate-authority": str(self.folder / "apiserver.crt")}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user, "namespace": namespace}}],
            "current-context": "test",
        }
        path = self.folder / f"{user}.kubeconfig"
        path.touch(0o600)
        path.write_text(json.dumps(config))
        return path


@contextmanager
def control_plane(folder):
    with ExitStack() as stack:
        plane = ControlPlane(folder)
        plane.start(stack)
        yield plane
