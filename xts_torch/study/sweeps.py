"""`vary`: one data set for each value of a parameter."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from xts_torch.core.errors import DefinitionError, choose, located
from xts_torch.core.schema import with_values

MAX_DATASETS = 1000
_PLACEHOLDER = re.compile(r"\$\{([^{}]*)\}")


def variants(name: str, entry: Any) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Yield the name, the entry without `vary`, and the values of each data set that it makes."""
    keys = [key for key in entry if key.casefold() == "vary"] if isinstance(entry, Mapping) else []
    if not keys:
        yield name, entry, {}
        return
    with located(name, keys[0]):
        lists = _checked(entry[keys[0]])
    rest = {key: value for key, value in entry.items() if key != keys[0]}
    for combination in itertools.product(*lists.values()):
        values = dict(zip(lists, combination, strict=True))
        yield with_values(name, values), rest, values


def _checked(vary: Any) -> dict[str, list[Any]]:
    if not isinstance(vary, Mapping) or not vary:
        raise DefinitionError("expected parameters with their values, as in {sigma: [0.5, 1, 2]}")
    lists = {key: values if isinstance(values, list) else [values] for key, values in vary.items()}
    if empty := [key for key, values in lists.items() if values in ([], [None])]:
        raise DefinitionError("expected at least one value", (empty[0],))
    if math.prod(map(len, lists.values())) > MAX_DATASETS:
        raise DefinitionError(f"over the limit of {MAX_DATASETS} data sets")
    return lists


class Placeholders:
    """Puts values in place of their `${name}`, and remembers which were used."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values, self.used = values, set[str]()

    def __call__(self, config: Any) -> Any:
        if not self.values:
            return config
        if isinstance(config, Mapping):
            return {key: self(item) for key, item in config.items()}
        if isinstance(config, list):
            return [self(item) for item in config]
        if not isinstance(config, str):
            return config
        if whole := _PLACEHOLDER.fullmatch(config):
            return self._value(whole)
        return _PLACEHOLDER.sub(lambda match: str(self._value(match)), config)

    def require_all_used(self) -> None:
        """Refuse a sweep whose data sets would be the same."""
        for name in sorted(self.values.keys() - self.used)[:1]:
            raise DefinitionError(f"the definition has no ${{{name}}} to replace", ("vary", name))

    def _value(self, match: re.Match[str]) -> Any:
        name = choose("varied parameter", match[1].strip(), self.values)
        self.used.add(name)
        return self.values[name]
