"""Folders as they are after being saved into twice, merged, pruned or half copied: read rightly, or refused."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tensorrt_llm.quantize import quantize
from tests.support.checkpoints import PROMPT, copy_of, editing, exact_logits
from tests.support.models import load_tiny, save_tiny, tiny_config, transformers_model

INDEX = "model.safetensors.index.json"
UP = "model.layers.1.mlp.up_proj.weight"
EXPERTS = "model.layers.1.block_sparse_moe.experts"


@pytest.fixture(scope="module")
def expected(tiny_llama):
    return exact_logits(tiny_llama, PROMPT)


@pytest.fixture(scope="module")
def originals(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    shutil.copytree(tiny_llama, folder / "llama")
    transformers_model(tiny_llama).save_pretrained(folder / "sharded", max_shard_size="200KB")
    save_tiny(folder / "tied", "llama", tie_word_embeddings=True)
    save_tiny(folder / "mixtral", "mixtral", num_local_experts=4)
    for name in ("llama", "mixtral"):
        quantize(folder / name, folder / f"{name}-int8", scheme="W8A16", disable_opt_rtn=True)
    return folder


def shards_in(folder):
    return sorted(folder.glob("model-*.safetensors"))


@pytest.mark.parametrize("stale_shard", [0, -1])
def test_the_index_decides_between_two_copies(originals, tmp_path, expected, stale_shard):
    shards = shards_in(folder := copy_of(originals / "sharded", tmp_path))
    name, tensor = next(iter(load_file(shards[-1 - stale_shard]).items()))
    with editing(shards[stale_shard]) as tensors:
        tensors[name] = tensor * 2
    assert torch.equal(exact_logits(folder, PROMPT), expected)


def test_a_tensor_that_the_index_does_not_list_is_refused(originals, tmp_path):
    folder = copy_of(originals / "sharded", tmp_path)
    with editing(folder / INDEX) as index:
        del index["weight_map"][UP]
    with pytest.raises(ValueError, match=f"{UP} is not in the index"):
        load_tiny(folder)


def test_a_folder_saved_whole_and_then_in_shards(originals, tmp_path, expected):
    folder = copy_of(originals / "sharded", tmp_path)
    shutil.copy(originals / "llama" / "model.safetensors", folder)
    assert torch.equal(exact_logits(folder, PROMPT), expected)
    with editing(folder / "model.safetensors") as tensors:
        tensors[UP] *= 2
    with pytest.raises(ValueError, match=r"two sets of weights that differ: model\.safetensors, and the shards"):
        load_tiny(folder)


def test_a_folder_saved_in_shards_and_then_whole(originals, tmp_path, expected):
    folder = copy_of(originals / "llama", tmp_path)
    shutil.copy(originals / "sharded" / INDEX, folder)
    assert torch.equal(exact_logits(folder, PROMPT), expected)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_weights_load(tiny_llama, tmp_path, expected, zipped):
    shutil.copy(tiny_llama / "config.json", tmp_path)
    file = tmp_path / "pytorch_model.bin"
    torch.save(load_file(tiny_llama / "model.safetensors"), file, _use_new_zipfile_serialization=zipped)
    assert torch.equal(exact_logits(tmp_path, PROMPT), expected)
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(ValueError, match=r"pytorch_model\.bin is damaged"):
        load_tiny(tmp_path)


def relink(path):
    path.unlink()
    path.symlink_to("../../blobs/0123")


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("generation_config.json", relink, "is a link to a file that does not exist"),
        ("generation_config.json", lambda path: path.write_text('{"eos'), r"generation_config\.json"),
        ("model-00002*", lambda path: path.unlink(), "lacks the file model-00002"),
        ("model-00002*", lambda path: path.write_bytes(path.read_bytes()[:-1]), "model-00002.* is cut short"),
        (INDEX, lambda path: path.unlink(), "has no weights"),
    ],
)
def test_a_half_copied_folder_is_refused(originals, tmp_path, file, damage, message):
    damage(next((folder := copy_of(originals / "sharded", tmp_path)).glob(file)))
    with pytest.raises(ValueError, match=message):
        load_tiny(folder)


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("config.json", '"silu"', '"SiLU"', r"config\.json, for the name 'SiLU'"),
        ("config.json", '"vocab_size": 256', '"vocab_size": "256"', "'vocab_size' expected int"),
        ("config.json", "\n}", ",\n}", r"config\.json.* line \d+ column"),
        ("config.json", "{", "\ufeff{", r"config\.json.* BOM"),
        ("generation_config.json", '"eos_token_id": 2', '"eos_token_id": ["2"]', "must be token ids, without quotes"),
        ("generation_config.json", '"pad_token_id": 0', '"pad_token_id": "0"', r"generation_config\.json.* in quotes"),
    ],
)
def test_a_slip_in_a_config_is_named(tiny_llama, tmp_path, file, old, new, message):
    path = copy_of(tiny_llama, tmp_path) / file
    path.write_text(path.read_text().replace(old, new, 1), encoding="utf-8")
    with pytest.raises(ValueError, match=message):
        load_tiny(path.parent)


def adding(name, like):
    return lambda tensors, config: tensors.update({name: tensors[like] + 1})


def adding_bias(tensors, config):
    tensors["model.layers.1.mlp.up_proj.bias"] = torch.ones(96)


def renumbering(tensors, config):
    tensors[f"{EXPERTS}.4.w1.weight"] = tensors.pop(f"{EXPERTS}.0.w1.weight")


def copying(old, new):
    def change(tensors, config):
        tensors |= {name.replace(old, new): x.clone() for name, x in tensors.items() if old in name}

    return change


def stacking(tensors, config):
    tensors["model.layers.1.mlp.experts.down_proj"] = torch.ones(4, 64, 96)


def setting(**changes):
    return lambda tensors, config: config.update(changes)


@pytest.mark.parametrize(
    ("original", "change", "message"),
    [
        ("llama", setting(num_hidden_layers=1), r"model\.layers\.1\.\S+ has no meaning .* and 6 more"),
        ("llama-int8", setting(num_hidden_layers=1), r"model\.layers\.1\.\S+ has no meaning"),
        ("llama", setting(num_hidden_layers=3), r"model\.layers\.2\.\S+ is missing"),
        ("llama", setting(vocab_size=300), r"is \[256, 64\] but config\.json makes it \[300, 64\]"),
        ("llama-int8", setting(quantization_config=None), "holds packed codes, but no config says how"),
        ("llama", adding_bias, r"up_proj\.bias has no meaning"),
        ("llama-int8", adding_bias, r"up_proj\.bias has no meaning"),
        ("llama", adding(UP.replace("weight", "lora_A.weight"), UP), r"lora_A\.weight has no meaning"),
        ("llama", adding(UP.removeprefix("model."), UP), "is stored a second time"),
        ("llama-int8", copying("model.layers.1.mlp.up_proj", "layers.1.mlp.up_proj"), "is stored a second time"),
        ("tied", adding("lm_head.weight", "model.embed_tokens.weight"), "differs from .* tie_word_embeddings"),
        ("mixtral", renumbering, rf"{EXPERTS}\.0\.w1\.weight is missing"),
        ("mixtral", copying(f"{EXPERTS}.3", f"{EXPERTS}.4"), rf"{EXPERTS}\.4\.\S+ has no meaning"),
        ("mixtral-int8", copying(f"{EXPERTS}.3", f"{EXPERTS}.4"), rf"{EXPERTS}\.4\.\S+ has no meaning"),
        ("mixtral", stacking, "is stored a second time"),
        ("mixtral-int8", stacking, "is stored a second time"),
        ("mixtral", setting(intermediate_size=64), r"experts\.down_proj is \[4, 64, 96\] but"),
        ("mixtral", lambda tensors, _: tensors[f"{EXPERTS}.2.w1.weight"].resize_(90, 64), "cannot be joined"),
    ],
)
def test_tensors_that_disagree_with_the_config_are_refused(originals, tmp_path, original, change, message):
    folder = copy_of(originals / original, tmp_path)
    with editing(folder / "model.safetensors") as tensors, editing(folder / "config.json") as config:
        change(tensors, config)
    with pytest.raises(ValueError, match=message):
        load_tiny(folder)


@pytest.mark.parametrize("original", ["tied", "llama-int8"])
def test_tensors_that_change_nothing_may_be_left_over(originals, tmp_path, original):
    folder = copy_of(originals / original, tmp_path)
    with editing(folder / "model.safetensors") as tensors, editing(folder / "config.json") as config:
        tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"].clone())
        copying("model.layers.1.", "model.layers.2.")(tensors, config)
        config["num_nextn_predict_layers"] = 1
        for name in ("model.layers.0.self_attn.rotary_emb.inv_freq", "mtp.fc.weight", "v_head.summary.weight"):
            tensors[name] = torch.ones(8)
    assert torch.equal(exact_logits(folder, PROMPT), exact_logits(originals / original, PROMPT))


def test_a_classifier_with_tied_embeddings_is_refused(tmp_path):
    transformers.Qwen3ForSequenceClassification(tiny_config("qwen3", tie_word_embeddings=True)).save_pretrained(
        tmp_path
    )
    with pytest.raises(ValueError, match=r"Qwen3ForSequenceClassification .* another task than generating"):
        load_tiny(tmp_path)
    with editing(tmp_path / "config.json") as config:
        del config["architectures"]
    with pytest.raises(ValueError, match=r"score\.weight has no meaning"):
        load_tiny(tmp_path)


def test_an_index_cannot_name_a_file_outside_the_folder(originals, tmp_path):
    folder = copy_of(originals / "sharded", tmp_path)
    outside = shutil.move(shards_in(folder)[0], tmp_path)
    index = json.loads((folder / INDEX).read_text())
    (folder / INDEX).write_text(json.dumps(index).replace("model-00001", "../model-00001"))
    with pytest.raises(ValueError, match=rf"\.\./{outside.rpartition('/')[2]}"):
        load_tiny(folder)
