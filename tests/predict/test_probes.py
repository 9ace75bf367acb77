import captum.attr as captum
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import xts_torch as xt
from tests.helpers import cnn, dataset, dicts, same, scores_of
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


CALLS = {
    "compare": lambda model, **options: scores_of(model, dataset(), **options),
    "attribute": lambda model, **options: xt.CaptumAdapter(model, "occlusion", **options).attribute(
        X
    ),
    "one sample": lambda model, **options: degradation_score(model, X[:1], X[:1], **options),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@every_call
def test_a_model_that_stays_random_is_refused(call):
    with pytest.raises(ValueError, match="stays random"):
        call(behind(cnn(), nn.functional.dropout))


@every_call
@pytest.mark.parametrize("make", [without_running_statistics, time_first])
def test_a_model_that_mixes_rows_gets_each_series_alone(make, call):
    model = make()
    same(call(model), call(model, batch_size=1))


@every_call
@pytest.mark.parametrize(
    "make",
    [
        lambda: cnn().append(nn.Softmax(1)),
        lambda: behind(cnn(1, 1), lambda z: z.sigmoid()[:, 0]),
        lambda: cnn(1, 3).append(nn.Sigmoid()),
        lambda: behind(cnn(1, 1), lambda z: 1 / (1 + (-z).exp())),
        lambda: behind(cnn(1, 3), lambda z: z.sigmoid().mean(1)),
        lambda: behind(cnn(1, 2), lambda z: z.sigmoid() @ torch.tensor([0.3, 0.7])),
        lambda: behind(cnn(1, 1), lambda z: (1 + z.tanh()) / 2),
        lambda: behind(cnn(1, 1), lambda z: 0.05 + 0.9 * z.sigmoid()),
    ],
)
def test_probabilities_are_read_as_such(make, call):
    model = make()
    same(call(model), call(model, output="probabilities"), 0)


def test_logits_that_lie_between_0_and_1_by_chance_stay_logits():
    bounded = xt.models.GRU(1, 1, n_hidden=2)
    nn.init.constant_(bounded.head.weight, 0.1)
    nn.init.constant_(bounded.head.bias, 0.5)
    for model in (behind(cnn(1, 1), lambda z: 0.5 + z / 100), bounded):
        assert xt.compare(model, dataset(), "saliency", "rma").settings["output"] == "logits"


def test_probabilities_in_an_array_are_read_as_such():
    model = behind(cnn(1, 1), lambda z: z.sigmoid().detach().numpy())
    assert xt.compare(model, dataset(), "occlusion", "rma").settings["output"] == "probabilities"


def test_outputs_that_leave_a_doubt_need_their_kind():
    model = behind(cnn(), lambda z: 0.3 + z.tanh() / 10)
    with pytest.raises(ValueError, match="output='probabilities' or output='logits'"):
        scores_of(model, dataset())
    for kind in ("logits", "probabilities"):
        assert (
            xt.compare(model, dataset(), "saliency", "rma", output=kind).settings["output"] == kind
        )


def test_whole_numbers_are_class_labels():
    def label(x):
        return (x[:, 0, 0] > -0.3).long() + (x[:, 0, 0] > 0.3).long()

    with pytest.raises(ValueError, match="class labels"):
        scores_of(label, dataset(), "occlusion")
    binary = TensorDataset(X, X[:, 0, 0] > 0)
    results = xt.compare(lambda x: x[:, 0, 0] > 0, binary, "random", "sparseness")
    assert (results.settings["output"], results.performance()["accuracy"].item()) == (
        "probabilities",
        1,
    )


def test_a_warning_is_raised_once_at_the_users_line_and_is_kept():
    with pytest.warns(xt.ValidityWarning, match="no donor") as caught:
        results = xt.compare(lambda x: 9 + x[:, 0, 0], dataset(), "saliency", batch_size=4)
    assert [warning.filename for warning in caught] == [__file__]
    results.save("out")
    assert xt.Results.load("out").settings["warnings"] == [str(caught[0].message)]
    assert "Warning: sample 0" in repr(results)
    assert "have no donor" in results._repr_html_()


@pytest.mark.parametrize("labels", [Y + 1, 2 * Y - 1])
def test_labels_from_1_or_with_a_sign_are_matched_with_the_columns(labels):
    model, call = cnn(), {"methods": "saliency", "metrics": "ds_zero", "target": "true"}
    results = xt.compare(model, TensorDataset(X, labels), **call)
    assert results.scores.equals(xt.compare(model, TensorDataset(X, Y), **call).scores)
    assert results.settings["class_names"] == labels.unique().tolist()


@pytest.mark.parametrize("labels", [Y - 1, 2 * Y, Y + 2])
def test_other_labels_that_are_not_columns_are_refused(labels):
    with pytest.raises(ValueError, match="the labels run from"):
        xt.compare(cnn(), TensorDataset(X, labels), "saliency")


def test_more_channels_than_steps_need_a_data_format():
    model, data = nn.Sequential(nn.Flatten(), nn.Linear(24, 2)), TensorDataset(X.mT, Y)
    for unstated in (data, xt.RecordedTSDataset(X.mT, Y)):
        with pytest.raises(ValueError, match=r"24 channels of 1 step.*data_format"):
            xt.compare(model, unstated, "saliency")
    for data_format in ("channels_first", "channels_last"):
        xt.compare(model, data, "saliency", "ds_zero", data_format=data_format)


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
def test_an_explainer_of_another_model_is_handed_the_one_that_is_scored(bind):
    model, other = cnn(), cnn()
    explainer = bind(other)
    before = dict(vars(explainer))
    same(scores_of(model, dataset(), [explainer]), scores_of(model, dataset(), [bind(model)]))
    assert other.training
    assert vars(explainer) == before


def test_a_model_that_is_undefined_at_the_baseline():
    model = cnn()

    def scaled(x):
        return model(x / x.std(-1, keepdim=True))

    with pytest.raises(ValueError, match="NaN or infinite at the baseline"):
        xt.compare(scaled, dataset(), "deep_lift", "rma")
    with pytest.raises(ValueError, match="at the baseline"):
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
    model = xt.Predictor(lambda x: x[:, 0, :2] * x.amax().detach(), check_gradient=False)
    maps = xt.CaptumAdapter(model, "saliency").attribute(x, 0)
    same(maps[:, 0, 0], x[:, 0, 0])


def test_a_padding_mask_is_not_silently_taken_for_the_ground_truth():
    def model(x, mask=None):
        return x[:, 0, :2]

    x, y, mask = dataset(4)[:]
    padding = torch.arange(24) < torch.tensor([24, 9, 4, 6]).view(4, 1, 1)
    with pytest.raises(ValueError, match="looks like a padding mask"):
        xt.compare(model, dicts(x=x, y=y, mask=padding), "saliency", "rma")
    assert len(scores_of(model, dicts(x=x, y=y, mask=mask))) == 4


def test_reduced_precision_of_products_is_switched_off_on_a_cpu_too():
    def model(x):
        seen.append(torch.get_float32_matmul_precision())
        return x[:, 0, 0]

    seen = []
    torch.set_float32_matmul_precision("medium")
    try:
        scores_of(model, dataset())
        assert (seen[-1], torch.get_float32_matmul_precision()) == ("highest", "medium")
    finally:
        torch.set_float32_matmul_precision("highest")
