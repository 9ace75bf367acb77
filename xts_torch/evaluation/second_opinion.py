"""Score the same methods against a known truth, on a fine-tuned copy of the model."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from xts_torch.batch import Layout
from xts_torch.data.adapter import as_source
from xts_torch.data.planting import plant
from xts_torch.data.synthetic.dataset import SyntheticTSDataset
from xts_torch.evaluation.comparison import compare
from xts_torch.predict.isolation import isolated
from xts_torch.predict.outputs import output_kind
from xts_torch.predict.predictor import LENGTHS, Predictor, further_parameters, wanted_extras
from xts_torch.predict.seeding import private_generators
from xts_torch.predict.views import View
from xts_torch.results.results import Results
from xts_torch.support.errors import NotApplicableError
from xts_torch.support.validity import muted

METRICS = ("average_precision", "selectivity")
_BATCH_SIZE, _LEARNING_RATE = 32, 0.003
_MIN_STEPS, _MAX_STEPS, _CHECK_EVERY, _DECAY_STEPS = 120, 570, 30, 30
_PASSED_ON = ("sign", "n_donors", "batch_size", "seed", "progress", "distributed")


class _TwoClasses(nn.Module):
    """A copy of the model on `(N, C, T)`, with only its first two classes."""

    def __init__(self, predictor: Predictor, layout: Layout) -> None:
        super().__init__()
        try:
            self.copy = copy.deepcopy(predictor)
        except (RuntimeError, TypeError) as error:
            raise NotApplicableError(f"the model cannot be copied ({error})") from None
        self.layout = Layout() if predictor.data_format else layout
        self.lengths = wanted_extras(predictor, {})  # those that it cannot do without

    def forward(self, x: Tensor) -> Tensor:
        extras = dict.fromkeys(self.lengths, torch.full((len(x),), x.shape[-1], device=x.device))
        weight = next(self.parameters())
        outputs: Tensor = self.copy(self.layout.from_standard(x).to(weight.dtype), **extras)
        return outputs.reshape(len(x), -1)[:, :2]


def second_opinion(
    predictor: Predictor, data: Any, methods: Any, n_samples: int, **keywords: Any
) -> Results:
    """Return the results on the two tasks of `plant`, or raise `NotApplicableError`."""
    _require_trainable(predictor)
    if View.parse(None, keywords.get("domain", "time")).in_frequency:
        raise NotApplicableError("its features are planted in time, not in frequency")
    options = {key: keywords[key] for key in _PASSED_ON if key in keywords}
    source, seed = as_source(data, keywords.get("data_format")), options.get("seed", 0)
    source.read([0], None)  # which shows whether its samples are flat
    try:
        tasks = plant(data, data_format=keywords.get("data_format"))
    except ValueError as error:
        raise NotApplicableError(str(error)) from None
    device, parts = torch.device(keywords.get("device") or next(predictor.parameters()).device), {}
    for name, task in tasks.items():
        whole = SyntheticTSDataset(
            task.clone(data_format="channels_first"), seed=seed, device=device
        )
        n_train = (_MAX_STEPS + _DECAY_STEPS) * _BATCH_SIZE
        train, test = whole.splits(train=n_train, test=n_samples).values()
        # A `forward=` may hold the original, which is therefore guarded too.
        with isolated(None) as isolation, private_generators(seed, device):
            network = _TwoClasses(predictor, source.layout).to(device)
            isolation.adopt(predictor)
            _fine_tune(network, train, predictor.output)
        with muted():  # they stay in these results, and the verdict says what matters
            model = Predictor(network, output=predictor.output, incremental=predictor.incremental)
            parts[name] = compare(
                model, test, methods, METRICS, references=True, donors=train, **options
            )
    return Results.concat(parts, by="dataset")


def _require_trainable(predictor: Predictor) -> None:
    required = [
        p.name
        for p in further_parameters(predictor)
        if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
    ]
    for obstacle, reason in (
        (
            not any(True for _ in predictor.parameters()),
            "it trains a copy of a torch.nn.Module, and this model is none",
        ),
        (
            predictor.output not in ("logits", "probabilities"),
            "it needs a classifier of whole series",
        ),
        (set(required) - set(LENGTHS), "the model needs further inputs"),
    ):
        if obstacle:
            raise NotApplicableError(reason)


@torch.enable_grad()
def _fine_tune(network: nn.Module, data: SyntheticTSDataset, output: str) -> None:
    """Train on fresh batches until the network has learned the task, or the data runs out."""
    weights = [p.requires_grad_() for p in network.parameters() if p.is_floating_point()]
    optimizer, kind = torch.optim.Adam(weights, _LEARNING_RATE), output_kind(output)
    batches = (data[first : first + _BATCH_SIZE] for first in range(0, len(data), _BATCH_SIZE))

    def step(rate: float) -> Tensor:
        x, y, _ = next(batches)
        found = kind.losses(network(x), y, nn.functional.cross_entropy)
        if not found["loss"].requires_grad:
            raise NotApplicableError("the model's output has no gradient")
        optimizer.zero_grad()
        found["loss"].backward(inputs=weights)
        nn.utils.clip_grad_norm_(weights, 1)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        return found["accuracy"]

    network.train()
    for n_steps in range(_CHECK_EVERY, _MAX_STEPS + 1, _CHECK_EVERY):
        accuracies = torch.stack([step(_LEARNING_RATE) for _ in range(_CHECK_EVERY)])
        has_learned = accuracies[-10:].mean() >= 0.97
        if has_learned and n_steps >= _MIN_STEPS:
            break
    # The rate then falls to 0, so that BatchNorm's running statistics catch up with the weights.
    for left in range(_DECAY_STEPS, 0, -1):
        step(_LEARNING_RATE * left / _DECAY_STEPS)
