"""What the CUDA kernels cost, read from their machine code. It needs no GPU.

python -m benchmarks.sass
"""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import NamedTuple

from benchmarks.timing import print_columns, print_row
from tensorrt_llm._torch.kernels.cuda import compiler
from tensorrt_llm.quantization.formats import FORMATS

_WARP = 32
_SPAN_TOKENS = 32  # What one pass of the NVFP4 decode loop reads.
# These share a pipe that takes a warp's instruction only every other cycle.
_INTEGER_PIPE = {"LOP3", "SHF", "PRMT", "IADD3", "IADD", "VIADD", "LEA", "SEL", "ISETP", "FSEL", "FSETP", "FMNMX"}


class Usage(NamedTuple):
    registers: int
    spilled_bytes: int


@dataclass(frozen=True)
class Build:
    image: bytes
    usage: dict[str, Usage]

    def listing(self, kernel: str) -> str:
        nvdisasm = distribution("nvidia-cuda-nvdisasm").locate_file("nvidia/cu13/bin/nvdisasm")
        with tempfile.TemporaryDirectory() as folder:
            (cubin := Path(folder) / "kernels.cubin").write_bytes(self.image)
            text = subprocess.run([str(nvdisasm), "--print-code", cubin], capture_output=True, text=True, check=True)
        return text.stdout.partition(f"\n.text.tllm_{kernel}:")[2].partition("\n.text.")[0]


@cache
def build(cache_format: str, head_dim: int, architecture: str) -> Build:
    image, report = compiler.compile_variant(compiler.Variant(FORMATS[cache_format].kernel_id, head_dim, architecture))
    found = re.findall(r"properties for tllm_(\w+)\n.* (\d+) bytes spill stores.*\n.*Used (\d+) registers", report)
    return Build(image, {kernel: Usage(int(registers), int(spilled)) for kernel, spilled, registers in found})


def decode_loop(nvfp4: Build) -> list[str]:
    """The opcodes of the loop over packed spans, with its rarely taken branches.

    It is the shortest loop that both copies and multiplies, but for that of the exact tokens, which loads matrices.
    """
    opcodes: list[str] = []
    labels: dict[str, int] = {}
    loops = []
    for line in nvfp4.listing("decode").splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(opcodes)
        elif instruction := re.search(r"\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)(?:.*`\((.*)\))?", line):
            opcodes.append(instruction[1])
            if instruction[1].startswith("BRA") and instruction[2] in labels:
                loops.append(opcodes[labels[instruction[2]] :])
    wanted = (loop for loop in loops if {"HMMA", "LDGSTS", "LDSM"} & set(map(_family, loop)) == {"HMMA", "LDGSTS"})
    return min(wanted, key=len)


def _family(opcode: str) -> str:
    return opcode.partition(".")[0]


def per_value(opcodes: list[str], head_dim: int) -> float:
    """A thread's instructions for each key or value element that it reads. Groups of 1 to 8 run the same code."""
    return len(opcodes) / (2 * _SPAN_TOKENS * head_dim / _WARP)


def main() -> None:
    head_dim = 128
    print_columns("Architecture", "Instructions a value", "On the integer pipe", "Registers", "Spilled bytes")
    for architecture in compiler.ARCHITECTURES.values():
        nvfp4 = build("nvfp4", head_dim, architecture)
        loop = decode_loop(nvfp4)
        integer = [opcode for opcode in loop if _family(opcode) in _INTEGER_PIPE]
        print_row(architecture, *(f"{per_value(x, head_dim):.2f}" for x in (loop, integer)), *nvfp4.usage["decode"])


if __name__ == "__main__":
    main()
