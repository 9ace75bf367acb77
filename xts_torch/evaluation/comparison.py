"""Compare attribution methods on a model."""

import copy
from typing import Any

import torch
from torch import nn

from xts_torch.evaluation.loop import Evaluation
from xts_torch.evaluation.ranks import Ranks
from xts_torch.evaluation.results import Results
from xts_torch.support.devices import usable_device
from xts_torch.support.entries import Entries
from xts_torch.support.network import Model, Network, Output


def compare(
    model: Model,
    dataset: Any,
    methods: Entries,
    metrics: Entries | None = None,
    *,
    n_samples: int | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    output: Output = "logits",
    data_format: str | None = None,
    progress: bool | None = None,
    distributed: bool = True,
) -> Results:
    """Explain each sample's predicted class with every method, and score the attributions.

    Args:
        dataset: Any map-style dataset of `(x, y, mask)` or `(x, y)`. It is read batch by batch.
        methods: A list, or a dict `{label: entry}`. An entry is anything `CaptumAdapter` takes,
            or `{"method": name, **options}`.
        metrics: Likewise, with `{"metric": name, **options}` and functions
            `(attributions, mask) -> (N,)`. By default `auc_pr_norm`, `rma` and `ds_zero`; without
            masks, `ds_zero`.
        n_samples: Take only the first so many.
        batch_size: The cap on rows in one forward pass.
        device: By default the model's. A model that lives elsewhere is copied.
        output: `probabilities` for a model that ends in a softmax or a sigmoid.
        data_format: `channels_last` for samples `(T, C)`.
        progress: Whether to show a bar; by default only in a terminal or a notebook.
        distributed: Under `torch.distributed` the ranks share the samples, so all must call this
            and all get the whole result. Pass False to call it on one rank alone.

    >>> from xts_torch import SyntheticTSDataset
    >>> from xts_torch.models import FCN
    >>> test = SyntheticTSDataset("amplitude_sine", n_samples=8, seed=0)
    >>> compare(FCN(1, 2), test, ["saliency", "random"], ["rma"]).scores.shape
    (16, 6)
    """
    evaluation = Evaluation(
        methods,
        metrics,
        n_samples=n_samples,
        batch_size=batch_size,
        seed=seed,
        output=output,
        data_format=data_format,
    )
    if device is not None:
        model = _on_device(model, torch.empty(0, device=usable_device(device)))
    ranks = Ranks.current() if distributed else Ranks()
    return evaluation.run(model, dataset, ranks, progress)[0]


def _on_device(model: Model, there: torch.Tensor) -> Model:
    network = Network(model)
    if not isinstance(network.model, nn.Module) or network.device_for(there) == there.device:
        return model
    with torch.inference_mode(False):
        return copy.deepcopy(network.model).to(there.device)
