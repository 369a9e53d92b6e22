"""Compiles every variant of the CUDA kernels for this GPU, in parallel, into the cache folder."""

from multiprocessing import get_context

from tensorrt_llm._torch.kernels.cuda import compiler, driver
from tensorrt_llm.quantization.formats import FORMATS


def _compile(variant: compiler.Variant) -> None:
    compiler.image_of(variant)


def main() -> None:
    gpu, formats = driver.gpu(0), [each for each in FORMATS.values() if each.name != "float32"]
    variants = [
        compiler.Variant(each.kernel_id, dim, gpu.architecture) for dim in compiler.HEAD_DIMS for each in formats
    ]
    with get_context("fork").Pool() as pool:  # NVRTC's threads take turns. It needs no GPU, so forking is safe.
        pool.map(_compile, variants, chunksize=1)
    version = "{}.{}".format(*compiler.nvrtc_version())
    print(f"{len(variants)} variants for {gpu.name} ({gpu.architecture}), with NVRTC {version}")


if __name__ == "__main__":
    main()
