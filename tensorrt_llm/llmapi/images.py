"""A prompt's `multi_modal_data`: checks its images, and puts their tokens in place of its placeholders."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import torch
from PIL import Image, ImageOps

from tensorrt_llm._torch.engine import Engine
from tensorrt_llm._torch.loading.vision import Picture
from tensorrt_llm.errors import InvalidRequestError

MOST_PIXELS = 2**26  # Pillow itself warns of a decompression bomb at a third more.
KEYS = ("multi_modal_data", "mm_processor_kwargs")


def pictures_of(prompt: Mapping[str, Any], engine: Engine, salt: str | None) -> list[Picture]:
    data, options = (prompt.get(key) or {} for key in KEYS)
    if not (isinstance(data, Mapping) and isinstance(options, Mapping)):
        raise InvalidRequestError(f"{' and '.join(KEYS)} must be dicts, the first as in {{'image': [image]}}")
    if others := [str(name) for name in data if name != "image"]:
        raise InvalidRequestError(
            f"multi_modal_data has {', '.join(others)}, but only images are supported; leave that out"
        )
    given, vision = data.get("image", []), engine.model.vision
    images = given if isinstance(given, list | tuple) else [given]
    return [x if isinstance(x, Picture) else vision.picture(as_rgb(x), options, salt) for x in images]


def as_rgb(image: object, most_pixels: int = MOST_PIXELS) -> Image.Image:
    """Decodes it, if Pillow has only opened it so far. It is turned upright, and what is transparent is white."""
    if isinstance(image, torch.Tensor) and image.ndim == 3:  # [channels, height, width], as upstream's loader gives it.
        if image.is_floating_point():
            if not ((image >= 0) & (image <= 1)).all():
                raise InvalidRequestError(
                    "an image's floats must be from 0 to 1; the model's processor normalizes them"
                )
            image = (image.float() * 255).round().byte()
        image = image.permute(1, 2, 0).squeeze(2).cpu().numpy()
    try:
        image = Image.fromarray(image) if isinstance(image, numpy.ndarray) else image
        if not isinstance(image, Image.Image):
            raise TypeError(f"it is a {type(image).__name__} but must be a PIL image, an array or a tensor")
        if not 0 < image.width * image.height <= most_pixels:
            raise ValueError(f"it has {image.width:,} x {image.height:,} pixels but must have 1 to {most_pixels:,}")
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):  # Converting would clip all but the darkest values.
            image = Image.fromarray((numpy.asarray(image) >> 8).astype(numpy.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except (OSError, ValueError, TypeError, SyntaxError) as error:
        raise InvalidRequestError(f"an image cannot be used: {error}") from error


def expanded_text(parts: Sequence[str], pictures: Sequence[Picture], placeholder: str) -> list[str]:
    """The parts of a text, which together have a placeholder for each picture."""
    _check_count(sum(part.count(placeholder) for part in parts), pictures, placeholder)
    texts = (each.text for each in pictures)
    return [
        first + "".join(next(texts) + x for x in rest) for first, *rest in (part.split(placeholder) for part in parts)
    ]


def expanded_ids(token_ids: list[int], pictures: Sequence[Picture], engine: Engine) -> list[int]:
    """Unless they are expanded already."""
    vision = engine.model.vision
    wanted = sum(each.token_ids.count(vision.feature_token) for each in pictures)
    if token_ids.count(vision.feature_token) != wanted:
        placeholder, remaining = vision.processor.image_token_id, iter(pictures)
        _check_count(token_ids.count(placeholder), pictures, vision.processor.image_token)
        token_ids = [x for each in token_ids for x in (next(remaining).token_ids if each == placeholder else [each])]
    if token_ids.count(vision.feature_token) != wanted:
        raise InvalidRequestError(f"the prompt has token {vision.feature_token} outside its images; remove it")
    return token_ids


def _check_count(count: int, pictures: Sequence[Picture], placeholder: str) -> None:
    if count != len(pictures):
        raise InvalidRequestError(
            f"the prompt has {placeholder} {count} times for {len(pictures)} images; "
            "it needs one for each, as the model's chat template writes them"
        )
