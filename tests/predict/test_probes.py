import copy

import captum.attr as captum
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import xts_torch as xt
from tests.helpers import cnn, dataset, dicts
from xts_torch.metrics import degradation_score

pytestmark = pytest.mark.filterwarnings("error::xts_torch.ValidityWarning")

X, Y, _ = dataset()[:]


def behind(model, function):
    return lambda x: function(model(x))


def without_running_statistics():
    model = cnn()
    model[1] = nn.BatchNorm1d(4, track_running_stats=False)
    return model


def time_first():
    lstm = nn.LSTM(24, 2)  # reads the batch as the sequence
    return lambda x: lstm(x.flip(0))[0].flip(0)[:, 0]


FAULTY = {
    "dropout": (lambda: behind(cnn(), nn.functional.dropout), "stays random"),
    "batch statistics": (without_running_statistics, "other rows of its batch"),
    "no batch_first": (time_first, "batch_first=True"),
    "softmax": (lambda: cnn().append(nn.Softmax(1)), "sum to 1.*output='probabilities'"),
    "sigmoid": (lambda: behind(cnn(1, 1), lambda z: z.sigmoid()[:, 0]), "come from a sigmoid"),
    "sigmoids": (lambda: cnn(1, 3).append(nn.Sigmoid()), "come from a sigmoid"),
    "sigmoid by hand": (
        lambda: behind(cnn(1, 1), lambda z: 1 / (1 + (-z).exp())),
        "reach its ends",
    ),
}
CALLS = {
    "compare": lambda model: xt.compare(model, dataset(), ["saliency", "random"], batch_size=4),
    "attribute": lambda model: xt.CaptumAdapter(model, "saliency").attribute(X),
    "one sample": lambda model: degradation_score(model, X[:1], X[:1]),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("kind", FAULTY)
def test_a_warning_is_raised_once_at_the_users_line(kind, call):
    make, message = FAULTY[kind]
    with pytest.warns(xt.ValidityWarning, match=message) as caught:
        CALLS[call](make())
    assert [warning.filename for warning in caught] == [__file__]


def test_a_warning_is_kept_shown_and_saved_and_its_argument_settles_it():
    model = cnn(1, 1).append(nn.Sigmoid())
    with pytest.warns(xt.ValidityWarning) as caught:
        results = xt.compare(model, dataset(), "saliency")
    results.save("out")
    assert xt.Results.load("out").settings["warnings"] == [str(caught[0].message)]
    assert "Warning: the model's outputs come from a sigmoid" in repr(results)
    assert "come from a sigmoid" in results._repr_html_()
    settled = xt.compare(model, dataset(), "saliency", output="probabilities")
    assert settled.scores.equals(
        xt.compare(xt.Predictor(model, output="probabilities"), dataset(), "saliency").scores
    )


def test_logits_that_lie_between_0_and_1_by_chance_are_not_warned_of():
    for squash in (lambda z: 0.5 + z / 100, lambda z: 0.3 + z.tanh() / 10):
        assert not xt.compare(behind(cnn(1, 1), squash), dataset(), "saliency").settings["warnings"]


@pytest.mark.parametrize("labels", [Y + 1, 2 * Y - 1])
def test_labels_that_are_not_columns_leave_accuracy_undefined(labels):
    with pytest.warns(xt.ValidityWarning, match="the labels run from"):
        results = xt.compare(cnn(), TensorDataset(X, labels), "saliency")
    assert results.performance()[["accuracy", "f1"]].isna().all(axis=None)
    with pytest.raises(ValueError, match=r"labels under target='true': expected classes 0\.\.1"):
        xt.compare(cnn(), TensorDataset(X, labels), "saliency", target="true")


def test_more_channels_than_steps_need_a_data_format():
    model, data = nn.Sequential(nn.Flatten(), nn.Linear(24, 2)), TensorDataset(X.mT, Y)
    with pytest.warns(xt.ValidityWarning, match="24 channels of 1 step.*data_format"):
        xt.compare(model, data, "saliency")
    for data_format in ("channels_first", "channels_last"):
        xt.compare(model, data, "saliency", data_format=data_format)


@pytest.mark.parametrize(
    "bind",
    [
        captum.Saliency,
        captum.DeepLift,
        lambda m: captum.NoiseTunnel(captum.Saliency(lambda x: m(x))),
        lambda m: xt.CaptumAdapter(m, "saliency"),
        lambda m: xt.CaptumAdapter(lambda x: m(x), "saliency"),
    ],
)
def test_an_explainer_of_another_model_gives_a_warning(bind):
    model, other = cnn(), cnn()
    with pytest.warns(xt.ValidityWarning, match="bound to another model"):
        xt.compare(model, dataset(), [bind(other)], "rma")
    assert other.training
    for alike in (model, copy.deepcopy(model)):
        xt.compare(model, dataset(), [bind(alike)], "rma")
    xt.compare(lambda x: model(x), dataset(), [bind(model)], "rma")


def test_the_mean_fill_on_z_scored_data_is_no_second_opinion():
    with pytest.warns(xt.ValidityWarning, match="ds_mean equals ds_zero"):
        xt.compare(cnn(), dataset(), "saliency", ["ds_mean", "ds_zero"])
    xt.compare(cnn(), dataset(), "saliency", ["ds_mean"])
    xt.compare(cnn(), dataset(normalization="none"), "saliency", ["ds_mean", "ds_zero"])


def test_a_model_that_is_undefined_at_the_baseline():
    model = cnn()

    def scaled(x):
        return model(x / x.std(-1, keepdim=True))

    with pytest.raises(ValueError, match="NaN or infinite at the baseline"):
        xt.compare(scaled, dataset(), "deep_lift", "rma")
    with pytest.warns(xt.ValidityWarning, match="at the baseline"):
        xt.CaptumAdapter(scaled, "integrated_gradients").attribute(X)
    xt.CaptumAdapter(scaled, "integrated_gradients", baseline="gaussian").attribute(X)


def test_a_model_that_keeps_its_state_starts_each_pass_afresh():
    class Carried(nn.GRU):
        last = None

        def forward(self, x):
            fits = self.last is not None and self.last.shape[1] == len(x)
            last = super().forward(x.mT, self.last if fits else None)[1]
            self.last = last.detach()
            return last[0]

    model, x = Carried(1, 2, batch_first=True), torch.randn(4, 1, 3, requires_grad=True)
    [expected] = torch.autograd.grad(nn.GRU.forward(model, x.mT)[1][0, :, 0].sum(), x)
    torch.testing.assert_close(xt.CaptumAdapter(model, "saliency").attribute(x, 0), expected.abs())
    assert model.last is None


def test_batch_dependence_is_found_in_data_that_is_sorted_by_class():
    x = torch.tensor([1.0] * 5 + [3.0] * 5).view(10, 1, 1).expand(10, 1, 8)
    with pytest.warns(xt.ValidityWarning, match="other rows"):
        xt.CaptumAdapter(lambda x: x[:, 0, :2] * x.amax(), "saliency").attribute(x)


def test_a_padding_mask_is_not_silently_taken_for_the_ground_truth():
    def model(x, mask=None):
        return x[:, 0, :2]

    x, y, mask = dataset(4)[:]
    padding = torch.arange(24) < torch.tensor([24, 9, 4, 6]).view(4, 1, 1)
    with pytest.warns(xt.ValidityWarning) as caught:
        xt.compare(model, dicts(x=x, y=y, mask=padding), "saliency", "rma")
    assert "looks like a padding mask" in str(caught[0].message)
    assert "covers every point in 1 of 4" in str(caught[1].message)
    assert not xt.compare(model, dicts(x=x, y=y, mask=mask), "saliency").settings["warnings"]
