"""Say why a model gave one series its answer, and what would change that."""

import dataclasses
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import torch
from matplotlib.figure import Figure
from pydantic import Field
from torch import Tensor

from xts_torch.attribution.adapter import parse_method
from xts_torch.core.batch import Batch
from xts_torch.core.errors import NotApplicableError, collect_warnings, located, muted
from xts_torch.core.names import Names
from xts_torch.core.numbers import told_apart, trimmed
from xts_torch.core.schema import EntryReader, Positive, parse
from xts_torch.core.tensors import as_tensor
from xts_torch.data.reading import as_dataset, is_ours, layout_of, names_of, read
from xts_torch.evaluation.counterfactual import Found, Goal, counterfactual
from xts_torch.evaluation.loop import select_rows
from xts_torch.evaluation.sentences import nothing_changes_it, what_changes_it, what_it_rests_on
from xts_torch.plots.attributions import Forecast, Traces, plot_traces
from xts_torch.plots.canvas import render
from xts_torch.predict.batch_model import AtPositions, BatchModel
from xts_torch.predict.donors import LARGEST_POOL, DonorPool
from xts_torch.predict.log_odds import as_log_odds
from xts_torch.predict.options import Options, Sign
from xts_torch.predict.predictor import Model, precision_for
from xts_torch.predict.prepared import PreparedModel
from xts_torch.predict.preparing import first_samples, prepared


@dataclass(frozen=True, repr=False)
class Explanation:
    """One prediction, explained. Print it for its `text`. Its tensors are shaped like the series.

    Attributes:
        prediction: The class, as the model's column; or the real output.
        probability: Of that class; None for a real output.
        counterfactual: The series with a few stretches from another, so that the model's answer is
            `alternative`. `changed` marks every point that differs, also in the smooth joins. All
            three are None if none was found.
        donors: The pool with the model's answers. As `donors=`, it saves the next call that work.
    """

    prediction: float
    probability: float | None
    attribution: Tensor
    counterfactual: Tensor | None
    changed: Tensor | None
    alternative: float | None
    text: str
    donors: DonorPool
    _traces: Traces
    _names: Names

    def plot(self) -> Figure:
        """Plot the channels that matter. Red speaks for the answer, and blue against it."""
        return plot_traces([self._traces], self._names, 6)

    def __repr__(self) -> str:
        return self.text

    def _repr_png_(self) -> bytes:
        return render(self.plot(), "png")


def explain(
    model: Model,
    x: Any,
    *,
    donors: Any,
    method: Any = None,
    towards: int | float | str | None = None,
    probability: float = 0.9,
    seed: int = 0,
    output: str | None = None,
    outputs: int | None = None,
    data_format: str | None = None,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    class_names: Sequence[str] | None = None,
    channel_names: Sequence[str] | None = None,
    sampling_rate: float | None = None,
    n_donors: int = Options.n_donors,
    sign: Sign = Options.sign,
    progress: bool | None = None,
) -> Explanation:
    """Explain one prediction with a map, and with a small change that gives another answer.

    The map explains the log-odds of the answer, or a real output itself. `compare` describes the
    keywords that are not listed here.

    Args:
        x: One series, `(C, T)` or `(T,)`, or one sample of a dataset. It needs no label.
        donors: Other series, such as the training set: a dataset or an array. Its names for the
            classes and channels are used. The `donors` of an earlier explanation also serve.
        method: One method, as `compare` takes it. By default `integrated_gradients_typical`, or
            `halving` if the model has no gradient.
        towards: The class that the counterfactual is to have, as the text prints it; by default any
            other. For a real output, a value to pass; by default the donors' median.
        probability: What the model must give the new class. If it gives the donor itself less, the
            counterfactual only has to reach the donor's probability.
        outputs: One horizon or step of a forecast, or of labels per step. By default the first.

    Examples:
        >>> pool = torch.zeros(2, 1, 40)
        >>> pool[0, 0, 10:14] = 1
        >>> e = explain(lambda x: 9 * x[:, 0, 10:14].amin(1) - 4, pool[1], donors=pool)
        >>> e.prediction, e.alternative, e.changed.nonzero()[:, 1].tolist()
        (0, 1, [10, 11, 12, 13])
    """
    options = Options.for_one_output(locals())
    earlier = donors if isinstance(donors, DonorPool) else None
    donors = earlier.source if earlier else donors
    options = dataclasses.replace(options, donors=donors)
    least = parse(Annotated[Positive, Field(le=1)], probability, "probability")
    sample = _one_sample(x, donors, options, model)
    examples = _examples(sample, donors, options, model)
    with collect_warnings(), prepared(model, examples, options) as runner:
        view = dataclasses.replace(runner.view, outputs=runner.view.outputs[:1])
        runner = dataclasses.replace(runner, view=view)
        if pool := earlier and earlier.reused(runner, sample):
            runner = dataclasses.replace(runner, labelling=earlier.model.labelling)
        else:
            if examples.y is not None:
                select_rows(donors, runner, min(len(donors), LARGEST_POOL))  # to match the labels
            pool = DonorPool(runner, None, sample)
        with muted():  # the text says so if there is no donor
            batch = pool.attach(runner.ask(sample), typical=True)
        if not runner.is_defined(batch).all():
            raise ValueError("outputs: this step lies in the series' padding")
        goal = Goal.of(runner, pool, batch, towards)
        maps = _attribution(runner, batch, method)
        found = counterfactual(runner, pool, batch, goal, least)
        return _explanation(runner, pool, batch, maps, goal, found, sample)


def _examples(sample: Batch, donors: Any, options: Options, model: Model) -> Batch:
    """Return what the model is tested on: a few donors as in `compare`, if they fit the sample."""
    with located("donors"):
        data = as_dataset(donors)
    stated = sample.layout.stated_format
    first = first_samples(data, model, dataclasses.replace(options, data_format=stated))
    is_alike = (first.valid is None) == (sample.valid is None)
    if (
        is_alike
        and first.x.shape[1:] == sample.x.shape[1:]
        and first.extras.keys() == sample.extras.keys()
    ):
        first = first.with_channels_of(sample.names, "donors").to(sample.x.device)
        x = first.x.to(sample.x)
        return dataclasses.replace(first, x=x, layout=sample.layout, names=sample.names)
    return dataclasses.replace(sample, y=None if first.y is None else first.y[:1])


def _one_sample(x: Any, donors: Any, options: Options, model: Model) -> Batch:
    """Read the series and its further inputs, in the donors' layout and under their names."""
    if isinstance(x, tuple) or (isinstance(x, list) and hasattr(x[0], "shape") and len(x[0].shape)):
        x = x[0]
    fields = {**x} if isinstance(x, Mapping) else {"x": x}
    series = as_tensor(fields.get("x", ()))
    series = series[0] if series.ndim == 3 and len(series) == 1 else series
    if series.ndim not in (1, 2) or not series.numel():
        raise ValueError(f"x: expected one series (C, T) or (T,), got {tuple(series.shape)}")
    is_array = not isinstance(fields["x"], Tensor)
    if is_array and series.dtype == torch.float64 and not precision_for(model):
        series = series.float()  # as a dataset gives it
    layout = layout_of(donors, options.data_format)
    data_format = layout.data_format if layout.declared or is_ours(donors) else None
    batch = read([fields | {"x": series}], [0], data_format, wanted=())
    names = names_of(donors)
    if {*map(str.casefold, options.channel_names or ())} == {*map(str.casefold, names.channels)}:
        # They are the same channels, and the keyword gives their order in this series.
        names = dataclasses.replace(names, channels=options.channel_names or ())
    return dataclasses.replace(batch, names=names)


def _attribution(model: PreparedModel, batch: Batch, method: Any) -> Tensor:
    if method is None:
        try:
            return _attribution(model, batch, "integrated_gradients_typical")
        except NotApplicableError:
            return _attribution(model, batch, "halving")
    found = EntryReader("method").parse(method, partial(parse_method, options=model.options))
    if len(found) > 1:
        raise ValueError("method: expected one")
    [(label, explainer)] = found.items()
    explainer = explainer.fitted(batch, model.view, model.options.donors)
    # DeepLift follows no logarithm, so it gets the tangent of the log-odds at this series.
    model = as_log_odds(model, batch.clean if explainer.method.batching == "pairs" else None)
    maps = explainer.explain(model, batch)
    if explainer.unserved(maps, batch).any():
        raise explainer.why_unserved(label, model, batch)
    return explainer.as_returned(maps, batch, model)[0]


def _explanation(
    model: PreparedModel,
    pool: DonorPool,
    batch: Batch,
    maps: Tensor,
    goal: Goal,
    found: Found,
    sample: Batch,
) -> Explanation:
    assert batch.clean is not None
    names = model.user_names()
    length = int(batch.lengths)
    x = batch.x[0, :, :length]
    changed = found.series
    both = torch.stack([x, x if changed is None else changed])
    outputs = torch.cat([batch.clean, BatchModel(model, batch).in_passes(both[1:])])
    values = model.kind.predictions(outputs).tolist()
    chances = model.scores(outputs).amax(1).tolist() if model.kind.has_classes else [None, None]
    if model.kind.has_classes:
        said = [f"{names.quoted_class(k)} ({p:.2f})" for k, p in zip(values, chances, strict=True)]
        wanted = goal.describe(names)
        source = f" of {names.quoted_class(values[1])}"
    else:
        said = [*map(trimmed, told_apart(*values, digits=4))]
        wanted = f"{'above' if goal.classes[0] else 'at most'} {float(goal.boundary):,.6g}"
        wanted = wanted if goal.boundary.isfinite() else "any other"
        source = ""

    title = f"The answer is {said[0]}."
    if model.view.outputs:
        unit = "step" if model.kind.has_classes else "horizon"
        title = f"The answer for {unit} {model.view.outputs[0]} is {said[0]}."
    sentences = [title, what_it_rests_on(maps[:, :length], names)]
    if changed is None:
        sentences.append(nothing_changes_it(wanted, found.n_tried))
    else:
        sentences.append(what_changes_it(changed != x, names, source, said[1]))
        title += f" With the green stretches it is {said[1]}."
    traces = Traces(
        textwrap.fill(title, 90),
        x.cpu(),
        maps[:, :length].cpu(),
        None if changed is None else changed.cpu(),
        forecast=_forecast(model, batch, both[: 1 + (changed is not None)]),
    )

    def as_given(series: Tensor, padding: Tensor | float) -> Tensor:
        whole = sample.layout.from_standard(batch.padded(series[None], padding))
        return whole[0].to(sample.x.device)

    return Explanation(
        prediction=values[0],
        probability=chances[0],
        attribution=as_given(maps, 0),
        counterfactual=None if changed is None else as_given(changed, batch.x),
        changed=None if changed is None else as_given(changed != x, False),
        alternative=None if changed is None else values[1],
        text=" ".join(sentences),
        donors=pool,
        _traces=traces,
        _names=names,
    )


def _forecast(model: PreparedModel, batch: Batch, series: Tensor) -> Forecast | None:
    """Return all horizons for the series, and for any counterfactual."""
    if model.kind.has_classes or not model.view.outputs:
        return None
    every = torch.arange(model.traits.n_positions, device=model.device)
    return Forecast(AtPositions(model, batch, every).in_passes(series).cpu(), model.view.outputs[0])
