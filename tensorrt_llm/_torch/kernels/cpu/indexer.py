"""The CPU kernel of the op in reference/indexer.py, with the same arguments."""

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels.cpu import native
from tensorrt_llm._torch.kernels.cpu.native import Fields, check_tensor
from tensorrt_llm.quantization.spec import LayerSpec


def choose_tokens(x: Tensor, spec: LayerSpec, pages: Tensor, sequences: Tensor, blocks: Tensor) -> Tensor:
    index = spec.index
    assert index is not None
    check_tensor("the indexer's inputs", x, torch.float32, len(x), index.input_width)
    chosen = x.new_empty(len(x), index.width, dtype=torch.int32)
    sizes = {"tokens": len(x), "width": index.width, **vars(index)}
    pool: Fields = {
        "pages": pages,
        "num_pages": len(pages),
        "page_stride": pages.stride(0),
        "format": spec.index_format.kernel_id,
    }
    rows = {"row_bytes": spec.index_row_bytes, "page_entries": spec.tokens_per_block // index.ratio}
    tables = {"sequences": sequences, "block_table": blocks}
    batch = {"num_sequences": len(sequences), "block_table_width": blocks.shape[1]}
    native.launch("index", {"x": x, "chosen": chosen, **sizes, **pool, **rows, **tables, **batch})
    return chosen
