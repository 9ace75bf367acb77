"""What results record, how it is joined and migrated, and their key columns."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import xts_torch as xt
from tests.helpers import cnn, dataset
from xts_torch.core import columns


def fails(model, x, target):
    raise RuntimeError("out of luck")


@pytest.mark.filterwarnings("ignore::xts_torch.ValidityWarning")
def test_a_part_of_joined_results_has_only_its_own_warnings():
    methods = {
        "a": {"own": "saliency"},
        "b": {"own": "saliency", "mine": fails},
        "c": {"signed": {"method": "saliency", "sign": "signed"}},
    }
    parts = {
        k: xt.compare(cnn(), dataset(), listed, "rma", sign="abs") for k, listed in methods.items()
    }
    assert parts["b"].settings["warning_records"] == [
        {"code": "failed", "subject": "mine", "message": parts["b"].settings["warnings"][0]}
    ]
    xt.Results.concat(parts).save("joined")
    joined = xt.Results.load("joined")
    assert [line[:14] for line in joined.settings["warnings"]] == ["b: the method "]
    assert joined.only(model="a").settings["warnings"] == []
    assert joined.only(model=["a", "b"]).settings["warnings"] == joined.settings["warnings"][:1]
    assert "own, mine were made absolute" in str(joined)
    assert "Maps were made absolute" in str(joined.only(model="a"))
    assert "absolute" not in str(joined.only(model="c"))


def test_a_direction_that_was_stored_wrongly_is_corrected_on_loading():
    mask = dataset()["mask"].float()
    entry = {"metric": xt.metrics.mean_absolute_error, "average": "per_sample"}
    xt.compare(None, dataset(), {"inverted": 1 - mask, "perfect": mask}, entry).save("out")
    manifest = json.loads(Path("out/manifest.json").read_bytes())
    del manifest["settings"]["warning_records"]
    options = {"metric": "mean_absolute_error", "average": "per_sample"}
    manifest["settings"]["metrics"] = {"mean_absolute_error": options}
    manifest["settings"]["scales"] = {"mean_absolute_error": {"higher_is_better": True}}
    Path("out/manifest.json").write_text(json.dumps(manifest))
    assert xt.Results.load("out").leaderboard()["method"].tolist() == ["perfect", "inverted"]


def test_a_new_key_column_is_one_declaration(monkeypatch):
    monkeypatch.setitem(columns.ITEM_KEYS, "view", str)
    plain = xt.compare(cnn(), dataset(), ["saliency", "random"], ["rma", "auc_pr"])
    views = [plain.scores.assign(view=name) for name in ("007", "=x")]
    xt.Results(pd.concat(views, ignore_index=True), plain.settings).save("out")
    results = xt.Results.load("out")
    assert results.scores["view"].unique().tolist() == ["007", "=x"]
    for table, column in [
        (lambda r: r.summary(), "mean"),
        (lambda r: r.leaderboard(), "mean"),
        (lambda r: r.differences(), "difference"),
        (lambda r: r.correlations("rma", "auc_pr"), "correlation"),
        (lambda r: r.performance(), "accuracy"),
    ]:
        np.testing.assert_allclose(table(results)[column], table(plain)[column], equal_nan=False)
