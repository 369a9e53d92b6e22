"""The real models that tests load, tiny random ones of other families, and ways to compare logits."""

from pathlib import Path

import torch
import transformers

from tensorrt_llm import LLM, KvCacheConfig, SamplingParams
from tensorrt_llm._torch.models.text_model import is_wrapper

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOL_3B = "HuggingFaceTB/SmolLM3-3B"
GPT2 = "openai-community/gpt2"
PYTHIA = "EleutherAI/pythia-160m"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROSE = Path(__file__).parent / "prose.txt"

VOCAB = 256
_BASE = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_MIXED = {"sliding_window": 100, "layer_types": ["sliding_attention", "full_attention"]}
_MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 32, "num_experts": 4}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
# A name: its model type, and where it departs from the base.
FAMILIES = {
    "llama3": ("llama", {"rope_parameters": _LLAMA3_ROPE, "head_dim": 32}),
    "qwen2": ("qwen2", {**_MIXED, "use_sliding_window": True}),
    "qwen3": ("qwen3", {"head_dim": 128, "num_key_value_heads": 1}),
    "mistral": ("mistral", {"sliding_window": 100, "head_dim": 72}),
    "gemma2": ("gemma2", {**_MIXED, "head_dim": 32, "query_pre_attn_scalar": 16, "attn_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", {**_MIXED, "head_dim": 256}),
    "phi3": ("phi3", {}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen3_moe": ("qwen3_moe", _MOE),
    "gpt_oss": ("gpt_oss", {**_MIXED, "head_dim": 64, "num_local_experts": 4, "num_experts_per_tok": 2}),
    # These two state their windows only in the mask.
    "qwen2_moe": ("qwen2_moe", {**_MIXED, **_MOE, "use_sliding_window": True, "shared_expert_intermediate_size": 32}),
    "phimoe": ("phimoe", {"sliding_window": 100, "num_local_experts": 4}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "granite_moe": ("granitemoe", {"attention_multiplier": 0.4, "logits_scaling": 2.0, "num_local_experts": 4}),
    "gpt_neox": ("gpt_neox", {}),
    "gpt2": ("gpt2", {}),
}
_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "attention_multiplier": 0.4,
    "logits_scaling": 2.0,
}
_GROUPED_ROUTER = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5}
_DELTA_NET = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
_SHARED_EXPERT = {**_MOE, "shared_expert_intermediate_size": 32}
_HYBRID = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
# Each lowered family, by its model type, with settings that use what sets it apart.
LOWERED = {
    **dict(FAMILIES[each] for each in ("llama3", "mistral", "qwen2", "qwen3", "smollm3", "gemma2", "gemma3")),
    **dict(FAMILIES[each] for each in ("mixtral", "qwen2_moe", "qwen3_moe", "gpt_oss")),
    "phi3": {"partial_rotary_factor": 0.5},
    "granite": _MULTIPLIERS,
    "olmo2": {},
    "olmo3": _MIXED,
    "granitemoe": {**_MULTIPLIERS, "num_local_experts": 4},
    "glm4_moe": {**_GROUPED_ROUTER, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "use_qk_norm": True},
    "qwen3_next": {**_HYBRID, **_DELTA_NET, **_SHARED_EXPERT, "head_dim": 32},
}


def tiny_config(model_type, **settings):
    return transformers.AutoConfig.for_model(model_type, **(_BASE | settings))


def save_tiny(folder, model_type, **settings):
    """Its weights are large enough for attention to be uneven and to matter, and no bias or sink is zero."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(model_type, **settings))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" not in name and "ln_" not in name:
                weight.normal_(0, 2 if "sinks" in name else 0.15)
    model.save_pretrained(folder)
    return folder


def save_with_varied_norms(folder, model_type, **settings):
    """`save_tiny`, in which no two norms are alike and a router's bias is not zero."""
    model = transformers_model(save_tiny(folder, model_type, **settings))
    with torch.no_grad():
        for name, x in model.state_dict().items():
            if "norm" in name or "correction_bias" in name:
                x += 0.2 * torch.randn_like(x)
            elif "A_log" in name:  # A recurrent state then remembers dozens of tokens.
                x -= 3
    model.save_pretrained(folder)
    return folder


def save_family(folder, family):
    model_type, settings = FAMILIES[family]
    return save_tiny(folder, model_type, **settings)


def load_tiny(folder, dtype="auto", cache=None, **options):
    """On a GPU its pool is small, since several tests may share that."""
    limit = {"max_gpu_total_bytes": 2**25} if torch.cuda.is_available() else {}
    config = KvCacheConfig(**limit | (cache or {}))
    return LLM(folder, skip_tokenizer_init=True, dtype=dtype, kv_cache_config=config, **options)


def transformers_model(name, dtype=torch.float32):
    config = transformers.AutoConfig.from_pretrained(name)
    auto = transformers.AutoModelForMultimodalLM if is_wrapper(config) else transformers.AutoModelForCausalLM
    return auto.from_pretrained(name, dtype=dtype, attn_implementation="eager")


@torch.no_grad()
def their_logits(model, token_ids):
    return model(input_ids=torch.tensor([token_ids])).logits[0].float()


def our_logits(llm, prompts, new_tokens=1):
    """For each prompt: all tokens that the model read, and the logits after each, from prefill and then decode."""
    params = SamplingParams(
        max_tokens=new_tokens, ignore_eos=True, return_context_logits=True, return_generation_logits=True
    )
    return [
        (
            each.prompt_token_ids + each.outputs[0].token_ids[:-1],
            torch.cat([each.context_logits, each.outputs[0].generation_logits[1:]]),
        )
        for each in llm.generate(prompts, params)
    ]


def largest_difference(folder, llm):
    """Of any logit from transformers', for a ragged batch that is prefilled and then decoded."""
    model, results = transformers_model(folder), our_logits(llm, random_prompts(150, 1, 33, 97), 6)
    return float(torch.cat([logits - their_logits(model, token_ids) for token_ids, logits in results]).abs().max())


def with_logits(count, **more):
    return SamplingParams(max_tokens=count, ignore_eos=True, return_generation_logits=True, **more)


def assert_matches_transformers(folder, *results):
    """Of requests that were made `with_logits`."""
    model = transformers_model(folder)
    for result in results:
        prompt = result.prompt_token_ids
        for each in result.outputs:
            expected = their_logits(model, prompt + each.token_ids[:-1])[len(prompt) - 1 :]
            torch.testing.assert_close(each.generation_logits, expected, atol=1e-3, rtol=0)


def joined(results):
    """The logits of all of `our_logits`' prompts, as [positions, vocab]."""
    return torch.cat([logits for _, logits in results])


def kl(reference, logits):
    """The mean KL divergence of `logits` from `reference`, both [positions, vocab]."""
    p, q = reference.double().log_softmax(-1), logits.double().log_softmax(-1)
    return float((p.exp() * (p - q)).sum(-1).mean())


def random_prompts(*lengths):
    return [torch.randint(3, VOCAB, (length,)).tolist() for length in lengths]
