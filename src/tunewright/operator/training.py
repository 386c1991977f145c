"""From the resource and its training ConfigMap to the launcher's settings. The resource wins."""

from pydantic import ValidationError

from tunewright.launch.kubernetes.settings import Cluster, ModelVolume, Workspace
from tunewright.operator import variables, volumes
from tunewright.operator.faults import Fault, first_problem
from tunewright.operator.inputs import Inputs
from tunewright.operator.objects import given, selector
from tunewright.operator.spec import Resource


def cluster(resource: Resource, inputs: Inputs) -> Cluster:
    try:
        return _cluster(resource, inputs)
    except ValidationError as error:
        raise Fault("InvalidSpec", f"The settings of jobs are unusable. {first_problem(error)}") from None


def _cluster(resource: Resource, inputs: Inputs) -> Cluster:
    spec, training, file = resource.spec, resource.spec.training_config, inputs.training(resource)
    defaults, workspace, memory = file.container_defaults, training.workspace_pvc, training.shared_memory_size_limit
    env = [variable.native() for variable in (*defaults.env, *training.env)]
    return Cluster(
        namespace=resource.namespace,
        callback_url=f"http://{resource.name}.{resource.namespace}.svc:{spec.expose.service.port}",
        image=inputs.image.choose(training.image),
        image_pull_policy=(training.image and training.image.pull_policy) or defaults.image_pull_policy,
        pull_secrets=inputs.image.secrets(training.image, spec.image),
        scheduler="volcano" if spec.scheduler.type == "volcano" else "default",
        queue=file.queue,
        user_id=spec.user_id,
        group_id=spec.group_id,
        runtime_class=spec.runtime_class or None,
        labels={name: value for name, value in spec.labels.items() if name not in selector(resource)},
        annotations=file.annotations,
        node_selector=training.node_selector,
        tolerations=tuple(training.tolerations),
        affinity=training.whole_affinity,
        resources=training.resources or defaults.resources,
        env=tuple(variables.merged(env, variables.trackers_secrets(spec))),
        network_env=tuple(variables.merged(variable.native() for variable in training.network_config)),
        shared_memory=None if memory is None else str(memory),
        ttl_seconds=training.ttl_seconds_after_finished,
        models=ModelVolume(
            claim=resource.model_claim,
            sub_path=training.model_pvc.sub_path or None,
            access_mode=volumes.access_mode(resource, inputs, resource.model_claim),
        ),
        workspace=Workspace(
            **given(
                storage_class=workspace.storage_class,
                access_mode=workspace.volume_access_mode,
                size=workspace.size,
                mount_path=workspace.mount_path,
            )
        ),
    )
