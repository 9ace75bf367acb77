"""Follow the time axis through a forward pass. Sizes cannot tell: a width may equal T by chance."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

_MIX_LAST_AXIS = ("linear", "matmul", "__matmul__", "bmm")
_KEEP_AXIS = ("conv", "pool", "pad", "interpolate", "__getitem__", "narrow")
_LOST = -1


class TimeAxes(TorchFunctionMode):
    """Notes, for each tensor that is computed from a marked one, which of its axes is time."""

    def __init__(self) -> None:
        super().__init__()
        self._axes = WeakIdKeyDictionary()

    def mark(self, series: Tensor, axis: int) -> Tensor:
        self._axes[series] = axis % series.ndim
        return series

    def is_last(self, tensor: Tensor) -> bool:
        """Tell whether the last axis is time, and has more than one step left."""
        return self._axes.get(tensor) == tensor.ndim - 1 and tensor.shape[-1] > 1

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        inputs = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        timed = [t for t in inputs if self._axes.get(t, _LOST) != _LOST]
        for out in tree_leaves(result):
            if not isinstance(out, Tensor) or out in self._axes:
                continue
            if timed:
                widest = max(timed, key=Tensor.numel)
                axis = _follow(name, widest, self._axes[widest], out)
            else:
                # After a step that cannot be followed, a convolution is trusted to run over time.
                mixed = any(t in self._axes for t in inputs)
                axis = _LOST if mixed else out.ndim - 1 if name == "conv1d" else None
            if axis is not None:
                self._axes[out] = axis
        return result


def _follow(name: str, source: Tensor, axis: int, out: Tensor) -> int | None:
    """Return the time axis of `out`: `_LOST` if it was mixed away, and None if unknown."""
    if name in _MIX_LAST_AXIS and axis == source.ndim - 1:
        return _LOST
    if name.startswith("conv") and axis == 1:  # time is taken for channels
        return _LOST
    base = source if source._base is None else source._base
    if out._base is base:  # a view keeps the time axis' stride, or skips along it
        stride, size = source.stride(axis), source.shape[axis]
        same = [k for k in range(out.ndim) if (out.stride(k), out.shape[k]) == (stride, size)]
        if same:
            return same[-1]
    if out.ndim == source.ndim:
        resizes = any(word in name for word in _KEEP_AXIS) or out.shape[axis] == 1
        return axis if resizes or out.shape[axis] == source.shape[axis] else None
    sized = [k for k in range(1, out.ndim) if out.shape[k] == source.shape[axis]]
    return sized[0] if len(sized) == 1 and name != "lstm" and name != "gru" else None
