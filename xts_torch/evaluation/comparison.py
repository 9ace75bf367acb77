"""Compare attribution methods on a model: `compare`, and `assess`, which chooses for the user."""

from collections.abc import Sequence
from typing import Any

import torch

from xts_torch.attribution.perturbations import N_ORDERS, N_SEGMENTS
from xts_torch.core.schema import Entries
from xts_torch.core.tensors import HOST
from xts_torch.data.reading import read, require_dataset
from xts_torch.evaluation.loop import evaluate
from xts_torch.evaluation.plan import EvaluationPlan, OptionalMethods
from xts_torch.predict.options import Domain, Options, Select, Sign, Target
from xts_torch.predict.predictor import Model
from xts_torch.predict.randomness import private_generators
from xts_torch.predict.views import Outputs
from xts_torch.results.results import Results

_METHODS = (
    "saliency",
    "grad_cam",
    "integrated_gradients",
    "integrated_gradients_typical",
    "halving",
    "occlusion_typical",
    "shapley_typical",
)
_MOST_PASSES = 1000  # a sample, for one of those
_WANTED = ("mask", "frequency_mask", "twin")


def compare(
    model: Model | None,
    dataset: Any,
    methods: Entries,
    metrics: Entries | None = None,
    *,
    n_samples: int | None = None,
    select: Select = Options.select,
    target: Target = Options.target,
    references: bool = Options.references,
    sign: Sign = Options.sign,
    donors: Any = None,
    n_donors: int = Options.n_donors,
    keep_attributions: bool = Options.keep_attributions,
    batch_size: int | None = None,
    seed: int = Options.seed,
    device: str | torch.device | None = None,
    output: str | None = None,
    outputs: Outputs = None,
    domain: Domain = Options.domain,
    data_format: str | None = None,
    class_names: Sequence[str] | None = None,
    channel_names: Sequence[str] | None = None,
    sampling_rate: float | None = None,
    progress: bool | None = None,
    distributed: bool = Options.distributed,
) -> Results:
    """Explain each sample with every method, and score the attributions.

    A method that fails, or returns NaN, gets NaN scores and a `ValidityWarning`; if all do, the
    first error is raised.

    Args:
        model: A `Predictor`, or anything that one takes. It may be None if neither the methods nor
            the metrics need one; `predicted_class` is then -1.
        dataset: Any map-style dataset of `(x, y)`, `(x, y, mask)`, or dicts with `x`, `y` and
            optionally `mask`, `decoy_mask`, `length` and further inputs. It is read batch by batch.
        methods: A list, or a dict `{label: entry}`. An entry is anything `CaptumAdapter` takes, or
            `{"method": name, **options}`. It may also be an array shaped like the whole dataset:
            maps made elsewhere, which are taken to explain the class of `target`.
        metrics: Given like the methods. An entry is a name, a function from `xts_torch.metrics`,
            `{"metric": name, **options}`, or your own function `(attributions, mask) -> (N,)`. By
            default `auc_pr_norm`, `rma` and `ds_donor`; without masks, `ds_donor`.
        n_samples: Explain only so many samples; by default all.
        select: Which ones: a `stratified` choice, a seeded `random` one, or the `first`. A
            stratified choice has each class in its share and at least once, or spans the targets
            of a regression.
        target: Explain the `predicted` class, or the `true` one.
        references: Add the maps that a method has to beat: `random`, `magnitude`, `energy` and, if
            the model has torch weights, `untrained`. With `faithfulness` among the metrics,
            `contrast` too.
        sign: The default for the methods. `abs` takes the absolute value of the map, `positive`
            sets negative values to 0, and `signed` leaves it as the method gave it. `auto` keeps
            the sign where it means evidence for or against a class. It takes the absolute value of
            a sensitivity, such as saliency, and in a regression. It leaves your own function or
            array as it is.
        donors: The pool for the baseline `donor`: a dataset or an array of series. A donor is a
            series that the model puts in another class than the target; in a regression, one on the
            other side of the median. By default the pool is the data that is being explained. Of a
            large pool, a seeded 1024 are used.
        n_donors: How many donors each sample gets. A map or a score is the mean over them.
        keep_attributions: Keep the maps, on the host, for `results.attributions` and `plot_worst`.
            They are saved and loaded with the rest.
        batch_size: The most rows in one forward pass; by default chosen for the device.
        seed: The seed of everything that is random: the choice of samples, the methods and the
            metrics.
        device: Where to work; by default the model's device. A model that lives elsewhere is moved,
            and put back.
        output: What the model returns: `logits`, `probabilities`, `regression`, `forecast`,
            `per_step` or `anomaly`. See `Predictor` for these, and for the default.
        outputs: For a forecast or labels per step: the horizons or steps to explain, counted from
            0, or `"all"`. By default six, evenly spread from the first to the last. Each is scored
            like a sample of its own. A mask serves them all, or has a `(C, T)` plane for each of
            the model's outputs.
        domain: `"frequency"` gives a map with a value for each frequency. A gradient is that
            of the amplitude. A donor or a baseline that replaces a frequency lends its phase too. A
            feature's mask is then the fewest bins that hold 90% of its energy. Recorded samples may
            bring a `frequency_mask`.
        data_format: `channels_last` for samples `(T, C)`.
        class_names: A name for each class, for tables, plots and reports. By default the dataset's
            `classes`, if it has any.
        channel_names: Likewise, a name for each channel.
        sampling_rate: Likewise, the steps in a second.
        progress: Whether to show a bar; by default only in a terminal or a notebook.
        distributed: Under `torch.distributed` the ranks share the samples, so all must call this
            and all get the whole result. Pass False to call it on one rank alone.

    Examples:
        >>> from xts_torch import SyntheticTSDataset
        >>> from xts_torch.models import FCN
        >>> test = SyntheticTSDataset("amplitude_sine", n_samples=8, seed=0)
        >>> compare(FCN(1, 2), test, ["saliency", "random"], ["rma"]).scores.shape
        (16, 6)
    """
    plan = EvaluationPlan(methods, metrics, Options.among(locals()))
    return evaluate(plan, model, dataset).results


def assess(
    model: Model,
    data: Any,
    methods: Entries | None = None,
    *,
    donors: Any = None,
    n_samples: int | None = 32,
    diagnose: bool = True,
    metrics: Entries | None = None,
    select: Select = Options.select,
    target: Target = Options.target,
    references: bool = True,
    sign: Sign = Options.sign,
    n_donors: int = Options.n_donors,
    keep_attributions: bool = True,
    batch_size: int | None = None,
    seed: int = Options.seed,
    device: str | torch.device | None = None,
    output: str | None = None,
    outputs: Outputs = None,
    domain: Domain = Options.domain,
    data_format: str | None = None,
    class_names: Sequence[str] | None = None,
    channel_names: Sequence[str] | None = None,
    sampling_rate: float | None = None,
    progress: bool | None = None,
    distributed: bool = Options.distributed,
) -> Results:
    """Find out which explanation to trust for a trained model, and what that model relies on.

    This is `compare` with good defaults. The metrics are `faithfulness`, then `auc_pr_norm` if the
    data has masks, and `runtime`. The references are added, the samples are
    stratified by class, the maps are kept, and `sign` is `"auto"`. `compare` describes the other
    keywords.

    Args:
        model: A trained model: a `Predictor`, or anything that one takes. It is not changed.
        data: The series to explain, such as your test set. Any dataset that `compare` takes.
            It needs no labels.
        methods: As for `compare`. By default `saliency`, `grad_cam`, `integrated_gradients`,
            `integrated_gradients_typical`, `halving`, `occlusion_typical` and `shapley_typical`.
            A default is left out, with a note, if it cannot serve the model or would take over
            1,000 passes a sample.
        n_samples: How many samples to explain. None takes all.
        diagnose: Also run `diagnose` on the data, if it has enough series.

    Returns:
        The `Results`. Print them for what the model relies on, the verdict and the leaderboard.
        `report(path)` writes all of it as a page.

    Examples:
        >>> import torch
        >>> from xts_torch import RecordedTSDataset
        >>> x = torch.randn(40, 3, 24)
        >>> model = lambda x: 9 * x[:, 2].mean(1)  # which reads only channel 2
        >>> results = assess(model, RecordedTSDataset(x, model(x) > 0))
        >>> results.verdict().trusted, results.importance()["share"].round(2).tolist()
        (True, [0.0, 0.0, 1.0])
    """
    options = Options.among(locals())
    require_dataset(data)
    with private_generators(0, HOST):  # a user's dataset may draw from them
        first = read(data, [0], options.data_format, _WANTED)
    if metrics is None:
        truth = (first.twin, first.frequency_mask) if options.view.in_frequency else (first.mask,)
        by_mask = ["auc_pr_norm"] if any(column is not None for column in truth) else []
        metrics = ["faithfulness", *by_mask, "runtime"]
    if methods is None:
        methods = _default_methods(first.x.shape[1], options.view.n_points(first.x.shape[2]))
    plan = EvaluationPlan(methods, metrics, options)
    return evaluate(plan, model, data, diagnose and model is not None).results


def _default_methods(n_channels: int, n_steps: int) -> OptionalMethods:
    n_segments = n_channels * min(N_SEGMENTS, n_steps)
    passes = {"occlusion_typical": n_segments, "shapley_typical": N_ORDERS * n_segments}
    costly = {name: count for name, count in passes.items() if count > _MOST_PASSES}
    methods = OptionalMethods({name: name for name in _METHODS if name not in costly})
    methods.notes = [
        f"{name} was left out: it would run the model {count:,} times for each sample."
        for name, count in costly.items()
    ]
    return methods
