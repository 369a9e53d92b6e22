"""The GPUs that a stage may use."""

import os
import re
import shutil
import subprocess


def find_gpus(pattern: str) -> list[str]:
    """The UUIDs of those whose names match, as far as CUDA_VISIBLE_DEVICES allows."""
    if shutil.which("nvidia-smi") is None:
        return []
    query = ["nvidia-smi", "--query-gpu=index,uuid,name", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True)
    if done.returncode:
        print(f"nvidia-smi fails, so no GPU is used: {(done.stdout + done.stderr).strip()}", flush=True)
        return []
    gpus = [line.split(", ", 2) for line in done.stdout.splitlines() if line.strip()]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [
        uuid
        for index, uuid, name in gpus
        if re.search(pattern, name) and (visible is None or {index, uuid} & {*visible.split(",")})
    ]
