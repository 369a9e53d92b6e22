"""Identities of weights. Equal ones mean equal weights, and one changed value changes them."""

import hashlib
import json
import os
import re
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from tensorrt_llm.files import cache_folder, write_atomically
from tensorrt_llm.logger import logger
from tensorrt_llm.quantization.calibration_file import digest

_HUB_BLOB = re.compile(r"(?:^|[/\\])blobs[/\\]([0-9a-f]{64})$")  # The hub's cache names a large file by its SHA-256.
_CLOCK_TICK_NS = 2 * 10**9  # Of the coarsest file systems. A second write within one tick leaves a file's times alone.
_ROW_WORDS = 4093  # A prime, so that a matrix's rows do not line up with these.
_SAMPLES = 4096


def of_files(files: Mapping[str, Path]) -> str:
    """Takes the file that each tensor is read from. The files' names and places do not count."""
    paths = list(set(files.values()))
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        hashes = dict(zip(paths, threads.map(_sha256, paths), strict=True))
    return hashlib.sha256(json.dumps({name: hashes[files[name]] for name in sorted(files)}).encode()).hexdigest()


def _sha256(path: Path) -> str:
    """Reads the file only if neither the hub nor an earlier start has told us its hash."""
    now, status = time.time_ns(), path.stat()
    # Unlike st_mtime, st_ctime cannot be set back, as `cp -p` and `rsync -t` do.
    state = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino} "
    record = cache_folder() / "file_hashes" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
    recorded = record.read_text(errors="replace") if os.access(record, os.R_OK) else None
    if recorded and (known := re.fullmatch(f"{state}([0-9a-f]{{64}})", recorded)):
        return known[1]
    # A blob that has changed since we first saw it no longer has the hash that it is named by.
    if recorded is None and path.is_symlink() and (blob := _HUB_BLOB.search(os.readlink(path))):
        with suppress(OSError):  # Without the record, the next start has the name too.
            write_atomically(record, f"{state}{blob[1]}".encode())
        return blob[1]
    logger.info("Hashing %s", path)
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    try:
        if now - status.st_ctime_ns > _CLOCK_TICK_NS:
            write_atomically(record, f"{state}{sha256}".encode())
    except OSError as error:
        logger.warning("The hash of %s cannot be kept (%s); set TLLM_CACHE_DIR to a writable folder", path, error)
    return sha256


def of_tensors(tensors: Mapping[str, object]) -> str:
    """Of a state dict in memory, which anyone may have changed in place since the last call.

    So it must be as fast as a decode step: each tensor's bytes are laid out as a table of 64-bit words, whose rows and
    columns are summed on its device, and those sums are hashed. A changed value changes two of them.
    """
    parts = {}
    for name, x in tensors.items():
        if isinstance(x, Tensor) and x.numel():
            raw = x.detach().reshape(-1).contiguous().view(torch.uint8)
            raw = raw.clone() if raw.storage_offset() % 8 else raw
            end = len(raw) - len(raw) % (8 * _ROW_WORDS)
            table = raw[:end].view(torch.int64).view(-1, _ROW_WORDS)
            sums = [table.sum(dim).view(torch.uint8) for dim in (0, 1) if end]
            parts[f"{name} {x.dtype} {list(x.shape)}"] = torch.cat([*sums, raw[end:]]).cpu()
    return digest(parts)


def sampled(tensors: Mapping[str, Tensor]) -> str:
    """What older calibration files name their weights by. It is no identity: it reads only a sample."""
    samples = {}
    for name, x in tensors.items():
        at = torch.arange(0, x.numel(), x.numel() // _SAMPLES | 1, device=x.device)
        x = x.view(torch.uint8) if x.element_size() == 1 else x
        samples[name] = x.detach().take(at).bfloat16().cpu()
    return digest({name: x for name, x in samples.items() if x.numel()})
