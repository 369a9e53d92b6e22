"""Which part of each layer a rank holds. Layers are known by their names, and one that is not known stays whole."""

from copy import copy
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import nn

from tensorrt_llm._torch.loading.checkpoint import Checkpoint
from tensorrt_llm._torch.loading.names import Names
from tensorrt_llm._torch.models.decoder import OUTPUT_PROJECTIONS, HeadShare
from tensorrt_llm._torch.models.matrices import are_experts, expert_matrices, is_linear, matrix_of
from tensorrt_llm._torch.modules.mixers.recurrent_kinds import Division, recurrent_modules
from tensorrt_llm._torch.modules.parallel import Cut
from tensorrt_llm.errors import UnsupportedError
from tensorrt_llm.quantization.checkpoint.plan import QuantPlan

# What widens an MLP's input, and what narrows it again.
_MLPS = (
    (("gate_proj", "up_proj"), "down_proj"),
    (("gate_up_proj",), "down_proj"),
    (("up_proj",), "down_proj"),
    (("w1", "w3"), "w2"),
    (("input_linear",), "output_linear"),
    (("c_fc",), "c_proj"),
    (("fc1",), "fc2"),
    (("dense_h_to_4h",), "dense_4h_to_h"),
)
_FUSED_PROJECTIONS = ("qkv_proj", "c_attn", "query_key_value")
_FAST_COLUMNS = 16  # The kernels are fastest on a multiple of this.


class _Heads(NamedTuple):
    queries: range
    kv: HeadShare
    dim: int


class _Indivisible(Exception):
    pass


def even_span(length: int, rank: int, size: int, unit: int = 1) -> range:
    """A rank's share, which begins on a multiple of `unit`."""
    units = -(-length // unit)
    return range(units * rank // size * unit, min(length, units * (rank + 1) // size * unit))


def _scaled(span: range, factor: int, offset: int = 0) -> range:
    return range(offset + span.start * factor, offset + span.stop * factor)


def _attribute(module: Any, path: str) -> Any:
    for name in path.split("."):
        module = getattr(module, name, None)
    return module


class Sharding:
    """Make it before the model's modules are replaced. It reads only their shapes."""

    def __init__(self, model: Any, plan: QuantPlan | None, rank: int, size: int) -> None:
        self._plan, self._names, self._rank, self._size = plan, Names(model) if plan else None, rank, size
        self.linears: dict[str, Cut] = {}
        self.experts: dict[str, tuple[Cut, Cut]] = {}
        self.heads: dict[nn.Module, _Heads] = {}
        self._recurrent: dict[nn.Module, Division] = {}
        recurrent = recurrent_modules(model)
        for name, module in model.named_modules():
            linears = {key: child for key, child in module.named_children() if is_linear(child)}
            if are_experts(module):
                self._cut_experts(name, module)
            elif name in recurrent:
                self._cut_recurrent(name, module, recurrent[name][1].division(module))
            elif "kv_b_proj" in linears:
                self._cut_latent_attention(name, module, linears)
            elif "q_proj" in linears:
                self._cut_attention(
                    name, module, tuple(x for x in ("q_proj", "k_proj", "v_proj") if x in linears), linears
                )
            elif fused := next((each for each in _FUSED_PROJECTIONS if each in linears), None):
                self._cut_attention(name, module, (fused,), linears)
            elif mlp := next((each for each in _MLPS if linears.keys() >= {*each[0], each[1]}), None):
                self._cut_mlp(name, module, *mlp)
        if not self.heads:
            raise _Indivisible("its attention has no projections that we know")

    def adapt_mixers(self) -> None:
        """Tells the family's own code how many heads it now has, and cuts the tensors that are no linear layers."""
        for module, division in self._recurrent.items():
            self._shrink(module, division)
        for module, (queries, kv, dim) in self.heads.items():
            heads = len(queries)
            counts = {"num_heads": heads, "num_attention_heads": heads, "num_key_value_heads": len(kv.own)}
            for name, count in (counts | {"split_size": heads * dim}).items():
                if hasattr(module, name):
                    setattr(module, name, count)
            attention: Any = module
            if hasattr(attention, "qkv_proj"):
                attention.config = copy(attention.config)
                attention.config.num_attention_heads = heads
            if getattr(attention, "sinks", None) is not None:
                attention.sinks.data = attention.sinks[queries.start : queries.stop].clone()

    def _shrink(self, module: nn.Module, division: Division) -> None:
        for name, runs in division.runs.items():
            if isinstance(x := _attribute(module, name), torch.Tensor):
                axis = next(axis for axis, size in enumerate(x.shape) if size > 1)
                spans = self._spans(runs or [x.shape[axis]])
                x.data = torch.cat([x.narrow(axis, span.start, len(span)) for span in spans], axis)
        for name in division.counts:
            if (count := _attribute(module, name)) is not None:
                owner, _, attribute = name.rpartition(".")
                setattr(module.get_submodule(owner), attribute, count // self._size)

    def _spans(self, runs: list[int]) -> tuple[range, ...]:
        starts = accumulate(runs, initial=0)
        return tuple(
            _scaled(even_span(run, self._rank, self._size), 1, at) for run, at in zip(runs, starts, strict=False)
        )

    def _cut_recurrent(self, name: str, module: nn.Module, division: Division) -> None:
        """One whose heads or groups the ranks do not divide stays whole on each."""
        output = f"{name}.{division.output}"
        width = matrix_of(getattr(module, division.output)).shape[1]
        if division.units % self._size or width // self._size % (self._group_size(output) or 2):
            return
        self._recurrent[module], self.linears[output] = division, Cut(columns=self._spans([width])[0])
        for key, runs in division.runs.items():
            if is_linear(linear := _attribute(module, key)):
                self.linears[f"{name}.{key}"] = Cut(self._spans(runs or [len(matrix_of(linear))]))

    def _cut_latent_attention(self, name: str, module: Any, linears: dict[str, Any]) -> None:
        """Every rank has the whole latent, and some of the heads that read it."""
        queries = self._query_heads(name, "o_proj", linears, module.num_heads, 1)
        self.heads[module] = _Heads(queries, HeadShare(1, range(1)), module.qk_head_dim)
        for key in linears.keys() & {"q_proj", "q_b_proj", "kv_b_proj"}:
            self.linears[f"{name}.{key}"] = Cut(self._spans([len(matrix_of(linears[key]))]))

    def _query_heads(self, name: str, output: str, linears: dict[str, Any], heads: int, kv_heads: int) -> range:
        """This rank's. It also cuts the projection after them."""
        if heads % self._size or (kv_heads % self._size and self._size % kv_heads):
            raise _Indivisible(f"it has {heads} heads and {kv_heads} KV heads")
        width, block = matrix_of(linears[output]).shape[1], self._group_size(f"{name}.{output}") or 2
        if width // self._size % block:
            raise _Indivisible(f"{name}.{output} has {width} inputs, which divide only in blocks of {block}")
        self.linears[f"{name}.{output}"] = Cut(columns=self._spans([width])[0])
        return even_span(heads, self._rank, self._size)

    def _group_size(self, name: str) -> int | None:
        """The columns that share a scale, or are packed together."""
        if self._plan is None or self._names is None:
            return None
        weight_format = self._plan.format_of(name, self._names.stored_module(name))
        return weight_format.indivisible_columns if weight_format else None

    def _inner_span(self, narrowing: str, width: int) -> range:
        unit = self._group_size(narrowing) or (_FAST_COLUMNS if width >= _FAST_COLUMNS * self._size else 2)
        if -(-width // unit) < self._size:
            raise _Indivisible(f"{narrowing} has {width} inputs, which divide only in blocks of {unit}")
        return even_span(width, self._rank, self._size, unit)

    def _cut_mlp(self, name: str, module: nn.Module, widening: tuple[str, ...], narrowing: str) -> None:
        width = matrix_of(getattr(module, narrowing)).shape[1]
        rows = {key: len(matrix_of(getattr(module, key))) for key in widening}
        others = (x for key, x in module.named_parameters() if key.partition(".")[0] not in (*widening, narrowing))
        if any(width in x.shape for x in others) or any(count not in (width, 2 * width) for count in rows.values()):
            return  # Something else reads the wide vector, such as a norm.
        if getattr(module, "activation_sparsity", 0):
            return  # Gemma 3n keeps only its largest channels.
        span = self._inner_span(f"{name}.{narrowing}", width)
        self.linears[f"{name}.{narrowing}"] = Cut(columns=span)
        for key, count in rows.items():
            self.linears[f"{name}.{key}"] = Cut(tuple(_scaled(span, 1, at) for at in range(0, count, width)))

    def _cut_experts(self, name: str, module: Any) -> None:
        width = expert_matrices(module, "down_proj").shape[2]
        span = self._inner_span(f"{name}.0.down_proj", width)
        rows: tuple[range, ...] = (span,)
        if module.has_gate:
            rows = (span, _scaled(span, 1, width)) if module.is_concatenated else (_scaled(span, 2),)
        self.experts[name] = Cut(rows), Cut(columns=span)

    def _cut_attention(self, name: str, module: Any, inputs: tuple[str, ...], linears: dict[str, Any]) -> None:
        output = next((each for each in OUTPUT_PROJECTIONS if each in linears), None)
        dim = getattr(module, "head_dim", None) or getattr(module, "head_size", None)
        if output is None or dim is None or (inputs == ("c_attn",) and not hasattr(module, "split_size")):
            raise _Indivisible(f"{name} is laid out in a way that we do not know")
        for key, x in module.named_parameters():
            if (
                key.partition(".")[0] not in (*inputs, output, "sinks", "indexer")
                and x.numel() > 1
                and x.shape != (dim,)
            ):
                raise _Indivisible(f"{name}.{key} spans all heads")
        rows, width = [len(matrix_of(linears[each])) for each in inputs], matrix_of(linears[output]).shape[1]
        if is_separate := inputs[0] == "q_proj":  # A gate may follow each query head, and k or v may be another's.
            heads = width // dim if rows[0] == 2 * width else rows[0] // dim
            kv_heads = rows[1] // dim if len(rows) > 1 else heads // getattr(module, "num_key_value_groups", 1)
        else:
            heads, kv_heads = width // dim, (rows[0] - width) // dim // 2
        value_dim = rows[2] // kv_heads if len(rows) == 3 else dim
        if width != heads * value_dim or (inputs == ("query_key_value",) and kv_heads != heads):
            raise _Indivisible(f"{name} is laid out in a way that we do not know")

        queries, first = self._query_heads(name, output, linears, heads, kv_heads), kv_heads * self._rank // self._size
        kv = range(first, first + max(1, kv_heads // self._size))
        self.heads[module] = _Heads(queries, HeadShare(kv_heads, kv), dim)
        if is_separate:
            spans = _scaled(queries, rows[0] // heads), _scaled(kv, dim), _scaled(kv, value_dim)
            self.linears |= {f"{name}.{key}": Cut((span,)) for key, span in zip(inputs, spans, strict=False)}
        elif inputs == ("query_key_value",):  # Head by head.
            self.linears[f"{name}.{inputs[0]}"] = Cut((_scaled(queries, 3 * dim),))
        else:
            spans = _scaled(queries, dim), _scaled(kv, dim, heads * dim), _scaled(kv, dim, (heads + kv_heads) * dim)
            self.linears[f"{name}.{inputs[0]}"] = Cut(spans)


def check_divisible(checkpoint: Checkpoint, size: int, trust_remote_code: bool) -> None:
    """From the configs alone."""
    model = checkpoint.skeleton(trust_remote_code=trust_remote_code)

    def obstacle(ranks: int) -> str | None:
        try:
            Sharding(model, checkpoint.plan, 0, ranks)
        except _Indivisible as error:
            return str(error)
        return None

    if reason := obstacle(size):
        heads = getattr(checkpoint.text_config, "num_attention_heads", 1)
        sizes = [1, *(each for each in range(2, heads + 1) if heads % each == 0 and not obstacle(each))]
        raise UnsupportedError(
            f"tensor_parallel_size is {size} but the model cannot be split so: {reason}; "
            f"the sizes that it can take are: {', '.join(map(str, sizes))}"
        )
