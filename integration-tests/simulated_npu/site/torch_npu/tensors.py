"""Plain tensors on the `npu` device. Every operator runs torch's CPU kernel on their memory."""

from functools import cache, partial, wraps

import torch

from . import pinned
from .memory import Memory, allocator, capacity, extent, memory_of, overlap
from .process import check_current, chip, index_of, state, violate
from .streams import current_stream, wait_on_host

aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_PRODUCTS = (aten.mm, aten.addmm, aten.addmm_, aten.bmm)
_SPOILT_BYTES = 2**22
_empty_on_host = partial(torch.empty, device="cpu")
_libraries = []


def bytes_of(tensor):
    """A CPU tensor over the same memory, whatever is in it now."""
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return _empty_on_host(0, dtype=tensor.dtype).set_(memory_of(tensor).host, *layout)


def on_host(tensor):
    """As `bytes_of`, once the messages that write there have arrived."""
    if tensor.device.type != "npu":
        return tensor
    if (memory := memory_of(tensor)).arriving:
        for span, message in memory.arriving:
            if overlap(span, extent(tensor)):
                message.wait()
        memory.arriving = [each for each in memory.arriving if not each[1].is_set()]
    return bytes_of(tensor)


def _set(tensor, storage, *layout):
    """A CPU kernel that only sets sizes and pointers serves any device."""
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, storage, *layout)


def _bind(tensor, host):
    data = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(data.data_ptr(), tensor.device, data.nbytes())
    storage.memory = Memory(data, tensor.device.index)
    return _set(tensor, storage, host.storage_offset(), host.shape, host.stride())


class _Blank(torch.Tensor):
    """Only a wrapper subclass can be made on any device with no allocator. Detaching it gives a plain tensor."""

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return NotImplemented


def adopt(host, device):
    if host.dtype is torch.float64:
        raise TypeError("an NPU has no float64")
    device = torch.device("npu", index_of(device))
    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
        blank = torch.Tensor._make_wrapper_subclass(_Blank, (0,), dtype=host.dtype, device=device)
        return _bind(torch.Tensor._make_subclass(torch.Tensor, blank), host)


def _empty(factory, size, *stride, dtype=None, device=None, layout=None, pin_memory=None, **options):
    if (count := torch.Size(size).numel()) > capacity():
        allocator(device).take(count)  # It raises, before the host is asked for as much.
    host = factory(size, *stride, dtype=dtype, device="cpu", **options)
    # A device's memory holds whatever was there before, where the host's fresh pages are zeros.
    _empty_on_host(0, dtype=torch.uint8).set_(host.untyped_storage())[:_SPOILT_BYTES].fill_(255)
    return adopt(host, device)


def launch(read, written, device):
    """Queue a kernel on the device's current stream."""
    stream = current_stream(device)
    check_current(stream.device.index, "a kernel")
    tick = stream.tick()
    for tensors, writes in ((read, False), (written, True)):
        for tensor in tensors:
            if tensor.device.type == "npu":
                memory_of(tensor).use(extent(tensor), stream, tick, writes=writes)
    return stream, tick


def _copy(source, target, non_blocking=False):
    stream, tick = launch([source], [target], (target if source.is_cpu else source).device)
    pinned.check_read(source, stream)
    if non_blocking and pinned.is_pinned(target):
        state.copies.append(pinned.Download(on_host(source), target, stream, tick))
        return target
    if non_blocking and target.is_cpu:
        violate("copy", "a non-blocking copy to the host blocked, since its target is not pinned")
    on_host(target).copy_(on_host(source))
    if non_blocking and pinned.is_pinned(source):
        state.copies.append(pinned.Upload(source, stream, tick))
    elif target.is_cpu or (source.is_cpu and not non_blocking):
        wait_on_host(stream.clock)
    return target


def _to_copy(source, *, non_blocking=False, **options):
    """A non-blocking copy to the host goes into pinned memory, for which torch would ask C++."""
    if non_blocking and (device := options.get("device")) and device.type == "cpu":
        return _copy(source, torch.empty_like(source, **options | {"pin_memory": True}), True)
    return aten._to_copy.default.redispatch(_CPU, source, non_blocking=non_blocking, **options)


def _device_of(operator, tensors):
    devices = {each.device for each in tensors if each.dim() or each.device.type == "npu"}
    if len(devices) > 1:
        raise RuntimeError(f"{operator}: expected all tensors to be on the same device, but found {devices}")
    return devices.pop() if devices else None


def _tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, torch.Tensor) else []


def _mapped(change, value):
    if isinstance(value, list | tuple):
        return type(value)([_mapped(change, each) for each in value])
    return change(value) if isinstance(value, torch.Tensor) else value


@cache
def _traits(operator):
    written = [(place, each.name) for place, each in enumerate(operator._schema.arguments) if each.is_write]
    waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
    return written, bool(waits), torch.Tag.nondeterministic_seeded in operator.tags


def _run(operator, *args, **kwargs):
    writes, waits, draws = _traits(operator)
    tensors = _tensors((args, *kwargs.values()))
    device = _device_of(operator, tensors) or kwargs["device"]
    written = _tensors([args[place] if place < len(args) else kwargs.get(name) for place, name in writes])
    stream, tick = launch(tensors, written, device)
    if operator.overloadpacket in _PRODUCTS:
        state.calls["products"] += 1
        stream.last_product = tick
    hosts = {id(each): on_host(each) for each in tensors}
    args = _mapped(lambda each: hosts[id(each)], args)
    kwargs = {name: _mapped(lambda each: hosts[id(each)], value) for name, value in kwargs.items()}
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    # A fallback is handed the number in `tensor % 2` unwrapped, and a tensor overload will not take it back.
    kernel = aten.remainder if operator.overloadpacket is aten.remainder else operator
    result = _draw(operator, args, kwargs) if draws else kernel(*args, **kwargs)
    if waits and not _static(operator, args):
        wait_on_host(stream.clock)
    for each in written:
        if hosts[id(each)].shape != each.shape:
            _bind(each, hosts[id(each)])
    _saturate([*_tensors(result), *(hosts[id(each)] for each in written)])
    originals = {id(hosts[id(each)]): each for each in written}
    return _mapped(lambda x: originals[id(x)] if id(x) in originals else adopt(x, device), result)


def _static(operator, args):
    """Only a mask makes the shape of an indexing's result depend on data."""
    return operator.overloadpacket is aten.index and all(each.dtype is not torch.bool for each in _tensors(args[1]))


def _draw(operator, args, kwargs):
    host_state = torch.default_generator.get_state()
    torch.default_generator.set_state(state.generator.get_state())
    result = operator(*args, **kwargs)
    state.generator.set_state(torch.default_generator.get_state())
    torch.default_generator.set_state(host_state)
    return result


def _saturate(results):
    if chip() < 220:
        for each in results:
            if each.is_floating_point() and not each.isfinite().all():
                state.overflowed = True
                each.nan_to_num_()


def _set_storage(tensor, storage, *layout):
    """A slice of a storage knows nothing of its allocation, so only a whole one will do."""
    if not hasattr(storage, "memory"):
        raise NotImplementedError("the simulated device cannot make a tensor over a part of a storage")
    return _set(tensor, storage, *layout or (0, [storage.nbytes() // tensor.element_size()], [1]))


def _to(tensor, *args, **options):
    """C++ would take a bare "npu" for device 0, and not for the thread's."""
    if args and isinstance(args[0], str | torch.device) and str(args[0]) == "npu":
        args = torch.device("npu", index_of(None)), *args[1:]
    if str(options.get("device")) == "npu":
        options["device"] = torch.device("npu", index_of(None))
    return torch._C.TensorBase.to(tensor, *args, **options)


def _new_tensor(tensor, data, **options):
    """Here too C++ would ask which device is current."""
    return torch._C.TensorBase.new_tensor(tensor, data, **{"device": tensor.device} | options)


def _convolution_backward(gradient, inputs, weight, *rest):
    return _run(aten.convolution_backward.default, gradient, inputs, weight, [gradient.shape[1]], *rest)


def register():
    torch.Tensor.new_tensor = wraps(torch.Tensor.new_tensor)(_new_tensor)
    torch.Tensor.to = wraps(torch.Tensor.to)(_to)
    kernels, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend((kernels, everything))
    everything.fallback(_run, "PrivateUse1")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    kernels.impl("empty.memory_format", partial(_empty, torch.empty), "PrivateUse1")
    kernels.impl("empty_strided", partial(_empty, torch.empty_strided), "PrivateUse1")
    kernels.impl("_copy_from", _copy, "PrivateUse1")
    kernels.impl("_to_copy", _to_copy, "PrivateUse1")
    kernels.impl("convolution_overrideable", partial(_run, aten.convolution.default), "PrivateUse1")
    kernels.impl("convolution_backward_overrideable", _convolution_backward, "PrivateUse1")
    for name in ("set_.source_Storage", "set_.source_Storage_storage_offset"):
        kernels.impl(name, _set_storage, "PrivateUse1")
    for name in ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"):
        kernels.impl(name, partial(getattr(aten, name).default.redispatch, _CPU), "PrivateUse1")
    # As in torch_npu, so that Module.to keeps each parameter's identity.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        kernels.impl("_has_compatible_shallow_copy_type", lambda a, b: not (a.is_meta or b.is_meta), key)
