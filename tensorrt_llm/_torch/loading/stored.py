"""Loads a checkpoint's tensors into transformers' model, and accounts for each of them."""

from typing import Any

from torch import Tensor

from tensorrt_llm._torch.loading import fingerprint
from tensorrt_llm._torch.loading.accounting import check_report, check_state, drop_harmless, unexplained_codes
from tensorrt_llm._torch.loading.checkpoint import Checkpoint
from tensorrt_llm._torch.loading.names import Names
from tensorrt_llm._torch.loading.sources import Source
from tensorrt_llm.errors import CheckpointError
from tensorrt_llm.quantization.checkpoint.kv_scales import take_kv_scales


class StoredSource(Source):
    def __init__(self, checkpoint: Checkpoint, options: dict[str, Any]) -> None:
        """`options` are those of `from_pretrained`."""
        self._skeleton, generation_config = checkpoint.skeleton(**options), checkpoint.generation_config()
        self._names, self._shards = Names(self._skeleton), checkpoint.open_shards()
        self._fingerprint = fingerprint.of_files(self._shards.files)
        self._sampled = fingerprint.sampled(self._shards.tensors) if checkpoint.plan else None
        drop_harmless(self._shards, self._skeleton, self._names)
        kv_scales = take_kv_scales(self._shards, checkpoint.text_config.num_hidden_layers)
        state = self._take_state()
        check_state(state, self._shards, self._skeleton, self._names)
        try:
            model, report = type(self._skeleton).from_pretrained(
                None,
                config=checkpoint.config,
                state_dict=state,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # They are in the report, with names that its own error lacks.
                **options,
            )
        except RuntimeError as error:
            if "conversion" not in str(error):
                raise
            raise CheckpointError(
                f"the tensors of {checkpoint.source} cannot be joined into its model's, as transformers has logged "
                "above; check that config.json belongs to these weights"
            ) from error
        check_report(report, self._shards)
        self._check_ties(model)
        model.generation_config = generation_config or model.generation_config
        super().__init__(model)
        self.kv_scales = kv_scales

    def _take_state(self) -> dict[str, Tensor]:
        """The tensors that transformers is to load."""
        for name in self._shards.tensors:
            if name.endswith((".weight_packed", ".qweight")):
                raise unexplained_codes(self._shards, name, "holds packed codes")
        state, self._shards.tensors = self._shards.tensors, {}
        return state

    def _is_packed(self, parameter: str) -> bool:
        return False

    def _check_ties(self, model: Any) -> None:
        """transformers would untie the two, and vLLM would ignore the head. A quantized copy differs by design."""
        for tied, original in self._skeleton.all_tied_weights_keys.items():
            is_untied = model.get_parameter_or_buffer(tied) is not model.get_parameter_or_buffer(original)
            if is_untied and not (self._is_packed(tied) or self._is_packed(original)):
                raise self._shards.error(
                    tied,
                    f"differs from {original}, though config.json ties them",
                    "set tie_word_embeddings to false there to use both, or remove the one that is out of date",
                )

    def fingerprint(self) -> str:
        return self._fingerprint

    def sampled_fingerprint(self) -> str:
        return self._sampled or super().sampled_fingerprint()


def check_tensors(checkpoint: Checkpoint, trust_remote_code: bool) -> None:
    """For another program that is to load an unquantized checkpoint. It reads only the lists of tensors."""
    model, shards = checkpoint.skeleton(trust_remote_code=trust_remote_code), checkpoint.open_shards()
    if shards.stale:
        name, path = shards.stale.popitem()
        raise shards.error(name, f"has an old copy in {path.name}, which may be read instead", "remove that copy")
    names = Names(model)
    drop_harmless(shards, model, names)
    take_kv_scales(shards, checkpoint.text_config.num_hidden_layers)
    check_state(shards.tensors, shards, model, names)
