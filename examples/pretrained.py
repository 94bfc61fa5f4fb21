"""Where the examples get a pretrained model."""

from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import hf_hub_download


def download(model: str, files: Sequence[str]) -> Path:
    """Fetches the files by name, since a mirror may not list them, and returns their folder."""
    (folder,) = {Path(hf_hub_download(model, name)).parent for name in files}
    return folder
