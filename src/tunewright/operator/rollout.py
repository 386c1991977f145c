"""What a Deployment is waiting for."""

from collections.abc import Iterator

from tunewright.launch.kubernetes.settings import Native
from tunewright.operator.api import Api


def waiting(api: Api, deployment: Native) -> str | None:
    metadata, spec, status = deployment["metadata"], deployment["spec"], deployment.get("status", {})
    counts = [status.get(key, 0) for key in ("replicas", "updatedReplicas", "availableReplicas")]
    if status.get("observedGeneration", 0) >= metadata["generation"] and set(counts) == {spec["replicas"]}:
        return None
    refusals = [one["message"] for one in status.get("conditions", ()) if one["type"] == "ReplicaFailure"]
    pods = api.labelled("Pod", spec["selector"]["matchLabels"]) or []
    causes = dict.fromkeys([*refusals, *(cause for pod in pods for cause in _causes(pod.get("status", {})))])
    progress = f"{counts[1]} of {spec['replicas']} servers up to date, {counts[2]} available."
    return " ".join([f'Waiting for deployment "{metadata["name"]}": {progress}', *causes])


def _causes(status: Native) -> Iterator[str]:
    for condition in status.get("conditions", ()):
        if (condition["type"], condition["status"]) == ("PodScheduled", "False"):
            yield f"No node takes a pod: {condition.get('message', '')}"
    for container in status.get("containerStatuses", ()):
        if container.get("ready"):
            continue
        last_words = container.get("lastState", {}).get("terminated", {}).get("message", "").strip()
        if last_words:
            yield f"A server stopped, saying: {last_words.splitlines()[-1]}"
        elif held := container.get("state", {}).get("waiting"):
            yield f"{held.get('reason', 'Waiting')}: {held.get('message', 'see the events of the pod.')}"
