"""Fake-quant serving on the real vLLM."""

import copy
import os
import re
import signal
import socket
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from benchmarks.peers.vllm_environment import SETTINGS
from tensorrt_llm._torch.calibration.samples import cut_samples
from tensorrt_llm.integrations.vllm.fakequant.presets import KV_PRESETS, QUANT_PRESETS
from tensorrt_llm.integrations.vllm.fakequant.quantizer import Quantizer
from tensorrt_llm.integrations.vllm.fakequant.serve import vllm_options
from tensorrt_llm.integrations.vllm.fakequant.settings import Settings
from tensorrt_llm.quantization.config import FUSED_PARTS
from tests.support.building import ROOT
from tests.support.checkpoints import FAMILIES, PROMPT, WIDE
from tests.support.in_vllm import NEEDS_VLLM, TINY, isolated, prompt_logits, with_llm
from tests.support.models import PROSE, SMOL, kl, save_tiny, their_logits, transformers_model
from tests.support.server import Server, save_tiny_chat, wait_until
from tests.support.torchao import rounded_by_torchao

pytestmark = [*NEEDS_VLLM, pytest.mark.post_merge]
BOTH = {"KV_QUANT_CFG": "NVFP4_KV_CFG", "QUANT_CFG": "NVFP4_DEFAULT_CFG"}
SCRIPT = [sys.executable, ROOT / "examples/vllm_serve/vllm_serve_fakequant.py"]


def with_fake_llm(model, options, job, *arguments):
    return with_llm(model, TINY | {"dtype": "float32"} | options | vllm_options(Settings.read()), job, *arguments)


def modelopts_amaxes(token_ids):
    import modelopt.torch.quantization as mtq

    config, model = copy.deepcopy(mtq.NVFP4_DEFAULT_CFG), transformers_model(SMOL)
    config["quant_cfg"] += mtq.NVFP4_KV_CFG["quant_cfg"]
    mtq.quantize(model, config, lambda model: [model(torch.tensor([each])) for each in token_ids])
    amaxes = {}
    for name, module in model.named_modules():
        if name.endswith("_quantizer") and getattr(module, "amax", None) is not None:
            for fused, parts in FUSED_PARTS.items():
                name = re.sub(rf"\.({'|'.join(parts)})\.", f".{fused}.", name)
            name = re.sub(r"\.(._bmm)", r".attn.\1", name)
            amaxes[name] = max(amaxes.get(name, 0), float(module.amax))
    return amaxes


def test_the_command_serves_openais_client_with_modelopts_amaxes(tmp_path, prose, record_property):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, log = free.getsockname()[1], tmp_path / "log"
    flags = f"--served-model-name smol --host 127.0.0.1 --port {port} --kv-cache-memory-bytes 512M".split()
    flags += ["--dtype", "float32"]  # BF16's own rounding moves some amaxes by about 2%, in either engine.
    environment = os.environ | SETTINGS | BOTH | {"QUANT_DATASET": str(PROSE), "QUANT_CALIB_SIZE": "2"}
    with (
        log.open("w") as file,
        subprocess.Popen(
            [*SCRIPT, SMOL, *flags], stdout=file, stderr=file, env=environment, process_group=0
        ) as process,
    ):
        try:
            wait_until(lambda: "Application startup complete" in log.read_text() or process.poll() is not None, 800)
            assert process.poll() is None, log.read_text()
            server = Server(f"http://127.0.0.1:{port}")
            assert server.model == "smol"
            answer = server.chat("What is the capital of France?", max_tokens=10, temperature=0)
            assert "Paris" in answer.choices[0].message.content
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)

    lines = dict(re.findall(r"(\S+_quantizer) (.*)", log.read_text()))
    assert lines["lm_head.weight_quantizer"] == lines["model.layers.0.self_attn.attn.q_bmm_quantizer"] == "disabled"
    pattern = r"format=NVFP4 block_size=16 amax=(\S+) calibrator=max"
    ours = {name: float(re.fullmatch(pattern, line)[1]) for name, line in lines.items() if line != "disabled"}
    theirs = modelopts_amaxes(cut_samples([prose], AutoTokenizer.from_pretrained(SMOL), 2, 512, PROSE).text)
    assert len(theirs) == 30 * 10
    record_property("largest difference", max(abs(ours[name] / theirs[name] - 1) for name in theirs))
    assert ours == pytest.approx(theirs, rel=0.002)


def amaxes(model):
    return {name: each.amax for name, each in model.named_modules() if isinstance(each, Quantizer) and each.amax}


def amaxes_by_rank(llm):
    return llm.apply_model(amaxes)


@pytest.mark.parametrize(("family", "splits_experts"), [("llama", False), ("mixtral", False), ("mixtral", True)])
def test_ranks_agree_on_every_amax(tmp_path, family, splits_experts):
    model = save_tiny(save_tiny_chat(tmp_path), family, vocab_size=264, **WIDE, **FAMILIES[family])
    one = {"skip_tokenizer_init": False}
    two = one | {"tensor_parallel_size": 2, "enable_expert_parallel": splits_experts}
    (whole,), (first, second) = (
        isolated(with_fake_llm, model, each, amaxes_by_rank, **BOTH, QUANT_DATASET=PROSE, QUANT_CALIB_SIZE=2)
        for each in (one, two)
    )
    assert len(first) == 2 * 10
    assert first == second
    assert first == pytest.approx(whole, rel=1e-4)


def one_linear(llm, x):
    (linear,) = llm.apply_model(lambda model: model.model.layers[1].mlp.down_proj)
    with torch.inference_mode():
        return linear(x)[0], linear.input_quantizer.amax


@pytest.mark.parametrize("preset", QUANT_PRESETS)
def test_a_linear_equals_torchaos(tmp_path, preset):
    model, x = save_tiny(tmp_path / "model", "llama", **WIDE), torch.randn(20, 256)
    out, amax = isolated(with_fake_llm, model, {}, one_linear, x, QUANT_CFG=preset, QUANT_CALIB_SIZE=2)
    name = preset.removesuffix("_DEFAULT_CFG")
    weight = load_file(model / "model.safetensors")["model.layers.1.mlp.down_proj.weight"].float()
    x, weight = rounded_by_torchao([(name, x, amax), (name, weight, float(weight.abs().max()))], tmp_path)
    torch.testing.assert_close(out, x @ weight.T, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("preset", KV_PRESETS)
def test_a_kv_preset_alone_costs_what_its_bits_should(tmp_path, preset):
    model = save_tiny(tmp_path, "llama", head_dim=32)
    logits = isolated(with_fake_llm, model, {}, prompt_logits, PROMPT, KV_QUANT_CFG=preset, QUANT_CALIB_SIZE=4)
    loss = kl(their_logits(transformers_model(model), PROMPT), logits)
    assert loss == pytest.approx(0.0038 if preset.startswith("FP8") else 0.046, rel=0.3)


def test_an_error_stops_the_server(tiny_llama):
    flags = ["--host", "127.0.0.1", "--port", "0", "--skip-tokenizer-init", "--kv-cache-dtype", "fp8"]
    flags += ["--kv-cache-memory-bytes", "32M"]
    for environment, message in (({}, "set QUANT_CFG"), (BOTH, "cannot serve vLLM's own quantized KV cache")):
        done = subprocess.run(
            [*SCRIPT, tiny_llama, *flags], env=os.environ | SETTINGS | environment, capture_output=True, text=True
        )
        assert done.returncode
        assert message in done.stdout + done.stderr
