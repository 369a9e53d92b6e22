"""The disk tier: prefixes outlive the process, and nothing on the disk can change an answer."""

import os
import random
import shutil
import signal
import stat
import threading
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch
from filelock import FileLock

from tensorrt_llm._torch.kv_cache import disk, disk_store
from tensorrt_llm._torch.kv_cache.disk_store import FILE, FOLDER, SMALLEST_SIZE, DiskStore
from tensorrt_llm._torch.kv_cache.prefix import Key
from tensorrt_llm.llmapi import LoRARequest
from tensorrt_llm.quantization.calibration_file import load_calibration, save_calibration
from tests.support.adapters import save_adapter
from tests.support.current_models import KINDS, save_current
from tests.support.disk_tier import SIZE, ask, assert_same, document, load, start_work
from tests.support.models import load_tiny, save_tiny, with_logits
from tests.support.server import wait_until


def after_a_start(model, path, prompt=None, asking=None, **options):
    with load(model, path, **options) as llm:
        return ask(llm, prompt or document(0), **asking or {})


def bytes_in(path):
    return sum(file.stat().st_size for file in (path / FOLDER).iterdir())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"), "llama", head_dim=64, max_position_embeddings=1024)


@pytest.fixture(scope="module")
def expected(model):
    with load_tiny(model) as llm:
        return [ask(llm, document(seed))[1] for seed in range(40)]


@pytest.mark.parametrize("dtype", ["auto", "nvfp4", "fp8"])
def test_a_restart_goes_on_from_the_disk_as_if_from_memory(model, tmp_path, dtype):
    with load(model, tmp_path, cache={"dtype": dtype}) as llm:
        assert ask(llm, document(0))[0] == 0
        cached, logits = ask(llm, document(0))
    again, from_disk = after_a_start(model, tmp_path, cache={"dtype": dtype})
    assert (again, torch.equal(from_disk, logits)) == (cached, True)
    assert after_a_start(model, tmp_path, document(0)[:100] + document(1), cache={"dtype": dtype})[0] == 96
    assert cached >= 160


@pytest.mark.parametrize(
    "name", [x if x in ("qwen3_5", "gemma4") else pytest.param(x, marks=pytest.mark.post_merge) for x in KINDS]
)
def test_every_kind_of_state_comes_back(tmp_path, name):
    folder, cache = save_current(tmp_path / "model", name), {"dtype": "nvfp4", "recipe": "rotated"}
    with load(folder, tmp_path, cache=cache) as llm:
        answer = llm.generate(document(0, 100), with_logits(40)).outputs[0].token_ids
        next_turn = document(0, 100) + answer + document(1, 40)
    with load_tiny(folder, cache=cache) as llm:
        llm.generate(document(0, 100), with_logits(40))
        cached, logits = ask(llm, next_turn)
    again, from_disk = after_a_start(folder, tmp_path, next_turn, cache=cache)
    assert (again, cached, torch.equal(from_disk, logits)) == (128, 128, True)


@pytest.mark.post_merge
def test_two_ranks(model, tmp_path, expected):
    results = [after_a_start(model, tmp_path, tensor_parallel_size=ranks) for ranks in (2, 2, 1)]
    assert [cached for cached, _ in results] == [0, 192, 0]
    assert_same(results[1][1], expected[0])


def test_a_pool_with_room_for_one_prompt_gets_its_prefixes_back(model, tmp_path, expected):
    with load(model, tmp_path, cache={"max_tokens": 224}) as llm:
        for seed in range(3):
            ask(llm, document(seed))
        results = llm.generate([document(seed) for seed in range(3)], with_logits(3))
    assert [each.cached_tokens for each in results] == [192] * 3
    assert_same([each.outputs[0].generation_logits for each in results], expected[:3])


def test_whatever_shapes_the_pages_keeps_them_apart(model, tmp_path):
    def cached(folder=model, **options):
        return after_a_start(folder, tmp_path, **options)[0]

    assert (cached(), cached()) == (0, 192)
    changed = shutil.copytree(model, tmp_path / "changed")
    assert cached(changed) == 192
    weights = safetensors.torch.load_file(changed / "model.safetensors")
    weights["model.layers.0.mlp.up_proj.weight"][3, 5] += 1e-3
    safetensors.torch.save_file(weights, changed / "model.safetensors")
    assert (cached(changed), cached(dtype="bfloat16", cache={"dtype": "float32"})) == (0, 0)
    assert [cached(asking={"cache_salt": salt}) for salt in "aba"] == [0, 0, 192]

    def adapted(seed):
        request = LoRARequest("same name", 1, str(save_adapter(tmp_path / "adapter", model, seed)))
        return cached(enable_lora=True, asking={"lora_request": request})

    assert [adapted(seed) for seed in (0, 1, 0)] == [0, 0, 192]


def test_another_calibration_never_hits(model, tmp_path, monkeypatch):
    monkeypatch.setenv("TLLM_CACHE_DIR", str(tmp_path / "own"))

    def cached(**cache):
        return after_a_start(model, tmp_path, cache={"dtype": "nvfp4"} | cache)[0]

    assert (cached(), cached(recipe="rotated"), cached(mixed_precision_last_n=16)) == (0, 0, 0)
    (file,) = (tmp_path / "own").glob("calibration*/*.safetensors")
    assert cached(calibration_file=file) == 160
    calibration = load_calibration(file)
    next(iter(calibration.layers[0][0].parts().values())).view(-1)[0] += 1e-3
    save_calibration(calibration, tmp_path / "other.safetensors")
    assert cached(calibration_file=tmp_path / "other.safetensors") == 0


def test_the_files_are_private_and_within_the_limit_and_the_oldest_go_first(model, tmp_path, monkeypatch):
    largest, commit = [], disk_store._pragma
    monkeypatch.setattr(disk_store, "_pragma", lambda *x: largest.append(bytes_in(tmp_path)) or commit(*x))
    with load(model, tmp_path) as llm:
        for seed in range(30):
            ask(llm, document(seed))
            ask(llm, document(0))
    assert SIZE * 0.75 < max(largest) <= SIZE
    modes = {stat.S_IMODE(each.stat().st_mode) for each in (tmp_path / FOLDER).iterdir()}
    assert (modes, stat.S_IMODE((tmp_path / FOLDER).stat().st_mode)) == ({0o600}, 0o700)
    with load(model, tmp_path, SMALLEST_SIZE) as llm:
        assert [ask(llm, document(seed))[0] for seed in (0, 29, 1)] == [192, 192, 0]
    assert bytes_in(tmp_path) <= SMALLEST_SIZE


def test_a_document_beyond_the_limit_keeps_its_beginning(model, tmp_path):
    cache = {"tokens_per_block": 32, "dtype": "float32"}
    wide = save_tiny(tmp_path / "wide", "llama", head_dim=256, max_position_embeddings=1024)
    cached = [after_a_start(wide, tmp_path, document(0, 1000), size=SMALLEST_SIZE, cache=cache)[0] for _ in range(2)]
    assert cached[0] == 0 < 256 <= cached[1] < 900


def test_a_folder_that_cannot_be_used_is_refused(model, tmp_path):
    (tmp_path / FOLDER).symlink_to(tmp_path)
    for path, words in ((tmp_path / "missing", "No such file"), (tmp_path, "is a link")):
        with pytest.raises(ValueError, match=f"disk_cache_path cannot be used.*{words}"):
            load(model, path)
    for path, size, words in ((None, SIZE, "needs a disk_cache_path"), (tmp_path, 20, "must be at least 4,194,304")):
        with pytest.raises(ValueError, match=words):
            load(model, path, size)


def test_a_flipped_byte_is_a_miss(model, tmp_path, expected, caplog):
    after_a_start(model, tmp_path)
    file = tmp_path / FOLDER / FILE
    whole = file.read_bytes()
    for at in (0, len(whole) // 2, len(whole) // 2 + 999):
        file.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        (fewer, logits), (mended, _) = after_a_start(model, tmp_path), after_a_start(model, tmp_path)
        assert (fewer < 192, mended, "is damaged" in caplog.text) == (True, 192, True)
        assert_same(logits, expected[0])


def entries(count):
    keys = [Key(bytes([number]) * 32, 0, 0) for number in range(count)]
    return [(key, depth, random.Random(depth).randbytes(3000 * depth)) for depth, key in enumerate(keys, 1)]


@pytest.mark.parametrize("flips", [300, pytest.param(20_000, marks=pytest.mark.post_merge)])
def test_no_damage_to_the_databases_structure_gives_other_bytes_or_an_error(tmp_path, flips):
    store, stored, draw = DiskStore(tmp_path, SIZE, {}), entries(5), random.Random(0)
    store.write(stored[:4], 1)
    file, right = tmp_path / FOLDER / FILE, {key: data for key, _, data in stored}
    whole = file.read_bytes()
    structure = [at for at in range(6 * 8192 + 200) if whole[at] or at % 8192 < 100]
    for at in draw.choices(structure, k=flips):
        file.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << draw.randrange(8)]) + whole[at + 1 :])
        store.shrink()
        store.look_up([key.block_hash for key in right], 2)
        assert store.read(list(right)).items() <= right.items()
        store.write(stored, 3)
        assert store.read(list(right)).items() <= right.items()


def test_version_1_opens(tmp_path):
    (tmp_path / FOLDER).mkdir()
    shutil.copy(Path(__file__).with_name("disk_tier_v1.sqlite"), tmp_path / FOLDER / "v1.sqlite")
    right = {key: data for key, _, data in entries(2)}
    assert DiskStore(tmp_path, SIZE, {"model": "a"}).read(list(right)) == right
    assert DiskStore(tmp_path, SIZE, {"model": "b"}).read(list(right)) == {}


def test_a_disk_that_hangs_or_stays_locked_holds_up_no_answer_for_long(model, tmp_path, expected, monkeypatch, caplog):
    monkeypatch.setattr(disk, "_PATIENCE_SECONDS", 0.2)
    monkeypatch.setattr(disk_store, "_LOCK_SECONDS", 0.05)
    with load(model, tmp_path) as llm:
        ask(llm, document(0))
    with FileLock(tmp_path / FOLDER / "v1.lock"):
        assert (after_a_start(model, tmp_path)[0], "cannot use" in caplog.text) == (0, True)
    answered = threading.Event()
    monkeypatch.setattr(DiskStore, "read", lambda *_: answered.wait(60) and {})
    cached, logits = after_a_start(model, tmp_path)
    answered.set()
    assert (cached, "has not answered" in caplog.text) == (0, True)
    assert_same(logits, expected[0])


@pytest.mark.post_merge
def test_being_killed_at_100_random_moments(model, tmp_path, expected, capfd):
    draw, hits, interrupted = random.Random(0), 0, 0
    for seed in range(100):
        process, count = start_work(model, tmp_path, expected, seed, 10**6)
        wait_until(lambda count=count, process=process: count.value or not process.is_alive())
        time.sleep(draw.uniform(0, 0.3))
        os.kill(process.pid, signal.SIGKILL)
        process.join()
        assert (process.exitcode, bytes_in(tmp_path) <= SIZE) == (-signal.SIGKILL, True)
        hits, interrupted = hits + count.value // 1000, interrupted + (tmp_path / FOLDER / f"{FILE}-journal").exists()
    log = capfd.readouterr().err
    print(f"{hits} hits; {interrupted} kills came inside a transaction")
    assert (hits > 100, interrupted > 0, "damaged" in log) == (True, True, False)


@pytest.mark.post_merge
def test_two_processes_on_one_folder(model, tmp_path, expected):
    running = [start_work(model, tmp_path, expected, seed, 150) for seed in range(2)]
    while any(process.is_alive() for process, _ in running):
        time.sleep(0.01)
    assert [(process.exitcode, count.value // 1000 > 30) for process, count in running] == [(0, True)] * 2
    assert bytes_in(tmp_path) <= SIZE


@pytest.mark.post_merge
def test_a_disk_that_takes_no_more(model, tmp_path, expected):
    process, count = start_work(model, tmp_path, expected[:8], 0, 60, most_file_bytes=2**20)
    process.join()
    assert (process.exitcode, count.value % 1000, bytes_in(tmp_path) < 2**21) == (0, 60, True)
    with load(model, tmp_path) as llm:
        results = [ask(llm, document(seed)) for seed in range(8)]
    assert {0, 192} <= {cached for cached, _ in results}
    assert_same([logits for _, logits in results], expected[:8])
