"""The parts of fake quantization that need no vLLM."""

from fnmatch import fnmatch

import pytest
import torch

from tensorrt_llm.integrations.vllm.fakequant.presets import KV_PRESETS, QUANT_PRESETS, Rule, rule_for
from tensorrt_llm.integrations.vllm.fakequant.quantizer import Quantizer
from tensorrt_llm.integrations.vllm.fakequant.settings import Settings
from tests.support.cache import Cache, make_spec
from tests.support.torchao import rounded_by_torchao

KINDS = [f"{each}_quantizer" for each in ("input", "weight", "output", "q_bmm", "k_bmm", "v_bmm")]


def calibrated(rule, x):
    quantizer = Quantizer(rule)
    quantizer(x)
    quantizer.finish(quantizer.seen_amax())
    return quantizer


@pytest.mark.post_merge
def test_each_format_equals_torchaos(tmp_path):
    seen = torch.randn(64, 256) * torch.randn(64, 1).exp()
    x = torch.cat([seen, 1.5 * seen, torch.zeros(1, 256)])  # Some are beyond the calibrated range.
    names = [name.removesuffix("_DEFAULT_CFG") for name in QUANT_PRESETS]
    theirs = rounded_by_torchao([(name, x, float(seen.abs().max())) for name in names], tmp_path)
    for preset, expected in zip(QUANT_PRESETS.values(), theirs, strict=True):
        torch.testing.assert_close(calibrated(preset["input_quantizer"], seen)(x), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize(("preset", "kind", "largest"), [("NVFP4_KV_CFG", "nvfp4", 2688), ("FP8_KV_CFG", "fp8", 448)])
@pytest.mark.parametrize("dim", [64, 72])
def test_keys_and_values_equal_the_packed_plain_recipes(preset, kind, largest, dim):
    sides = [torch.randn(100, 2, dim) * torch.randn(dim).exp() for _ in "kv"]
    quantizers = [calibrated(KV_PRESETS[preset][f"{n}_bmm_quantizer"], x) for n, x in zip("kv", sides, strict=True)]
    cache = Cache(make_spec(kind, key_dim=dim, scales=[each.amax / largest for each in quantizers]), [100])
    cache.append(*([x] for x in sides))
    for quantizer, x, stored in zip(quantizers, sides, cache.stored(0), strict=True):
        torch.testing.assert_close(quantizer(x).double(), stored.transpose(0, 1)[..., :dim], rtol=1e-6, atol=0)


def test_a_mean_or_a_rotation_helps_where_it_should():
    q, k = torch.randn(2, 500, 2, 48) + torch.tensor([0, 20]).view(2, 1, 1, 1) * (torch.arange(48) % 16 == 0)

    def error(preset):
        rules = (rule_for(f"{name}_bmm_quantizer", KV_PRESETS[preset]) for name in "qk")
        queries, keys = (calibrated(rule, x)(x) for rule, x in zip(rules, (q, k), strict=True))
        return ((queries * keys).sum(-1) - (q * k).sum(-1)).std()

    assert error("NVFP4_AFFINE_KV_CFG") < 0.25 * error("NVFP4_KV_CFG")
    assert error("FP8_AFFINE_KV_CFG") < 0.25 * error("FP8_KV_CFG")
    assert error("NVFP4_KV_ROTATE_CFG") < 0.15 * (q * k).sum(-1).std()


@pytest.mark.parametrize("name", QUANT_PRESETS | KV_PRESETS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_preset_means_what_modelopts_does(name, kind):
    import modelopt.torch.quantization as mtq

    theirs, full_name = {}, f"model.layers.0.self_attn.{kind}"
    for entry in getattr(mtq, name)["quant_cfg"]:
        if "parent_class" not in entry and fnmatch(full_name, entry["quantizer_name"]):
            theirs = {"enable": entry.get("enable", True), **(entry.get("cfg") or {})}
    rule = rule_for(full_name, (QUANT_PRESETS | KV_PRESETS)[name])
    assert (rule.format is not None) == theirs.get("enable", False)
    assert (rule.affine, rule.rotates) == ("bias" in theirs, bool(theirs.get("rotate")))
    if rule.format:
        blocks = theirs.get("block_sizes") or {}
        scales = {(4, 3): torch.float8_e4m3fn, (8, 0): torch.uint8, None: None}[blocks.get("scale_bits")]
        assert rule.format.element.largest == {(2, 1): 6, (4, 3): 448}[theirs["num_bits"]]
        assert (rule.format.group_size or None, rule.format.scale_dtype) == (blocks.get(-1), scales)


def test_each_quantizer_describes_itself():
    rules = Rule(), KV_PRESETS["FP8_AFFINE_KV_CFG"]["k_bmm_quantizer"], QUANT_PRESETS["MXFP4_DEFAULT_CFG"][KINDS[0]]
    assert [calibrated(rule, torch.tensor([[1.0], [6.0]])).describe() for rule in rules] == [
        "disabled",
        "format=FP8 block_size=tensor amax=2.5 calibrator=max affine",
        "format=MXFP4 block_size=32 amax=none calibrator=none",
    ]


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"QUANT_CFG": " "}, "set QUANT_CFG to one of NVFP4_DEFAULT_CFG.*or KV_QUANT_CFG"),
        ({"QUANT_CFG": "NVFP4_KV_CFG"}, "QUANT_CFG is 'NVFP4_KV_CFG'.*NVFP4_DEFAULT_CFG"),
        ({"KV_QUANT_CFG": "FP8_KV_CFG", "QUANT_CALIB_SIZE": "0"}, "must be a positive number"),
        ({"KV_QUANT_CFG": "FP8_KV_CFG", "QUANT_DATASET": "cnn_dailymail"}, "'cnn_dailymail', which is not a file"),
    ],
)
def test_bad_settings(environment, message):
    with pytest.raises(ValueError, match=message):
        Settings.read(environment)
