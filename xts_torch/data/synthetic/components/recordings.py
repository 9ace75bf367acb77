"""A signal from users' own recordings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any
from weakref import WeakValueDictionary

from pydantic import Field
from torch import Tensor

from xts_torch.data.recorded.dataset import RecordedTSDataset
from xts_torch.data.recorded.formats import READERS, read_file
from xts_torch.data.recorded.layout import Columns, TableLayout
from xts_torch.data.recorded.loading import Loading
from xts_torch.data.recorded.raw import RawSeries, file_hash, pad_steps, raw_series_of
from xts_torch.data.recorded.recording import Recording
from xts_torch.data.recorded.source import completed, content_hash
from xts_torch.data.recorded.tables import with_named_index
from xts_torch.data.synthetic.pool import RecordingPool, find
from xts_torch.data.synthetic.registry import declare_component
from xts_torch.data.synthetic.window import Window
from xts_torch.streams import Stream
from xts_torch.support.errors import DefinitionError, located
from xts_torch.support.schema import Index, Positive, known_keys, parse
from xts_torch.support.tensors import as_tensor
from xts_torch.support.validity import collect_warnings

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


def _array(source: Any) -> RawSeries:
    if isinstance(source, RecordedTSDataset):
        x = source.columns(["x"], slice(None))["x"]
        return RawSeries(x.numpy().copy(), lengths=source["length"])
    if isinstance(source, list | tuple) and len({as_tensor(one).shape for one in source}) > 1:
        return raw_series_of(source, None, None, "source")
    values = as_tensor(source)
    return raw_series_of(values[(None,) * (3 - values.ndim)], None, None, "source")


def _load(params: dict[str, Any]) -> dict[str, Any]:
    """Replace `source` by the recordings themselves."""
    source, holdout = params["source"], params["holdout"] or _HOLDOUT
    if params["columns"] and params["channels"]:
        raise DefinitionError("expected channels or its other name, columns; got both")
    columns = params["columns"] or params["channels"]
    stated = {key: params[key] for key in _LAYOUT if params[key] is not None}
    loading = Loading(missing=params["missing"] or "error")
    with located("source"):
        path, raw = None, None
        if isinstance(source, str | Path | Mapping):
            path, sha256 = _file(source)
        else:
            if hasattr(source, "columns") and (stated or params["channels"] or _has_names(columns)):
                table = TableLayout.parse(stated | {"channels": columns})
                frame = with_named_index(source, table)
                raw, columns = _series(loading, (frame, table.placed(list(frame))), table), None
            batch = completed(raw := raw or _array(source), loading.missing)
            sha256 = content_hash({"x": batch.x, **batch.extras})
    # In one order, since a dump of the definition may sort the keys.
    holdout = dict(
        sorted(holdout.items(), key=lambda item: ([*_HOLDOUT, item[0]].index(item[0]), item[0]))
    )
    key = repr((path, sha256, columns, stated, loading.missing, params["standardize"], holdout))
    if (pool := _LOADED.get(key)) is None:
        with collect_warnings(), located(file=path or ""):
            if path:
                is_table = path.suffix.casefold() not in READERS
                table = TableLayout.parse(stated | {"channels": columns if is_table else None})
                raw, columns = (
                    _series(loading, read_file(path, table), table),
                    None if is_table else columns,
                )
            assert raw is not None
            x = completed(raw, loading.missing).x
            if columns:
                among = Annotated[Index, Field(lt=x.shape[1])]
                x = x[:, list(parse(tuple[among, ...], columns, "columns"))]
        lengths = [x.shape[2]] * len(x) if raw.lengths is None else as_tensor(raw.lengths).tolist()
        _LOADED[key] = pool = RecordingPool(
            x, lengths, params["standardize"], holdout, path, sha256
        )
    return params | {"source": pool}


def _has_names(columns: Any) -> bool:
    return any(isinstance(column, str) for column in columns or ())


def _series(loading: Loading, given: Any, table: TableLayout) -> RawSeries:
    """Return the series of a file or a frame. A gap in time begins a new one."""
    if isinstance(given, RawSeries):
        return given
    if table.channels:  # whose label is not needed
        given = given[0], given[1].model_copy(update={"label": None})
    read = loading.read_table(given, table, windows=True)
    if isinstance(read, Recording):
        lengths = read.lengths(read.breaks)
        return RawSeries(pad_steps(read.values, lengths), lengths=lengths)
    n, _, n_steps = read.x.shape
    if not table.is_stated and n > n_steps and len(set(read.labels)) > n / 2:
        raise DefinitionError(
            "the first column holds no labels, so time seems to run down the rows; name the "
            "channels in columns"
        )
    return read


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
        standardize: Give each channel mean 0 and deviation 1, over all the recordings.
        holdout: Each split's share, by default train 0.6, val 0.2 and test 0.2. It divides whole
            recordings, or blocks of them if there are fewer than splits.
    """
    stream = window._next()
    if len(source.values) == 1:  # each channel that it fills gets a stretch of its own
        return source.draw(stream, window._split, len(window.t)).squeeze(2)  # type: ignore[no-any-return]
    together = Stream(stream.keys[:, 0], stream.name)
    return source.draw(together, window._split, len(window.t))  # type: ignore[no-any-return]
