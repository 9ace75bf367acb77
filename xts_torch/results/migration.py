"""Bring the settings that any release stored up to date. Nothing is taken away."""

import re
from collections.abc import Mapping
from typing import Any

import pandas as pd

from xts_torch.metrics.registry import BY_FUNCTION, METRICS, Metric
from xts_torch.predict.outputs import KINDS, Logits
from xts_torch.synthetic.migration import migrated_definition

_CEILING = "ceiling"
_FAITHFULNESS_V1 = "faithfulness_v1"
_RETIRED = {
    _CEILING: "The score of a greedy search, which version 0.1 stored beside the methods.",
    _FAITHFULNESS_V1: "Faithfulness as version 0.1 measured it, on 12 stretches of each channel.",
}
# The defaults of version 0.1 that have changed since. A study that it began keeps them.
V1_DEFAULT_METRICS = ("auc_pr_norm", "rma", "ds_zero")
V1_NORMALIZATION = "zscore"
V1_SIGN = "abs"
_V2_INTERVALS = "The brackets hold a 95% interval, which is wide if series are few."
_NO_CONTROL = (
    "Version 0.2 made this diagnosis. Its transfer had no control, so a finding may only show that "
    "the model reacts to spliced series. Diagnose the model again before you rely on it."
)
_V1_OPTIONS: dict[str, dict[str, Any]] = {
    "occlusion": {"window": 1},
    "integrated_gradients": {"n_steps": 50},
    "dynamask": {"area": 0.5},
    "extremal_mask": {"loss": None},
    **{name: {"start_at_one": True} for name in ("auc_pr", "auc_pr_norm")},
    **{name: {"normalize": True} for name in ("mae", "mse")},
}


def with_v1_defaults(entries: Mapping[str, dict[str, Any]], kind: str) -> dict[str, Any]:
    """Return a study's methods or metrics, with the options that version 0.1 would give them."""
    completed = {}
    for label, entry in entries.items():
        name = entry[kind].strip().casefold() if isinstance(entry[kind], str) else ""
        old = _V1_OPTIONS.get(BY_FUNCTION.get(name, name), {})
        given = {str(key).casefold() for key in entry}
        completed[label] = {k: v for k, v in old.items() if k not in given} | entry
    return completed


def from_v1(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of format 1 in format 2. What was implied then is now written out."""
    if key := list_key(settings):
        return {**settings, key: [from_v1(run) for run in settings[key]]}
    if "metrics" not in settings:
        return dict(settings)
    metrics = {}
    for label, options in settings["metrics"].items():
        name = options["metric"]
        fixed = METRICS[name].fixed if name in METRICS else {}
        implied = {} if "average" in options else _V1_OPTIONS.get(name, {})
        metrics[label] = {**fixed, **implied, **options}
    renamed = _renamed(settings)
    metrics = {
        renamed.get(k, k): v | {"metric": _FAITHFULNESS_V1} if k in renamed else v
        for k, v in metrics.items()
    }
    scales = {renamed.get(k, k): v for k, v in settings.get("scales", {}).items()}
    select = "stratified" if "sha256" in settings.get("definition", ()) else "first"
    changed = {"metrics": metrics, "v1_defaults": True} | ({"scales": scales} if scales else {})
    return {"select": select, **settings, **changed}


def _renamed(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return a new label for each that stood for the old faithfulness."""
    runs = settings[key] if (key := list_key(settings)) else [settings]
    entries = (entry for run in runs for entry in run.get("metrics", {}).items())
    return {
        label: f"{label}_v1" for label, options in entries if options["metric"] == "faithfulness"
    }


def scores_from_v1(scores: pd.DataFrame, settings: Mapping[str, Any]) -> pd.DataFrame:
    """Return a table of format 1 in format 2, given the settings as they were stored."""
    renamed = _renamed(settings)
    return scores.assign(metric=scores["metric"].replace(renamed)) if renamed else scores


def history_from_v1(history: pd.DataFrame) -> pd.DataFrame:
    """Return a callback's history of format 1 in format 2."""
    return scores_from_v1(history, {"metrics": {"faithfulness": {"metric": "faithfulness"}}})


def state_key(stored: str) -> str:
    """Return the key of a callback's state as this release writes it."""
    return stored.replace(f", {_CEILING!r}]", "]")


def metric_name(stored: str) -> str:
    """Return today's metric with the same direction, range and needs as a stored one."""
    return "faithfulness" if stored == _FAITHFULNESS_V1 else stored


def study_file(content: Any) -> Any:
    """Return the content of a study file, without the keys that no longer exist."""
    if not isinstance(content, Mapping):
        return content
    return {key: value for key, value in content.items() if str(key).casefold() != _CEILING}


def _from_v2(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the settings of format 2 in format 3."""
    if key := list_key(settings):
        return {**settings, key: [_from_v2(run) for run in settings[key]]}
    if "definition" in settings:
        settings = {**settings, "definition": migrated_definition(settings["definition"])}
    if not (old := settings.get("diagnosis")) or "account" in old:
        return settings
    unknown = dict.fromkeys(("removal", "share", "r2"))
    findings = [one | unknown | {"region": _part(one["region"])} for one in old["findings"]]
    firsts = {one["target"]: one["text"] for one in reversed(findings)}
    account = [one["text"] for one in findings if firsts[one["target"]] is one["text"]]
    account += [why for _, why in old["unexplained"]]
    if old["accuracy"] is not None:
        account.insert(0, f"The model's accuracy is {old['accuracy']:.2f}.")
    notes = [*old["notes"], *([_V2_INTERVALS] if findings else []), _NO_CONTROL]
    new = {"findings": findings, "r2": None, "account": account, "notes": notes, "table": []}
    return {**settings, "diagnosis": old | new}


def _part(region: Mapping[str, Any]) -> dict[str, Any]:
    if region["width"] is not None:
        return {"kind": "event", "width": region["width"], "channels": region["channels"]}
    return {"kind": "region", **{k: v for k, v in region.items() if k != "width"}}


def list_key(settings: Mapping[str, Any]) -> str | None:
    """Return the key that lists a study's cells or joined results; None for a single run."""
    return next((key for key in ("cells", "parts") if settings.get(key)), None)


def migrated(settings: Mapping[str, Any], format_version: int = 2) -> dict[str, Any]:
    """Return the settings as this release writes them."""
    if format_version == 1:
        settings = from_v1(settings)
    if format_version <= 2:
        settings = _from_v2(settings)
    if not (key := list_key(settings)):
        return _with_retired(_migrated_run(settings))
    runs = [_with_retired(_migrated_run(run)) for run in settings[key]]
    # The list at the top repeats each run's warnings under its name.
    repeated = tuple(f": {message}" for run in runs for message in run.get("warnings", ()))
    return {**settings, key: runs, "warning_records": _records(settings, repeated)}


def _with_retired(run: dict[str, Any]) -> dict[str, Any]:
    retired = {
        label: _RETIRED[options[kind]]
        for kind in ("method", "metric")
        for label, options in run.get(f"{kind}s", {}).items()
        if options.get(kind) in _RETIRED
    }
    return run | {"retired": retired} if retired else run


def _migrated_run(run: Mapping[str, Any]) -> dict[str, Any]:
    if "warning_records" in run:
        return {**run, "warning_records": _records(run)}
    # The first release had one reference, and did not list it.
    random = [k for k, options in run.get("methods", {}).items() if options["method"] == "random"]
    scales = dict(run.get("scales", {}))
    for label, options in run.get("metrics", {}).items():
        # These two kinds of entry were stored with a wrong direction, or too narrow a range.
        if "average" in options and (
            declared := METRICS.get(BY_FUNCTION.get(options["metric"], ""))
        ):
            scales[label] = {"higher_is_better": declared.higher_is_better}
        elif options.get("normalize") and (declared := METRICS.get(options["metric"])):
            scales[label] = Metric(label, declared, options).scale(
                KINDS[run.get("output", Logits.name)]
            )
    added = {
        "references": run.get("references", random),
        "scales": scales,
        "warning_records": _records(run),
    }
    return {**run, **{key: value for key, value in added.items() if value}}


def _records(settings: Mapping[str, Any], left_out: tuple[str, ...] = ()) -> list[dict[str, str]]:
    """Return a record for each of the `warnings`, which a user may also have edited."""
    known = {record["message"]: record for record in settings.get("warning_records", ())}
    return [
        known.get(message) or _as_record(message)
        for message in settings.get("warnings", ())
        if message in known or not message.endswith(left_out)
    ]


def _as_record(message: str) -> dict[str, str]:
    """Give a code to a warning that was stored as prose, where later work depends on it."""
    failed = re.match(r"the method (.*?) failed, so its scores are NaN", message, re.DOTALL)
    code, subject = ("failed", failed[1]) if failed else ("other", "")
    return {"code": code, "subject": subject, "message": message}
