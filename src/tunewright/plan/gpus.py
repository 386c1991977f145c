"""The GPUs that the planner knows, with their makers' figures."""

import re
from dataclasses import dataclass, replace

from tunewright.config.spec import BLOCK_SCALED
from tunewright.errors import SpecError
from tunewright.plan.shapes import MatrixShape

_MOST_GPUS = 16384


@dataclass(frozen=True)
class Gpu:
    name: str
    gib: float  # that a process finds free
    tflops: float  # dense BF16
    memory_gbs: float  # GB/s
    link_gbs: float  # one way, to another GPU of its domain
    host_gbs: float  # from pinned host memory
    domain: int = 8  # GPUs that the link joins
    network_gbs: float = 50  # one way, for each GPU, beyond its domain
    fp8: bool = True
    shares_memory: bool = False  # with the host, so that offloading frees none

    @property
    def is_hopper(self) -> bool:
        return self.name.startswith(("H100", "H200", "GH200"))

    def emulates(self, matrix: MatrixShape) -> bool:
        """Whether a matrix's format is emulated on it. The smaller Blackwells have no block-scaled grouped matmul."""
        if matrix.matmul not in BLOCK_SCALED:
            return matrix.matmul == "fp8" and not self.fp8
        is_smaller = self.name in ("GB10", "RTX 5090", "RTX PRO 6000")
        return not (self.name in ("B200", "B300", "GB200", "GB300") or (is_smaller and not matrix.experts))


# NVLink is an option on PCIe and NVL GPUs and between GH200s, and joins few of them, so it is not counted on.
GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("A100", 78, 312, 2039, 300, 25, network_gbs=25, fp8=False),
        Gpu("A100-40GB", 39, 312, 1555, 300, 25, network_gbs=25, fp8=False),
        Gpu("A100 PCIe", 78, 312, 1935, 25, 25, network_gbs=12, fp8=False),
        Gpu("A100-40GB PCIe", 39, 312, 1555, 25, 25, network_gbs=12, fp8=False),
        Gpu("H100", 78, 989, 3350, 450, 55),
        Gpu("H100 PCIe", 78, 756, 2000, 50, 55, network_gbs=12),
        Gpu("H100 NVL", 92, 835, 3900, 50, 55, network_gbs=12),
        Gpu("H200", 139, 989, 4800, 450, 55),
        Gpu("H200 NVL", 139, 835, 4800, 50, 55, network_gbs=12),
        Gpu("GH200", 93, 989, 4000, 50, 200, network_gbs=25),
        Gpu("GH200-144GB", 141, 989, 4900, 50, 200, network_gbs=25),
        Gpu("B200", 177, 2250, 8000, 900, 55),
        Gpu("B300", 267, 2250, 8000, 900, 55, network_gbs=100),
        Gpu("GB200", 183, 2500, 8000, 900, 200, domain=72),
        Gpu("GB300", 275, 2500, 8000, 900, 200, domain=72, network_gbs=100),
        Gpu("GB10", 110, 100, 273, 25, 273, domain=1, network_gbs=25, shares_memory=True),
        Gpu("L40", 44, 181, 864, 25, 25, network_gbs=12),
        Gpu("L40S", 44, 362, 864, 25, 25, network_gbs=12),
        Gpu("RTX 4090", 23, 165, 1008, 12, 25, network_gbs=3),
        Gpu("RTX 5090", 31, 210, 1792, 25, 55, network_gbs=3),
        Gpu("RTX 6000 Ada", 47, 364, 960, 25, 25, network_gbs=12),
        Gpu("RTX PRO 6000", 94, 500, 1792, 50, 55, network_gbs=12),
    )
}
_IGNORED = re.compile(
    r"(?<=gh200)\W*(?:120|240|480)\W*gb"  # the memory of its CPU
    r"|nvidia|geforce|generation|blackwell|workstation|server|edition|rtx|ada|sxm\d?|hbm\d?e?|nvl72|\bac\b|[\W_]"
)
_FORM = re.compile("pcie|nvl")


def find_gpu(name: str) -> Gpu | None:
    """Find a GPU by its name, as a person or the driver spells it."""
    wanted, form = _key(name)
    for gpu in GPUS.values():
        key, own_form = _key(gpu.name)
        found = form == own_form and re.fullmatch(rf"{key.removesuffix('gb')}(\d*)(?:gi?b?)?", wanted)
        largest_gib = (1.2 if gpu.shares_memory else 1.1) * gpu.gib
        if found and (not found[1] or gpu.gib <= int(found[1]) <= largest_gib):  # the name may state its memory
            return gpu
    return None


def unknown_gpu(name: str) -> Gpu:
    """Describe a GPU that is not listed. Its links are taken to be slow, since a layout for those works anywhere."""
    return replace(GPUS["A100-40GB PCIe"], name=name, link_gbs=12, network_gbs=3)


def read_gpus(text: str) -> tuple[int | None, Gpu]:
    """Read a count and a GPU from text such as `8xH100`. A plain `H100` leaves the count open."""
    counted = re.fullmatch(r"\s*(\d{1,9})\s*[x*\u00d7]\s*(.*)", text, re.IGNORECASE)
    count, name = (int(counted[1]), counted[2]) if counted else (None, text)
    if not (gpu := find_gpu(name)):
        raise SpecError(
            f"{text!r} names no GPU that the planner knows. Write a count and a GPU, such as 8xH100. The GPUs are "
            f"{', '.join(GPUS)}. For another, name the nearest and set train.memory_gib."
        )
    if count is not None and not 1 <= count <= _MOST_GPUS:
        raise SpecError(f"{text!r}: the count of GPUs must be from 1 to {_MOST_GPUS:,}.")
    return count, gpu


def _key(name: str) -> tuple[str, list[str]]:
    """Return the name's essential part, and apart from it the form factor, which may precede or follow the memory."""
    key = _IGNORED.sub("", name.lower()).replace("dgxspark", "gb10")
    return _FORM.sub("", key), _FORM.findall(key)
