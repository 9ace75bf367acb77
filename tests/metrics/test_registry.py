import pickle

import pytest
import torch

import xts_torch as xt
from tests.helpers import Masked, cnn, dataset, dicts, same, scores_of
from xts_torch import metrics
from xts_torch.cli import main
from xts_torch.metrics import Explained, register_metric
from xts_torch.metrics.registry import METRICS, parse_metrics

X, Y, MASK = dataset(n_dimensions=2)[:]
LENGTHS = torch.arange(13, 25)


@pytest.fixture(autouse=True)
def forget_declarations():
    known = set(METRICS)
    yield
    for name in METRICS.keys() - known:
        del METRICS[name]


def test_one_declaration_gives_a_name_checked_options_and_a_row_in_the_list(capsys):
    @register_metric(needs=("mask",), higher_is_better=False)
    def top_misses(e: Explained, *, k: int = 5):
        """The top points outside the mask."""
        top = e.attributions.flatten(1).topk(k).indices
        e.attributions.zero_()  # which must not reach the next metric
        return k - e.mask.flatten(1).gather(1, top).sum(1)

    model, data = cnn(2), dataset(n_dimensions=2)
    got = scores_of(model, data, "saliency", [{"metric": "Top_Misses", "k": "1"}, "pointing_game"])
    same(got[::2], 1 - got[1::2])
    assert xt.compare(model, data, "saliency", top_misses).settings["metrics"] == {
        "top_misses": {"metric": "top_misses", "k": 5}
    }
    with pytest.raises(xt.DefinitionError, match="k: expected a valid integer"):
        xt.compare(model, data, "saliency", {"metric": "top_misses", "k": "many"})
    with pytest.raises(ValueError, match="top_misses needs masks"):
        xt.compare(model, dicts(x=X, y=Y), "saliency", "top_misses")
    with pytest.raises(xt.DefinitionError, match="has a metric 'rma' already"):
        register_metric(name="rma")(top_misses)
    main(["list", "metrics"])
    assert (
        "top_misses(k=5)\n      The top points outside the mask. Lower is"
        in capsys.readouterr().out
    )


@pytest.mark.parametrize("cropped", [False, True])
def test_a_metric_can_run_the_model_and_the_method_again(cropped):
    @register_metric(needs=("model", "method"), cropped=cropped)
    def doubled(e):
        assert e.valid.shape == e.x.shape
        assert bool(e.valid.all()) == cropped
        return e.score(torch.cat([e.x, 2 * e.x]))[len(e.x) :] + e.explain(2 * e.x).sum((1, 2))

    model = Masked()
    target = model(X, LENGTHS).argmax(1)
    maps = xt.CaptumAdapter(model, "saliency").attribute(2 * X, target, lengths=LENGTHS)
    expected = model(2 * X, LENGTHS).softmax(1)[range(12), target] + maps.sum((1, 2))
    same(
        scores_of(model, dicts(x=X, y=Y, length=LENGTHS), "saliency", "doubled"), expected.detach()
    )


@pytest.mark.parametrize(
    "name", ["auc_pr_score", "relevance_mass_accuracy", "nac_score", "mean_squared_error"]
)
@pytest.mark.parametrize("scope", ["sample", "channel"])
def test_the_functions_take_lengths(name, scope):
    function, maps = (
        getattr(metrics, name),
        X.where(torch.arange(24) < LENGTHS.view(-1, 1, 1), torch.nan),
    )
    cut = [
        function(maps[[i], :, :n], MASK[[i], :, :n], scope=scope, average=None)
        for i, n in enumerate(LENGTHS)
    ]
    same(function(maps, MASK, lengths=LENGTHS, scope=scope, average=None), torch.cat(cut))
    chosen = function(maps, MASK, lengths=LENGTHS, scope=scope, average=None, sample_indices=[7, 2])
    same(chosen, torch.cat([cut[7], cut[2]]))


def test_the_degradation_score_takes_lengths():
    model, options = Masked(), {"perturbation": "inverse", "average": None}
    cut = [
        metrics.degradation_score(model, X[[i], :, :n], X[[i], :, :n], **options)
        for i, n in enumerate(LENGTHS)
    ]
    same(
        metrics.degradation_score(model, X, X, lengths=LENGTHS, batch_size=5, **options),
        torch.cat(cut),
    )
    curves = metrics.perturbation_curves(model, X, X, lengths=LENGTHS.flip(0))
    assert curves.n_points[:, -1].tolist() == LENGTHS.flip(0).tolist()


@pytest.mark.parametrize("keyword", ["dim_indices", "sample_indices"])
def test_indices_that_only_reorder_are_refused(keyword):
    with pytest.raises(ValueError, match=f"{keyword} reorders all"):
        metrics.relevance_mass_accuracy(X[:2], MASK[:2], **{keyword: [1, 0]})


def test_calling_the_class_counts_ids_on_as_updating_it_does():
    model, metric = cnn(2), metrics.DegradationScore(perturbation="gaussian")
    expected = metrics.degradation_score(model, X, X, perturbation="gaussian", average=None)
    same([metric(model, part, part) for part in X.split(4)], expected.view(3, 4).mean(1))
    same(metric.compute(), expected.mean())


@pytest.mark.parametrize("name", ["mean_absolute_error", "mean_squared_error"])
def test_errors_rank_the_perfect_map_first_however_they_are_given(name):
    function, maps = getattr(metrics, name), {"inverted": 1.0 * ~MASK, "perfect": 1.0 * MASK}
    for entry in (name, function, {"metric": function, "average": "per_sample"}):
        results = xt.compare(None, dataset(n_dimensions=2), maps, {"error": entry})
        assert results.leaderboard()["method"].tolist() == ["perfect", "inverted"]
    assert getattr(metrics, name.title().replace("_", "")).higher_is_better is False


def test_an_option_that_widens_the_range_widens_the_interval():
    asked = {"option": {"metric": "auc_roc", "normalize": True}, "name": "auc_roc_norm"}
    poor = torch.rand(MASK.shape) - 0.05 * MASK + 1
    summary = xt.compare(None, dataset(n_dimensions=2), {"poor": poor}, asked).summary()
    assert summary["low"][0] == summary["low"][1] < summary["mean"][0] < 0


def test_a_users_metric_can_do_what_ours_do():
    @register_metric(needs=("model",), cropped=True)
    def top_fifth(e):
        scores = e.cached("drop", lambda: e.scores_after(torch.tensor([0, 9]), orders=["morf"]))
        e.attributions.zero_()
        return e.change(*scores[0, range(len(e.x)), :, e.target].T)

    got = scores_of(cnn(2), dataset(n_dimensions=2), "saliency", ["top_fifth", "comprehensiveness"])
    same(got[::2], got[1::2])


def test_functions_and_lists_of_them_can_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps(metrics.cpd)) is metrics.cpd
    listed = parse_metrics([metrics.degradation_score, "auc_pr_norm", metrics.nac_score, "ds_mean"])
    sent = pickle.loads(pickle.dumps(listed))
    assert [m.settings for m in sent.values()] == [m.settings for m in listed.values()]


@pytest.mark.parametrize("name", ["degradation_score", "Faithfulness", "rma", "nac_score"])
def test_a_users_metric_cannot_take_one_of_our_names(name):
    def own(attributions, mask):
        return mask.sum((1, 2))

    with pytest.raises(ValueError, match="choose a new name"):
        register_metric(name=name)(own)
    with pytest.raises(ValueError, match="choose a new name"):
        parse_metrics({name: own})
    own.__name__ = name
    with pytest.raises(ValueError, match="choose a new name"):
        parse_metrics({"mine": own})


def test_a_misspelled_keyword_is_refused():
    with pytest.raises(TypeError, match="'avarage'"):
        metrics.aup(X, MASK, avarage=None)
    with pytest.raises(TypeError, match="'references'"):
        metrics.cpd(cnn(2), X, X, references=True)


def test_scores_without_sets_of_segments_equal_those_of_the_edited_series():
    @register_metric(needs=("model",), cropped=True)
    def largest_error(e):
        segments = torch.arange(e.x.shape[-1]).expand(e.x.shape[1:]) // 4
        replaced = torch.rand(len(e.x), 40, int(segments.max()) + 1) < 0.5
        plain = [e.score(e.x.masked_fill(one[:, segments], 2)) for one in replaced.unbind(1)]
        return (e.scores_without(segments, replaced, 2) - torch.stack(plain, 1)).abs().amax(1)

    assert xt.compare(cnn(), dataset(), "random", largest_error).scores["value"].max() < 1e-5
