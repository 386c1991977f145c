"""Running the operator. kopf says which resources there are; each is reconciled when it changes, and every few seconds.

kopf's timers and change handlers would put a finalizer and annotations on the resource. Without them, one can be
deleted while the operator is away, and one that NVIDIA's operator manages is never written to.
"""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import httpx2
import kopf
from lightkube import ApiError, Client

from tunewright.errors import SpecError
from tunewright.launch.kubernetes.client import MANAGER, connect, credentials
from tunewright.operator.api import Api
from tunewright.operator.crd import KINDS, VERSION
from tunewright.operator.images import OwnImage
from tunewright.operator.reconciling import Reconciler

Key = tuple[str, str, str]  # kind, namespace and name

_EVERY_SECONDS = 5
_ROUTINE = (404, 409, 429)  # an object was deleted or changed during the pass, or the API server is busy
_log = logging.getLogger("tunewright")


def run(image: OwnImage, namespaces: Sequence[str], own_kind_only: bool) -> None:
    client, registry, changed = connect(), kopf.OperatorRegistry(), queue.SimpleQueue[Key]()
    if client.config.user and client.config.user.exec:
        raise SpecError("The operator cannot use a kubeconfig's exec plugin. Give it a token or a client certificate.")
    kinds = _installed_kinds(client, namespaces, ["Customizer"] if own_kind_only else list(KINDS))

    async def notice(body: kopf.Body, **_: Any) -> None:
        changed.put((body["kind"], body["metadata"]["namespace"], body["metadata"]["name"]))

    kopf.on.login(registry=registry)(_login)
    for kind in kinds:
        kopf.on.event(group=KINDS[kind], version=VERSION, kind=kind, id=kind, registry=registry)(notice)
    settings = kopf.OperatorSettings()
    settings.posting.enabled, settings.scanning.disabled = False, True
    settings.watching.server_timeout, settings.watching.client_timeout = 300, 330  # a watch can die silently
    logging.getLogger("kopf").setLevel(logging.ERROR)
    threading.Thread(target=_work, args=(Reconciler(client, image), changed), daemon=True).start()
    _log.info(f"Watching {' and '.join(kinds)} in {', '.join(namespaces) or 'all namespaces'}.")
    scope: dict[str, Any] = {"clusterwide": not namespaces, "namespaces": namespaces}
    identity: Any = MANAGER  # kopf's own choice needs the user's name, which a pod's user may lack
    asyncio.run(kopf.operator(registry=registry, settings=settings, standalone=True, identity=identity, **scope))


def _installed_kinds(client: Client, namespaces: Sequence[str], wanted: list[str]) -> list[str]:
    apis = [Api(client, namespace) for namespace in namespaces or ["*"]]
    try:
        kinds = [kind for kind in wanted if all(api.labelled(kind, {}) is not None for api in apis)]
    except httpx2.HTTPError as error:
        raise SpecError(f"Cannot list the resources at {client.config.cluster.server}: {error}") from None
    if not kinds:
        raise SpecError(f"The cluster has no CRD for {wanted[0]}. Apply the files in deploy/chart/crds.")
    return kinds


def _work(reconciler: Reconciler, changed: "queue.SimpleQueue[Key]") -> None:
    due: dict[Key, float] = {}
    while True:
        with suppress(queue.Empty):
            due[changed.get(timeout=max(0, min(due.values()) - time.monotonic()) if due else None)] = 0
        for key in [key for key, when in due.items() if when <= time.monotonic()]:
            try:
                if not reconciler.reconcile(*key):
                    del due[key]
                    continue
            except httpx2.HTTPError as error:
                if not (isinstance(error, ApiError) and error.response.status_code in _ROUTINE):
                    _log.warning(f"{key[1]}/{key[2]} will be tried again: {error}")
            except Exception:
                _log.exception(f"{key[1]}/{key[2]} will be tried again.")
            due[key] = time.monotonic() + _EVERY_SECONDS


def _login(**_: Any) -> kopf.ConnectionInfo:
    """The client's credentials, so that the two cannot be on different clusters. Called again when a token expires."""
    config = credentials()
    cluster, user = config.cluster, config.user
    assert user is not None
    files = {"ca": cluster.certificate_auth, "certificate": user.client_cert, "private_key": user.client_key}
    paths: dict[str, Any] = {f"{name}_path": config.abs_file(path) for name, path in files.items() if path}
    return kopf.ConnectionInfo(
        server=cluster.server,
        insecure=cluster.insecure,
        token=user.token,
        ca_data=cluster.certificate_auth_data,
        certificate_data=user.client_cert_data,
        private_key_data=user.client_key_data,
        **paths,
    )
