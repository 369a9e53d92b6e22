"""Builds the CUDA kernels with NVRTC, and keeps the results on disk."""

import hashlib
import os
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from tensorrt_llm.errors import GpuError, UnsupportedError
from tensorrt_llm.files import cache_folder, write_atomically
from tensorrt_llm.logger import logger

# A build serves head sizes up to one of these.
HEAD_DIMS = (64, 128, 256, 512)
# By compute capability. The suffix unlocks Blackwell's FP4 conversion.
ARCHITECTURES = {80: "sm_80", 86: "sm_86", 89: "sm_89", 90: "sm_90"} | {n: f"sm_{n}a" for n in (100, 103, 120, 121)}
# Any other GPU gets PTX, which its driver compiles.
GENERIC = "compute_80"
MAIN_SOURCE = "kernels/nvfp4_kv/cuda/kernels.cu"
_SOURCES = ("common/*.h", "kernels/nvfp4_kv/*.h", "kernels/nvfp4_kv/cuda/*.h", MAIN_SOURCE)


class Variant(NamedTuple):
    format_id: int
    head_dim: int
    architecture: str

    @property
    def definitions(self) -> list[str]:
        return [f"-DTLLM_FORMAT={self.format_id}", f"-DTLLM_DIM={self.head_dim}"]


def source_folder() -> Path:
    """A wheel has the sources inside the package, and a checkout beside it."""
    package = Path(__file__).parents[3]
    return package / "cpp" if (package / "cpp").is_dir() else package.parent / "cpp"


@cache
def _sources() -> dict[str, bytes]:
    root = source_folder()
    return {
        path.relative_to(root).as_posix(): path.read_bytes() for glob in _SOURCES for path in sorted(root.glob(glob))
    }


def _call(function: Any, *args: Any) -> list[Any]:
    try:
        status, *results = function(*args)
    except RuntimeError as error:  # cuda-bindings looks for the library at the first call.
        raise GpuError(f"NVRTC cannot be loaded ({error}); install a CUDA build of torch, which brings it") from error
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise GpuError(f"{function.__name__} failed with {status.name}")
    return list(results)


def nvrtc_version() -> tuple[int, int]:
    major, minor = _call(nvrtc.nvrtcVersion)
    return major, minor


def architecture_for(capability: int) -> str:
    if capability < min(ARCHITECTURES):
        raise UnsupportedError(
            f"this GPU is an sm_{capability} but the kernels need sm_80 (Ampere) or later; "
            "pass attn_backend='VANILLA' or device='cpu'"
        )
    (known,) = _call(nvrtc.nvrtcGetSupportedArchs)
    return ARCHITECTURES.get(capability, GENERIC) if capability in known else GENERIC


def _options(variant: Variant) -> list[str]:
    # Fusing a product into a sum unasked would move the ties that the quantizers must round exactly.
    fixed = ["--std=c++17", "--device-as-default-execution-space", "--fmad=false", "--ptxas-options=--verbose"]
    return [*fixed, f"--gpu-architecture={variant.architecture}", *variant.definitions]


def compile_variant(variant: Variant) -> tuple[bytes, str]:
    """The cubin, or for GENERIC the PTX, and the compiler's report."""
    headers = dict(_sources())
    main = headers.pop(MAIN_SOURCE)
    names = [name.encode() for name in headers]
    (program,) = _call(nvrtc.nvrtcCreateProgram, main, b"kernels.cu", len(names), list(headers.values()), names)

    def fetch(what: str) -> bytes:
        content = bytes(_call(getattr(nvrtc, f"nvrtcGet{what}Size"), program)[0])
        _call(getattr(nvrtc, f"nvrtcGet{what}"), program, content)
        return content

    try:
        options = [option.encode() for option in _options(variant)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        report = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise GpuError(
                f"the CUDA kernels do not compile for {variant.architecture} ({status.name}); "
                f"attn_backend='VANILLA' does without them. The compiler says:\n{report}"
            )
        return fetch("PTX" if variant.architecture == GENERIC else "CUBIN"), report
    finally:
        _call(nvrtc.nvrtcDestroyProgram, program)


def image_of(variant: Variant) -> bytes:
    """A cached file is the image's SHA-256 and then the image. Its name is a hash of all that went into it."""
    key = hashlib.sha256(repr((nvrtc_version(), _options(variant), _sources())).encode()).hexdigest()
    path = cache_folder() / "kernels" / f"{variant.architecture}-{key[:32]}.bin"
    if os.access(path, os.R_OK):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
        logger.warning("%s is damaged, and is compiled again", path)
    logger.info("Compiling the CUDA kernels for %s, which takes a few seconds", variant.architecture)
    image, _ = compile_variant(variant)
    try:
        write_atomically(path, hashlib.sha256(image).digest() + image)
    except OSError as error:
        logger.warning("The kernels cannot be kept for next time (%s); set TLLM_CACHE_DIR to a writable folder", error)
    return image
