"""Each kind of mixer, in a tiny model that is trained until it recalls codes. No real weights of these are at hand."""

import pytest
import torch

from tests.support.models import kl, load_tiny, our_logits
from tests.support.recalling import DISTANCE, RECALLING, recall, save_recalling, texts


@pytest.mark.post_merge
@pytest.mark.parametrize("name", RECALLING)
def test_nvfp4_loses_at_most_half_of_what_plain_fp8_does(tmp_path, name):
    folder = save_recalling(tmp_path, name)
    torch.manual_seed(1)
    batch, logits = texts(20, DISTANCE), {}
    for dtype, recipe in (("float32", None), ("nvfp4", None), ("fp8", "plain")):
        results = our_logits(load_tiny(folder, cache={"dtype": dtype, "recipe": recipe}), batch.token_ids.tolist())
        logits[dtype] = torch.stack([each[batch.asking] for _, each in results])
    recalls = {dtype: round(100 * recall(each, batch), 1) for dtype, each in logits.items()}
    ours, theirs = (kl(logits["float32"], logits[each]) for each in ("nvfp4", "fp8"))
    print(f"{name}: recall {recalls}; KL {ours:.3g} against {theirs:.3g}, which is {ours / theirs:.2f}")
    assert recalls["float32"] > 80
    assert ours <= theirs / 2
