"""Lets vLLM's CPU build run quantized checkpoints for which it has no kernels.

vLLM still reads the config, and loads and fuses the tensors. It has emulation kernels for most formats, and only leaves
them out of its lists for CPUs. Where they need Triton, AVX-512 or amd-quark, a few lines of torch stand in.
"""

import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from torch.nn.functional import linear, silu
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.linear.mxfp4 import emulation as mxfp4
from vllm.model_executor.layers.fused_moe.experts.int4_emulation_moe import Int4EmulationTritonExperts
from vllm.model_executor.layers.fused_moe.experts.nvfp4_emulation_moe import Nvfp4QuantizationEmulationTritonExperts
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.oracle import int_wna16
from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils as nvfp4
from vllm.model_executor.layers.quantization.utils.quant_utils import unpack_quantized_values_into_int32
from vllm.platforms import PlatformEnum


def _unchanged(x):
    return x


def _experts(x, w1, w2, topk_weights, topk_ids, round_hidden=_unchanged):
    gate, up = torch.einsum("th,eih->tei", x, w1).chunk(2, -1)
    outputs = torch.einsum("tei,ehi->teh", round_hidden(silu(gate) * up), w2)
    return (outputs.take_along_dim(topk_ids.long()[..., None], 1) * topk_weights[..., None]).sum(1)


def _unpacked_experts(self, *, output, hidden_states, w1, w2, topk_weights, topk_ids, **_):
    output.copy_(_experts(hidden_states, w1, w2, topk_weights, topk_ids))


def _nvfp4_experts(self, *, output, hidden_states, w1, w2, topk_weights, topk_ids, **_):
    def rounded(x, scale):
        return nvfp4.ref_nvfp4_quant_dequant(x.flatten(0, -2), scale, block_size=16).view_as(x)

    config, dtype = self.quant_config, hidden_states.dtype
    w1 = nvfp4.dequantize_to_dtype(w1, self.w1_scale_val, config.g1_alphas, dtype, swizzle=False)
    w2 = nvfp4.dequantize_to_dtype(w2, self.w2_scale_val, config.g2_alphas, dtype, swizzle=False)
    x = rounded(hidden_states, config.a1_gscale)
    output.copy_(_experts(x, w1, w2, topk_weights, topk_ids, lambda hidden: rounded(hidden, config.a2_gscale)))


def _unpack_mxfp4(packed, scales, dtype):
    values = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
    return (values * (scales.float() - 127).exp2().repeat_interleave(32, 1)).to(dtype)


class _IntegerLinear(kernels.CPUWNA16LinearKernel):
    @classmethod
    def can_implement(cls, config):
        return not config.zero_points, "it has no zero points"

    def process_weights_after_loading(self, layer):
        """The weights stay as vLLM has loaded them."""

    def apply_weights(self, layer, x, bias=None):
        kind, scales = self.config.weight_type, getattr(layer, self.w_s_name)
        codes = unpack_quantized_values_into_int32(getattr(layer, self.w_q_name).data, kind, 1) - kind.bias
        return linear(x, (codes.unflatten(1, (scales.shape[1], -1)) * scales[..., None]).flatten(1), bias)


def install():
    kernels._POSSIBLE_NVFP4_KERNELS[PlatformEnum.CPU] = [kernels.EmulationNvFp4LinearKernel]
    kernels._POSSIBLE_MXFP8_KERNELS[PlatformEnum.CPU] = [kernels.EmulationMxfp8LinearKernel]
    kernels._POSSIBLE_MXFP4_KERNELS[PlatformEnum.CPU] = [kernels.EmulationMxfp4LinearKernel]
    mxfp4.has_quark, mxfp4.dequant_mxfp4 = lambda: True, _unpack_mxfp4
    mxfp4._ACTIVATION_QUANT_DEQUANT_FUNCS[mxfp4.kMxfp4Dynamic] = _unchanged
    native = [kernels.CPUWNA16LinearKernel] * hasattr(torch.ops._C, "cpu_gemm_wna16")
    kernels._POSSIBLE_KERNELS[PlatformEnum.CPU] = [*native, _IntegerLinear]
    int_wna16._get_priority_backends = lambda *_: [int_wna16.WNA16MoEBackend.EMULATION]
    for each in (Int4EmulationTritonExperts, Nvfp4QuantizationEmulationTritonExperts):
        each._supports_current_device = staticmethod(lambda: True)
    TritonExperts._supports_current_device = staticmethod(lambda: True)
    TritonExperts.apply, Nvfp4QuantizationEmulationTritonExperts.apply = _unpacked_experts, _nvfp4_experts
