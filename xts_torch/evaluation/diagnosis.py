"""Say what a model relies on for each class."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset
from tqdm.auto import tqdm

from xts_torch.core.errors import TooFewError, collect_warnings
from xts_torch.core.intervals import wilson
from xts_torch.core.names import Names
from xts_torch.core.regions import Region
from xts_torch.core.streams import digest
from xts_torch.core.tensors import HOST, as_tensor
from xts_torch.data.reading import read, read_labels, require_dataset, rows_apart
from xts_torch.evaluation.search import Candidate, Swaps, at_events, candidates, locate
from xts_torch.plots.attributions import Contrast
from xts_torch.predict.donors import DonorPool, median_boundary
from xts_torch.predict.isolation import private_generators
from xts_torch.predict.options import Options
from xts_torch.predict.predictor import Model, precision_for
from xts_torch.predict.prepared import PreparedModel
from xts_torch.predict.preparing import prepared, spread_rows
from xts_torch.results.diagnosis import Diagnosis, Finding

_CONFIRMED = 0.6  # the least transfer on the second half; below it, the search was lucky
_FEWEST = 6  # series of a class
_MOST_PAIRS, _N_SHUFFLED, _N_SHOWN = 48, 96, 24


def diagnose(
    model: Model,
    data: Any,
    *,
    regions: Region | Sequence[Region] | None = None,
    seed: int = 0,
    **how_to_run_the_model: Any,
) -> Diagnosis:
    """Find out what a model relies on for each class: a stretch, a band, a level or an event.

    A region carries a class if moving it alone from series of that class into other series makes
    the model give them that class. The smallest such regions are searched for on one half of the
    series, and measured on the other. The model is only called, and is not changed.

    Args:
        data: Any dataset that `compare` takes, or an array of series. The classes are the model's
            own answers, so labels serve only to measure accuracy. A real output has two classes:
            above and below its median.
        regions: Measure these on all series, and search for none.
        **how_to_run_the_model: Keywords of `compare`: `output`, `data_format`, `device`,
            `batch_size`, `progress` and the names. `outputs` picks one horizon or step, by
            default the first.

    Examples:
        >>> x = torch.randn(80, 2, 40)
        >>> diagnose(lambda x: 9 * x[:, 1].mean(1), x).findings[0].region
        Region(channels=(1,), steps=None, frequencies=(0.0, 0.0), width=None)
    """
    options = Options.for_running(seed=seed, **how_to_run_the_model)
    given = [regions] if isinstance(regions, Region) else None if regions is None else list(regions)
    if given is not None and not (given and all(isinstance(one, Region) for one in given)):
        raise TypeError("regions: expected one or more Regions")
    data = TensorDataset(as_tensor(data)) if hasattr(data, "shape") else data
    return diagnosed(model, data, given, options)


def diagnosed(model: Model, data: Any, given: list[Region] | None, options: Options) -> Diagnosis:
    """Do as `diagnose`. Any `donors` among the options only tell the model's classes."""
    require_dataset(data)
    data = data if (rows := rows_apart(data)) is None else Subset(data, rows)
    with private_generators(options.seed, HOST):  # a user's dataset may draw from them
        first = read(data, spread_rows(len(data)), options.data_format, precision_for(model))
    for region in given or ():
        region.require_fit(*first.x.shape[1:])
    with collect_warnings(), prepared(model, first, options) as runner, torch.no_grad():
        runner.options = dataclasses.replace(options, donors=None)
        return _diagnosis(runner, DonorPool(runner, data, first), data, given)


def _diagnosis(
    model: PreparedModel, pool: DonorPool, data: Any, regions: list[Region] | None
) -> Diagnosis:
    position = (model.view.outputs or (0,))[0]
    whole = _in_random_order(model, pool, position)
    counts = torch.bincount(whole.classes.cpu(), minlength=max(2, model.n_targets)).tolist()
    if sum(count >= _FEWEST for count in counts) < 2:
        raise TooFewError(
            f"diagnose needs {_FEWEST} series in each of two classes, by the model's answers, and "
            f"has {counts}. Pass more series; windows that overlap count once"
        )
    labels, names = _labels(model, data, whole, position), model.user_names()
    titles, notes = _titles(model, names, float(whole.boundary), len(counts)), []
    if whole.series.valid is not None:
        notes.append("The series differ in length, so bands of frequencies were left out.")
        regions = regions and [region for region in regions if region.frequencies is None]
    measured = torch.arange(len(labels), device=labels.device)
    if regions is None:  # each half gets every second series of each class
        turns = whole.classes.argsort(stable=True).argsort() % 2
        searched, measured = measured[turns == 0], measured[turns == 1]
    by_class, unexplained = [], {}
    hidden = None if model.options.progress is None else not model.options.progress
    for target in tqdm(range(len(counts)), "diagnosing", leave=False, disable=hidden, unit="class"):
        swaps, title = dataclasses.replace(whole, target=target), titles[target]
        if counts[target] < _FEWEST:
            unexplained[target] = f"Too few series get the answer {title} to say what it rests on."
            continue
        own = candidates(swaps[searched]) if regions is None else map(Candidate.given, regions)
        found = [_measured(swaps[measured], one, labels[measured], title, names) for one in own]
        if regions is not None:
            by_class.append(sorted(found, key=lambda one: -one.finding.transfer))
        elif found := [one for one in found if one.finding.transfer >= _CONFIRMED]:
            by_class.append(found)
        else:
            unexplained[target] = (
                f"No small part of a series carries the answer {title}. No stretch, band of "
                "frequencies or moving event is enough to give other series this answer."
            )
    by_class = sorted(
        filter(None, by_class), key=lambda own: (own[0].size, -own[0].finding.transfer)
    )
    findings = [own[0].finding for own in by_class]
    findings += [one.finding for own in by_class for one in own[1:]]
    contrasts = {own[0].finding.target: own[0].contrast for own in by_class}
    accuracy = float((whole.classes == labels)[labels >= 0].float().mean())
    return Diagnosis(findings, accuracy, unexplained, notes, regions is None, names, contrasts)


def _in_random_order(model: PreparedModel, pool: DonorPool, position: int) -> Swaps:
    series = pool.series
    if model.view.outputs:
        series = dataclasses.replace(series, output=torch.full_like(series.ids, position))
    if series.lengths.min() == series.x.shape[-1]:
        series = dataclasses.replace(series, valid=None)
    rng = np.random.default_rng(digest(model.options.seed, "diagnose") % 2**64)
    swaps = Swaps(model, series, pool.classes[position], pool.boundary[position], 0, rng)
    rows = model.is_defined(series).nonzero()[:, 0]
    return swaps[swaps.drawn(rows, len(rows))]


def _titles(model: PreparedModel, names: Names, boundary: float, n_classes: int) -> list[str]:
    if model.kind.has_classes:
        return ['"{}"'.format(names.quoted_class(k).strip('"')) for k in range(n_classes)]
    return [f'"{boundary:.3g} or less"', f'"above {boundary:.3g}"']


def _labels(model: PreparedModel, data: Any, swaps: Swaps, position: int) -> Tensor:
    """Return each series' true class, or -1."""
    y = read_labels(data, swaps.series.ids.tolist())
    if y is None or model.kind.name == "anomaly":  # whose classes are not its labels'
        return torch.full_like(swaps.classes, -1)
    model.match_classes(y)
    labels = model.labels(y, len(y)).view(len(y), -1)[:, position]
    labels = labels if model.kind.has_classes else labels > median_boundary(labels)
    return labels.long().to(swaps.classes.device)


class _Measured(NamedTuple):
    finding: Finding
    contrast: Contrast
    size: float


def _measured(
    swaps: Swaps, candidate: Candidate, labels: Tensor, title: str, names: Names
) -> _Measured:
    """Measure a region's transfer, and the accuracy once it is shuffled."""
    region, (_, n_channels, n_steps) = candidate.region, swaps.series.x.shape
    # The rows are in a random order, so the first ones are a fair sample.
    sample = torch.arange(min(len(labels), _N_SHUFFLED), device=labels.device)
    members, others = (
        rows[: max(_MOST_PAIRS, int((rows < len(sample)).sum()))]
        for rows in (swaps.members, swaps.others)
    )
    events = locate(swaps, others, members, candidate)

    def share(into: Tensor, source: Tensor, wanted: Tensor | int) -> float:
        swap = at_events(events, into, source) if events else region.swap
        return float((swaps.moved(swap, into, source)[0] == wanted).float().mean())

    n_free, n_pairs = sorted([len(members), len(others)])
    transfer = share(swaps.drawn(others, n_pairs), swaps.drawn(members, n_pairs), swaps.target)
    # Pairs that share a series are not independent, so the rarer side sets the interval's width.
    low, high = wilson(transfer, n_free)
    what = (candidate.tone or region).describe(names, n_steps)
    if candidate.is_absent:
        text = f"The answer {title} rests on the absence of {what}. Taking it out of other series "
    elif candidate.size:
        text = f"The answer {title} rests on {what}. Moving only that into other series "
    else:
        text = f"Moving {what} from series with the answer {title} into others "
    text += f"gives {transfer:.0%} [{100 * low:.0f}, {100 * high:.0f}] of them this answer."
    accuracy, known = math.nan, sample[labels[sample] >= 0]
    if len(known):
        into = known.repeat(math.ceil(_N_SHUFFLED / len(known)))
        accuracy = share(into, swaps.drawn(sample, len(into)), labels[into])
        before = float((swaps.classes[known] == labels[known]).float().mean())
        old, new = f"{before:.2f}", f"{accuracy:.2f}"
        change = f"{'falls' if new < old else 'rises'} from {old} to {new}"
        change = f"stays at {old}" if new == old else change
        text += f" With it shuffled among the series, accuracy {change}."
    parts = (swaps.series[rows[:_N_SHOWN]] for rows in (members, others))
    own, other = (part.padded(part.x, math.nan).float().cpu() for part in parts)
    windows = events[0].marks(members[:_N_SHOWN]).any(1).cpu() if events else None
    finding = Finding(swaps.target, region, transfer, low, high, accuracy, text)
    size = candidate.size * len(region.channels or range(n_channels))
    size = math.inf if candidate.is_absent else size  # a thing comes before its absence
    return _Measured(finding, Contrast(title, region, own, other, windows), size)
