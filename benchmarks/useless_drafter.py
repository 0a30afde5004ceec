"""Saves SmolLM2-135M with its vocabulary shuffled: as costly as the real drafter, and nearly always wrong.

Usage: useless_drafter.py FOLDER
"""

import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from foredraft_common.model_files import locate


def main(folder: Path) -> None:
    shutil.copytree(locate("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True), folder)
    weights = load_file(folder / "model.safetensors")
    table = weights["model.embed_tokens.weight"]
    table.copy_(table[torch.randperm(len(table), generator=torch.Generator().manual_seed(0))])
    (folder / "model.safetensors").unlink()
    save_file(weights, folder / "model.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
