"""A wrapped model gives the scores of the model inside it, and comes back as it was."""

import copy
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import xts_torch as xt
from tests.helpers import CARD, FEW_STEPS, Masked, Recurrent, dataset, dicts, same, scores_of
from xts_torch.attribution.registry import METHODS
from xts_torch.predict.precision import turn_off_tf32

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
X = dataset(3)["X"]


@pytest.fixture(scope="module", autouse=True)
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def exported(model):
    return torch.export.export(
        model, (X,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
    ).module()


def parametrised(model):
    nn.utils.parametrizations.weight_norm(model[0])
    return model


def lazy(model):
    first = nn.LazyConv1d(4, 3)
    first.load_state_dict(model[0].state_dict())
    return nn.Sequential(first, *model[1:])


TRANSPARENT = {
    "parallel": nn.DataParallel,
    "compiled": torch.compile,
    "compiled ddp": lambda m: torch.compile(DistributedDataParallel(m)),
    "ddp of compiled": lambda m: DistributedDataParallel(torch.compile(m)),
    "all three": lambda m: nn.DataParallel(torch.compile(DistributedDataParallel(m))),
}
OPAQUE = {
    "scripted": torch.jit.script,
    "traced": lambda m: torch.jit.trace(m, X),
    "exported": exported,
}
WRAPPERS = TRANSPARENT | OPAQUE | {"parametrised": parametrised, "lazy": lazy}
# These need the classes of a model's layers, to hook them or to reset them.
BY_LAYER = ["deep_lift", "deep_lift_shap", "guided_backprop", "deconvolution", "grad_cam"]


def network():
    torch.manual_seed(0)
    layers = [nn.Conv1d(1, 4, 3), nn.BatchNorm1d(4), nn.ReLU(), nn.Flatten(), nn.Linear(88, 2)]
    return nn.Sequential(*layers).eval()


def state(model):
    values = {name: (t.device, t.cpu().tolist()) for name, t in model.state_dict().items()}
    return (
        values,
        [p.requires_grad for p in model.parameters()],
        [m.training for m in model.modules()],
    )


def compared(model, names=METHODS, **options):
    methods = {name: {"method": name, **FEW_STEPS.get(name, {})} for name in names}
    methods.get("augmented_occlusion", {}).update(reference=X)
    results = xt.compare(model, dataset(3), methods, ["rma", "ds_zero"], **options)
    return results.scores.groupby("method")["value"].agg(list), results.settings["warning_records"]


@pytest.fixture(scope="module")
def expected():
    return compared(network())[0]


@pytest.mark.parametrize("kind", WRAPPERS)
def test_every_method_scores_a_wrapped_model_as_the_plain_one_or_says_why_not(kind, expected):
    model = WRAPPERS[kind](network())
    before = state(model)
    scores, warned = compared(model)
    assert state(model) == before
    for name in METHODS:
        if kind in OPAQUE and name in BY_LAYER:
            assert any(name in (w["code"], w["subject"]) for w in warned), name
        elif name != "untrained" or kind in TRANSPARENT:  # others draw other new weights
            same(scores[name], expected[name], 1e-4)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["scripted", "traced", "exported", "parametrised", "compiled"])
@pytest.mark.parametrize("lives_on_card", [True, False])
def test_cuda_gives_a_wrapped_model_back_as_it_was(kind, lives_on_card, expected):
    model = WRAPPERS[kind](network())
    model = model.to(CARD) if lives_on_card else model
    before = state(model)
    scores, _ = compared(model, ["untrained", "saliency", "occlusion"], device=CARD)
    assert state(model) == before
    assert scores["untrained"] != pytest.approx(expected["integrated_gradients"])
    same(
        scores["saliency"] + scores["occlusion"], expected["saliency"] + expected["occlusion"], 1e-4
    )


@pytest.mark.cuda
def test_cuda_moves_a_lightning_modules_device_with_its_weights():
    class Positional(xt.TimeSeriesClassifier):
        def forward(self, x):
            return self.network(x + torch.linspace(0, 1, 24, device=self.device))

    model = Positional(network())
    same(scores_of(model, dataset(), device=CARD), scores_of(model, dataset()), 1e-4)
    assert model.device.type == "cpu"


@pytest.mark.parametrize("wrap", [*TRANSPARENT.values(), torch.jit.script])
def test_a_wrapper_does_not_hide_the_argument_length(wrap):
    model = xt.models.FCN(1, 2, n_filters=4).eval()
    plain, wrapped = (
        xt.CaptumAdapter(m, "saliency").attribute(X, 0, lengths=[9, 24, 15])
        for m in (model, wrap(copy.deepcopy(model)))
    )
    torch.testing.assert_close(wrapped, plain)


def test_lengths_reach_a_model_under_that_name_too_and_other_names_are_refused():
    class Plural(Masked):
        def forward(self, x, lengths=None):
            return super().forward(x, torch.full((len(x),), 24) if lengths is None else lengths)

    class Other(Plural):
        def forward(self, x, n_unpadded=None):
            return super().forward(x, n_unpadded)

    model, samples = Plural(1), dicts(x=X, y=[0, 1, 0], length=[9, 24, 15])
    same(scores_of(model, samples), scores_of(lambda x, length: model(x, length), samples))
    with pytest.raises(ValueError, match="argument n_unpadded is not given"):
        scores_of(Other(1), samples)


def test_a_quantised_model_is_explained_but_has_no_untrained_copy():
    model = torch.ao.quantization.quantize_dynamic(network(), {nn.Linear})
    before = model(X)
    results = xt.compare(model, dataset(), "occlusion", "rma", references=True, batch_size=1)
    assert results.settings["references"] == ["random", "magnitude", "energy"]
    with pytest.raises(ValueError, match="not quantised"):
        xt.compare(model, dataset(), "occlusion", "randomisation")
    with pytest.raises(ValueError, match="needs gradients"):
        xt.compare(torch.no_grad()(model.forward), dataset(), "saliency")
    assert torch.equal(model(X), before)


@pytest.mark.parametrize("wrap", [lambda m: m, torch.jit.script])
@pytest.mark.parametrize(("method", "is_on"), [("saliency", False), ("occlusion", True)])
def test_cudnn_is_off_only_for_the_gradient_of_a_recurrent_model(wrap, method, is_on):
    seen = []

    def forward(model, x):
        seen.append(torch.backends.cudnn.enabled)
        return model(x)

    xt.CaptumAdapter(xt.Predictor(wrap(Recurrent(1)), forward=forward), method).attribute(X)
    assert seen[-1] == is_on


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="an older torch")
def test_tf32_is_off_however_it_was_chosen():
    matmul = torch.backends.cuda.matmul
    with ExitStack() as outer:
        outer.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
        matmul.fp32_precision = "tf32"
        with ExitStack() as undo:
            turn_off_tf32(undo)
            assert matmul.fp32_precision == "ieee"
        assert matmul.fp32_precision == "tf32"
