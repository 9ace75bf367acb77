"""An accelerator `sim` that computes on the CPU, and is as strict as a card about placement.

It refuses mixed devices and `.numpy()`, and can notice a wait. It says nothing about a card's
kernels, rounding, memory or speed.
"""

import contextlib
import re

import torch
from lightning.pytorch.accelerators import Accelerator, AcceleratorRegistry
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

aten = torch.ops.aten
COPIES = (aten.copy_, aten._to_copy)
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
WAITS = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2)
FACTORIES = [
    "empty.memory_format",
    "empty_strided",
    "arange",
    "arange.start",
    "arange.start_step",
    "eye",
    "eye.m",
    "linspace",
    "randperm",
]


class Backend(_DummyBackendModule):
    """`torch.sim`. With `narrow` it is like MPS before torch 2.8."""

    narrow, sync_mode = False, "default"

    def __init__(self):
        self.generator = torch.Generator()

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)

    def manual_seed_all(self, seed):
        self.generator.manual_seed(seed)

    def set_sync_debug_mode(self, mode):
        self.sync_mode = mode

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    @contextlib.contextmanager
    def own_randomness(self):
        host = torch.get_rng_state()
        torch.set_rng_state(self.generator.get_state())
        try:
            yield
        finally:
            self.generator.set_state(torch.get_rng_state())
            torch.set_rng_state(host)


BACKEND = Backend()


def wait():
    if BACKEND.sync_mode == "error":
        raise RuntimeError("this waits for the simulated device")


class OnDevice(torch.Tensor):
    @staticmethod
    def __new__(cls, held):
        if BACKEND.narrow and held.dtype == torch.float64:
            raise TypeError("the simulated device has no float64")
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device="sim:0"
        )
        tensor.held = held
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __repr__(self):
        return f"sim:{self.held}"

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def numpy(self, force=False):
        if not force:
            raise TypeError("a tensor on the simulated device has no NumPy view; call .cpu() first")
        return self.held.numpy(force=True)

    def tolist(self):
        wait()
        return self.held.tolist()

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update({k: v for k, v in vars(self).items() if k != "held"})
        return copy

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        check_placement(func, args, kwargs)
        check_determinism(func, args, kwargs)
        plain, options = tree_map_only(OnDevice, lambda t: t.held, (args, kwargs))
        leaves = options.get("device") is not None and options["device"].type != "sim"
        if leaves or func.overloadpacket in WAITS:
            wait()
        if options.get("device") is not None and not leaves:
            options["device"] = torch.device("cpu")
        seeded = torch.Tag.nondeterministic_seeded in func.tags
        with BACKEND.own_randomness() if seeded else contextlib.nullcontext():
            if BACKEND.narrow and func.overloadpacket is aten.remainder:
                out = func(plain[0].float(), *plain[1:]).to(plain[0].dtype)
            else:
                out = func(*plain, **options)
        if leaves or (func.overloadpacket is aten.copy_ and not isinstance(args[0], OnDevice)):
            return out
        if func._schema.is_mutable:
            return written(func, args, kwargs, out)
        with (
            torch.inference_mode(args[0].is_inference())
            if func.is_view
            else contextlib.nullcontext()
        ):
            return tree_map_only(torch.Tensor, OnDevice, out)


def written(func, args, kwargs, out):
    """Return the tensors that an operation wrote to, with any new shape."""
    if torch.Tag.inplace_view in func.tags or func.overloadpacket is aten.resize_:
        return return_and_correct_aliasing(func, args, kwargs, OnDevice(out))
    wrappers = {id(t.held): t for t in tree_leaves((args, kwargs)) if isinstance(t, OnDevice)}
    return tree_map_only(
        torch.Tensor, lambda t: wrappers[id(t)] if id(t) in wrappers else OnDevice(t), out
    )


def check_placement(func, args, kwargs):
    """A card lets these come from the host: a copy's source, a scalar, and indices."""
    if func.overloadpacket in COPIES:
        return
    if func.overloadpacket in INDEXING and isinstance(args[0], OnDevice):
        args = (args[0], *args[2:])
    for tensor in tree_leaves((args, kwargs)):
        if isinstance(tensor, torch.Tensor) and not isinstance(tensor, OnDevice) and tensor.ndim:
            raise RuntimeError(f"{func} mixes the simulated device with {tensor.device}")


NONDETERMINISTIC = re.compile(
    r"(avg_pool3d|_adaptive_avg_pool\dd|adaptive_max_pool2d|fractional_max_pool\dd|_ctc_loss|"
    r"upsample_(linear|bilinear|bicubic|trilinear)\dd|reflection_pad\dd|grid_sampler_\dd)_backward|"
    r"max_unpool|nll_loss2d_forward|put_?\.|histc|(nan)?median\.dim|kthvalue"
)


def check_determinism(func, args, kwargs):
    """Refuse what the docstring of `torch.use_deterministic_algorithms` lists for CUDA."""
    if not torch.are_deterministic_algorithms_enabled():
        return
    name = str(func).removeprefix("aten.")
    if (
        NONDETERMINISTIC.match(name)
        or (name.startswith("cumsum") and (args[0].is_floating_point() or args[0].is_complex()))
        or (name.startswith("bincount") and len(args) > 1 and args[1] is not None)
        or (name.startswith("scatter_reduce") and args[4] == "prod")
    ):
        raise RuntimeError(f"{func} has no deterministic form on the simulated device")


# torch expects these two of every accelerator, and the CPU has neither.
def lstm_cell(from_input, from_state, cell, input_bias=None, state_bias=None):
    gates = sum(t for t in (from_input, from_state, input_bias, state_bias) if t is not None)
    enter, keep, new, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates


def gru_cell(from_input, from_state, state, input_bias=None, state_bias=None):
    if input_bias is not None:
        from_input, from_state = from_input + input_bias, from_state + state_bias
    a, b = from_input.chunk(3, 1), from_state.chunk(3, 1)
    new = (a[2] + (a[0] + b[0]).sigmoid() * b[2]).tanh()
    return new + (a[1] + b[1]).sigmoid() * (state - new), from_input


class Simulated(Accelerator):
    name = staticmethod(lambda: "sim")
    is_available = staticmethod(lambda: True)
    auto_device_count = staticmethod(lambda: 1)
    parse_devices = staticmethod(lambda devices: devices)
    get_parallel_devices = staticmethod(lambda devices: [torch.device("sim:0")])

    def setup_device(self, device):
        pass

    def teardown(self):
        pass


def install():
    """Register the device with torch and Lightning, for the rest of the process."""
    _setup_privateuseone_for_python_backend("sim", BACKEND)
    install.library = library = torch.library.Library("aten", "IMPL")
    for name in FACTORIES:
        packet, _, overload = name.partition(".")
        func = getattr(getattr(aten, packet), overload or "default")

        def make(*args, func=func, **kwargs):
            with (
                BACKEND.own_randomness()
                if func is aten.randperm.default
                else contextlib.nullcontext()
            ):
                return OnDevice(func(*args, **kwargs | {"device": torch.device("cpu")}))

        library.impl(name, make, "PrivateUse1")

    def copy_from(source, target, non_blocking=False):
        """torch.tensor(..., device=) copies with the subclass's dispatch switched off."""
        getattr(target, "held", target).copy_(getattr(source, "held", source))
        return target

    library.impl("_copy_from", copy_from, "PrivateUse1")
    library.impl("_thnn_fused_lstm_cell", lstm_cell, "AutogradPrivateUse1")
    library.impl("_thnn_fused_gru_cell", gru_cell, "AutogradPrivateUse1")

    class Generators(type):
        def __instancecheck__(cls, value):
            return isinstance(value, generator)

        def __call__(cls, device="cpu"):
            return generator("cpu" if torch.device(device).type == "sim" else device)

    generator = torch.Generator
    torch.Generator = Generators("Generator", (), {})
    AcceleratorRegistry.register("sim", Simulated)
