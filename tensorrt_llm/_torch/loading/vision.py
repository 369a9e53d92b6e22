"""Turns images into the features that the text model reads. The towers are loaded for the first one."""

import hashlib
import inspect
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from tensorrt_llm._torch.kernels.cpu.native import release_idle_threads
from tensorrt_llm._torch.loading.checkpoint import Checkpoint
from tensorrt_llm._torch.loading.towers import load_processor, load_towers
from tensorrt_llm._torch.models.vision_families import VISION_FAMILIES, has_bidirectional_images
from tensorrt_llm._torch.pyexecutor.images import ImageSpan, PromptImages
from tensorrt_llm.errors import InvalidRequestError, RequestError
from tensorrt_llm.logger import logger
from tensorrt_llm.quantization.checkpoint.configs import read_json

_KEPT_BYTES = 2**28  # Of the latest images' features, so that a chat's next turn need not run the tower again.


@dataclass(eq=False)
class Picture:
    """An image after the processor."""

    digest: str
    text: str  # What its placeholder in a prompt becomes.
    token_ids: list[int]  # Of that text.
    grid: Tensor | None  # Its patches on each axis, for mRoPE.
    inputs: Mapping[str, Tensor]  # For the tower, until that has run.
    features: Tensor | None = None


class Vision:
    """Any thread may use it. It works on the caller's, so decoding goes on meanwhile."""

    def __init__(
        self, checkpoint: Checkpoint, tokenizer: Any, dtype: torch.dtype, device: torch.device, is_dummy: bool
    ) -> None:
        self._checkpoint, self._tokenizer, self._config = checkpoint, tokenizer, checkpoint.config
        self._placement = dtype, device, is_dummy
        self.family = (
            VISION_FAMILIES.get(self._config.model_type) if getattr(self._config, "vision_config", None) else None
        )
        self._processor_lock, self._tower_lock = threading.Lock(), threading.Lock()
        self._kept: OrderedDict[str, Picture] = OrderedDict()  # Least recently used first.

    @cached_property
    def processor(self) -> Any:
        if self.family is None:
            raise InvalidRequestError(
                f"this {self._config.model_type} model takes no images here; use one of: {', '.join(VISION_FAMILIES)}"
            )
        if self._tokenizer is None:
            raise InvalidRequestError("images need a tokenizer; leave out skip_tokenizer_init")
        try:
            return load_processor(self._checkpoint, self.family, self._tokenizer)
        except ValueError as error:
            raise InvalidRequestError(str(error)) from error

    @cached_property
    def _towers(self) -> Any:
        logger.info("Loading the vision tower")
        try:
            return load_towers(self._checkpoint, *self._placement)
        except ValueError as error:
            raise InvalidRequestError(f"this model cannot take images: {error}") from error

    @cached_property
    def _settings(self) -> str:
        """What shapes an image's features besides the weights. The disk tier may outlive a change in it."""
        return str(self.processor.image_processor.to_json_string() + self._config.vision_config.to_json_string())

    def chat_template(self) -> str | None:
        """The processor's, where it has one that the tokenizer does not read."""
        is_apart = self.family and not self._checkpoint.has("chat_template.jinja")
        file = self._checkpoint.find("chat_template.json") if is_apart else None
        return read_json(file).get("chat_template") if file else None

    @property
    def feature_token(self) -> int:
        return int(self._config.image_token_id)

    def picture(self, image: Image, options: Mapping[str, Any], salt: str | None) -> Picture:
        """`image` is RGB. Under another salt it is another image, since a quick answer would tell that it was seen."""
        digest = hashlib.sha256(
            ascii((self._settings, salt, image.size, sorted(options.items()))).encode() + image.tobytes()
        ).hexdigest()
        with self._processor_lock:
            if digest in self._kept:
                self._kept.move_to_end(digest)
                return self._kept[digest]
            processor, own = self.processor, {"add_special_tokens": False, "return_text_replacement_offsets": True}
            try:
                out = processor(images=[image], text=processor.image_token, return_tensors="pt", **own, **options)
            except (ValueError, TypeError) as error:
                raise InvalidRequestError(
                    f"the model's processor refuses the {image.width} x {image.height} image: {error}"
                ) from error
        text, token_ids = out.pop("text_replacement_offsets")[0][0]["replacement"], out["input_ids"][0].tolist()
        return Picture(digest, text, token_ids, out.get("image_grid_thw"), out)

    def in_prompt(self, token_ids: Sequence[int], pictures: Sequence[Picture], longest_chunk: int) -> PromptImages:
        """The prompt has as many feature tokens as the pictures together."""
        assert self.family
        is_feature, bidirectional = (
            torch.tensor(token_ids) == self.feature_token,
            has_bidirectional_images(self._config),
        )
        counts = [each.token_ids.count(self.feature_token) for each in pictures]
        spans = []
        for picture, indices in zip(pictures, is_feature.nonzero()[:, 0].split(counts), strict=True):
            runs = indices.tensor_split(((indices.diff() > 1).nonzero()[:, 0] + 1).tolist())
            if bidirectional and (longest := max(map(len, runs))) > longest_chunk:
                raise InvalidRequestError(
                    f"an image's {longest:,} tokens must be read in one step, which takes {longest_chunk:,} at most; "
                    "raise max_num_tokens, and beyond 1,024 also set enable_chunked_prefill=False"
                )
            parts = self._features(picture).split(list(map(len, runs)))
            spans += [ImageSpan(int(run[0]), part, picture.digest) for run, part in zip(runs, parts, strict=True)]
        filler = self._checkpoint.text_config.pad_token_id if self._config.model_type == "gemma4" else 0
        if not self.family.has_mrope:
            return PromptImages(spans, filler, bidirectional)
        grids = torch.cat([each.grid for each in pictures if each.grid is not None])
        try:
            positions, shift = self._towers.get_rope_index(torch.tensor([token_ids]), is_feature[None].int(), grids)
        except (RuntimeError, StopIteration) as error:
            raise InvalidRequestError(
                "each image's tokens must stand together, with another token before the next image's"
            ) from error
        return PromptImages(spans, filler, bidirectional, positions[:, 0], int(shift))

    def _features(self, picture: Picture) -> Tensor:
        if picture.features is not None:
            return picture.features
        with self._tower_lock:  # One at a time, which bounds the memory.
            if picture.features is None:
                known = self._kept.get(picture.digest)
                picture.features, picture.inputs = known.features if known else self._run_tower(picture), {}
                self._keep(picture)
            assert picture.features is not None
            return picture.features

    @torch.inference_mode()
    def _run_tower(self, picture: Picture) -> Tensor:
        dtype, device, _ = self._placement
        try:
            run = self._towers.get_image_features
            inputs = {name: x for name, x in picture.inputs.items() if name in inspect.signature(run).parameters}
            out = run(**{name: x.to(device, dtype if x.is_floating_point() else None) for name, x in inputs.items()})
        except torch.OutOfMemoryError as error:
            raise RequestError(
                "the vision tower has run out of memory; lower free_gpu_memory_fraction, or send a smaller image"
            ) from error
        finally:
            release_idle_threads()
        levels = [out.pooler_output, *(getattr(out, "deepstack_features", None) or ())]
        return torch.stack([torch.cat(list(level)) for level in levels], 1).to("cpu", dtype)

    def _keep(self, picture: Picture) -> None:
        with self._processor_lock:
            self._kept[picture.digest] = picture
            while sum(each.features.nbytes for each in self._kept.values() if each.features is not None) > _KEPT_BYTES:
                self._kept.popitem(last=False)
