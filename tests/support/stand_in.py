"""An accelerator for tests, on torch's PrivateUse1 backend. Importing this installs it for good.

Its tensors point at main memory, and the CPU's kernels do the work. Like a GPU it refuses to mix
devices, and records graphs. `state` counts launches, copies, host waits and
cuDNN's searches, and can make it lack float64 or memory.
"""

import threading
import warnings
import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME, aten = "standin", torch.ops.aten
state = SimpleNamespace(
    counts=Counter(),
    memory=2**33,
    used=0,
    peak=0,
    float64=True,
    tf32=False,
    tape=None,
    strict=False,
    algorithms={},
)
WAITING = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "_unique2")
ROUNDED = (torch.float32, torch.bfloat16)
INDEXING = ("index", "index_put_", "_index_put_impl_")


def wait(why):
    if state.tape is not None or state.strict:
        raise RuntimeError(f"{why} synchronises, which is not permitted now")
    if threading.current_thread() is threading.main_thread():
        state.counts["waits"] += 1
        state.counts[f"wait for {why}"] += 1


class Event:
    def record(self): ...

    def query(self):
        return True

    def synchronize(self):
        wait("an event")


class Graph(list):
    """As in torch, destroying one frees the cuBLAS workspace of the stream that recorded it."""

    def __del__(self):
        self.stream.has_workspace = False

    def replay(self):
        if not self.stream.has_workspace:
            raise RuntimeError("The graph's workspace has been freed")
        state.counts["replays"] += 1
        for op, args, kwargs, results in self:
            for old, new in zip(results, tree_leaves(op(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextmanager
def capturing(graph, stream, **_):
    """The kernels run, and what they changed is put back, since a capture changes nothing."""
    state.tape, state.undo = graph, []
    state.counts["captures"] += 1
    graph.stream, stream.has_workspace = stream, True
    try:
        yield
    finally:
        state.tape = None
        for tensor, values in reversed(state.undo):
            if tensor.shape == values.shape and not torch.equal(tensor, values):
                tensor.copy_(values)


def set_sync_debug_mode(mode):
    state.strict = mode == "error"
    warnings.warn("Synchronization debug mode is a prototype feature", stacklevel=2)


def choose_algorithm(op, args):
    """As in torch, `benchmark` is not in the key, so a shape once guessed is never searched."""
    cudnn = torch.backends.cudnn
    layout = tree_map(lambda x: (x.shape, x.stride(), x.dtype) if torch.is_tensor(x) else x, args)
    if (key := (op, str(layout), cudnn.deterministic)) not in state.algorithms:
        state.algorithms[key] = cudnn.benchmark
        state.counts["searches"] += cudnn.benchmark
    state.counts["searched convolutions" if state.algorithms[key] else "guessed convolutions"] += 1


def launches_of(name, args):
    """An operation on lists is one launch, but only if its tensors lie alike in memory."""
    if "empty" in name:
        return 0
    if not name.startswith("_foreach"):
        return 1
    lists = [arg for arg in args if isinstance(arg, list) and torch.is_tensor(arg[0])]
    alike = all(len({x.squeeze().stride() for x in one}) == 1 for one in zip(*lists, strict=True))
    return 1 if alike else len(lists[0])


# Its random numbers come from a generator of its own.
random_state = [torch.Generator().manual_seed(0).get_state()]
module = SimpleNamespace(
    **dict.fromkeys(["is_initialized", "is_available"], lambda: True),
    _is_in_bad_fork=lambda: False,
    current_device=lambda: 0,
    device_count=lambda: 1,
    get_device_name=lambda device=None: "Stand-in",
    get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
    is_bf16_supported=lambda **_: True,
    manual_seed=lambda seed: module.set_rng_state(torch.Generator().manual_seed(seed).get_state()),
    manual_seed_all=lambda seed: module.manual_seed(seed),
    get_rng_state=lambda device=0: random_state[0],
    set_rng_state=lambda new, device=0: random_state.__setitem__(0, new),
    set_sync_debug_mode=set_sync_debug_mode,
    get_sync_debug_mode=lambda: "default",
    Event=Event,
    **dict.fromkeys(["Stream", "current_stream"], lambda: SimpleNamespace(wait_stream=id)),
    stream=nullcontext,
    CUDAGraph=Graph,
    graph=capturing,
)
_setup_privateuseone_for_python_backend(NAME, module)
DEVICE = torch.device(NAME, 0)
torch.accelerator.synchronize = lambda device=None: wait("synchronize")
torch.accelerator.device_index = lambda index: nullcontext()
torch.accelerator.reset_peak_memory_stats = lambda device: setattr(state, "peak", state.used)
torch.accelerator.empty_cache = lambda: None
torch.accelerator.get_memory_info = lambda device=None: (state.memory - state.used, state.memory)
torch.accelerator.max_memory_allocated = lambda device=None: state.peak
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def is_ours(x):
    return torch.is_tensor(x) and x.device.type == NAME


def _free(size):
    state.used -= size


def pointed(tensor, storage, like):
    geometry = like.storage_offset(), like.shape, like.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(
        CPU_KERNEL, tensor, storage, *geometry
    )


def on_device(host, into=None):
    """Return a tensor of the device that owns the memory of `host`."""
    if host.dtype == torch.float64 and not state.float64:
        raise TypeError("This device has no float64")
    memory = host.untyped_storage()
    if state.used + memory.nbytes() > state.memory:
        raise torch.OutOfMemoryError("The stand-in is out of memory")
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), DEVICE, memory.nbytes()
    )
    storage.host = memory
    state.used += memory.nbytes()
    state.peak = max(state.peak, state.used)
    weakref.finalize(storage, _free, memory.nbytes())
    into = torch._C._acc.create_empty_tensor((0,), host.dtype) if into is None else into
    return pointed(into, storage, host)


def on_host(x):
    if isinstance(x, torch.device):
        return torch.device("cpu")
    if not is_ours(x):
        return x
    host = torch.empty(0, dtype=x.dtype, device="cpu")
    if not x.numel():
        return host.new_empty(x.shape)
    host = pointed(host, x.untyped_storage().host, x)
    return host.conj() if x.is_conj() else host


def launch(op, *args, **kwargs):
    if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()):
        op = drawing(op)
    if state.tape is None:
        return op(*args, **kwargs)
    state.undo += [(x, x.clone()) for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
    result = op(*args, **kwargs)
    state.tape.append((op, args, kwargs, tree_leaves(result)))
    return result


def drawing(op):
    def call(*args, **kwargs):
        with torch.random.fork_rng([], device_type="cuda"):
            torch.set_rng_state(random_state[0])
            result, random_state[0] = op(*args, **kwargs), torch.get_rng_state()
        return result

    return call


def fallback(op, *args, **kwargs):
    name, given = op.overloadpacket.__name__, tree_leaves((args, kwargs))
    foreign = [x for x in given if torch.is_tensor(x) and not is_ours(x) and x.ndim]
    if foreign and name not in INDEXING:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
    has_mask = name in INDEXING and any(x is not None and x.dtype == torch.bool for x in args[1])
    if foreign or has_mask or name in WAITING:
        wait(name)
    hosts = {id(x): on_host(x) for x in given}
    args, kwargs = tree_map(lambda x: hosts[id(x)], (args, kwargs))
    state.counts["launches"] += launches_of(name, args)
    if name.startswith("convolution"):
        choose_algorithm(op, args)
    if name == "convolution" and state.tf32 and torch.backends.cudnn.conv.fp32_precision == "tf32":
        args = (*(x.half().to(x.dtype) for x in args[:2]), *args[2:])
    result = launch(op, *args, **kwargs)
    originals = {id(hosts[id(x)]): x for x in given if is_ours(x)}

    def back(x):
        if not torch.is_tensor(x) or (known := originals.get(id(x))) is None:
            return on_device(x) if torch.is_tensor(x) else x
        return known if known.shape == x.shape else on_device(x, known)

    return tree_map(back, result)


def copy(source, target, non_blocking=False):
    if is_ours(source) != is_ours(target):
        state.counts["copies to the device" if is_ours(target) else "copies to the host"] += 1
        state.counts["bytes copied"] += source.nbytes
        if not non_blocking:
            wait("a copy")
    state.counts["launches"] += 1
    launch(aten.copy_.default, on_host(target), on_host(source))
    return target


def resize(tensor, size, memory_format=None):
    if tuple(size) == tensor.shape:
        return tensor
    return on_device(torch.empty(size, dtype=tensor.dtype, memory_format=memory_format), tensor)


def autocast(op, dtype=None):
    def call(*args):
        wanted = dtype or torch.get_autocast_dtype(NAME)
        with torch.autocast(NAME, enabled=False):
            return op(*(x.to(wanted) if is_ours(x) and x.dtype in ROUNDED else x for x in args))

    return call


everything, kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
everything.fallback(fallback, "PrivateUse1")
everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
kernels.impl("_copy_from", copy, "PrivateUse1")
kernels.impl("resize_", resize, "PrivateUse1")
for name in "as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex":
    op = getattr(aten, name).default
    kernels.impl(op, lambda *args, op=op: op.redispatch(CPU_KERNEL, *args), "PrivateUse1")
for op in aten.set_.source_Storage, aten.set_.source_Storage_storage_offset:
    kernels.impl(op, lambda *args, op=op: op.redispatch(CPU_KERNEL, *args), "PrivateUse1")
# These have kernels for any backend, which would be chosen before the fallback and do not suit.
for op in aten.convolution.default, aten.convolution_backward.default, aten.mse_loss.default:
    kernels.impl(op, lambda *args, op=op: fallback(op, *args), "PrivateUse1")
for name in "lerp", "lerp_", "mul_", "copy_", "add_":
    packet = getattr(aten, f"_foreach_{name}")
    for op in (getattr(packet, overload) for overload in packet.overloads()):
        if "out" not in op.name():
            kernels.impl(
                op, lambda *args, op=op, **more: fallback(op, *args, **more), "PrivateUse1"
            )
for name in "conv1d", "conv2d", "conv3d", "linear":
    kernels.impl(name, autocast(getattr(aten, name).default), "AutocastPrivateUse1")
for op in aten.upsample_nearest2d.default, aten.upsample_nearest2d.vec:  # As CUDA's autocast does.
    kernels.impl(op, autocast(op, torch.float32), "AutocastPrivateUse1")
