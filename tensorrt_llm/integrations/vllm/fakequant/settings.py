"""What the environment asks of fake quantization."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tensorrt_llm.errors import choose
from tensorrt_llm.integrations.vllm.fakequant.presets import KV_PRESETS, QUANT_PRESETS, Preset

_SAMPLES = 32


@dataclass(frozen=True)
class Settings:
    layers: Preset
    kv_cache: Preset
    dataset: Path | None
    samples: int

    @classmethod
    def read(cls, environment: Mapping[str, str] = os.environ) -> "Settings":
        def value(name: str) -> str:
            return environment.get(name, "").strip()

        layers, kv_cache = (
            choose(name, value(name), presets) if value(name) else {}
            for name, presets in (("QUANT_CFG", QUANT_PRESETS), ("KV_QUANT_CFG", KV_PRESETS))
        )
        if not layers and not kv_cache:
            raise ValueError(
                f"set QUANT_CFG to one of {', '.join(QUANT_PRESETS)}, or KV_QUANT_CFG to one of {', '.join(KV_PRESETS)}"
            )
        samples = value("QUANT_CALIB_SIZE") or str(_SAMPLES)
        if not samples.isdecimal() or int(samples) < 1:
            raise ValueError(f"QUANT_CALIB_SIZE is {samples!r} but must be a positive number of samples")
        dataset = Path(value("QUANT_DATASET")).expanduser() if value("QUANT_DATASET") else None
        if dataset and not dataset.is_file():
            raise ValueError(
                f"QUANT_DATASET is {str(dataset)!r}, which is not a file; "
                "give a text or .jsonl file, or unset it to calibrate on the model's own samples"
            )
        return cls(layers, kv_cache, dataset, int(samples))
