"""Calibration finds each family's RoPE by itself, and the keys' mean turns with it."""

import pytest
import torch

from tensorrt_llm._torch.calibration.find_turning import find_turnings
from tensorrt_llm.quantization.calibration import fit_key_transform
from tensorrt_llm.quantization.moments import KeyMoments, Moments
from tensorrt_llm.quantization.turning import Turning
from tests.support.models import load_tiny, save_tiny

CHANNELS = torch.arange(32)
HALVES = (CHANNELS + 16) % 32


def turnings(folder, model_type, dtype="float32", **settings):
    with load_tiny(save_tiny(folder, model_type, hidden_size=128, head_dim=32, **settings), dtype) as llm:
        decoder = llm.engine.model.decoder
        tables = [x for name, x in decoder.model.named_buffers() if name.endswith(".inv_freq")]
        return find_turnings(decoder), tables


@pytest.mark.parametrize(
    ("model_type", "dtype", "partners"),
    [
        ("llama", "float32", HALVES),
        ("llama", "bfloat16", HALVES),
        ("cohere", "float32", CHANNELS ^ 1),
        ("gpt_neox", "float32", torch.cat([(CHANNELS[:8] + 4) % 8, CHANNELS[8:]])),
    ],
)
def test_it_finds_the_pairs_and_their_frequencies(tmp_path, model_type, dtype, partners):
    found, (frequencies,) = turnings(tmp_path, model_type, dtype)
    for turning in found:
        assert torch.equal(turning.partners, partners)
        angles = turning.frequencies[partners < CHANNELS] * 511
        torch.testing.assert_close(angles, frequencies.double() * 511, rtol=0, atol=0.06)


def test_nothing_turns_without_rope(tmp_path):
    (rope, nope), _ = turnings(tmp_path / "mixed", "smollm3", no_rope_layer_interval=2)
    assert rope.frequencies.any()
    assert not nope.frequencies.any()
    assert not any(each.frequencies.any() for each in turnings(tmp_path / "learned", "gpt2")[0])


def rope():
    frequencies = 1000.0 ** -(torch.arange(16.0, dtype=torch.float64) / 16)
    return Turning(HALVES, torch.cat([-frequencies, frequencies]))


def test_moments_over_a_range_are_those_of_every_position_in_it():
    x, positions = torch.randn(32).double(), torch.linspace(100, 400, 30001).double()
    turned = rope().undo(x[None], -positions)
    torch.testing.assert_close(rope().mean_over(x, 100, 400), turned.mean(0), rtol=0, atol=1e-3)
    products = turned.T @ turned / len(turned)
    torch.testing.assert_close(rope().products_over(x.outer(x), 100, 400), products, rtol=0, atol=1e-3)


def test_segment_means_take_out_most_of_a_mean_that_rope_turns():
    positions, mean = torch.arange(2048), torch.zeros(32)
    mean[12:16] = 30
    unturned = torch.randn(1, 2048, 32) + mean
    plain, read = Moments().add(unturned), Moments().add(unturned, torch.zeros(1, 2048))
    keys = fit_key_transform(KeyMoments(plain, Moments().add(torch.randn(1, 2048, 32)), read, read, read), rope(), 2048)
    whole = (rope().undo(unturned, -positions).float() - keys.mean) @ keys.basis
    packed = whole - keys.segment_means(2048)[:, positions // 64]
    assert packed.square().mean() == pytest.approx(1, rel=0.1)
    assert whole.square().mean() > 10
    assert not keys.query_map.any()  # No query has read a packed key.
