# The public names. `lazy_loader` and type checkers both read this list.

from . import generators as generators, metrics as metrics, models as models, parts as parts
from .attribution.adapter import CaptumAdapter as CaptumAdapter
from .core.errors import DefinitionError as DefinitionError, ValidityWarning as ValidityWarning
from .data.base import Sample as Sample
from .data.recorded import RecordedTSDataset as RecordedTSDataset
from .data.shuffled import Shuffled as Shuffled
from .diagnosis.diagnose import diagnose as diagnose
from .diagnosis.result import Diagnosis as Diagnosis, Finding as Finding
from .evaluation.audit import audit as audit
from .evaluation.comparison import assess as assess, compare as compare
from .evaluation.explanation import Explanation as Explanation, explain as explain
from .lightning.callback import AttributionCallback as AttributionCallback
from .lightning.modules import (
    SyntheticTSDataModule as SyntheticTSDataModule,
    TimeSeriesClassifier as TimeSeriesClassifier,
)
from .lightning.reliance import RelianceCallback as RelianceCallback
from .parts.regions import Region as Region
from .plots.attributions import plot_attributions as plot_attributions, plot_curves as plot_curves
from .plots.data import (
    plot_component as plot_component,
    plot_components as plot_components,
    plot_sample as plot_sample,
)
from .plots.scores import plot_intervals as plot_intervals
from .predict.predictor import Predictor as Predictor
from .results.results import Results as Results
from .results.statistics import over_seeds as over_seeds
from .study.runner import run_study as run_study
from .synthetic.builder import (
    TimeSeriesBuilder as TimeSeriesBuilder,
    generate_cylinder_bell_funnel as generate_cylinder_bell_funnel,
    load_builders_from_config as load_builders_from_config,
    load_preset as load_preset,
    plant as plant,
)
from .synthetic.components import (
    constant as constant,
    ecg_like as ecg_like,
    gaussian_noise as gaussian_noise,
    gaussian_pulse as gaussian_pulse,
    narma as narma,
    peak as peak,
    pseudo_periodic as pseudo_periodic,
    random_walk as random_walk,
    red_noise as red_noise,
    seasonal as seasonal,
    spike_train as spike_train,
    trend as trend,
    trough as trough,
    uniform as uniform,
    wavy_ramp as wavy_ramp,
)
from .synthetic.dataset import SyntheticTSDataset as SyntheticTSDataset
from .synthetic.distributions import (
    Choice as Choice,
    Normal as Normal,
    Poisson as Poisson,
    Uniform as Uniform,
)
from .synthetic.registry import (
    Window as Window,
    get_component_parameters as get_component_parameters,
    list_components as list_components,
    list_feature_components as list_feature_components,
    list_signal_components as list_signal_components,
    register_component as register_component,
)
from .synthetic.user_components import (
    manual as manual,
    recordings as recordings,
    register_component_generator as register_component_generator,
)

__version__: str
