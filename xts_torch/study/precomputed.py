"""Maps made elsewhere, as `.npy` files in a study's methods."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from xts_torch.core.errors import DefinitionError, located


def with_maps(entries: Any, folder: Path, labelled: bool = False) -> Any:
    """Put each file's array in its place. Without a label, it is named after the file."""
    if isinstance(entries, list):
        found = []
        for position, entry in enumerate(entries):
            with located(position):
                found.append(with_maps(entry, folder))
        return found
    block = entries if isinstance(entries, Mapping) else {"method": entries}
    key = next((key for key in block if key.casefold() == "method"), None)
    if key is None:
        named = {}
        for label, entry in block.items():
            with located(label):
                named[label] = with_maps(entry, folder, labelled=True)
        return named
    if not (isinstance(name := block[key], str) and name.casefold().endswith(".npy")):
        return entries
    path = folder / Path(name).expanduser()
    entry = {**block, key: _load(path)}
    return entry if labelled else {path.stem: entry}


def _load(path: Path) -> Any:
    if not path.is_file():
        raise DefinitionError(f"there is no file {path}")
    try:
        return np.asarray(np.load(path, allow_pickle=False), np.float64)
    except (ValueError, EOFError, TypeError):
        raise DefinitionError(
            f"{path} is not an array of numbers, as numpy.save writes it"
        ) from None
