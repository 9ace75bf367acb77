"""Bring a definition that an earlier release read or wrote up to date."""

from collections.abc import Mapping
from typing import Any


def migrated_definition(config: Any) -> Any:
    """Return a definition, or any part of one, with today's keys."""
    if isinstance(config, list):
        return [migrated_definition(item) for item in config]
    if not isinstance(config, Mapping):
        return config
    if {"function", "params"} <= config.keys():
        return {**config, "params": migrated_params(config["function"], config["params"])}
    return {key: migrated_definition(value) for key, value in config.items()}


def migrated_params(component: str, params: Any) -> Any:
    """Return a component's parameters under today's names."""
    return with_channels(params) if component == "recordings" else params


def with_channels(keys: Any) -> Any:
    """Rename the key `columns`. Beside `channels` it stays, and is refused as unknown."""
    if not isinstance(keys, Mapping) or "channels" in map(str.casefold, map(str, keys)):
        return keys
    return {"channels" if str(k).casefold() == "columns" else k: v for k, v in keys.items()}
