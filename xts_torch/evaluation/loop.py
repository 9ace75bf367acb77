"""The one explain-and-score loop, behind `compare`, the callback and studies."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import nn
from tqdm.auto import tqdm

from xts_torch.attribution import CaptumAdapter
from xts_torch.data.dataset import SyntheticTSDataset
from xts_torch.evaluation.batches import Batch, Source
from xts_torch.evaluation.examples import Examples
from xts_torch.evaluation.ranks import Ranks
from xts_torch.evaluation.results import Results
from xts_torch.evaluation.storage import as_json
from xts_torch.isolation import isolated
from xts_torch.metrics.degradation import PerturbationOptions
from xts_torch.metrics.table import Explained, Metric, parse_metrics
from xts_torch.support.devices import rows_per_pass
from xts_torch.support.entries import Entries, name_of, parse_entries
from xts_torch.support.errors import DefinitionError
from xts_torch.support.inputs import require_finite
from xts_torch.support.network import Model, Network, Output
from xts_torch.support.schema import Count, Integer, parse

DEFAULT_METRICS = ("auc_pr_norm", "rma", "ds_zero")


class Evaluation:
    """Validated methods, metrics and options, ready to run on any model and dataset."""

    def __init__(
        self,
        methods: Entries,
        metrics: Entries | None = None,
        *,
        n_samples: int | None = None,
        batch_size: int | None = None,
        seed: int = 0,
        output: Output = "logits",
        data_format: str | None = None,
    ) -> None:
        self.n_samples: int | None = parse(Count | None, n_samples, "n_samples")
        self.batch_size: int | None = parse(Count | None, batch_size, "batch_size")
        self.seed: int = parse(Integer, seed, "seed")
        self.output, self.data_format, self._methods = output, data_format, methods
        self._default_metrics = metrics is None
        self.metrics = parse_metrics(DEFAULT_METRICS if metrics is None else metrics)
        self.settings = self._settings(self._adapters(nn.Identity(), data_format), self.metrics)

    def run(
        self, model: Model, dataset: Any, ranks: Ranks, progress: bool | None = False
    ) -> tuple[Results, Examples]:
        """Explain and score the dataset, each rank taking a part of it."""
        source, network = Source(dataset, self.data_format), Network(model, self.output)
        first = self._peek(source, network)
        device = network.device_for(first.x)
        if isinstance(dataset, SyntheticTSDataset):
            source = Source(dataset.to(device), self.data_format)
        adapters = self._adapters(network.model, source.data_format)
        rows = self.batch_size or rows_per_pass(first.layout.to_standard(first.x), device)
        run = _Run(
            self, network, source, adapters, self._usable_metrics(source, first), device, rows
        )

        n = min(len(dataset), self.n_samples or len(dataset))
        # Where batch-mates shape a result, blocks must not depend on the number of ranks.
        mates = any(adapter._method.batching == "mates" for adapter in adapters.values())
        n_blocks = max(math.ceil(n / rows), 1 if mates else min(n, ranks.count))
        blocks = np.array_split(np.arange(n), n_blocks)[ranks.rank :: ranks.count]
        with isolated(network, device, self.seed, grad=False):
            ranks.copy_first_buffers(network)
            shards = ranks.gather(
                partial(run.score, blocks, progress if ranks.rank == 0 else False)
            )

        settings = self._settings(adapters, run.metrics) | {
            "n_samples": n,
            "batch_size": rows,
            "data_format": source.data_format or "channels_first",
            "device": device.type,
            "model": name_of(network.model),
            "dataset": as_json(source.describe()),
        }
        return Results(_table(shards, list(adapters), list(run.metrics)), settings), run.examples

    def _peek(self, source: Source, network: Network) -> Batch:
        # Reading a user's dataset may draw from the global generators.
        with isolated(nn.Identity(), network.device_for(torch.empty(0)), self.seed, grad=False):
            return source.read([0], None)

    def _adapters(self, model: Model, data_format: str | None) -> dict[str, CaptumAdapter]:
        shared = {"batch_size": self.batch_size, "seed": self.seed, "output": self.output}

        def build(method: Any, options: dict[str, Any]) -> CaptumAdapter:
            if isinstance(method, CaptumAdapter) and not options:
                return method
            options = {str(key).casefold(): value for key, value in options.items()}
            if "model" in options:
                raise DefinitionError("a method takes no model of its own", ("model",))
            return CaptumAdapter(model, method, **{**shared, "data_format": data_format, **options})

        return parse_entries(self._methods, "method", build)

    def _usable_metrics(self, source: Source, first: Batch) -> dict[str, Metric]:
        if first.mask is None and self._default_metrics:
            return {name: metric for name, metric in self.metrics.items() if not metric.needs_mask}
        for name, metric in self.metrics.items():
            if metric.needs_mask and first.mask is None:
                raise ValueError(f"the metric {name} needs masks, and the samples are (x, y)")
            if metric.settings["metric"] == "ds_background" and source.truth is None:
                raise ValueError(f"the metric {name} needs the twins of a SyntheticTSDataset")
        return self.metrics

    def _settings(
        self, adapters: dict[str, CaptumAdapter], metrics: dict[str, Metric]
    ) -> dict[str, Any]:
        return {
            "methods": as_json({name: adapter._settings for name, adapter in adapters.items()}),
            "metrics": as_json({name: metric.settings for name, metric in metrics.items()}),
            "n_samples": self.n_samples,
            "seed": self.seed,
            "output": self.output,
        }


# Sample, true class and predicted class `(n, 3)`, and the scores `(n, methods, metrics)`.
_Shard = tuple[NDArray[np.int64], NDArray[np.float64]]


@dataclass
class _Run:
    """One evaluation of one model on one dataset."""

    plan: Evaluation
    network: Network
    source: Source
    adapters: dict[str, CaptumAdapter]
    metrics: dict[str, Metric]
    device: torch.device
    rows: int
    examples: Examples = field(default_factory=Examples)

    def score(self, blocks: list[NDArray[np.int64]], progress: bool | None) -> _Shard:
        n = sum(map(len, blocks))
        keys = np.empty((n, 3), np.int64)
        values = np.empty((n, len(self.adapters), len(self.metrics)))
        hidden = None if progress is None else not progress
        with tqdm(total=n, desc="explaining", unit="sample", leave=False, disable=hidden) as bar:
            done = 0
            for block in blocks:
                rows = slice(done, done := done + len(block))
                keys[rows], values[rows] = self._score_block(block.tolist())
                bar.update(len(block))
        return keys, values

    def _score_block(self, rows: list[int]) -> _Shard:
        batch, truth = self.source.read(rows, self.device), self.source.truth
        ids = torch.tensor(rows, device=self.device)
        require_finite(batch.x, "x", ids)
        predicted = self.network.targets(batch.x, None, ids, self.rows)
        twin = partial(truth.background, rows) if truth else None
        context: PerturbationOptions = {
            "target": predicted,
            "output": self.plan.output,
            "seed": self.plan.seed,
            "sample_ids": ids,
            "batch_size": self.rows,
            "data_format": self.source.data_format,
        }
        scores = []
        for name, adapter in self.adapters.items():
            maps = adapter.attribute(batch.x, predicted, ids)
            require_finite(maps, f"the attributions of {name}", ids)
            self.examples.keep(batch, name, maps)
            explained = Explained(
                self.network.model, batch.x, maps, batch.mask, twin, batch.layout, context
            )
            scores += [metric.score(explained).cpu().double() for metric in self.metrics.values()]
        keys = torch.stack([ids.cpu(), batch.y.cpu(), predicted.cpu()], 1)
        return keys.numpy(), torch.stack(scores, 1).view(len(rows), len(self.adapters), -1).numpy()


def _table(shards: list[_Shard], methods: list[str], metrics: list[str]) -> pd.DataFrame:
    keys, values = (np.concatenate(column) for column in zip(*shards, strict=True))
    order = np.argsort(keys[:, 0])
    repeated = np.repeat(keys[order], len(methods) * len(metrics), axis=0)
    table = pd.DataFrame(repeated, columns=["sample", "true_class", "predicted_class"], copy=False)
    table["method"] = np.tile(np.repeat(np.array(methods, dtype=object), len(metrics)), len(keys))
    table["metric"] = np.tile(np.array(metrics, dtype=object), len(keys) * len(methods))
    table["value"] = values[order].ravel()
    return table
