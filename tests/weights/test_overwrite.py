"""`overwrite` replaces only what an earlier run wrote."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoConfig

from tensorrt_llm.quantize import quantize
from tests.support.checkpoints import algos_of, editing
from tests.support.models import load_tiny

RELEASED = Path(__file__).parent / "exports_v1"
QUICK = {"nsamples": 1, "seqlen": 16}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def export(tiny_llama, out):
    return lambda scheme="W8A16", **options: quantize(tiny_llama, out, scheme=scheme, **QUICK, **options)


def contents(folder):
    return {each.relative_to(folder).as_posix(): each.read_bytes() for each in folder.rglob("*") if each.is_file()}


def add_files(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"my {name}")
    return {name: f"my {name}".encode() for name in names}


def assert_refused(export, out, message="is no earlier output", **options):
    before = contents(out)
    with pytest.raises(ValueError, match=message):
        export(overwrite=True, **options)
    assert contents(out) == before


@pytest.mark.parametrize("scheme", ["W8A16", "none"])
def test_the_users_own_model_is_not_replaced(export, tiny_llama, out, scheme):
    shutil.copytree(tiny_llama, out)
    add_files(out, "calibration.safetensors")
    assert_refused(export, out, scheme=scheme)


@pytest.mark.parametrize("is_released", [True, False])
def test_a_fine_tune_of_an_export_is_not_replaced(export, tiny_llama, out, tmp_path, is_released):
    exported = RELEASED / "llm_compressor" if is_released else export().rename(tmp_path / "exported")
    shutil.copytree(tiny_llama, out)
    AutoConfig.from_pretrained(exported).save_pretrained(out)
    assert "trtllm_nvfp4_kv" in json.loads((out / "config.json").read_text())
    assert_refused(export, out)


def test_a_calibration_does_not_replace_a_checkpoint(export, out, tmp_path):
    calibration = export("none").rename(tmp_path / "calibration.safetensors")
    shutil.copy(calibration, export())
    assert_refused(export, out, "holds a checkpoint", scheme="none")


@pytest.mark.parametrize("earlier", ["modelopt", "llm_compressor", "new"])
def test_added_files_stay_and_the_earlier_output_goes(export, out, tmp_path, earlier):
    fresh = contents(export("MXFP8").rename(tmp_path / "fresh"))
    if earlier == "new":
        export(format="modelopt", kv_cache_dtype="nvfp4")
    else:
        shutil.copytree(RELEASED / earlier, out)
    added = add_files(out, "README.md", "LICENSE", ".git/HEAD", "kv_cache/notes.txt", "adapter/model.safetensors")
    (out / "elsewhere").symlink_to(tmp_path / "fresh")
    export("MXFP8", overwrite=True)
    assert contents(out) == fresh | added
    assert (out / "elsewhere").is_symlink()
    assert contents(tmp_path / "fresh") == fresh


def test_a_private_folder_stays_private(export, out):
    out.mkdir(0o700)
    for overwrite in (False, True):
        assert export(overwrite=overwrite).stat().st_mode & 0o777 == 0o700


def test_a_calibration_replaces_only_the_earlier_one(export, out):
    earlier, added = export("none").stat(), add_files(out, "config.json", "model.safetensors")
    file = export("none", overwrite=True)
    assert file.stat().st_ino != earlier.st_ino
    assert contents(out) == added | {file.name: file.read_bytes()}


def test_changed_files_and_those_in_the_way_are_kept_under_another_name(export, out):
    with editing(export() / "model.safetensors") as tensors:
        tensors["model.norm.weight"] += 1
    tuned, added = contents(out)["model.safetensors"], add_files(out, "hf_quant_config.json", "model.safetensors.old")
    after = contents(export("MXFP8", format="modelopt", overwrite=True))
    assert {name: content for name, content in after.items() if name.endswith(".old")} == {
        "hf_quant_config.json.old": added["hf_quant_config.json"],
        "model.safetensors.old": tuned,
        "model.safetensors.old.old": added["model.safetensors.old"],
    }
    assert algos_of(load_tiny(out)) == {"MXFP8"}


def test_the_next_run_brings_back_added_files_that_a_killed_one_had_not_moved_yet(export, out, tmp_path):
    added = add_files(export(), "README.md")
    (work := tmp_path / ".out.partial-0123abcd").mkdir()
    shutil.copytree(out, work / "old")
    (out / "README.md").unlink()
    expected = contents(out) | added
    with pytest.raises(ValueError, match="is not empty"):
        export()
    assert (contents(out), work.exists()) == (expected, False)
