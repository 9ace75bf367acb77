"""What each `xts` command does. Heavy libraries load only in the commands that use them."""

import inspect
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from xts_torch.core.errors import choose
from xts_torch.core.files import atomic
from xts_torch.data.files import SUFFIXES
from xts_torch.data.recorded import RecordedTSDataset
from xts_torch.metrics.registry import METRICS
from xts_torch.study.datasets import RecordedTask, Task, find_file, load_source, shipped_files
from xts_torch.study.networks import MODELS
from xts_torch.synthetic.dataset import SyntheticTSDataset
from xts_torch.synthetic.presets import PRESETS
from xts_torch.synthetic.registry import list_components

Dataset = SyntheticTSDataset | RecordedTSDataset
_NO_AUDIT = (
    "An audit compares series with and without their features, and recorded data has no such "
    "twins. Plant a feature in it with the signal `recordings`, and audit that task."
)


def run(args: Namespace) -> int:
    from xts_torch.study.folder import StudyFolder
    from xts_torch.study.plan import Study
    from xts_torch.study.runner import run_in_folder, tuned

    path = find_file(args.study)
    folder = StudyFolder(args.out or Path("runs", path.stem))
    read = partial(Study.read, path, args.seeds, args.n_samples, args.rescore, args.add)
    study = read(folder.has_v1_defaults)
    if study.file.published and (args.add or args.rescore) and not args.dry_run:
        folder.unpack(study.file.published)
        study = read(folder.has_v1_defaults)
    cells = study.cells(args.datasets, args.models)
    if args.dry_run:
        study = tuned(study, folder)
        for cell in cells:
            print(f"{cell}: {folder.status(study, cell)}")
        return 0

    study, failures, processes = run_in_folder(study, cells, folder, args.device, args.overwrite)
    if processes.rank > 0:  # a failing rank would make torchrun stop the first before it reports
        return 0
    results, remarks = folder.join(study)
    if results:
        print(f"Wrote scores.csv, attributions.png and report.html to {folder.path}\n\n{results}")
    for problem in (*remarks, *failures):
        print(f"xts: {problem}", file=sys.stderr)
    return int(bool(failures))


def assess(args: Namespace) -> int:
    from xts_torch.evaluation.comparison import assess as run_assess
    from xts_torch.results import storage

    out = args.out or Path("runs", args.test.stem)
    for name in (storage.SCORES, storage.MANIFEST, storage.ATTRIBUTIONS, storage.REPORT):
        _require_free(out / name, args)
    model, test, donors, options = _model_and_data(args)
    options |= {"n_samples": args.n_samples, "domain": args.domain}
    results = run_assess(model, test, args.methods, donors=donors, **options)
    storage.write(out, results.files(**{storage.REPORT: results.page(out.resolve().name)}))
    print(f"{results}\n\nWrote the scores, the maps and {storage.REPORT} to {out}")
    return 0


def diagnose(args: Namespace) -> int:
    from xts_torch.diagnosis.diagnose import diagnose as run_diagnose

    _require_free(out := args.out or Path(f"{args.test.stem}.html"), args)
    model, test, donors, options = _model_and_data(args)
    if donors is not None and set(test.classes) <= set(donors.classes):
        test = test.with_classes(donors.classes)
    old = _read_for_model(args.compared_with, args) if args.compared_with else None
    diagnosis = run_diagnose(model, test, compared_with=old, **options)
    diagnosis.report(out)
    print(f"{diagnosis}\n\nWrote {out}")
    return 0


def explain(args: Namespace) -> int:
    from xts_torch.evaluation.explanation import explain as run_explain

    _require_free(out := args.out or Path(f"{args.test.stem}-{args.sample}.png"), args)
    model, test, donors, options = _model_and_data(args)
    if not 0 <= args.sample < len(test):
        raise ValueError(f"--sample: expected 0 to {len(test) - 1}, got {args.sample}")
    options |= {"method": args.method, "towards": args.towards}
    donors = donors and donors.with_channels_of(test, "donors")
    explanation = run_explain(model, test[args.sample], donors=donors or test, **options)
    _write_figure(explanation.plot(), out)
    print(f"{explanation}\n\nWrote {out}")
    return 0


def _model_and_data(
    args: Namespace,
) -> tuple[Any, RecordedTSDataset, RecordedTSDataset | None, dict[str, Any]]:
    """Return the model, the series to explain, the donors, and how to run the model."""
    from xts_torch.study.training import load_or_train

    donors = _read_for_model(args.donors, args) if args.donors else None
    model, test, donors = load_or_train(args, _read_for_model(args.test, args), donors)
    outputs = args.outputs[0] if len(args.outputs or ()) == 1 else args.outputs
    return model, test, donors, {"seed": args.seed, "device": args.device, "outputs": outputs}


def _read_for_model(path: Path, args: Namespace) -> RecordedTSDataset:
    real: dict[str, Any] = {"classes": []} if args.output in ("regression", "forecast") else {}
    return read_recorded(path, args, **real)


def _require_free(path: Path, args: Namespace) -> None:
    if path.exists() and not args.overwrite:
        raise FileExistsError(f"{path} exists; choose another --out, or pass --overwrite")


def _write_figure(figure: Any, path: Path) -> None:
    from xts_torch.plots.canvas import render

    with atomic(path) as draft:
        draft.write_bytes(render(figure, path.suffix.removeprefix(".") or "png"))


def report(args: Namespace) -> int:
    from xts_torch.results.storage import REPORT
    from xts_torch.study.folder import StudyFolder

    results, remarks = StudyFolder(args.folder).join()
    for remark in remarks:
        print(f"xts: {remark}", file=sys.stderr)
    if results is None:
        raise FileNotFoundError(f"{args.folder} has no finished cell yet")
    print(f"Wrote {args.folder / REPORT}")
    return 0


def audit(args: Namespace) -> int:
    from xts_torch.evaluation.audit import audit as run_audit

    def verdict(dataset: Dataset) -> object:
        return run_audit(dataset) if isinstance(dataset, SyntheticTSDataset) else _NO_AUDIT

    datasets = _datasets(args, only_one=False)
    if not any(isinstance(dataset, SyntheticTSDataset) for dataset in datasets.values()):
        raise ValueError(f"{args.source}: {_NO_AUDIT}")
    print("\n\n".join(f"{name}\n{verdict(dataset)}" for name, dataset in datasets.items()))
    return 0


def plot(args: Namespace) -> int:
    from xts_torch.plots.data import plot_components, plot_recorded

    name, data, out = _one_dataset(args, ".png")
    if isinstance(data, SyntheticTSDataset) and "twin" not in data.fields:
        x, _, masks = data[:3]  # a process has no components; the mask is its last output's
        data = RecordedTSDataset(x, None, mask=masks[:, -1], data_format=data.data_format)
    figure = plot_components(data) if isinstance(data, SyntheticTSDataset) else plot_recorded(data)
    _write_figure(figure, out)
    print(f"Wrote samples of {name} to {out}")
    return 0


def generate(args: Namespace) -> int:
    name, dataset, out = _one_dataset(args, ".npz")
    if not isinstance(dataset, SyntheticTSDataset):
        raise ValueError(f"{name} is recorded data, so there is nothing to generate")
    x, y, mask = (column.numpy() for column in dataset[:])
    columns: dict[str, Any] = {"X": x, "y": y, "mask": mask}
    if "decoy_mask" in dataset.fields:
        columns["decoy_mask"] = dataset["decoy_mask"].numpy()
    with atomic(out) as draft, draft.open("wb") as file:
        np.savez(file, **columns)
    others = " and ".join(list(columns)[1:])
    print(f"Wrote X {x.shape}, {others} of {name} (seed {dataset.seed}) to {out}")
    return 0


def list_names(args: Namespace) -> int:
    topics = [args.topic] if args.topic else _TOPICS
    for topic in topics:
        print(f"{topic}:", *(f"  {line}" for line in _TOPICS[topic]()), "", sep="\n")
    return 0


def read_recorded(path: Path, args: Namespace, **more: Any) -> RecordedTSDataset:
    """Read a file with the keywords that were given as flags."""
    normalization = args.normalization or "none"
    return RecordedTSDataset.from_file(path, normalization=normalization, **args.table | more)


def _datasets(args: Namespace, only_one: bool) -> dict[str, Dataset]:
    if (path := Path(args.source)).suffix.casefold() in SUFFIXES:
        return {path.stem: read_recorded(path, args)}
    if stated := args.table:
        raise ValueError(f"--{next(iter(stated)).replace('_', '-')} is for a file of recorded data")
    tasks = load_source(args.source, first=only_one and args.name is None)
    names = tasks if args.name is None else [choose("data set", args.name, tasks)]

    def dataset(task: Task) -> Dataset:
        if isinstance(task, RecordedTask):
            return task.test if args.split == "test" else task.train
        seed = (task.random_state or 0) if args.seed is None else args.seed
        task = task.changed(normalization=args.normalization or task.normalization)
        return SyntheticTSDataset(task, args.n_samples, seed=seed, split=args.split)

    return {name: dataset(tasks[name]) for name in names}


def _one_dataset(args: Namespace, suffix: str) -> tuple[str, Dataset, Path]:
    datasets = _datasets(args, only_one=True)
    if len(datasets) > 1:
        raise ValueError(f"{args.source}: choose a data set with --name: {', '.join(datasets)}")
    _require_free(out := args.out or Path(Path(args.source).stem + suffix), args)
    [(name, dataset)] = datasets.items()
    return name, dataset, out


def _described(name: str, function: Callable[..., Any], skip: int = 0) -> str:
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    shown = [p.name if p.default is p.empty else f"{p.name}={p.default!r}" for p in parameters]
    summary = (inspect.getdoc(function) or "").partition("\n")[0]
    return f"{name}({', '.join(shown)})\n      {summary}"


def _presets() -> list[str]:
    datasets = {name: SyntheticTSDataset(name, seed=0) for name in PRESETS}
    return [
        f"{name:<28}{f'{len(data.classes)} classes' if data.classes else 'a forecast'}, "
        f"{data.n_channels} x {data.n_timesteps} steps"
        for name, data in datasets.items()
    ]


def _methods() -> list[str]:
    from xts_torch.attribution.registry import METHODS

    return [_described(name, method.run, skip=1) for name, method in METHODS.items()]


def _metrics() -> list[str]:
    lines = []
    for name, metric in METRICS.items():
        shown = ", ".join(f"{k}={v!r}" for k, v in metric.defaults.items() if k not in metric.fixed)
        better = "Higher" if metric.higher_is_better else "Lower"
        lines.append(f"{name}({shown})\n      {metric.summary} {better} is better.")
    return lines


_TOPICS: dict[str, Callable[[], list[str]]] = {
    "components": lambda: [_described(*component) for component in list_components().items()],
    "presets": _presets,
    "methods": _methods,
    "metrics": _metrics,
    "models": lambda: [_described(name, model, skip=2) for name, model in MODELS.items()],
    "files": lambda: list(shipped_files()),
}
