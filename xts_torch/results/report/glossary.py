"""One line on each metric, reference and preset that a report shows."""

from functools import cache
from typing import Any

from xts_torch.attribution.registry import METHODS
from xts_torch.results.migration import FAITHFULNESS_V1
from xts_torch.results.record import Record
from xts_torch.results.storage import as_json
from xts_torch.synthetic.presets import PRESETS, describe, preset

_CEILING = "The score of a greedy search, which version 0.1 stored beside the methods."


def metric_line(record: Record, metric: str) -> str:
    """Say what a metric measures."""
    if metric == FAITHFULNESS_V1:
        return "Faithfulness as version 0.1 measured it, on twelve stretches of each channel."
    declared = record.declaration(metric)
    return (declared and declared.summary) or "A metric of your own."


def reference_lines(record: Record) -> dict[str, str]:
    """Say what each reference is, and the ceiling."""
    lines = {
        label: str(METHODS[name].run.__doc__).partition("\n")[0].replace("`", "")
        for run in record.runs
        for label in run.references
        if (name := run.methods.get(label, {}).get("method")) in METHODS
    }
    return lines | ({record.ceiling: _CEILING} if record.ceiling else {})


def preset_lines(record: Record) -> dict[str, str]:
    """Say what each data set is that was made from a preset."""
    lines = {}
    for run in record.runs:
        stored = (
            (run.model_extra or {}).get("definition")
            or (run.model_extra or {}).get("original_dataset")
            or run.dataset
        )
        if isinstance(stored, dict) and "n_timesteps" in stored:
            for name in (name for name in PRESETS if _parts(stored) == _parts_of_preset(name)):
                lines[run.dataset if isinstance(run.dataset, str) else name] = describe(name)
    return lines


def _parts(definition: dict[str, Any]) -> Any:
    return definition.get("classes"), definition.get("process")


@cache
def _parts_of_preset(name: str) -> Any:
    return _parts(as_json(preset(name).to_config()))
