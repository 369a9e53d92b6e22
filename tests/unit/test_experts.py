"""Kinds of experts that the families in tests/support/models.py lack."""

import torch

from tests.support.models import load_tiny, our_logits, random_prompts, save_tiny, their_logits, transformers_model


def test_experts_without_a_gate_and_with_a_norm_after_each(tmp_path):
    widths = {"first_dense_intermediate_size": 96, "shared_intermediate_size": 32, "moe_intermediate_size": 32}
    save_tiny(tmp_path, "ergo", num_experts=4, num_experts_per_tok=2, global_attention_every_n_layers=2, **widths)
    with load_tiny(tmp_path) as llm:
        ((token_ids, logits),) = our_logits(llm, random_prompts(40), 3)
    torch.testing.assert_close(logits, their_logits(transformers_model(tmp_path), token_ids), rtol=0, atol=1e-4)
