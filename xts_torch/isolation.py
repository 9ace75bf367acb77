"""Call a user's model and leave no trace: in its modes, buffers, gradients, hooks or generators."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import nn

__all__ = ["is_writable", "isolated", "private_generators", "seed_generators"]

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_DEEPLIFT_LEFTOVERS = ("input", "output")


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
def private_generators(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators, and put them back as they were afterwards."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if device.type not in ("cpu", "meta"):
            backend = torch.get_device_module(device)
            undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        seed_generators(seed, device)
        yield


def is_writable(buffer: torch.Tensor) -> bool:
    """Tell whether a buffer can be edited in place; a sparse or an expanded one cannot."""
    dense = buffer.layout == torch.strided and (buffer.is_contiguous() or 0 not in buffer.stride())
    return dense and not buffer.is_inference()


@contextmanager
def _borrowed(model: nn.Module) -> Iterator[None]:
    """Put every module in eval mode, and undo what the block does to the model."""
    modules = [
        (
            module,
            module.training,
            {name: getattr(module, name).copy() for name in _HOOK_TABLES},
            module._is_full_backward_hook,
            [name for name in _DEEPLIFT_LEFTOVERS if name not in vars(module)],
            dict(module._buffers.items()),
        )
        for module in model.modules()
    ]
    # Through `.data`, restoring a buffer does not invalidate a graph that has saved it.
    buffers = [(b.data, b.data.clone()) for b in model.buffers() if is_writable(b)]
    gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
    try:
        # Flag by flag: `model.train(was)` would thaw a frozen BatchNorm.
        for module, *_ in modules:
            module.training = False
        # A user's own method may call backward(), which would add to these.
        for parameter, _ in gradients:
            parameter.grad = None
        yield
    finally:
        for module, training, hooks, full_hooks, absent, own_buffers in modules:
            module.training, module._is_full_backward_hook = training, full_hooks
            for name, table in hooks.items():
                getattr(module, name).clear()
                getattr(module, name).update(table)
            for name in absent:
                vars(module).pop(name, None)
            for name, buffer in own_buffers.items():
                module._buffers[name] = buffer
        for live, saved in buffers:
            live.copy_(saved)
        for parameter, gradient in gradients:
            parameter.grad = gradient


def _turn_off_tf32(undo: ExitStack) -> None:
    """TF32 keeps only 10 bits, as half precision does, and occlusion takes small differences."""
    backends: tuple[Any, ...] = (torch.backends.cudnn, torch.backends.cuda.matmul)
    for backend in backends:
        # Reading the flag fails once the user has chosen through `fp32_precision`; that stands.
        with suppress(RuntimeError):
            if backend.allow_tf32:
                undo.callback(setattr, backend, "allow_tf32", True)
                backend.allow_tf32 = False


@contextmanager
def isolated(model: nn.Module, device: torch.device, seed: int, *, grad: bool) -> Iterator[None]:
    """Run `model` in eval mode and in its own precision, whatever mode the caller is in.

    Tensors from outside must be cloned inside before they enter a graph: the caller may have
    made them in inference mode.
    """
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(grad))
        stack.enter_context(private_generators(seed, device))
        stack.enter_context(_borrowed(model))
        # Half precision rounds distinct attributions into ties.
        if torch.amp.autocast_mode.is_autocast_available(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if device.type == "cuda":
            _turn_off_tf32(stack)
        # A cached graph skips Captum's hooks. Nothing is compiled unless dynamo is loaded.
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        # cuDNN has no backward pass for an RNN in eval mode. cudnn.flags() would reset other flags.
        if grad and any(isinstance(module, nn.RNNBase) for module in model.modules()):
            stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
        yield
