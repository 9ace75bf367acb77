"""How a table holds its series, as the user states it."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator
from typing_extensions import Self

from xts_torch.core.errors import DefinitionError, choose
from xts_torch.core.schema import Count, Index, Schema, any_case, plain

LABELS = ("label", "labels", "class", "target", "y")
Column = str | int
WindowLabel = Literal["uniform", "majority", "max", "last", "per_step"]
Columns = Annotated[
    tuple[Any, ...],
    Field(min_length=1),
    BeforeValidator(lambda v: [v] if isinstance(v := plain(v), str | int) else v),
]


class TableLayout(Schema):
    """See `RecordedTSDataset.from_frame` and `from_file`."""

    label: Any = None
    id: Columns | None = None
    time: Any = None
    channels: Columns | None = None
    mask: Any = None
    window: Count | None = None
    stride: Count | None = None
    window_label: Annotated[WindowLabel, any_case("window_label", WindowLabel)] | None = None
    horizon: Count | None = None
    max_gap: Any = None
    header: bool | None = None
    skip_rows: Index = 0

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key, needed, why in (
            ("time", "channels", "the columns that hold the values"),
            ("mask", "channels", "the columns that hold the values"),
            ("max_gap", "channels", "the columns that hold the values"),
            ("stride", "window", "its length in steps"),
            ("horizon", "window", "the steps that the forecast may look at"),
            ("horizon", "label", "the column to forecast"),
        ):
            if getattr(self, key) is not None and getattr(self, needed) is None:
                raise DefinitionError(f"{key} needs {needed}= too, with {why}")
        if self.channels is None and (self.horizon or self.window_label == "per_step"):
            raise DefinitionError("a label for each step needs one step a row; give channels= too")
        return self

    @property
    def aside(self) -> set[Any]:
        """The columns that hold no values."""
        return {self.label, self.time, self.mask, *(self.id or ())} - {None, *(self.channels or ())}

    def placed(self, names: Sequence[Any]) -> "TableLayout":
        """Return the same with each column as its position among `names`."""
        places: dict[str, Any] = {}
        for key in ("label", "id", "time", "channels", "mask"):
            if isinstance(given := getattr(self, key), tuple) and key in ("id", "channels"):
                places[key] = tuple(_position(column, names) for column in given)
                if len(set(places[key])) < len(given):
                    raise DefinitionError("a column is listed twice", (key,))
            elif given is not None:
                places[key] = _position(given, names)
        return self.model_copy(update=places)


def _position(column: Any, names: Sequence[Any]) -> int:
    """Find a column by its name, in any letter case, or else by its position."""
    spelled, text = [str(name) for name in names], str(column).strip()
    if text not in spelled and text.removeprefix("-").isdecimal():
        if not -len(names) <= int(text) < len(names):
            raise DefinitionError(f"there is no column {text}; the table has {len(names)}")
        return int(text) % len(names)
    shown = (
        spelled
        if len(spelled) < 40 or text.casefold() in map(str.casefold, spelled)
        else [*spelled[:20], *spelled[-20:]]
    )
    name = choose("column", str(column), shown)
    if spelled.count(name) > 1:
        raise DefinitionError(f"the header has the column {name!r} twice; rename one")
    return spelled.index(name)
