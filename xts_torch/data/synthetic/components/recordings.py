"""A signal from users' own recordings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any
from weakref import WeakValueDictionary

from pydantic import BeforeValidator, Field
from torch import Tensor

from xts_torch.data.recorded.dataset import RecordedTSDataset
from xts_torch.data.recorded.formats import is_table, read_series
from xts_torch.data.recorded.raw import RawSeries, file_hash, raw_series_of
from xts_torch.data.recorded.source import completed, content_hash
from xts_torch.data.recorded.tables import read_columns
from xts_torch.data.synthetic.pool import RecordingPool, find
from xts_torch.data.synthetic.registry import declare_component
from xts_torch.data.synthetic.window import Window
from xts_torch.streams import Stream
from xts_torch.support.errors import DefinitionError, located
from xts_torch.support.schema import Index, Positive, known_keys, parse
from xts_torch.support.tensors import as_tensor

_Columns = Annotated[
    tuple[str | int, ...],
    Field(min_length=1),
    BeforeValidator(lambda given: [given] if isinstance(given, str | int) else given),
]
_HOLDOUT = {"train": 0.6, "val": 0.2, "test": 0.2}
_LOADED: WeakValueDictionary[str, RecordingPool] = (
    WeakValueDictionary()
)  # every class names the same source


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
        return RawSeries(source.as_source().tensors["x"].numpy().copy(), lengths=source["length"])
    if isinstance(source, list | tuple) and len({as_tensor(one).shape for one in source}) > 1:
        return raw_series_of(source, None, None, "source")
    values = as_tensor(source)
    return raw_series_of(values[(None,) * (3 - values.ndim)], None, None, "source")


def _load(params: dict[str, Any]) -> dict[str, Any]:
    """Replace `source` by the recordings themselves."""
    source, columns, holdout = params["source"], params["columns"], params["holdout"] or _HOLDOUT
    with located("source"):
        path, raw = None, None
        if isinstance(source, str | Path | Mapping):
            path, sha256 = _file(source)
        else:
            batch = completed(raw := _array(source), "error")
            sha256 = content_hash({"x": batch.x, **batch.extras})
    # In one order, since a dump of the definition may sort the keys.
    holdout = dict(
        sorted(holdout.items(), key=lambda item: ([*_HOLDOUT, item[0]].index(item[0]), item[0]))
    )
    key = repr((path, sha256, columns, params["standardize"], holdout))
    if (pool := _LOADED.get(key)) is None:
        with located(file=path or ""):
            if path and columns and is_table(path):
                raw, columns = read_columns(path, [str(name) for name in columns]), None
            raw = raw or _read(path)  # type: ignore[arg-type]
            x = completed(raw, "error").x
            if columns:
                among = Annotated[Index, Field(lt=x.shape[1])]
                x = x[:, list(parse(tuple[among, ...], columns, "columns"))]
        lengths = [x.shape[2]] * len(x) if raw.lengths is None else as_tensor(raw.lengths).tolist()
        _LOADED[key] = pool = RecordingPool(
            x, lengths, params["standardize"], holdout, path, sha256
        )
    return params | {"source": pool}


def _read(path: Path) -> RawSeries:
    try:
        raw = read_series(path)
    except DefinitionError as error:
        if not is_table(path):
            raise
        raise DefinitionError(
            f"{error.problem}. With time down the rows, name the channels in columns"
        ) from None
    n, _, n_steps = raw.x.shape
    if is_table(path) and n > n_steps and len(set(raw.labels)) > n / 2:
        raise DefinitionError(
            "the first column holds no labels, so time seems to run down the rows; name the "
            "channels in columns"
        )
    return raw


@declare_component(prepare=_load)
def recordings(
    window: Window,
    source: Any,
    *,
    columns: _Columns | None = None,
    standardize: bool = True,
    holdout: dict[str, Positive] | None = None,
) -> Tensor:
    """A random stretch of your own recordings; no two splits share a point.

    Args:
        source: An array `(N, C, T)` or `(C, T)`, a file that `RecordedTSDataset` reads, or a CSV
            with time down the rows. Labels are ignored.
        columns: The channels: their names in such a CSV, and otherwise their numbers.
        standardize: Give each channel mean 0 and deviation 1, over all the recordings.
        holdout: Each split's share, by default train 0.6, val 0.2 and test 0.2. It divides whole
            recordings, or blocks of them if there are fewer than splits.

    Returns:
        A component, for `add_signal`, `add_feature` or `add_decoy`.
    """
    stream = window._next()
    if len(source.values) == 1:  # each channel that it fills gets a stretch of its own
        return source.draw(stream, window._split, len(window.t)).squeeze(2)  # type: ignore[no-any-return]
    together = Stream(stream.keys[:, 0], stream.name)
    return source.draw(together, window._split, len(window.t))  # type: ignore[no-any-return]
