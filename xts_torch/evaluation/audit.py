"""Audit the ground truth: is the class known only inside the mask?"""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from scipy.stats import binomtest
from torch import Tensor

from xts_torch.attribution.references import moving_energy
from xts_torch.core.tensors import as_float
from xts_torch.data.reading import read
from xts_torch.metrics import average_precision_score
from xts_torch.predict.options import Options
from xts_torch.predict.outputs import output_kind
from xts_torch.predict.predictor import Model
from xts_torch.predict.preparing import N_ROWS, prepared
from xts_torch.results.record import Audit
from xts_torch.synthetic.builder import TimeSeriesBuilder
from xts_torch.synthetic.dataset import SyntheticTSDataset

_N_SAMPLES = 4000  # to fit the probe, and as many to test it
_MAX_POINTS = 50_000_000  # large series get fewer samples, so that an audit takes seconds
_CONFIDENCE = 0.99  # so one clean task in 200 raises a false alarm

Describe = Callable[[SyntheticTSDataset, slice], dict[str, Tensor]]  # name -> (N, C)


def audit(
    dataset: SyntheticTSDataset | TimeSeriesBuilder | str,
    model: Model | None = None,
    *,
    output: str | None = None,
) -> Audit:
    """Ask whether the mask is the whole truth.

    A linear probe is fitted to the level, spread, slope and autocorrelation of each channel of the
    twins, the series without their features. It draws its own samples from the definition.

    Args:
        dataset: A dataset, a builder or a preset's name.
        model: If given, also its accuracy on the dataset's first 1000 samples and their twins.
        output: What the model returns; see `Predictor`.

    Returns:
        An `Audit`. `leaks` tells whether the probe names the class better than chance, and
        `explanation` gives the likely cause and its cure. Print it for the verdict in words.

    Examples:
        >>> audit("amplitude_sine").leaks
        True
    """
    if isinstance(dataset, TimeSeriesBuilder | str):
        dataset = SyntheticTSDataset(dataset, seed=0)
    if not isinstance(dataset, SyntheticTSDataset):
        inner = isinstance(getattr(dataset, "dataset", None), SyntheticTSDataset)
        raise TypeError(
            "an audit draws series without their features, so it needs a SyntheticTSDataset, a "
            f"builder or a preset's name; got {type(dataset).__name__}"
            + (". Pass its .dataset" if inner else "")
        )
    if dataset.definition.process:
        raise ValueError(
            f"an audit draws series without their features, and {dataset.definition.process} is a "
            "process that has no such twins"
        )
    has_classes = output_kind(dataset.definition.output).has_classes
    if has_classes and len(dataset.classes) < 2:
        raise ValueError("an audit needs two or more classes")
    probe = _probe(dataset)
    on_samples, on_twins = (
        (None, None) if model is None or not has_classes else _accuracies(model, dataset, output)
    )
    explanation = _explain(dataset, probe)
    if dataset.definition.has_decoys and (decoys := _probe(dataset, _describe_decoys)).leaks:
        probe = decoys
        explanation = (
            f"The decoys differ between the classes, most clearly in {decoys.strongest}, so a "
            "model may rightly use them. Give all classes the same decoys; under disjoint "
            "windows, features of the same length too."
        )
    return Audit(
        probe.accuracy,
        probe.interval,
        probe.chance,
        probe.leaks,
        explanation,
        on_samples,
        on_twins,
        _score_without_a_model(dataset),
    )


@dataclass(frozen=True)
class _Probe:
    accuracy: float
    interval: tuple[float, float]
    chance: float
    strongest: str

    @property
    def leaks(self) -> bool:
        return self.interval[0] > self.chance


def _blocks(dataset: SyntheticTSDataset, n: int) -> Iterator[slice]:
    size = max(1, 2**21 // dataset.definition.n_points)
    return (slice(first, min(first + size, n)) for first in range(0, n, size))


def _on_host(dataset: SyntheticTSDataset, name: str, rows: slice) -> Tensor:
    return dataset.columns([name], rows)[name].cpu().double()


def _statistics(series: Tensor) -> dict[str, Tensor]:
    level = series.mean(-1)
    n_steps = series.shape[-1]
    centred = series - level[..., None]
    variance = centred.square().mean(-1) + 1e-30
    return {
        "level": level,
        "spread": variance.log(),
        "slope": centred @ torch.linspace(-1, 1, n_steps).to(series) / n_steps,
        "autocorrelation": (centred[..., 1:] * centred[..., :-1]).sum(-1) / n_steps / variance,
    }


def _describe_twins(dataset: SyntheticTSDataset, rows: slice) -> dict[str, Tensor]:
    return _statistics(_on_host(dataset, "twin", rows))


def _describe_decoys(dataset: SyntheticTSDataset, rows: slice) -> dict[str, Tensor]:
    """Without the noise, which would hide a small difference that a network can still learn."""
    decoys = _on_host(dataset, "decoys", rows)
    covered = (decoys != 0).double()
    time = torch.linspace(-1, 1, decoys.shape[-1]).to(decoys)
    where = {"extent": covered.sum(-1), "position": covered @ time, "range": covered @ time**2}
    return _statistics(decoys) | where


def _table(dataset: SyntheticTSDataset, describe: Describe) -> tuple[Tensor, Tensor, list[str]]:
    """Return `(N, C S)` statistics, the classes, and the S names."""
    blocks = [describe(dataset, rows) for rows in _blocks(dataset, len(dataset))]
    table = torch.cat([torch.stack(list(block.values()), -1).flatten(1) for block in blocks])
    y = dataset.columns(["y"], slice(None))["y"].cpu()
    if y.is_floating_point():  # a regression: is the target in its upper half?
        y = (y.argsort(stable=True).argsort() >= len(y) // 2).long()
    return table, y, list(blocks[0])


def _score_without_a_model(dataset: SyntheticTSDataset) -> float:
    n = min(1000, max(10, _MAX_POINTS // 10 // dataset.definition.n_points))
    fresh = dataset.redrawn(dataset.definition, n, "audit_test")
    x, mask = fresh.columns(["x", "mask"], slice(None)).values()
    maps = (x.abs(), moving_energy(as_float(x)))
    return max(float(average_precision_score(m, mask, normalize=True)) for m in maps)


def _probe(
    dataset: SyntheticTSDataset, describe: Describe = _describe_twins, **changes: Any
) -> _Probe:
    """Fit a linear discriminant to twins of a balanced copy of the task, and test it on others."""
    definition = dataset.definition
    n_classes = max(2, len(dataset.definition.classes))
    classes = tuple(spec.model_copy(update={"weight": 1.0}) for spec in definition.classes)
    task = definition.model_copy(update={"classes": classes, **changes})
    affordable = min(_N_SAMPLES, _MAX_POINTS // dataset.definition.n_points)
    n = n_classes * max(10, affordable // n_classes)
    sets = {name: dataset.redrawn(task, n, name) for name in ("audit_fit", "audit_test")}
    (fit, y, names), (held_out, true, _) = (_table(data, describe) for data in sets.values())

    centre = fit.mean(0)
    scale = fit.std(0) + 1e-12
    fit = (fit - centre) / scale
    held_out = (held_out - centre) / scale
    means = torch.stack([fit[y == label].mean(0) for label in range(n_classes)])
    signal = means.square().mean(0)
    # With many channels, the statistics that carry nothing would drown the few that do.
    kept = signal.argsort(descending=True)[: max(4, n // 20)]
    means = means[:, kept]
    residuals = fit[:, kept] - means[y]
    covariance = residuals.T @ residuals / n + 1e-3 * torch.eye(len(kept), device="cpu")
    weights = torch.linalg.solve(covariance, means.T)
    predicted = (held_out[:, kept] @ weights - (means.T * weights).sum(0) / 2).argmax(1)

    correct = int((predicted == true).sum())
    low, high = binomtest(correct, n).proportion_ci(_CONFIDENCE, method="wilson")
    channel, statistic = divmod(int(signal.argmax()), len(names))
    strongest = f"the {names[statistic]} of channel {channel}"
    return _Probe(correct / n, (float(low), float(high)), 1 / n_classes, strongest)


def _explain(dataset: SyntheticTSDataset, probe: _Probe) -> str:
    if not probe.leaks:
        return (
            "The level, spread, slope and autocorrelation of the backgrounds do not tell the class."
        )
    normalization = dataset.definition.normalization
    sees_features = normalization in ("zscore", "minmax")
    cure = 'normalization="background" or "none"'
    raw = _probe(dataset, normalization="none") if sees_features else probe
    if raw.leaks:
        return (
            f"The classes have different backgrounds, most clearly in {raw.strongest}, so a model "
            "can be right without looking at the mask. Give all classes the same signals, or make "
            "the difference a feature so that the mask covers it."
        ) + (f" Also prefer {cure}." if sees_features else "")
    return (
        f'normalization="{normalization}" rescales each series by statistics that include its '
        f"feature, which moves the steps outside the mask, most clearly {probe.strongest}. "
        f"A method that points there may be right and still score low. Use {cure}."
    )


def _accuracies(
    given: Model, dataset: SyntheticTSDataset, output: str | None
) -> tuple[float, float]:
    n = min(len(dataset), 1000)
    correct = [0, 0]
    with prepared(given, read(dataset, range(min(n, N_ROWS))), Options(output=output)) as model:
        for block in _blocks(dataset, n):
            batch = read(dataset, range(n)[block], wanted=["y", "twin"]).to(model.device)
            labels = model.labels(batch.y, len(batch))
            for k, x in enumerate((batch.x, batch.twin)):
                outputs = model.predict(dataclasses.replace(batch, x=x))  # type: ignore[arg-type]
                correct[k] += int(model.kind.predictions(outputs).cpu().eq(labels).sum())
    return correct[0] / n, correct[1] / n
