"""The Kubernetes operator, which turns each NemoCustomizer into a running service."""

from collections.abc import Sequence
from importlib.metadata import version

from tunewright.errors import needs_extra


def operate(
    image: str | None = None,
    *,
    namespaces: Sequence[str] = (),
    pull_secrets: Sequence[str] = (),
    own_kind_only: bool = False,
) -> None:
    """Serve the NemoCustomizers of these namespaces, or of all, until SIGTERM or Ctrl-C.

    `image` is Tunewright's, which runs in place of NVIDIA's. With `own_kind_only`, it serves Customizers and leaves
    NemoCustomizers to NVIDIA's operator. `docs/kubernetes.md` has the rest.
    """
    with needs_extra("The operator", "kubernetes"):
        from tunewright.operator.controller import run
        from tunewright.operator.resource import OwnImage
    run(OwnImage(image or f"tunewright:{version('tunewright')}", tuple(pull_secrets)), namespaces, own_kind_only)
