"""Finding llama.cpp's programs. The service does so too, so this module does not import torch."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from tunewright.errors import SpecError

Quantization = Literal["q8_0", "q4_k_m"]

_CONVERTER, _QUANTIZER = "convert_hf_to_gguf.py", "llama-quantize"


@dataclass(frozen=True)
class LlamaCpp:
    """The programs of llama.cpp that an export needs."""

    converter: Path
    quantizer: Path | None
    quantization: Quantization | None

    @classmethod
    def find(cls, checkout: str | Path | None, quantization: Quantization | None) -> "LlamaCpp":
        if quantization not in (None, *get_args(Quantization)):
            raise SpecError(f"Cannot quantize to {quantization!r}. Choose q8_0 or q4_k_m.")
        checkout = checkout or os.environ.get("LLAMA_CPP")
        folder = Path(checkout or "").expanduser().resolve()
        if not (checkout and (folder / _CONVERTER).is_file()):
            cause = f"{folder} has no {_CONVERTER}" if checkout else "--to gguf needs llama.cpp's converter"
            raise SpecError(
                f"{cause}. Run `git clone --depth 1 https://github.com/ggml-org/llama.cpp`, "
                f"and name that folder with --llama-cpp{'' if checkout else ' or in LLAMA_CPP'}."
            )
        found = shutil.which(folder / "build/bin" / _QUANTIZER) or shutil.which(_QUANTIZER)
        quantizer = Path(found).absolute() if found else None
        if quantization and not quantizer:
            raise SpecError(
                f"--quantize needs {_QUANTIZER}, which is not in {folder}/build/bin or on the PATH. Install llama.cpp "
                f"from conda-forge or Homebrew, or run `cmake -B build && cmake --build build -t {_QUANTIZER}` there."
            )
        return cls(folder / _CONVERTER, quantizer, quantization)
