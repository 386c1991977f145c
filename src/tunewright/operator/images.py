"""Tunewright's image in place of NVIDIA's."""

from dataclasses import dataclass

from tunewright.operator.fields import Image

_NVIDIAS = ("customizer", "customizer-api")  # also in a mirror


def is_nvidias(reference: str) -> bool:
    name = reference.partition("@")[0].rpartition("/")[2].partition(":")[0]
    return reference.startswith("nvcr.io/nvidia/") or name in _NVIDIAS


@dataclass(frozen=True)
class OwnImage:
    reference: str
    pull_secrets: tuple[str, ...] = ()

    def choose(self, given: Image | str | None) -> str:
        reference = given.reference if isinstance(given, Image) else given
        return reference if reference and not is_nvidias(reference) else self.reference

    def secrets(self, *images: Image | None) -> tuple[str, ...]:
        given = [name for image in images if image for name in image.pull_secrets]
        return tuple(dict.fromkeys([*given, *self.pull_secrets]))
