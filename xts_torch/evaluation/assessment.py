"""One call for a trained model: which explanation to trust, and what the model looks at."""

import dataclasses
from typing import Any

import torch

from xts_torch.attribution.perturbations import N_ORDERS, N_SEGMENTS
from xts_torch.core.errors import TooFewError
from xts_torch.core.schema import Entries
from xts_torch.data.reading import read, require_dataset
from xts_torch.evaluation.comparison import compare
from xts_torch.evaluation.diagnosis import diagnosed
from xts_torch.evaluation.plan import OptionalMethods
from xts_torch.predict.isolation import private_generators
from xts_torch.predict.options import Options
from xts_torch.predict.predictor import Model
from xts_torch.results.results import Results

_DEFAULTS = {"references": True, "keep_attributions": True}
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


def assess(
    model: Model,
    data: Any,
    methods: Entries | None = None,
    *,
    donors: Any = None,
    n_samples: int | None = 32,
    diagnose: bool = True,
    **compare_keywords: Any,
) -> Results:
    """Find out which explanation to trust for a trained model, and what that model looks at.

    This is `compare` with good defaults. The metrics are `faithfulness`, then `auc_pr_norm` if the
    data has masks, and `runtime`. The references are added, the samples are
    stratified by class, the maps are kept, and `sign` is `"auto"`.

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
        **compare_keywords: Any other keyword of `compare`.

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
    keywords: dict[str, Any] = _DEFAULTS | compare_keywords
    options = Options(**{key: value for key, value in keywords.items() if key != "metrics"})
    require_dataset(data)
    with private_generators(0, torch.device("cpu")):  # a user's dataset may draw from them
        first = read(data, [0], options.data_format, _WANTED)
    if keywords.get("metrics") is None:
        truth = (first.twin, first.frequency_mask) if options.view.in_frequency else (first.mask,)
        by_mask = ["auc_pr_norm"] if any(column is not None for column in truth) else []
        keywords["metrics"] = ["faithfulness", *by_mask, "runtime"]
    if methods is None:
        methods = _default_methods(first.x.shape[1], options.view.n_points(first.x.shape[2]))
    results = compare(model, data, methods, donors=donors, n_samples=n_samples, **keywords)
    if model is None or not diagnose:
        return results
    first_output = results.scores["output"].iloc[0] if "output" in results.scores else None
    running = dataclasses.replace(options, domain="time", outputs=first_output, donors=donors)
    try:
        diagnosis = diagnosed(model, data, None, running)
    except TooFewError as error:
        notes = [*results.settings.get("notes", ()), f"The model was not diagnosed: {error}."]
        return dataclasses.replace(results, settings=results.settings | {"notes": notes})
    settings = results.settings | {"diagnosis": diagnosis.settings}
    return dataclasses.replace(results, settings=settings, _diagnosis=diagnosis)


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
