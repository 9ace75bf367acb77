import contextlib

import pandas as pd
import pytest
import torch

import xts_torch as xt
from tests.helpers import Module, dataset, torchrun, trainer
from tests.lightning import two_ranks
from xts_torch.predict.processes import Processes


@pytest.mark.slow
def test_two_processes_give_the_scores_of_one():
    torchrun("-m", two_ranks.__name__)
    first, second = (torch.load(f"rank{rank}.pt", weights_only=False) for rank in (0, 1))
    module = Module()
    for validate in (1, 0):
        (
            (history, logged, weights, seen, seed),
            (other_history, other_logged, _, other_seen, other_seed),
        ) = first[validate], second[validate]
        module.load_state_dict(weights)
        alone = xt.compare(module, dataset(11), two_ranks.METHODS, two_ranks.METRICS).scores
        last = history.query("epoch == 1").reset_index()[alone.columns]
        pd.testing.assert_frame_equal(last, alone, atol=1e-6)
        pd.testing.assert_frame_equal(history, other_history)
        assert (
            logged
            == other_logged
            == pytest.approx(
                alone.query("method == 'saliency' and metric == 'rma'")["value"].mean()
            )
        )
        assert seed == other_seed
        assert len(set(map(tuple, seen + other_seen))) == len(seen + other_seen) == 2 * 12

    for name, loader in two_ranks.loaders().items():
        alone = xt.AttributionCallback(metrics=two_ranks.METRICS)
        trainer(alone).validate(Module(), loader, verbose=False)
        for outcome in (first, second):
            pd.testing.assert_frame_equal(outcome[name], alone.history, atol=1e-6)

    for outcome in (first, second):
        for got, expected in zip(
            outcome["compare"], two_ranks.comparisons(module.net), strict=True
        ):
            pd.testing.assert_frame_equal(got, expected, atol=1e-6)
        pd.testing.assert_frame_equal(outcome["reliance"], two_ranks.reliance())
        assert outcome["reliance"]["share"].nunique() > 1
        assert "NaN" in outcome["error"]
    assert (first["rows"], second["rows"], first["alone"]) == (6, 5, 11)


def test_objects_are_gathered_through_the_ranks_own_card(monkeypatch):
    current = []

    @contextlib.contextmanager
    def use(device):
        current.append(device.index)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", use)
    monkeypatch.setattr(torch.distributed, "all_gather_object", lambda out, _: out.extend(current))
    assert Processes(1, 2).gather(lambda: 0, torch.device("cuda:1"))[2:] == [1]
