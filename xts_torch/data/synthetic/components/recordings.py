"""A signal from users' own recordings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, get_args
from weakref import WeakValueDictionary

from pydantic import Field
from torch import Tensor

from xts_torch.core.errors import DefinitionError, choose, collect_warnings, located
from xts_torch.core.schema import Index, Positive, known_keys, parse
from xts_torch.core.streams import Stream
from xts_torch.core.tensors import as_tensor
from xts_torch.data.recorded.arrays import recording_of
from xts_torch.data.recorded.dataset import Missing, RecordedTSDataset
from xts_torch.data.recorded.files import is_table, read_file
from xts_torch.data.recorded.layout import Columns, TableLayout
from xts_torch.data.recorded.recording import Recording, complete_series, content_hash
from xts_torch.data.recorded.text import file_hash
from xts_torch.data.synthetic.pool import RecordingPool, find
from xts_torch.data.synthetic.registry import declare_component
from xts_torch.data.synthetic.window import Window

_LAYOUT = ("label", "id", "time", "header", "skip_rows")
_HOLDOUT = {"train": 0.6, "val": 0.2, "test": 0.2}
# Every class names the same source.
_LOADED: WeakValueDictionary[str, RecordingPool] = WeakValueDictionary()


def _file(source: Any) -> tuple[Path, str]:
    """Return a file's path and hash; `to_config` writes both, and the hash then has to hold."""
    given = (
        known_keys("key", source, ("path", "sha256"))
        if isinstance(source, Mapping)
        else {"path": source}
    )
    path = find(parse(Path, given.get("path"), "path"))
    if not path.is_file():
        raise DefinitionError(f"there is no file {path}")
    if given.get("sha256", sha256 := file_hash(path)) != sha256:
        raise DefinitionError(f"{path} has changed since this was written; drop sha256 to use it")
    return path, sha256


def _in_memory(source: Any, layout: TableLayout | None, missing: str) -> Recording:
    if isinstance(source, RecordedTSDataset):
        return source.apart()
    if layout is not None:
        from xts_torch.data.recorded.frames import read_frame  # pandas loads slowly

        return read_frame(source, layout, None, missing, at_gaps=True)
    if isinstance(source, list | tuple) and len({as_tensor(one).shape for one in source}) > 1:
        return recording_of(source, None, None, "source")
    values = as_tensor(source)
    return recording_of(values[(None,) * (3 - values.ndim)], None, None, "source")


def _load(params: dict[str, Any]) -> dict[str, Any]:
    """Replace `source` by the recordings themselves."""
    source, holdout = params["source"], params["holdout"] or _HOLDOUT
    if params["columns"] and params["channels"]:
        raise DefinitionError("expected channels or its other name, columns; got both")
    columns = params["columns"] or params["channels"]
    missing = choose("treatment", params["missing"] or "error", get_args(Missing))
    stated = {key: params[key] for key in _LAYOUT if params[key] is not None}
    # In one order, since a dump of the definition may sort the keys.
    holdout = dict(
        sorted(holdout.items(), key=lambda item: ([*_HOLDOUT, item[0]].index(item[0]), item[0]))
    )
    with located("source"):
        path, sha256 = _file(source) if isinstance(source, str | Path | Mapping) else (None, "")
        key = repr((path, sha256, columns, stated, missing, params["standardize"], holdout))
        if path and (known := _LOADED.get(key)):
            return params | {"source": known}
        has_names = params["channels"] or any(isinstance(k, str) for k in columns or ())
        by_column = is_table(path) if path else hasattr(source, "iloc") and (stated or has_names)
        if by_column and columns:  # one step a row, whose label is not needed
            stated |= {"channels": columns, "label": None}
        layout = TableLayout.parse(stated)
        with collect_warnings(), located(file=path or ""):
            if path:
                recording = read_file(path, layout, None, missing, at_gaps=True)[0]
            else:
                recording = _in_memory(source, layout if by_column else None, missing)
            complete_series(recording, missing, "sample {}".format)
    if not path:
        x, lengths = recording.cut(recording.values, recording.lengths.max()), recording.lengths
        unequal = {"length": as_tensor(lengths)} if lengths.min() < lengths.max() else {}
        sha256 = content_hash({"x": x.float(), **unequal})
    if columns and not by_column:
        among = Annotated[Index, Field(lt=len(recording.values))]
        chosen = list(parse(tuple[among, ...], columns, "columns"))
        recording = recording.changed(values=recording.values[chosen])
    _LOADED[key] = pool = RecordingPool(recording, params["standardize"], holdout, path, sha256)
    return params | {"source": pool}


@declare_component(prepare=_load)
def recordings(
    window: Window,
    source: Any,
    *,
    columns: Columns | None = None,
    standardize: bool = True,
    holdout: dict[str, Positive] | None = None,
    channels: Columns | None = None,
    label: Any = None,
    id: Any = None,
    time: Any = None,
    header: bool | None = None,
    skip_rows: int | None = None,
    missing: str | None = None,
) -> Tensor:
    """A random stretch of your own recordings; no two splits share a point.

    Args:
        source: An array `(N, C, T)` or `(C, T)`, a `RecordedTSDataset`, a file that it reads, or a
            pandas table. Labels are ignored. No stretch crosses a gap in a table's `time`.
        channels: For a table with one step a row, the columns that hold the values. For any other
            source, the numbers of the channels to keep.
        columns: Another name for `channels`.
        label: A column to set aside, in a table with one series a row.
        standardize: Give each channel mean 0 and deviation 1, as measured on the first split.
        holdout: Each split's share, by default train 0.6, val 0.2 and test 0.2. It divides whole
            recordings, or blocks of them if there are fewer than splits.
    """
    stream = window._next()
    if len(source.values) == 1:  # each channel that it fills gets a stretch of its own
        return source.draw(stream, window._split, len(window.t)).squeeze(2)  # type: ignore[no-any-return]
    together = Stream(stream.keys[:, 0], stream.name)
    return source.draw(together, window._split, len(window.t))  # type: ignore[no-any-return]
