"""Volcano's controller and webhook, as far as section 9 of the reference describes them."""

from tunewright.launch.kubernetes.settings import VOLCANO_JOB


def play(cluster):
    """One pass over the namespace's Volcano Jobs."""
    for job in cluster.find(VOLCANO_JOB):
        name, phase = job["metadata"]["name"], job.get("status", {}).get("state", {}).get("phase")
        if not phase:
            _create(cluster, job)
            cluster.set_status(VOLCANO_JOB, name, state={"phase": "Pending"})
        elif phase in ("Pending", "Running") and (now := _phase(cluster, job)) != phase:
            cluster.set_status(VOLCANO_JOB, name, state={"phase": now})


def _create(cluster, job):
    name, spec = job["metadata"]["name"], job["spec"]
    seats = [(task, index) for task in spec["tasks"] for index in range(task["replicas"])]
    plugins = spec.get("plugins", {})
    assert spec["minAvailable"] <= len(seats)
    assert plugins.keys() <= {"pytorch", "svc", "env"}
    owner = {"apiVersion": job["apiVersion"], "kind": "Job", "name": name, "uid": job["metadata"]["uid"]}
    own, owners = {"volcano.sh/job-name": name}, {"ownerReferences": [owner | {"controller": True}]}
    if plugins:
        cluster.create(
            "Service", {"metadata": {"name": name, **owners}, "spec": {"clusterIP": "None", "selector": own}}
        )
    for task, index in seats:
        pod, template = f"{name}-{task['name']}-{index}", task["template"]
        assert len(pod) <= 63
        body = template["spec"] | {"schedulerName": spec["schedulerName"]}
        if "pytorch" in plugins:
            flags = dict(flag.removeprefix("--").split("=") for flag in plugins["pytorch"])
            values = {"MASTER_ADDR": f"{name}-{flags['master']}-0.{name}", "MASTER_PORT": flags["port"]}
            values |= {"WORLD_SIZE": len(seats), "RANK": {flags["master"]: 0, flags["worker"]: index + 1}[task["name"]]}
            added = [{"name": key, "value": str(value)} for key, value in values.items()]
            containers = [one | {"env": one.get("env", []) + added} for one in body["containers"]]
            body |= {"containers": containers, "hostname": pod, "subdomain": name}
        metadata = template["metadata"] | owners | {"name": pod, "labels": template["metadata"]["labels"] | own}
        cluster.create("Pod", {"metadata": metadata, "spec": body})


def _phase(cluster, job):
    pods = cluster.find("Pod", labels=f"volcano.sh/job-name={job['metadata']['name']}")
    phases = [pod["status"]["phase"] for pod in pods]
    if len(pods) < sum(task["replicas"] for task in job["spec"]["tasks"]):
        assert {"event": "PodEvicted", "action": "TerminateJob"} in job["spec"]["policies"], "no other is played"
        for pod in (pod for pod in pods if pod["status"]["phase"] not in ("Succeeded", "Failed")):
            cluster.delete("Pod", pod["metadata"]["name"])
        return "Terminated"
    if set(phases) <= {"Succeeded", "Failed"}:
        return "Failed" if "Failed" in phases else "Completed"
    return "Pending" if "Pending" in phases else "Running"
