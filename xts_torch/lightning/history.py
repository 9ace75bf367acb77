"""A callback's history, as a checkpoint stores it."""

from typing import Any

import pandas as pd
import torch

from xts_torch.results.migration import history_from_v1

FORMAT_VERSION = 2


def to_state(history: pd.DataFrame) -> dict[str, Any]:
    """Encode a history. A column of text becomes its distinct names and a code for each row."""
    columns = {}
    names = {}
    for name in history.columns:
        values = history[name].to_numpy()
        if values.dtype.kind not in "if":
            values, distinct = pd.factorize(values)
            names[name] = [str(label) for label in distinct]
        columns[name] = torch.tensor(values, device="cpu")
    return {"format_version": FORMAT_VERSION, "columns": columns, "names": names}


def from_state(state: dict[str, Any]) -> pd.DataFrame:
    """Decode what `to_state` gave."""
    if state["format_version"] > FORMAT_VERSION:
        raise ValueError("this checkpoint's callback is from a later xts_torch; upgrade it")
    history = pd.DataFrame(
        {name: values.cpu().numpy() for name, values in state["columns"].items()}
    )
    for name, labels in state["names"].items():
        history[name] = history[name].map(dict(enumerate(labels)))
    if state["format_version"] == 1 and len(history):
        return history_from_v1(history)
    return history
