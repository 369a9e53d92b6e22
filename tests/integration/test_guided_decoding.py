"""Grammars through `LLM`."""

import subprocess
import sys

WITHOUT_LLGUIDANCE = """
import sys
sys.modules["llguidance"] = None
import tensorrt_llm.commands.serve, tensorrt_llm.serve.chat
from tensorrt_llm import LLM, SamplingParams
from tensorrt_llm.llmapi import GuidedDecodingParams

with LLM(sys.argv[1]) as llm:
    print(llm.generate("a", SamplingParams(max_tokens=2, ignore_eos=True)).outputs[0].length)
    try:
        llm.generate("a", SamplingParams(guided_decoding=GuidedDecodingParams(regex="a")))
    except ValueError as error:
        print(error)
"""


def test_only_a_grammar_needs_llguidance(tiny_chat):
    ran = subprocess.run([sys.executable, "-c", WITHOUT_LLGUIDANCE, tiny_chat], capture_output=True, text=True)
    assert ran.stdout.startswith("2\n"), ran.stderr
    assert "pip install llguidance" in ran.stdout
