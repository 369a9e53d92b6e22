"""`quantize`: from a model to a quantized checkpoint, or to a calibration file."""

import gc
import json
import shlex
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tensorrt_llm._torch.calibration.calibrate import calibrate
from tensorrt_llm._torch.calibration.samples import Samples, cut_samples, start_token_of
from tensorrt_llm._torch.loading.checkpoint import Checkpoint, open_checkpoint
from tensorrt_llm._torch.loading.device import choose_device
from tensorrt_llm._torch.loading.gguf.files import names_gguf
from tensorrt_llm._torch.loading.repository import source_of
from tensorrt_llm._torch.loading.stored import check_tensors
from tensorrt_llm._torch.loading.weights import build_decoder, load_source, load_tokenizer, model_dtype
from tensorrt_llm._torch.models.text_model import is_wrapper
from tensorrt_llm.config.llm_args import LlmArgs
from tensorrt_llm.documents import read_documents
from tensorrt_llm.errors import UnsupportedError
from tensorrt_llm.exporter.export import STATIC_INPUT_SCALES, Export
from tensorrt_llm.exporter.folder import check_output, clear_killed_runs, staged
from tensorrt_llm.exporter.for_transformers import experts_amax, warn_of_head
from tensorrt_llm.exporter.layers import Selection
from tensorrt_llm.exporter.manifest import LONE_CALIBRATION, MANIFEST, write_manifest
from tensorrt_llm.exporter.options import QuantizeOptions
from tensorrt_llm.exporter.statistics import Statistics, measure
from tensorrt_llm.integrations.vllm.compatibility import LOADER_HOOKS, require_vllm
from tensorrt_llm.logger import logger
from tensorrt_llm.quantization.calibration_file import Calibration, save_calibration
from tensorrt_llm.quantization.checkpoint.configs import CALIBRATION_FILE, STAMP, STAMP_RECIPE, STAMP_VERSION, read_json
from tensorrt_llm.quantization.mode import QuantAlgo
from tensorrt_llm.quantization.weights.formats import WEIGHT_FORMATS
from tensorrt_llm.quantization.weights.rounding import is_searched

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json")
_COPIED_FILES = ("generation_config.json", "LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE")
_PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)


def quantize(model: str | PathLike[str], output_dir: str | PathLike[str], **options: Any) -> Path:
    """Takes the flags of trtllm-quantize as keywords. Returns the folder, or for scheme "none" the calibration file."""
    chosen = QuantizeOptions.model_validate({"output_dir": output_dir, **options})
    args = LlmArgs.model_validate({"model": model, **chosen.model_dump(include={"revision", "trust_remote_code"})})
    folder, only_calibrates = chosen.output_dir.expanduser().resolve(), chosen.scheme == "none"
    dataset = chosen.dataset and chosen.dataset.expanduser()
    inputs = [Path(source_of(args.model)), *filter(None, [dataset])]
    if names_gguf(args.model):
        raise ValueError(f"{args.model} is a GGUF file; start from the model's safetensors checkpoint")
    clear_killed_runs(folder)
    check_output(folder, chosen.overwrite, inputs, only_calibrates)
    device, checkpoint = choose_device(chosen.device), open_checkpoint(args)
    if checkpoint.plan and checkpoint.plan.quant_config.quant_algo and not only_calibrates:
        raise ValueError(f"{args.model} is quantized already; start from the unquantized model")

    tokenizer = load_tokenizer(args, checkpoint) if dataset or any(map(checkpoint.find, _TOKENIZER_FILES)) else None
    samples = Samples(chosen.nsamples, chosen.seqlen, start_token=start_token_of(checkpoint.text_config))
    if dataset:
        samples = cut_samples(read_documents(dataset, tokenizer), tokenizer, chosen.nsamples, chosen.seqlen, dataset)
    with staged(folder, chosen.overwrite) as partial:
        if only_calibrates:
            _write_calibration(args, checkpoint, samples, device, partial / LONE_CALIBRATION)
        else:
            with _loaded(args, checkpoint, chosen, device) as loaded:
                _write_checkpoint(loaded, checkpoint, chosen, samples, partial)
            del loaded
            if tokenizer is not None:
                tokenizer.save_pretrained(partial)
            if chosen.kv_cache_dtype:
                gc.collect()  # The unquantized model goes before the quantized one comes.
                exported = LlmArgs(model=str(partial), trust_remote_code=args.trust_remote_code)
                _write_calibration(exported, open_checkpoint(exported), samples, device, partial / CALIBRATION_FILE)
            write_manifest(partial)
    result = folder / LONE_CALIBRATION if only_calibrates else folder
    _log_result(args.model, checkpoint, result, only_calibrates)
    return result


def _log_result(model: str, checkpoint: Checkpoint, result: Path, only_calibrates: bool) -> None:
    if only_calibrates:
        logger.info("Wrote %s", result)
        command = [model, "--kv_cache_dtype", "nvfp4", "--kv_cache_calibration_file", str(result), "kv"]
    else:
        files = set(checkpoint.open_shards().files.values()), result.glob("*.safetensors")
        before, after = (sum(file.stat().st_size for file in each) / 1e6 for each in files)
        sizes = f"The weights took {before:,.1f} MB and now take {after:,.1f} MB ({before / after:.1f}x less)"
        logger.info("Wrote %s. %s", result, sizes)
        command = [str(result), "kv", "--reference", model]
    logger.info(
        "To measure the loss on your own text: %s",
        shlex.join(["trtllm-eval", "--model", *command, "--brief", "my-text.txt"]),
    )


def _write_calibration(
    args: LlmArgs, checkpoint: Checkpoint, samples: Samples, device: torch.device, path: Path
) -> None:
    source = load_source(args, checkpoint, model_dtype(args, checkpoint.config, on_gpu=False), device)
    decoder = build_decoder(args, source, device)
    save_calibration(Calibration(calibrate(decoder, samples), decoder.fingerprint), path)


class _Loaded(NamedTuple):
    model: Any  # transformers'.
    measure: Callable[[Samples], Statistics]  # It may replace the model's modules.
    device: torch.device


@contextmanager
def _loaded(args: LlmArgs, checkpoint: Checkpoint, options: QuantizeOptions, device: torch.device) -> Iterator[_Loaded]:
    dtype = model_dtype(args, checkpoint.config, on_gpu=False)
    if not options.enable_vllm_loading:
        source = load_source(args, checkpoint, dtype, device)
        yield _Loaded(
            source.model, lambda text: measure(build_decoder(args, source, device, fuses=False), text), device
        )
        return
    if is_wrapper(checkpoint.config):
        raise UnsupportedError(f"{args.model} is a multimodal model; quantize it without --enable_vllm_loading")
    require_vllm(LOADER_HOOKS)
    check_tensors(checkpoint, options.trust_remote_code)
    from tensorrt_llm.exporter.vllm_loading import loaded_by_vllm

    with loaded_by_vllm(checkpoint, options, dtype) as loaded:
        yield _Loaded(loaded.model, loaded.measure, loaded.model.device)


def _write_checkpoint(
    loaded: _Loaded, checkpoint: Checkpoint, options: QuantizeOptions, samples: Samples, folder: Path
) -> None:
    algo = QuantAlgo(options.scheme)
    packs_row_pairs = (algo, options.format) == (QuantAlgo.W4A16, "modelopt")
    stored = checkpoint.open_shards().tensors
    selection = Selection(
        loaded.model, stored, WEIGHT_FORMATS[algo], options.ignore, packs_row_pairs, options.quant_lm_head
    )
    amax = experts_amax(loaded.model, selection) if options.format == "llm_compressor" else None
    if selection.head:
        warn_of_head(loaded.model)
    searches = is_searched(selection.format) and not options.disable_opt_rtn
    statistics = None
    if searches or algo in STATIC_INPUT_SCALES or options.kv_cache_dtype:
        statistics = loaded.measure(samples)
        if unreached := sum(each.unreached for name, each in statistics.inputs.items() if name.endswith("down_proj")):
            logger.info("No calibration token reached %d experts; they take their layers' statistics", unreached)
    elif options.dataset:
        logger.info("The dataset has no effect: rounding %s weights to nearest needs no text", algo)
    export = Export(selection, statistics, options, loaded.device, amax)
    export.write(folder)

    inline, files = export.configs()
    stamp = {"version": STAMP_VERSION, "kv_cache_dtype": options.kv_cache_dtype, "manifest": MANIFEST}
    if options.kv_cache_dtype:
        stamp["kv_cache_recipe"] = STAMP_RECIPE
    files["config.json"] = read_json(checkpoint.config_file) | {"quantization_config": inline, STAMP: stamp}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
    code = checkpoint.config_file.parent.glob("*.py") if options.trust_remote_code else ()
    for file in (*filter(None, map(checkpoint.find, _COPIED_FILES + _PROCESSOR_FILES * bool(selection.towers))), *code):
        shutil.copyfile(file, folder / file.name)
