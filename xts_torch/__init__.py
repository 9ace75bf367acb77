"""Test time-series explanations against planted ground truth.

Metrics are in `xts_torch.metrics` and networks in `xts_torch.models`.
"""

from typing import TYPE_CHECKING

from xts_torch.support.lazy import lazy_names
from xts_torch.support.version import __version__

__all__ = [
    "AttributionCallback",
    "CaptumAdapter",
    "Choice",
    "DefinitionError",
    "Normal",
    "Poisson",
    "Predictor",
    "RecordedTSDataset",
    "Results",
    "Sample",
    "SyntheticTSDataModule",
    "SyntheticTSDataset",
    "TimeSeriesBuilder",
    "TimeSeriesClassifier",
    "Uniform",
    "ValidityWarning",
    "Window",
    "__version__",
    "audit",
    "compare",
    "constant",
    "ecg_like",
    "gaussian_noise",
    "gaussian_pulse",
    "generate_cylinder_bell_funnel",
    "generators",
    "get_component_parameters",
    "list_components",
    "list_feature_components",
    "list_signal_components",
    "load_builders_from_config",
    "load_preset",
    "manual",
    "metrics",
    "models",
    "narma",
    "over_seeds",
    "peak",
    "plot_attributions",
    "plot_component",
    "plot_components",
    "plot_curves",
    "plot_intervals",
    "plot_sample",
    "pseudo_periodic",
    "random_walk",
    "recordings",
    "red_noise",
    "register_component",
    "register_component_generator",
    "seasonal",
    "spike_train",
    "tabulate_intervals",
    "trend",
    "trough",
    "uniform",
    "wavy_ramp",
]

# Names load on first use, so that making data never imports Captum, Lightning or pandas.
if TYPE_CHECKING:
    from xts_torch import generators, metrics, models
    from xts_torch.attribution import CaptumAdapter
    from xts_torch.data.builder import (
        TimeSeriesBuilder,
        generate_cylinder_bell_funnel,
        load_builders_from_config,
        load_preset,
    )
    from xts_torch.data.components import (
        constant,
        ecg_like,
        gaussian_noise,
        gaussian_pulse,
        manual,
        narma,
        peak,
        pseudo_periodic,
        random_walk,
        recordings,
        red_noise,
        register_component_generator,
        seasonal,
        spike_train,
        trend,
        trough,
        uniform,
        wavy_ramp,
    )
    from xts_torch.data.dataset import SyntheticTSDataset
    from xts_torch.data.distributions import Choice, Normal, Poisson, Uniform
    from xts_torch.data.recorded import RecordedTSDataset
    from xts_torch.data.registry import (
        get_component_parameters,
        list_components,
        list_feature_components,
        list_signal_components,
        register_component,
    )
    from xts_torch.data.samples import Sample
    from xts_torch.data.window import Window
    from xts_torch.evaluation.comparison import compare
    from xts_torch.evaluation.estimates import tabulate_intervals
    from xts_torch.evaluation.leaks import audit
    from xts_torch.evaluation.results import Results
    from xts_torch.evaluation.seeds import over_seeds
    from xts_torch.lightning.callback import AttributionCallback
    from xts_torch.lightning.classifier import TimeSeriesClassifier
    from xts_torch.lightning.datamodule import SyntheticTSDataModule
    from xts_torch.plots import (
        plot_attributions,
        plot_component,
        plot_components,
        plot_curves,
        plot_intervals,
        plot_sample,
    )
    from xts_torch.predict.predictor import Predictor
    from xts_torch.support.doubts import ValidityWarning
    from xts_torch.support.errors import DefinitionError
else:
    __getattr__, __dir__ = lazy_names(
        __name__,
        {
            "attribution": ["CaptumAdapter"],
            "data.builder": [
                "TimeSeriesBuilder",
                "generate_cylinder_bell_funnel",
                "load_builders_from_config",
                "load_preset",
            ],
            "data.components": [
                "wavy_ramp",
                "recordings",
                "constant",
                "ecg_like",
                "gaussian_noise",
                "gaussian_pulse",
                "manual",
                "narma",
                "peak",
                "pseudo_periodic",
                "random_walk",
                "red_noise",
                "register_component_generator",
                "seasonal",
                "spike_train",
                "trend",
                "trough",
                "uniform",
            ],
            "data.dataset": ["SyntheticTSDataset"],
            "data.distributions": ["Poisson", "Choice", "Normal", "Uniform"],
            "data.registry": [
                "get_component_parameters",
                "list_components",
                "list_feature_components",
                "list_signal_components",
                "register_component",
            ],
            "data.samples": ["Sample"],
            "data.window": ["Window"],
            "data.recorded": ["RecordedTSDataset"],
            "evaluation.comparison": ["compare"],
            "evaluation.estimates": ["tabulate_intervals"],
            "evaluation.leaks": ["audit"],
            "evaluation.results": ["Results"],
            "evaluation.seeds": ["over_seeds"],
            "lightning.callback": ["AttributionCallback"],
            "lightning.classifier": ["TimeSeriesClassifier"],
            "lightning.datamodule": ["SyntheticTSDataModule"],
            "plots": [
                "plot_attributions",
                "plot_component",
                "plot_components",
                "plot_curves",
                "plot_intervals",
                "plot_sample",
            ],
            "predict.predictor": ["Predictor"],
            "support.doubts": ["ValidityWarning"],
            "support.errors": ["DefinitionError"],
        },
        ["generators", "metrics", "models"],
    )
