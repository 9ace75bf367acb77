"""Components from a user's own values, NumPy generator or recordings."""

import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args, get_type_hints
from weakref import WeakValueDictionary

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from xts_torch.core.errors import DefinitionError, choose, collect_warnings, located
from xts_torch.core.schema import Index, Positive, known_keys, name_of, parse
from xts_torch.core.streams import Stream
from xts_torch.core.tensors import as_tensor, send
from xts_torch.data.layout import Columns, TableLayout
from xts_torch.data.recording import Recording, complete_series, content_hash
from xts_torch.synthetic.distributions import Bounded
from xts_torch.synthetic.pool import RecordingPool, find
from xts_torch.synthetic.registry import Window, declare_component, register_component

Generator = TypeVar("Generator", bound=Callable[..., Any])

_SUPPLIED = ("n_timesteps", "rng", "length")
_LAYOUT = ("label", "id", "time", "header", "skip_rows")
_HOLDOUT = {"train": 0.6, "val": 0.2, "test": 0.2}
# Every class names the same source.
_LOADED: WeakValueDictionary[str, RecordingPool] = WeakValueDictionary()


def _generate(window: Window, generator: Callable[..., Any], params: Mapping[str, Any]) -> Tensor:
    """Call a NumPy generator once for each series: the one path that loops over samples."""
    drawn = {name: value for name, value in params.items() if isinstance(value, Tensor)}
    columns = torch.broadcast_tensors(window._next().bits(1), window.length, *drawn.values())
    rows = list(zip(*(column.flatten().tolist() for column in columns), strict=True))
    series = np.zeros((len(rows), len(window.t)))
    for row, (seed, length, *draws) in zip(series, rows, strict=True):
        rng = np.random.RandomState(divmod(seed % 2**64, 2**32))
        arguments = {**params, **dict(zip(drawn, draws, strict=True))}
        values = np.asarray(
            generator(n_timesteps=window.n_timesteps, rng=rng, length=int(length), **arguments),
            dtype=float,
        )
        if values.shape != (length,) or not np.isfinite(values).all():
            raise ValueError(
                f"the generator {name_of(generator)} must return {length:.0f} finite values, got "
                f"shape {values.shape} with {np.sum(~np.isfinite(values))} NaN or infinite"
            )
        row[: int(length)] = values
    batch = torch.from_numpy(series).to(window.t.dtype).view(*columns[0].shape[:-1], -1)
    return send(batch, window.t.device)


def _own_parameters(generator: Callable[..., Any]) -> list[inspect.Parameter]:
    return [p for p in inspect.signature(generator).parameters.values() if p.name not in _SUPPLIED]


def _check_manual(params: Mapping[str, Any], shortest: int, longest: int) -> None:
    extra = dict(params)
    values = extra.pop("values")
    generator = extra.pop("generator")
    if values is not None or generator is None:
        known_keys("parameter of manual", extra, ("values", "generator"))
    if (values is None) == (generator is None):
        raise DefinitionError("expected either values or a generator")
    if generator is not None:
        try:
            inspect.signature(generator).bind(**dict.fromkeys(_SUPPLIED), **extra)
        except TypeError as error:
            raise DefinitionError(
                f"expected a function (n_timesteps, rng, length, **params): {error}", ("generator",)
            ) from None
    elif not shortest == longest == len(values):
        steps = shortest if shortest == longest else f"{shortest} to {longest}"
        raise DefinitionError(
            f"expected one value for each of the window's {steps} steps, got {len(values)}",
            ("values",),
        )


@register_component(check=_check_manual)
def manual(
    window: Window,
    values: tuple[Bounded, ...] | None = None,
    generator: Callable[..., Any] | None = None,
    **params: Any,
) -> Tensor:
    """Fixed values, or a NumPy function (n_timesteps, rng, length, **params) run per series.

    Args:
        values: One value for each step of the window.
        generator: In place of `values`, a function that returns `length` values as a NumPy array.
    """
    if generator is not None:
        return _generate(window, generator, params)
    return send(torch.tensor(values, dtype=window.t.dtype, device="cpu"), window.t.device)


def register_component_generator(
    name: str | None = None, component_type: str = "both", **default_overrides: Any
) -> Callable[[Generator], Generator]:
    """Declare a component from a NumPy function `(n_timesteps, rng, length, **params)`.

    The function runs once for each series, which is slow; `register_component` declares a
    vectorised one. As in xaitimesynth, the factory appears in the function's module.

    Args:
        name: The component's name; by default the function's, without `generate_`.
        component_type: Has no effect, since every component serves as a signal and as a feature.
        **default_overrides: Other defaults for the function's parameters.
    """

    def declare(generator: Generator) -> Generator:
        own = {p.name: p for p in _own_parameters(generator) if p.kind is not p.VAR_KEYWORD}
        for key, default in known_keys("parameter", default_overrides, own).items():
            own[key] = own[key].replace(default=default)

        def shape(window: Window, **params: Any) -> Tensor:
            return _generate(window, generator, params)

        # `shape` takes on the generator's identity, from which the registry reads the rest.
        first = inspect.Parameter("window", inspect.Parameter.POSITIONAL_ONLY)
        shape.__signature__ = inspect.Signature([first, *own.values()])  # type: ignore[attr-defined]
        shape.__annotations__ = get_type_hints(generator)
        shape.__module__ = generator.__module__
        shape.__doc__ = generator.__doc__
        label = name or generator.__name__.removeprefix("generate_")
        setattr(sys.modules[generator.__module__], label, register_component(name=label)(shape))
        return generator

    return declare


def _file(source: Any) -> tuple[Path, str]:
    """Return a file's path and hash; `to_config` writes both, and the hash then has to hold."""
    from xts_torch.data.cells import file_hash  # pandas loads slowly

    written = source if isinstance(source, Mapping) else {"path": source}
    given = known_keys("key", written, ("path", "sha256"))
    path = find(given.get("path"))
    if given.get("sha256", sha256 := file_hash(path)) != sha256:
        raise DefinitionError(f"{path} has changed since this was written; drop sha256 to use it")
    return path, sha256


def _in_memory(source: Any, layout: TableLayout | None, missing: str) -> Recording:
    from xts_torch.data.files import recording_of
    from xts_torch.data.frames import read_frame
    from xts_torch.data.recorded import RecordedTSDataset

    if isinstance(source, RecordedTSDataset):
        return source.apart()
    if layout is not None:
        return read_frame(source, layout, None, missing, at_gaps=True)
    if isinstance(source, list | tuple) and len({as_tensor(one).shape for one in source}) > 1:
        return recording_of(source, None, None, "source")
    values = as_tensor(source)
    return recording_of(values[(None,) * (3 - values.ndim)], None, None, "source")


def _load(params: dict[str, Any]) -> dict[str, Any]:
    """Replace `source` by the recordings themselves."""
    from xts_torch.data.files import is_table, read_file
    from xts_torch.data.recorded import Missing

    source = params["source"]
    holdout = params["holdout"] or _HOLDOUT
    channels = params["channels"]
    missing = choose("treatment", params["missing"] or "error", get_args(Missing))
    stated = {key: params[key] for key in _LAYOUT if params[key] is not None}
    # In one order, since a dump of the definition may sort the keys.
    holdout = dict(
        sorted(holdout.items(), key=lambda item: ([*_HOLDOUT, item[0]].index(item[0]), item[0]))
    )
    with located("source"):
        path, sha256 = _file(source) if isinstance(source, str | Path | Mapping) else (None, "")
        key = repr((path, sha256, channels, stated, missing, params["standardize"], holdout))
        if path and (known := _LOADED.get(key)):
            return params | {"source": known}
        by_column = is_table(path) if path else hasattr(source, "iloc") and (stated or channels)
        if by_column and channels:  # one step a row, whose label is not needed
            stated |= {"channels": channels, "label": None}
        layout = TableLayout.parse(stated)
        with collect_warnings(), located(file=path or ""):
            if path:
                recording = read_file(path, layout, None, missing, at_gaps=True)[0]
            else:
                recording = _in_memory(source, layout if by_column else None, missing)
            complete_series(recording, missing, "sample {}".format)
    if not path:
        x = recording.cut(recording.values, recording.lengths.max())
        lengths = recording.lengths
        unequal = {"length": as_tensor(lengths)} if lengths.min() < lengths.max() else {}
        sha256 = content_hash({"x": x.float(), **unequal})
    if channels and not by_column:
        among = Annotated[Index, Field(lt=len(recording.values))]
        chosen = list(parse(tuple[among, ...], channels, "channels"))
        recording = recording.changed(values=recording.values[chosen])
    _LOADED[key] = pool = RecordingPool(recording, params["standardize"], holdout, path, sha256)
    return params | {"source": pool}


@declare_component(prepare=_load)
def recordings(
    window: Window,
    source: Any,
    *,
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
