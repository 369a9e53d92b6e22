"""Every causal family and multimodal wrapper of transformers is either served rightly or refused with its cause."""

import logging
from collections import defaultdict

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)

from tensorrt_llm._torch.models.families import FAMILIES
from tensorrt_llm._torch.models.text_model import is_wrapper, text_config
from tensorrt_llm.errors import UnsupportedError
from tests.support.current_models import CURRENT, current_config
from tests.support.models import VOCAB, largest_difference, load_tiny, their_logits, transformers_model

LAYERS, MOST_PARAMETERS = 4, 20_000_000
# Each is set in the configs that have it.
SMALL = {
    VOCAB: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size d_model n_embd n_embed embed_dim word_embed_proj_dim embedding_size emb_dim hidden_dim",
    96: "intermediate_size ffn_dim n_inner ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_ff dim_ff "
    "dense_intermediate_size intermediate_size_mlp first_dense_intermediate_size mlp_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_intermediate_size",
    16: "head_dim v_head_dim global_head_dim swa_head_dim hidden_size_per_layer_input linear_key_head_dim "
    "linear_value_head_dim qk_rope_head_dim qk_nope_head_dim kv_lora_rank q_lora_rank mamba_d_state mamba_chunk_size",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim",
    2: "num_key_value_heads num_experts_per_tok moe_k top_k_experts linear_num_key_heads eos_token_id",
    1: "n_group topk_group first_k_dense_replace bos_token_id",
    0: "pad_token_id",
    40: "sliding_window",
    512: "max_position_embeddings n_positions",
}
HEADS = "num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads linear_num_value_heads"
SETTINGS = {name: size for size, names in SMALL.items() for name in names.split()} | dict.fromkeys(HEADS.split(), 4)
SETTINGS["use_cache"] = False  # Some tiny models fail only in transformers' cache.


# What these need besides, to run at all.
_MROPE = {"text_config": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}}
EXTRAS = {
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64, "moe_num_experts": 4},
    },
    "qwen2_vl": _MROPE,
    "qwen2_5_vl": _MROPE,
    "dots1": {"n_shared_experts": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "bamba": {"attn_layer_indices": [1], "mamba_n_heads": 8},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
}


def tiny_settings(config):
    fields = config.to_dict()
    settings = {name: size for name, size in SETTINGS.items() if name in fields and not isinstance(fields[name], list)}
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), transformers.PreTrainedConfig):
            settings[name] = {"model_type": part.model_type} | tiny_settings(part)
    if "kv_lora_rank" in settings:  # Each query head has keys of its own.
        settings["num_key_value_heads"] = 4
    return settings


def tiny_config_of(model_type, default):
    for name, (text, _, wrapper) in CURRENT.items():
        if model_type in (text, wrapper):
            return current_config(name) if model_type == wrapper else text_config(current_config(name))
    settings, extras = tiny_settings(default), EXTRAS.get(model_type, {})
    parts = {name: settings[name] | x for name, x in extras.items() if name == "text_config"}
    return transformers.AutoConfig.for_model(model_type, **settings | extras | parts)


def save_if_it_runs(folder, model_type):
    """Returns why transformers cannot run a tiny model of this family, if it cannot."""
    try:
        default = transformers.AutoConfig.for_model(model_type)
        default.save_pretrained(folder)
        config = tiny_config_of(model_type, default)
        auto = transformers.AutoModelForMultimodalLM if is_wrapper(config) else transformers.AutoModelForCausalLM
        with torch.device("meta"):
            if auto.from_config(config).num_parameters() > MOST_PARAMETERS:
                return "it is not tiny"
        model = auto.from_config(config)
        with torch.no_grad():
            for weight in model.parameters():
                weight.normal_(0, 0.1) if weight.ndim > 1 else weight.add_(torch.randn_like(weight), alpha=0.1)
        model.save_pretrained(folder)
        loaded = transformers_model(folder)
        if not loaded.get_input_embeddings().weight.equal(model.get_input_embeddings().weight):
            return "transformers does not load what it has saved"
        finite = their_logits(loaded, list(range(3, 160))).isfinite().all()
    except Exception as error:  # noqa: BLE001 - nothing of ours has run.
        return repr(error)
    return None if finite else "its logits are not finite"


def outcome_of(folder, log):
    try:
        with load_tiny(folder, "float32", {"max_tokens": 1024}, max_num_tokens=64) as llm:
            if not (difference := largest_difference(folder, llm)) < 1e-3:
                return "wrong", difference
    except UnsupportedError as error:
        return "refused", str(error).partition("cannot be served: ")[2].partition(". Use")[0] or str(error)
    except Exception as error:  # noqa: BLE001 - the census lists them all.
        return "crashed", repr(error)
    return ("lowered" if "runs as lowered" in log.text else "right"), difference


def outcome_of_config(folder, obstacle):
    """Most families without a tiny model are refused before their weights are looked for."""
    for weights in folder.glob("*.safetensors"):
        weights.unlink()
    with pytest.raises(Exception) as caught:  # noqa: PT011 - transformers cannot build some of its default configs.
        load_tiny(folder)
    if not (isinstance(caught.value, ValueError) or "tensorrt_llm" not in caught.traceback[-1].path.parts):
        return "crashed", repr(caught.value)
    return ("refused from its config", caught.value) if caught.type is UnsupportedError else ("no tiny model", obstacle)


@pytest.mark.post_merge
def test_no_family_is_wrong_and_none_crashes(tmp_path, caplog, record_property):
    outcomes = defaultdict(dict)
    for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES:
        torch.manual_seed(0)
        caplog.clear()
        with caplog.at_level(logging.INFO, "tensorrt_llm"):
            obstacle = save_if_it_runs(folder := tmp_path / model_type, model_type)
            outcome, detail = outcome_of_config(folder, obstacle) if obstacle else outcome_of(folder, caplog)
        outcomes[outcome][model_type] = detail
        print(f"{model_type}: {outcome} ({str(detail)[:200]})")
    record_property("outcomes", counts := {outcome: len(members) for outcome, members in outcomes.items()})
    print(counts)
    assert (outcomes["wrong"], outcomes["crashed"]) == ({}, {})
    lowered = {
        text_config(transformers.AutoConfig.from_pretrained(tmp_path / each)).model_type for each in outcomes["lowered"]
    }
    assert lowered == FAMILIES.keys()
    assert len(outcomes["lowered"]) + len(outcomes["right"]) > 81
