"""One pass over one resource. All that it goes by is in the cluster, so a pass may be cut short at any point."""

from datetime import UTC, datetime, timedelta

from lightkube import ApiError, Client

from tunewright.launch.kubernetes.settings import Native
from tunewright.operator import applying, keeping, rollout, status, training, variables
from tunewright.operator.api import Api
from tunewright.operator.crd import KINDS, VERSION
from tunewright.operator.desired import desired
from tunewright.operator.faults import Fault
from tunewright.operator.images import OwnImage
from tunewright.operator.inputs import Inputs, references
from tunewright.operator.objects import OWNER, VERSIONS
from tunewright.operator.spec import Resource, read_resource

NVIDIAS_FINALIZER = "finalizer.nemocustomizer.apps.nvidia.com"
_GRACE = timedelta(seconds=15)
_STANDING_ASIDE = (
    "NVIDIA's operator manages this resource, so Tunewright leaves it alone. If that operator is to stay, apply the "
    f"same spec as kind Customizer, apiVersion {KINDS['Customizer']}/{VERSION}. If it is gone, remove "
    f"{NVIDIAS_FINALIZER} from metadata.finalizers."
)


class Reconciler:
    def __init__(self, client: Client, image: OwnImage) -> None:
        self._client, self._image, self._disputes = client, image, applying.Disputes()

    def reconcile(self, kind: str, namespace: str, name: str) -> bool:
        """Returns whether the resource still exists."""
        api = Api(self._client, namespace)
        if not (body := api.get(kind, name)) or body["metadata"].get("deletionTimestamp"):
            return False
        if NVIDIAS_FINALIZER in body["metadata"].get("finalizers", ()):
            status.announce(api, body, "ManagedByNvidia", _STANDING_ASIDE, warning=True)
            return True
        if _may_become_nvidias(body):
            return True
        try:
            outcome = self._serve(api, body)
        except Fault as fault:
            outcome = status.failed(body, fault)
        except ApiError as error:
            if _is_passing(error):
                raise
            outcome = status.failed(body, Fault("Refused", f"Kubernetes refused: {error}"))
        status.record(api, body, outcome)
        return True

    def _serve(self, api: Api, body: Native) -> Native:
        resource = read_resource(body)
        uid, names = resource.metadata.uid, (resource.home_claim, resource.model_claim)
        claims = [claim for name in names if (claim := api.get(keeping.CLAIM, name))]
        doomed = [note for claim in claims for note in keeping.release(api, claim, uid)]
        listed = {kind: api.labelled(kind, {OWNER: uid}) for kind in VERSIONS}
        inputs = read_inputs(api, resource, self._image, frozenset(kind for kind in listed if listed[kind] is None))
        plan = desired(resource, inputs)

        ours = {(kind, one["metadata"]["name"]): one for kind, found in listed.items() for one in found or ()}
        wanted = {(one["kind"], one["metadata"]["name"]): one for one in plan.children}
        live = {key: ours.get(key) or api.get(*key) for key in wanted}
        for key in wanted:
            applying.check_ownership(wanted[key], live[key])
        unmet = [note for one in plan.claims for note in keeping.keep(api, one, inputs.claim(one["metadata"]["name"]))]
        nvidias = {(kind, resource.name) for kind in VERSIONS.keys() - inputs.absent_kinds}  # which lack our label
        for key in (ours.keys() | nvidias) - wanted.keys():
            if (found := ours.get(key) or api.get(*key)) and applying.is_owned(found, uid):
                api.delete(*key)
        applied = {key: applying.apply(api, wanted[key], live[key], self._disputes) for key in wanted}

        deployment = applied["Deployment", resource.name]
        notes = plan.notes | {"Unsupported": plan.notes["Unsupported"] + doomed + unmet}
        return status.served(body, deployment, rollout.waiting(api, deployment), notes)


def read_inputs(api: Api, resource: Resource, image: OwnImage, absent_kinds: frozenset[str] = frozenset()) -> Inputs:
    """Secrets are read by name alone, so the operator needs no right to list them."""
    spec, found = resource.spec, dict[tuple[str, str], Native]()
    inputs = Inputs(image, found, absent_kinds)

    def fetch(keys: list[tuple[str, str]]) -> None:
        found.update({key: one for key in set(keys) - found.keys() if (one := api.get(*key))})

    fetch([("ConfigMap", named.name) for named in (spec.catalogue, spec.training_config.config_map) if named])
    fetch([(keeping.CLAIM, resource.home_claim), (keeping.CLAIM, resource.model_claim)])
    cluster = training.cluster(resource, inputs)
    used = [*variables.server_variables(spec), *variables.wandb_key(spec), *cluster.env, *cluster.network_env]
    fetch([(kind, reference["name"]) for kind, reference in references(used)])
    return inputs


def _may_become_nvidias(body: Native) -> bool:
    """NVIDIA's operator, if there is one, needs a moment to put its finalizer on a new resource."""
    age = datetime.now(UTC) - datetime.fromisoformat(body["metadata"]["creationTimestamp"])
    return body["kind"] == "NemoCustomizer" and age < _GRACE


def _is_passing(error: ApiError) -> bool:
    """Server-side apply answers a misspelt field with 500."""
    code = error.response.status_code
    return code in (401, 409, 429) or (code >= 500 and "typed patch" not in str(error))
