"""A pretend CUDA device, so that the GPU code runs on any machine.

Every tensor really is on the CPU, and a tag on its storage says where it pretends to be. An
operation then raises where CUDA would: on mixed devices, on `.numpy()`, on a CPU tensor in a
collective, and on a wait for the device under `set_sync_debug_mode("error")`. It also refuses an
SVD by CUDA's less accurate methods. It can show nothing of kernels, streams, memory, speed or NCCL.

`python -m tests.pretend_gpu fit ...` is the command line on two such devices.
"""

import warnings
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")
FREE_BYTES = 2**34
# These operations may take tensors that are on different devices.
CROSS_DEVICE_OPERATIONS = {
    "copy_",
    "backward",
    "expand_as",
    "view_as",
    "__set__",
    "_has_compatible_shallow_copy_type",
}
# These operations make the host wait for the device.
SYNCHRONIZING_OPERATIONS = {
    "item",
    "tolist",
    "nonzero",
    "equal",
    "unique",
    "__bool__",
    "__float__",
    "__int__",
    "__index__",
}
# Unlike other operations, these refuse a CPU scalar beside a GPU tensor.
CONCATENATIONS = {"cat", "stack", "column_stack"}
CONSTRUCTORS_FROM_DATA = {"as_tensor", "asarray", "tensor"}
COLLECTIVES = {"all_reduce", "all_gather", "all_gather_into_tensor", "broadcast", "reduce"}
SVDS = {"linalg_svd", "linalg_svdvals"}
# These operations take cubic time when all their matrices are large.
MATRIX_ALGEBRA = SVDS | {
    "linalg_cholesky",
    "linalg_cholesky_ex",
    "linalg_eigh",
    "linalg_eigvalsh",
    "linalg_qr",
    "linalg_solve_triangular",
    "cholesky_solve",
    "matmul",
    "mm",
    "addmm_",
}
# Inside this context manager, torch behaves normally again.
real_torch = torch._C.DisableTorchFunction


class Algebra(NamedTuple):
    """One call of an operation in `MATRIX_ALGEBRA`, with the shortest side of its matrices."""

    name: str
    side: int
    on_gpu: bool


@dataclass
class Machine:
    """The state of the pretend GPUs.

    `current` is the index of the current device, and `waits_raise` is whether a synchronisation is
    an error. `operations` counts the operations on a GPU, so that a test can tell that one was
    used. `algebra` lists the decompositions and products on any device, and `uploads` the shapes of
    the tensors that were moved to a GPU.
    """

    current: int = 0
    waits_raise: bool = False
    operations: int = 0
    algebra: list[Algebra] = field(default_factory=list)
    uploads: list[tuple[int, ...]] = field(default_factory=list)

    def resolve(self, device):
        """Return `device` as a `torch.device`, with the current index if it is a bare "cuda"."""
        if isinstance(device, int):
            return torch.device("cuda", device)
        device = torch.device(device)
        return torch.device("cuda", self.current) if device == torch.device("cuda") else device

    def wait(self):
        """Simulate the host waiting for the device, which raises in the "error" debug mode."""
        if self.waits_raise:
            raise RuntimeError("called a synchronizing CUDA operation")

    def set_device(self, device):
        self.current = self.resolve(device).index

    def set_sync_debug_mode(self, mode):
        warnings.warn("Synchronization debug mode is a prototype feature", stacklevel=2)
        self.waits_raise = mode == "error"


def device_of(tensor):
    """Return the device that a tensor pretends to be on."""
    with real_torch():
        if tensor.layout != torch.strided:  # A sparse tensor has no storage of its own.
            tensor = tensor.values()
        return getattr(tensor.untyped_storage(), "pretends", tensor.device)


def tag_device(result, device):
    """Tag every tensor in `result` as being on `device`, and return `result`."""
    if device.type == "cuda":
        with real_torch():
            for tensor in tensors_in(result):
                dense = tensor if tensor.layout == torch.strided else tensor.values()
                dense.untyped_storage().pretends = device
    return result


def tensors_in(tree):
    """Return the tensors in nested lists, tuples and dicts."""
    if isinstance(tree, Tensor):
        return [tree]
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, list | tuple):
        return [tensor for branch in tree for tensor in tensors_in(branch)]
    return []


def real_device(device):
    """Return the device that really holds a tensor that pretends to be on `device`."""
    return device if device.type == "meta" else CPU


class PretendCudaMode(TorchFunctionMode):
    """Intercepts each torch function, checks its devices as CUDA would, and runs it on the CPU."""

    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        kwargs = dict(kwargs or {})
        if name in ("_parse_to", "device"):
            return function(*args, **kwargs)
        if name == "__get__":
            return self.attribute(function, args[0])
        if name in ("to", "cpu", "cuda"):
            return self.move(name, args[0], args[1:], kwargs)
        if name in ("pin_memory", "record_stream"):
            return self.prefetch(name, args[0])
        if name in COLLECTIVES:
            check_collective(self.machine, tensors_in((args, kwargs)))
        if kwargs.get("device") is not None:
            return self.create(function, name, args, kwargs)
        return self.compute(function, name, args, kwargs)

    def attribute(self, getter, tensor):
        device = device_of(tensor)
        pretended = {"device": device, "is_cpu": device == CPU, "is_cuda": device.type == "cuda"}
        name = getter.__self__.__name__
        return pretended[name] if name in pretended else tag_device(getter(tensor), device)

    def move(self, name, tensor, args, kwargs):
        copy = kwargs.pop("copy", False)
        target = args[0] if args else name
        dtype = None
        non_blocking = False
        if name == "to":
            target, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
            if args and isinstance(args[0], Tensor):
                target = device_of(args[0])
        target = device_of(tensor) if target is None else self.machine.resolve(target)
        travels = target != device_of(tensor)
        if travels and target.type == "cuda":
            self.machine.uploads.append(tuple(tensor.shape))
        if travels and not non_blocking:
            self.machine.wait()
        return tag_device(
            tensor.to(real_device(target), dtype or tensor.dtype, copy=copy or travels), target
        )

    def prefetch(self, name, tensor):
        if (device_of(tensor) == CPU) != (name == "pin_memory"):
            raise RuntimeError(f"{name} cannot take a tensor on {device_of(tensor)}")
        return tensor.clone() if name == "pin_memory" else None

    def create(self, function, name, args, kwargs):
        target = self.machine.resolve(kwargs["device"])
        if target.type == "cuda" and kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        result = function(*args, **kwargs | {"device": real_device(target)})
        source = next(map(device_of, tensors_in(args)), CPU)
        if name in CONSTRUCTORS_FROM_DATA and source != target:
            self.machine.wait()
            result = result.clone()  # Otherwise the source would get the tag too.
        return tag_device(result, target)

    def compute(self, function, name, args, kwargs):
        tensors = tensors_in((args, kwargs))
        device = next((each for each in map(device_of, tensors) if each.type == "cuda"), None)
        if name in MATRIX_ALGEBRA:
            side = min(min(each.shape[-2:]) if each.ndim > 1 else 1 for each in tensors)
            self.machine.algebra.append(Algebra(name, side, on_gpu=device is not None))
        if device is None:
            return function(*args, **kwargs)
        if name in SVDS and kwargs.pop("driver", None) != "gesvd":
            raise RuntimeError(f"{name}: CUDA's SVD may lose digits unless its driver is gesvd")
        self.machine.operations += 1
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError(f"can't convert {device} device type tensor to numpy")
        if name in SYNCHRONIZING_OPERATIONS:
            self.machine.wait()
        if mixes_devices(name, args, tensors, device):
            found = [str(device_of(each)) for each in tensors]
            raise RuntimeError(f"{name}: expected all tensors on one device, but found {found}")
        result = function(*args, **kwargs)
        return result if name == "copy_" else tag_device(result, device)


def mixes_devices(name, args, tensors, device):
    """Return whether CUDA would refuse the operation `name` because of where its tensors are."""
    first_on_cpu = device_of(tensors[0]) == CPU
    if name in ("__getitem__", "__setitem__"):
        # CPU indices may index a GPU tensor, but GPU indices may not index a CPU tensor.
        return first_on_cpu and any(device_of(each) != CPU for each in tensors_in(args[1]))
    if name in CROSS_DEVICE_OPERATIONS:
        return False
    in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    strays = [each for each in tensors if device_of(each) != device]
    scalars = all(each.ndim == 0 and device_of(each) == CPU for each in strays)
    return bool(strays) and (name in CONCATENATIONS or not scalars or (in_place and first_on_cpu))


def check_collective(machine, tensors):
    """Raise unless NCCL would accept these tensors in a collective operation."""
    own = machine.resolve("cuda")
    if not all(device_of(each) == own and each.is_contiguous() for each in tensors):
        raise RuntimeError("NCCL takes contiguous tensors on the rank's own GPU")


class Stream(torch.Stream):
    """A stream with nothing to wait for."""

    def wait_stream(self, other):
        pass


def pretend_cuda(machine, count):
    """Return replacements for the functions of `torch.cuda`, keyed by name."""
    idle = (
        "Stream",
        "stream",
        "synchronize",
        "empty_cache",
        "manual_seed_all",
        "set_rng_state_all",
    )
    return {name: mock.MagicMock() for name in idle} | {
        "is_available": lambda: True,
        "device_count": lambda: count,
        "current_device": lambda: machine.current,
        "set_device": machine.set_device,
        "current_stream": lambda device=None: Stream("cpu"),
        "is_current_stream_capturing": lambda: False,
        "mem_get_info": lambda device=None: (FREE_BYTES, FREE_BYTES),
        "get_device_capability": lambda device=None: (7, 0),
        "get_device_name": lambda device=None: "pretend",
        "get_arch_list": lambda: ["sm_70"],
        "get_rng_state_all": list,
        "set_sync_debug_mode": machine.set_sync_debug_mode,
    }


def pretend_nccl(machine):
    """Return replacements for functions of `torch.distributed` that pose as NCCL and use gloo."""

    def on_gloo(function):
        def call(*args, device_id=None, device_ids=None, **kwargs):
            args = ["gloo" if isinstance(each, str) and each == "nccl" else each for each in args]
            with real_torch(), torch.inference_mode(False):
                return function(*args, **kwargs)

        return call

    def all_gather(outputs, tensor, *args, gather=dist.all_gather, **kwargs):
        check_collective(machine, [tensor, *outputs])
        with real_torch():
            with torch.inference_mode(False):
                gathered = [each.clone() for each in outputs]
                gather(gathered, tensor.clone(), *args, **kwargs)
            for output, value in zip(outputs, gathered, strict=True):
                output.copy_(value)

    by_gloo = ("init_process_group", "barrier", "all_gather_object", "broadcast_object_list")
    return {name: on_gloo(getattr(dist, name)) for name in by_gloo} | {
        "all_gather": all_gather,
        "get_backend": lambda group=None: "nccl",
        "is_nccl_available": lambda: True,
    }


def saved_location(storage):
    """Tell `torch.save` the pretend device of a storage, if it has one."""
    return str(storage.pretends) if hasattr(storage, "pretends") else None


def restore_location(storage, location):
    """Tag a storage that `torch.load` is asked to put on a GPU."""
    if not location.startswith("cuda"):
        return None
    storage.pretends = torch.device("cuda", torch.device(location).index or 0)
    return storage


@contextmanager
def pretend_gpus(count=1):
    """Give torch `count` pretend GPUs inside the block, and yield their `Machine`."""
    # Import these first. A module imported inside the block would see CUDA as it loads.
    import lit_linreg.cli.check
    import lit_linreg.cli.evaluate
    import lit_linreg.cli.fit
    import lit_linreg.cli.predict  # noqa: F401

    machine = Machine()
    packages = [(1, saved_location, restore_location), *torch.serialization._package_registry]
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **pretend_cuda(machine, count)))
        stack.enter_context(mock.patch.multiple(dist, **pretend_nccl(machine)))
        stack.enter_context(mock.patch.object(torch.serialization, "_package_registry", packages))
        stack.enter_context(PretendCudaMode(machine))
        yield machine


if __name__ == "__main__":
    from lit_linreg.cli import main

    with pretend_gpus(count=2):
        main()
