"""The examples, and the code in the README and the docs."""

import re
import runpy
import shlex
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Trainer
from scipy import stats
from torch.utils.data import DataLoader

from tests.helpers import ROOT, run_python, write_ts
from xts_torch.cli import _parser

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TRAINING_PAGES = ("README.md", "tutorial.md")
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.mark.parametrize(
    ("script", "pattern", "at_least", "files"),
    [
        ("training_loop", r"normalised AUC-PR +([\d.]+)", 0.5, []),
        ("lightning_callback", r"\n3 +[\d.-]+ +([\d.]+)", 0.2, []),
        ("compare_methods", r"\nocclusion +([\d.]+)", 0.2, []),
        ("shortcut", r"(?s)near 50 Hz.*accuracy is 0\.0.*accuracy is now (\d\.\d+)", 0.9, []),
        ("second_site", r"(?s)site it is 0\.5.*in the level of.*is now (\d\.\d+)", 0.9, []),
        ("multivariate", r"\nintegrated gradients +([\d.]+)", 0.05, ["heat_maps.png"]),
    ],
)
@pytest.mark.slow
def test_an_example_beats_chance_without_warnings_or_stray_files(
    script, pattern, at_least, files, capsys, tmp_path
):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", DeprecationWarning)  # hidden from users
        runpy.run_path(str(ROOT / f"examples/{script}.py"), run_name="__main__")
    assert float(re.search(pattern, capsys.readouterr().out)[1]) > at_least
    assert [str(warning.message) for warning in caught] == []
    assert [path.name for path in tmp_path.iterdir()] == files


# These are Lightning's own, about its use of torch and about the machine.
@pytest.mark.filterwarnings("ignore:.*(LeafSpec|many workers|GPU available)")
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=pytest.mark.slow if page.name in TRAINING_PAGES else ())
        for page in PAGES
        if blocks(page, "(?:python|yaml)")
    ],
    ids=lambda page: page.name,
)
def test_the_code_on_a_page_runs(page):
    """A YAML block that starts with `# name.yaml` is saved under that name, and validated."""
    from xts_torch.cli import main

    files = []
    for text in blocks(page, "yaml"):
        files.append(re.match(r"# (\w+\.yaml)\n", text)[1])
        Path(files[-1]).write_text(text, encoding="utf-8")
    for text in blocks(page, "csv"):
        Path(re.match(r"# (\S+)\n", text)[1]).write_text(text, encoding="utf-8")
    exec("\n".join(blocks(page, "python")), {"__name__": __name__})
    for name in files:
        is_study = "\nmethods:" in Path(name).read_text(encoding="utf-8")
        assert main(["run", name, "--dry-run"] if is_study else ["generate", name]) == 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("script", "metric"),
    [("archive_study", "Degradation"), ("planted_in_recordings", "selectivity")],
)
@pytest.mark.slow
def test_an_example_runs_on_the_users_files(script, metric, monkeypatch, capsys):
    for split in ("TRAIN", "TEST"):
        write_ts(
            f"Own_{split}.ts", list(np.random.default_rng(0).normal(size=(10, 2, 60))), "ab" * 5
        )
    monkeypatch.setattr(sys, "argv", ["", "Own_TRAIN.ts", "--epochs", "1"])
    runpy.run_path(str(ROOT / f"examples/{script}.py"), run_name="__main__")
    assert metric in capsys.readouterr().out


@every_page
def test_commands_parse_and_links_lead_somewhere(page):
    for command in re.findall(r"\bxts(?:_torch)? ([a-z]+ [^#\n]*)", "".join(blocks(page, "sh"))):
        assert _parser().parse_args(shlex.split(command)).action
    for target in re.findall(r"[^\"]\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists()


@pytest.mark.slow
def test_the_gallery_script_draws_the_pictures_that_the_page_shows(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path)])
    runpy.run_path(str(ROOT / "benchmarks/make_gallery.py"))
    shown = re.findall(r"images/(\w+\.png)", (ROOT / "docs/presets.md").read_text(encoding="utf-8"))
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(shown)


@pytest.mark.slow
def test_the_class_effects_page_shows_what_its_files_hold():
    pytest.importorskip("tabulate")
    shutil.copytree(ROOT / "docs", "docs")
    shutil.copytree(ROOT / "benchmarks", "benchmarks")
    page = Path("docs/reports/class_effects.md")
    text = page.read_text(encoding="utf-8")
    page.write_text(re.sub(r"(?s)( -->\n)\n\|.*?(<!-- end)", r"\1\2", text), encoding="utf-8")
    assert page.read_text(encoding="utf-8") != text
    run_python("-m", "benchmarks.make_class_effects")
    run_python("-m", "benchmarks.make_ceiling_gaps")
    assert page.read_text(encoding="utf-8") == text


@pytest.mark.slow
def test_the_leaderboard_page_shows_what_the_archives_hold():
    pytest.importorskip("tabulate")
    shutil.copytree(ROOT / "docs", "docs")
    shutil.copytree(ROOT / "benchmarks", "benchmarks")
    shutil.copytree(ROOT / "configs", "configs")
    page = Path("docs/reports/leaderboard.md")
    text = page.read_text(encoding="utf-8")
    page.write_text(re.sub(r"(?s)( -->\n)\n\|.*?(<!-- end)", r"\1\2", text), encoding="utf-8")
    assert page.read_text(encoding="utf-8") != text
    run_python("-m", "benchmarks.make_leaderboard")
    assert page.read_text(encoding="utf-8") == text


@pytest.mark.slow
def test_a_pretrained_forecaster_is_assessed():
    pytest.importorskip("chronos")
    hub = pytest.importorskip("huggingface_hub")
    try:
        for name in ("config.json", "model.safetensors"):
            hub.hf_hub_download("amazon/chronos-bolt-tiny", name)
    except Exception as error:
        pytest.skip(f"the model hub does not serve amazon/chronos-bolt-tiny: {error}")
    results = runpy.run_path(str(ROOT / "examples/pretrained_forecaster.py"))["results"]
    assert results.leaderboard("auc_pr_norm").set_index("method")["beats_references"]["saliency"]


@pytest.mark.slow
def test_the_hidden_state_example_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--samples", "2", "--epochs", "1", "--context", "2"])
    runpy.run_path(str(ROOT / "examples/hidden_state.py"))
    assert float(re.search(r"energy .*AUPRC ([\d.]+)", capsys.readouterr().out)[1]) > 0.7


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_the_white_box_example_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--samples", "1", "--steps", "2"])
    runpy.run_path(str(ROOT / "examples/white_box.py"))
    assert capsys.readouterr().out.count("extremal_mask") == 2


def test_every_example_is_run_here_or_by_ci():
    runners = "".join((ROOT / name).read_text(encoding="utf-8") for name in (__file__, ".ci/run"))
    assert [p.stem for p in (ROOT / "examples").glob("*.py") if p.stem not in runners] == []


def test_the_headline_class_gap_follows_from_the_seeds_by_hand():
    rows = pd.read_csv(ROOT / "docs/reports/class_effects/seeds.csv").query(
        "normalization == 'zscore' and metric != 'auc_pr_norm' and method != 'untrained' "
        "and (baseline == 'zero' or method == 'saliency')"
    )
    gaps = rows.pivot_table("value", "seed", "true_class").diff(axis=1)[1]
    low, high = stats.ttest_1samp(gaps, 0).confidence_interval()
    page = (ROOT / "docs/reports/class_effects.md").read_text(encoding="utf-8")
    assert f"| DS | methods, zero | {gaps.mean():.2f} [{low:.2f}, {high:.2f}]" in page


@pytest.mark.filterwarnings("ignore")
def test_the_three_uses_fit_together():
    import xts_torch as xt
    from xts_torch.metrics import auc_pr_score, degradation_score, relevance_mass_accuracy

    task = xt.load_builders_from_config(ROOT / "configs/paper_examples.yaml")["pulse_or_sine"]
    train = xt.SyntheticTSDataset(task, n_samples=1_000_000, seed=0, split="train", device="cpu")
    test = xt.SyntheticTSDataset(task, n_samples=20, seed=0, split="test")
    model = xt.TimeSeriesClassifier(xt.models.FCN(1, 2, n_filters=4), learning_rate=0.05)
    callback = xt.AttributionCallback(test, methods=["saliency"], metrics=["auc_pr_norm", "rma"])
    trainer = Trainer(callbacks=[callback], accelerator="cpu", max_epochs=1, limit_train_batches=30)
    trainer.fit(model, DataLoader(train, batch_size=256, shuffle=True))

    x, _, mask = test[:]
    attributions = xt.CaptumAdapter(model, "saliency").attribute(x)
    by_hand = torch.stack(
        [
            auc_pr_score(attributions, mask, normalize=True),
            relevance_mass_accuracy(attributions, mask),
            degradation_score(model, x, attributions, mask, perturbation="donor"),
        ]
    ).tolist()
    results = xt.compare(model, test, methods=["saliency", "integrated_gradients", "occlusion"])
    assert results.summary()["mean"][:3].tolist() == pytest.approx(by_hand, abs=1e-6)
    assert trainer.callback_metrics["xai/saliency/rma"].item() == pytest.approx(by_hand[1])
    assert len(results.summary(by="true_class")) == 3 * 3 * 2
