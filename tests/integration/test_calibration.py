"""Calibration runs by itself, is kept, and is read back from a user's file."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tensorrt_llm._torch.calibration import cache_specs
from tensorrt_llm.quantization.calibration_file import load_calibration
from tensorrt_llm.quantize import quantize
from tests.support.checkpoints import exact_logits, save_with_large_means, tuned
from tests.support.models import kl, load_tiny, our_logits, save_tiny


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """Grows by one with each calibration. The cache folder starts empty."""
    monkeypatch.setenv("TLLM_CACHE_DIR", str(tmp_path / "cache"))
    seen, calibrate = [], cache_specs.calibrate
    monkeypatch.setattr(cache_specs, "calibrate", lambda decoder: seen.append(1) or calibrate(decoder))
    return seen


def answer(folder, file=None, **options):
    return our_logits(
        load_tiny(folder, cache={"dtype": "nvfp4", "calibration_file": file}, **options), [list(range(99))]
    )[0][1]


@pytest.fixture
def kept(tiny_llama, tmp_path, runs):
    answer(tiny_llama)
    (path,) = (tmp_path / "cache" / "calibration").iterdir()
    return path


def test_it_runs_once_for_the_same_weights_wherever_they_are(tiny_llama, tmp_path, runs):
    state = torch.get_rng_state()
    first = answer(tiny_llama)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(answer(shutil.copytree(tiny_llama, tmp_path / "copy")), first)
    assert len(runs) == 1


def test_other_weights_rope_or_length_calibrate_afresh(tiny_llama, tmp_path, kept, runs):
    answer(tiny_llama, max_seq_len=256)
    answer(
        save_tiny(tmp_path / "rope", "llama", head_dim=32, rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    )
    weights = shutil.copytree(tiny_llama, tmp_path / "tuned") / "model.safetensors"
    save_file({name: x * (1.1 if "k_proj" in name else 1) for name, x in load_file(weights).items()}, weights)
    answer(weights.parent)
    assert len(runs) == 4


def test_a_damaged_cached_file_is_made_again(tiny_llama, kept, runs, caplog):
    expected = answer(tiny_llama)
    kept.write_bytes(kept.read_bytes()[:-9])
    assert torch.equal(answer(tiny_llama), expected)
    assert "Calibrating again" in caplog.text
    assert len(load_calibration(kept).layers) == len(runs) == 2


def test_an_unwritable_cache_folder_costs_only_the_caching(tiny_llama, tmp_path, runs, caplog):
    (tmp_path / "cache").write_text("a file in the folder's place")
    assert answer(tiny_llama).isfinite().all()
    assert "cannot be kept" in caplog.text


def test_a_users_file_replaces_the_run(tiny_llama, tmp_path, kept, runs):
    expected = answer(tiny_llama)
    file = kept.rename(tmp_path / "mein Modell ü.safetensors")
    assert torch.equal(answer(tiny_llama, str(file)), expected)
    assert len(runs) == 1


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    folder = save_with_large_means(tmp_path_factory.mktemp("biased"))
    return folder, quantize(
        folder, tmp_path_factory.mktemp("calibration") / "out", scheme="none", nsamples=32, seqlen=64
    )


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.post_merge)])
def test_a_file_from_other_weights_is_refused_if_it_harms(biased, tmp_path, ranks):
    _, file = biased
    with pytest.raises(ValueError, match=r"from other weights, and harms these: the KL .* leave out calibration_f"):
        answer(save_with_large_means(tmp_path / "other", -20), file, tensor_parallel_size=ranks)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.post_merge)])
def test_a_close_fine_tune_takes_its_bases_file_and_is_measured_once(biased, tmp_path, runs, ranks):
    folder, file = biased
    close = tuned(folder, tmp_path / "close", 0.02)
    assert torch.equal(*(answer(close, file, tensor_parallel_size=ranks) for _ in range(2)))
    assert len(runs) == 1
    assert not (tmp_path / "cache" / "calibration").exists()


def test_a_short_dataset_calibrates_about_as_well_as_none(tiny_chat, tmp_path, prose):
    (dataset := tmp_path / "note.txt").write_text(prose[:100], encoding="utf-8")
    file = quantize(tiny_chat, tmp_path / "out", scheme="none", dataset=dataset)
    exact = exact_logits(tiny_chat, list(range(99)))
    assert kl(exact, answer(tiny_chat, file)) < 1.5 * kl(exact, answer(tiny_chat))


def rewrite(path, drop=None, **metadata):
    with safe_open(path, "pt") as file:
        metadata = file.metadata() | metadata
    save_file({name: x.clone() for name, x in load_file(path).items() if name != drop}, path, metadata)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, "does not exist"),
        (lambda path: path.write_bytes(b""), "cannot be read"),
        (lambda path: path.write_text("layers: []"), "cannot be read"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "cannot be read"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4] + b"\x01\x02\x03\x04"), "checksum does not match"),
        (lambda path: save_file({"weight": torch.ones(1)}, path), "of another kind"),
        (lambda path: rewrite(path, drop="layers.0.key.mean"), "lacks some tensors"),
        (lambda path: rewrite(path, version="3"), "has version 3, not 1 to 2; upgrade"),
    ],
)
def test_a_damaged_users_file_is_refused_and_left_alone(tiny_llama, kept, damage, message):
    damage(kept)
    before = kept.exists() and kept.read_bytes()
    with pytest.raises(ValueError, match=f"the calibration file .*{message}"):
        answer(tiny_llama, kept)
    assert (kept.exists() and kept.read_bytes()) == before


@pytest.mark.parametrize("settings", [{"head_dim": 64}, {"head_dim": 32, "num_hidden_layers": 3}], ids=str)
def test_a_file_for_another_shape_is_refused(tmp_path, kept, settings):
    with pytest.raises(ValueError, match="is for another model"):
        answer(save_tiny(tmp_path / "other", "llama", **settings), kept)


def test_a_version_1_file_still_opens():
    ((key, value),) = load_calibration(Path(__file__).parent / "calibration_v1.safetensors").layers
    assert torch.equal(key.basis, 2 * torch.eye(16)[None])
    assert torch.equal(value.mean, torch.arange(16.0)[None])
    assert value.feedback.shape == (1, 16, 16)
    assert key.segment_means(512) is None
    assert not key.query_map.any()


def test_a_version_2_file_still_opens():
    ((key, value),) = load_calibration(Path(__file__).parent / "calibration_v2.safetensors").layers
    assert torch.equal(key.query_map, torch.arange(17.0 * 16).view(1, 17, 16))
    assert torch.equal(value.mean, torch.arange(16.0)[None])
    turned = 2 * (torch.tensor([31.5, 95.5]) / 100).cos()  # Its basis doubles, and its mean is cos(position / 100).
    torch.testing.assert_close(key.segment_means(128), turned[None, :, None].expand(1, 2, 16).half())


def test_one_that_an_earlier_recipe_cached_is_made_again(tiny_llama, runs, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(cache_specs, "RECIPE_VERSION", 2)
        answer(tiny_llama)
    answer(tiny_llama)
    assert len(runs) == 2
