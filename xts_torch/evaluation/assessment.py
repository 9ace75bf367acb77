"""One call for a trained model: which explanation to trust, and what the model looks at."""

from typing import Any

import torch

from xts_torch.data.reading import read, require_dataset
from xts_torch.evaluation.comparison import compare
from xts_torch.evaluation.plan import OptionalMethods
from xts_torch.metrics.faithful import N_STRETCHES
from xts_torch.predict.options import Options
from xts_torch.predict.predictor import Model
from xts_torch.predict.seeding import private_generators
from xts_torch.results.results import Results
from xts_torch.support.entries import Entries

_DEFAULTS = {"references": True, "keep_attributions": True}
_WANTED = ("mask", "frequency_mask", "twin")


def assess(
    model: Model,
    data: Any,
    methods: Entries | None = None,
    *,
    donors: Any = None,
    n_samples: int | None = 32,
    **compare_keywords: Any,
) -> Results:
    """Find out which explanation to trust for a trained model, and what that model looks at.

    This is `compare` with good defaults. The metrics are `faithfulness`, then `auc_pr_norm` if the
    data has masks, and `runtime`. The references are added, the samples are
    stratified by class, the maps are kept, and `sign` is `"auto"`.

    Args:
        model: A trained model: a `Predictor`, or anything that one takes. It is not changed.
        data: The series to explain, such as your test set. Any dataset that `compare` takes.
        methods: As for `compare`. By default `saliency`, `grad_cam`, `integrated_gradients`, and
            three with donors as their baseline: `integrated_gradients_donor`, `occlusion_donor` and
            `shapley_donor`. A default that cannot serve the model is left out, with a note.
        n_samples: How many samples to explain. None takes all.
        **compare_keywords: Any other keyword of `compare`.

    Returns:
        The `Results`. Print them for the verdict and the leaderboard. `importance()` tells what the
        model looks at, and `report(path)` writes all of it as a page.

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
    chosen = (
        _default_methods(options.view.n_points(first.x.shape[-1])) if methods is None else methods
    )
    return compare(model, data, chosen, donors=donors, n_samples=n_samples, **keywords)


def _default_methods(n_steps: int) -> OptionalMethods:
    """Those with donors run once for each, so they take fewer steps or orders each time."""
    stretch = max(1, round(n_steps / N_STRETCHES))
    with_donors = {
        "integrated_gradients_donor": {"method": "integrated_gradients", "n_steps": 16},
        "occlusion_donor": {"method": "occlusion", "window": stretch, "stride": stretch},
        "shapley_donor": {"method": "shapley_value_sampling", "n_samples": 8},
    }
    plain = {name: name for name in ("saliency", "grad_cam", "integrated_gradients")}
    return OptionalMethods(plain | {k: v | {"baseline": "donor"} for k, v in with_donors.items()})
