"""GGUF files for tests, written and dequantized by the gguf package."""

import gguf
import numpy
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer

Types = gguf.GGMLQuantizationType
# Where each block has its float16 scales.
_SCALE_BYTES = {
    "Q8_0": [0],
    "Q4_0": [0],
    "Q5_0": [0],
    "Q4_1": [0, 2],
    "Q5_1": [0, 2],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
}


def random_blocks(kind, rows, columns):
    """Rows of random bytes, but for scales that make the weights about 0.1 in size. The package cannot make K types."""
    size, count = gguf.GGML_QUANT_SIZES[Types[kind]]
    blocks = torch.randint(256, (rows, columns // size, count), dtype=torch.uint8)
    if kind == "MXFP4":
        blocks[..., 0] = blocks[..., 0] % 3 + 120
    for at in _SCALE_BYTES.get(kind, ()):
        blocks[..., at : at + 2] = torch.randn(rows, columns // size, 1).half().view(torch.uint8)
    shrink = 0.1 / dequantized(blocks.flatten(1), kind).std()
    for at in _SCALE_BYTES.get(kind, ()):
        blocks[..., at : at + 2] = (blocks[..., at : at + 2].clone().view(torch.float16) * shrink).view(torch.uint8)
    return blocks.flatten(1)


def dequantized(raw, kind):
    return torch.from_numpy(gguf.dequantize(raw.numpy(), Types[kind]))


def _finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_llama(file, source, types, more=lambda writer: None, **options):
    """`source` gives the config, the tokenizer and the norms. The matrices are random, and of these types in turn."""
    config, tokenizer = AutoConfig.from_pretrained(source), AutoTokenizer.from_pretrained(source)
    writer, names = gguf.GGUFWriter(file, "llama", **options), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("gpt2")
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if "<|" in each else gguf.TokenType.NORMAL for each in tokens])
    writer.add_token_merges(["a b"])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_chat_template(tokenizer.chat_template)
    torch.manual_seed(0)
    for index, (name, x) in enumerate(load_file(source / "model.safetensors").items()):
        kind = "F32" if x.ndim == 1 else types[index % len(types)]
        data = gguf.quantize(x.numpy(), Types[kind]) if "F" in kind[:2] else random_blocks(kind, *x.shape).numpy()
        writer.add_tensor(names.get_name(name, [".weight"]), data, raw_dtype=Types[kind])
    more(writer)
    _finish(writer)
    return file


def write_dequantized(source, target):
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(name, field.contents(), *field.types)
    for each in reader.tensors:
        writer.add_tensor(each.name, numpy.asarray(gguf.dequantize(each.data, each.tensor_type), numpy.float32))
    _finish(writer)
    return target
