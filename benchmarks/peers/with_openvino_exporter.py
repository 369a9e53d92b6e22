"""Runs in OpenVINO's environment: with_openvino_exporter.py SOURCE TARGET"""

import sys

from optimum.intel import OVModelForCausalLM, OVWeightQuantizationConfig
from transformers import AutoConfig

source, target = sys.argv[1:]
group_size = 64 if AutoConfig.from_pretrained(source).hidden_size % 128 else 128
config = OVWeightQuantizationConfig(bits=4, sym=True, group_size=group_size, ratio=1.0)
OVModelForCausalLM.from_pretrained(source, export=True, compile=False, quantization_config=config).save_pretrained(
    target
)
