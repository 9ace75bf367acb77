"""Keep a call's random numbers apart from the user's, and from the model's."""

import pickle
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed Python's, NumPy's and torch's global generators; of the devices, only this one's."""
    seed %= 2**32
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type not in ("cpu", "meta"):
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def private_generators(seed: int | None, device: torch.device) -> Iterator[None]:
    """Put the global generators back as they were after the block. Given a `seed`, seed them."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if device.type not in ("cpu", "meta"):
            backend = torch.get_device_module(device)
            undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        if seed is not None:
            seed_generators(seed, device)
        yield


def generator_states(device: torch.device) -> tuple[Any, ...]:
    """Return what changes whenever a global generator is used or seeded."""
    states = [torch.get_rng_state()]
    if device.type not in ("cpu", "meta"):
        states.append(torch.get_device_module(device).get_rng_state(device))
    of_numpy = pickle.dumps(np.random.get_state())
    return random.getstate(), of_numpy, [one.numpy().tobytes() for one in states]
