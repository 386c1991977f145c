"""A real Slurm with a CPU node and a GPU node, in a network namespace of its own, so that it has only loopback."""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from support.outside import absent

_CLIENTS = ("sbatch", "squeue", "scancel", "scontrol", "sinfo")
_SETTINGS = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={home}/munge.sock,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={home}
SlurmdSpoolDir={home}/%n
SlurmctldPidFile={home}/control.pid
SlurmdPidFile={home}/%n.pid
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=plain NodeHostname=localhost NodeAddr=127.0.0.1 Port=16818 CPUs=2 RealMemory=70000
NodeName=card NodeHostname=localhost NodeAddr=127.0.0.1 Port=16819 CPUs=2 RealMemory=70000 Gres=gpu:1
PartitionName=cpu Nodes=plain Default=YES
PartitionName=gpu Nodes=card PriorityTier=1
PartitionName=both Nodes=plain,card PriorityTier=1
PartitionName=graceful Nodes=card PriorityTier=1 GraceTime=60
PartitionName=urgent Nodes=card PriorityTier=2
"""


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def wait_for(condition, seconds=300, pause=0.3):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)
    return result


def on_loopback_only():
    """What to put before a command, to give it a network of its own."""
    prefix = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        absent("a network namespace needs root and iproute2")
    return prefix


@contextmanager
def cluster(monkeypatch):
    """Slurm's commands on the PATH reach it. The GPU is a device file that nothing can compute on."""
    programs = {name: shutil.which(name) for name in (*_CLIENTS, "slurmctld", "slurmd", "munged", "ip")}
    if os.getuid() or not all(programs.values()) or subprocess.run(["unshare", "--net", "--uts", "true"]).returncode:
        absent("Slurm needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2")
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))

        def start(*command):
            process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(process.terminate)
            return process

        log = stack.enter_context((home / "daemons.log").open("w"))
        home.chmod(0o755)
        (home / "slurm.conf").write_text(_SETTINGS.format(home=home))
        (home / "gres.conf").write_text("NodeName=card Name=gpu File=/dev/zero\n")
        (home / "munge.key").write_bytes(os.urandom(1024))
        (home / "munge.key").chmod(0o400)
        monkeypatch.setenv("SLURM_CONF", str(home / "slurm.conf"))
        # Slurm resolves no name unless loopback has a second address.
        network = "ip link set lo up && ip addr add 127.0.0.2/8 dev lo && hostname localhost"
        places = {"key-file": "key", "socket": "sock", "pid-file": "pid", "seed-file": "seed"}
        munge = "munged -F " + " ".join(f"--{option}={home}/munge.{suffix}" for option, suffix in places.items())
        holder = start("unshare", "--net", "--uts", "sh", "-c", f"{network} && exec {munge}")
        wait_for((home / "munge.sock").exists, 20)
        inside = ["nsenter", "--net", "--uts", f"--target={holder.pid}"]
        start(*inside, "slurmctld", "-D")
        for node in ("plain", "card"):
            start(*inside, "slurmd", "-D", "-N", node)
        (home / "bin").mkdir()
        for name in _CLIENTS:
            (home / "bin" / name).write_text(f'#!/bin/sh\nexec {" ".join(inside)} {programs[name]} "$@"\n')
            (home / "bin" / name).chmod(0o755)
        monkeypatch.setenv("PATH", f"{home}/bin:{os.environ['PATH']}")
        wait_for(lambda: set(slurm("sinfo", "--noheader", "--Node", "--format=%t").split()) == {"idle"}, 60)
        try:
            yield
        finally:
            slurm("scancel", "--user=root")
            wait_for(lambda: not slurm("squeue", "--noheader"), 60)
