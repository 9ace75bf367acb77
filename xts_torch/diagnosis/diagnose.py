"""`diagnose`: check its arguments, read the series, and ask the question."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch

from xts_torch.core.batch import Batch
from xts_torch.core.errors import TooFewError, collect_warnings
from xts_torch.core.names import listed
from xts_torch.data.reading import as_dataset, is_ours
from xts_torch.diagnosis import text
from xts_torch.diagnosis.answers import (
    FEWEST,
    Answered,
    NotMeasuredError,
    blocks,
    independent,
    with_rare_answers,
)
from xts_torch.diagnosis.changes import changes
from xts_torch.diagnosis.reliance import reliance
from xts_torch.diagnosis.result import Diagnosis
from xts_torch.parts.base import Part, Swap, as_parts
from xts_torch.predict.options import Options
from xts_torch.predict.predictor import Model
from xts_torch.predict.prepared import PreparedModel
from xts_torch.predict.preparing import first_samples, prepared
from xts_torch.predict.randomness import private_generators


def diagnose(
    model: Model,
    data: Any,
    *,
    compared_with: Any = None,
    regions: Part | Swap | Sequence[Part | Swap] | None = None,
    seed: int = 0,
    output: str | None = None,
    outputs: int | None = None,
    data_format: str | None = None,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    class_names: Sequence[str] | None = None,
    channel_names: Sequence[str] | None = None,
    sampling_rate: float | None = None,
    progress: bool | None = None,
) -> Diagnosis:
    """Find out which parts of a series a model's answers rest on.

    A part is moved from series with one answer into other series. As a control, it is also moved
    in from series without that answer. The difference in the model's answers is the part's share.
    Parts are searched for on one half of the series, and measured on the other. The model is only
    called, and is not changed. `compare` describes the keywords that are not listed here.

    Args:
        data: Any dataset that `compare` takes, or an array of series. The classes are the model's
            own answers, so labels serve only to measure accuracy. A real output has two classes:
            above and below its median. Of a large dataset, a seeded 1024 series are used, and
            further ones of any rare answer.
        compared_with: Older series, such as the training set. The question is then why the model
            answers differently on `data`. The two data sets take the place of the two sides, and a
            share is the fraction of the change that a part explains. Neither needs labels.
            Named channels are put in the order of `data`. That is refused if the old labels show
            that the model takes the old order.
        regions: Measure these parts, and search for none: `Region`s, members of `xts_torch.parts`,
            or functions `(x, other) -> x`.
        outputs: One horizon or step of a forecast, or of labels per step. By default the first.

    Examples:
        >>> x = torch.randn(80, 2, 40)
        >>> diagnose(lambda x: 9 * x[:, 1].mean(1), x).findings[0].region
        Level(channels=(1,))
    """
    options = Options.for_one_output(locals())
    given = None if regions is None else as_parts(regions, "regions")
    data = as_dataset(data)
    first = first_samples(data, model, options)
    if compared_with is not None:
        return _compared(model, data, first, compared_with, given, options)
    with collect_warnings(), prepared(model, first, options) as runner:
        return diagnosed(runner, data, first, given)


def diagnosed(
    model: PreparedModel, data: Any, first: Batch, given: Sequence[Part] | None = None
) -> Diagnosis:
    """Do as `diagnose`, for a model that is prepared on the `first` samples."""
    data = independent(data)
    with torch.no_grad(), private_generators(model.options.seed, model.device):
        answered = with_rare_answers(blocks(model, data, first.layout))
        _require_enough(answered, given)
        return reliance(answered, given, len(data))


def _compared(
    model: Model, new: Any, first: Batch, old: Any, given: Sequence[Part] | None, options: Options
) -> Diagnosis:
    old = as_dataset(old)
    stated = options.data_format or first.layout.stated_format
    data_format = None if is_ours(old) else stated
    old_first = first_samples(old, model, dataclasses.replace(options, data_format=data_format))
    _require_alike(first, old_first)
    notes = text.reordered(first.names, old_first.names)
    first = dataclasses.replace(first, names=first.names.completed_by(old_first.names))
    if old_first.valid is not None and first.valid is None:  # so that the model is told all lengths
        extras = {**first.extras, "length": first.lengths}
        first = dataclasses.replace(first, extras=extras)
    options = dataclasses.replace(options, donors=old)  # which may list classes that the new lack
    with (
        collect_warnings(),
        prepared(model, first, options) as runner,
        torch.no_grad(),
        private_generators(options.seed, runner.device),
    ):
        new_side = next(blocks(runner, independent(new), first.layout))
        old_side = next(blocks(runner, independent(old), old_first.layout, labelled=False))
        for side in (new_side, old_side):
            _require_enough(side, given)
        _require_the_models_order(runner, old, old_first)
        diagnosis = changes(new_side, old_side, given)
    return dataclasses.replace(diagnosis, notes=[*notes, *diagnosis.notes])


def _require_alike(new: Batch, old: Batch) -> None:
    if new.x.shape[1] != old.x.shape[1]:
        raise ValueError(
            f"compared_with: these series have {old.x.shape[1]} channel(s), and the new ones have "
            f"{new.x.shape[1]}. Give both data sets the same channels"
        )
    new_rate = new.names.sampling_rate
    old_rate = old.names.sampling_rate
    if new_rate and old_rate and not math.isclose(new_rate, old_rate, rel_tol=0.01):
        raise ValueError(
            f"compared_with: these series have a sampling rate of {old_rate:.4g} Hz, and the new "
            f"ones have {new_rate:.4g} Hz. That alone may change the answers, so resample the new "
            "series first"
        )


def _require_the_models_order(model: PreparedModel, old: Any, old_first: Batch) -> None:
    """Refuse to match channels by name if the labels show that the model takes the old order."""
    if (order := old_first.names.channel_order(model.names, "compared_with")) is None:
        return
    matched = next(blocks(model, independent(old), old_first.layout))
    try:
        as_given = matched.rerun(matched.series.holding(matched.series.x[:, order]), matched)
    except NotMeasuredError:
        return
    gains = matched.merits(as_given) - matched.merits(matched.outputs)
    gains = gains[~gains.isnan()]
    if len(gains) > 1 and gains.mean() > 3 * gains.std() / math.sqrt(len(gains)):
        raise ValueError(
            "compared_with: the new series list their channels in another order than the old ones, "
            "and the model does clearly better with the old order. That alone may change the "
            "answers, so put the new channels in the order "
            + listed([*map(repr, old_first.names.channels)])
        )


def _require_enough(answered: Answered, given: Sequence[Part] | None) -> None:
    for part in given or ():
        part.require_fit(answered.series)
    if len(answered) < 2 * FEWEST:
        raise TooFewError(
            f"diagnose needs at least {2 * FEWEST} series, and has {len(answered)}. Pass more "
            "series; windows that overlap count once"
        )
