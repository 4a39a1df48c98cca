"""Wraps the frameworks' functions, to see which arrays are borrowed and which streams may use them.

A lender's exports are watched, since they serve every borrower. So are the streams of frameworks
that let a program choose them, and the imports of those that do not. Numba's own arrays need no
watching: they have no stream, and so are reused only once all earlier work has finished.
"""

import ctypes
import functools
import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

from .. import _core, _imports, _patch
from .._imports import MODULES
from .._patch import after, after_everywhere, before, followed_by
from . import borrows
from .borrows import address_in, lend


def _note_export(owner: int) -> Callable[..., None]:
    def note(capsule: object, /, *_: Any, stream: object = None, **__: Any) -> None:
        lend(address_in(capsule), owner, stream)

    return note


def _watch_interface(kind: Any, owner: int) -> None:
    original = kind.__cuda_array_interface__
    describe = original.__get__

    def __cuda_array_interface__(array: object) -> Any:
        interface = describe(array)
        if isinstance(interface, dict):  # a subclass of torch.Tensor may answer anything
            lend(interface["data"][0], owner)
        return interface

    kind.__cuda_array_interface__ = property(__cuda_array_interface__, doc=original.__doc__)


def _existing(module: Any, kind: type) -> list[Any]:
    """The streams that were made before install(). Looking for them takes milliseconds."""
    if getattr(module.__spec__, "_initializing", False) or not (
        _core.library.unipool_adapter_context_exists() or threading.active_count() > 1
    ):
        return []
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def _codes_in(code: CodeType) -> Iterable[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _hide_from_dynamo() -> None:
    """After a graph break, torch.compile would try to compile each function that is called."""
    skip = sys.modules["torch._dynamo.eval_frame"].skip_code
    modules = __name__, borrows.__name__, _patch.__name__
    for value in [*globals().values(), *vars(borrows).values(), *vars(borrows.Streams).values()]:
        if isinstance(value, FunctionType) and value.__module__ in modules:
            for code in _codes_in(value.__code__):
                skip(code)


def _watch_torch_streams(torch: Any) -> None:
    """Its kernels run only on a stream that has been made current. Its own streams never die."""
    streams = borrows.Streams("torch")
    seen = set()

    def note_current(device: int, stream_id: int) -> None:
        place = threading.get_ident(), device
        streams.release(place)
        if not stream_id or (device, stream_id) in seen:
            return
        handle = torch._C._cuda_getCurrentRawStream(device)
        if handle == stream_id:  # an external stream
            streams.wrap(place, handle)
        else:
            borrows.stream_made(handle, streams.owner, True)
            seen.add((device, stream_id))

    def note_id(_: None, stream_id: int = 0, device_index: int = 0, device_type: int = 0) -> None:
        note_current(device_index, stream_id)

    def note_stream(_: object, stream: Any) -> None:
        if stream.device.type == "cuda":
            note_current(stream.device_index, stream.stream_id)

    def note_exit(_: object, stream: Any, *__: Any) -> None:
        if stream.device.type == "cuda":
            note_stream(None, torch.cuda.current_stream(stream.device_index))

    after(torch._C, "_cuda_setStream", note_id)
    if hasattr(torch._C, "_accelerator_setStream"):
        after(torch._C, "_accelerator_setStream", note_stream)
    # `with stream:` is a method of a built-in type, whose dictionary only gc can reach.
    (methods,) = gc.get_referents(vars(torch.Stream))
    if "__enter__" in methods:
        methods["__enter__"] = followed_by(methods["__enter__"], note_stream)
        methods["__exit__"] = followed_by(methods["__exit__"], note_exit)
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(torch.Stream))
    # __dlpack__ holds the borrower's stream in one of these while it makes the capsule.
    external = torch.cuda.ExternalStream
    streams.release_at_death(external)
    after(external, "__new__", lambda made, *_, **__: streams.wrap(id(made), made.cuda_stream))
    external.__new__ = staticmethod(external.__new__)
    if torch.cuda.is_initialized():
        for stream in _existing(torch, torch.cuda.Stream):
            if stream.cuda_stream == stream.stream_id:
                if isinstance(stream, external):
                    streams.wrap(id(stream), stream.cuda_stream)
            else:
                borrows.stream_made(stream.cuda_stream, streams.owner, True)
        note_stream(None, torch.cuda.current_stream())


def _watch_torch() -> None:
    import torch

    if not torch.version.cuda:
        return
    _watch_torch_streams(torch)
    owner = _core.owner("torch")
    # Tensor.__dlpack__ calls these. It is not wrapped, since subclasses compare functions with it.
    after_everywhere(torch._C._to_dlpack, _note_export(owner))
    if hasattr(torch._C, "_to_dlpack_versioned"):
        after(torch._C, "_to_dlpack_versioned", _note_export(owner))
    _watch_interface(torch.Tensor, owner)
    _imports.when_imported("torch._dynamo.eval_frame", _hide_from_dynamo)


def _watch_cupy() -> None:
    import cupy

    streams = borrows.Streams("cupy")
    own, external = cupy.cuda.Stream, cupy.cuda.ExternalStream

    def note_own(
        _: None, stream: Any, null: Any = False, non_blocking: Any = False, *__: Any, **___: Any
    ) -> None:
        streams.own(id(stream), stream.ptr, non_blocking=bool(non_blocking))

    def note_wrapper(stream: Any, *_: Any, **__: Any) -> None:
        streams.wrap(id(stream), stream.ptr)

    streams.release_at_death(own)
    streams.release_at_death(external)
    after(own, "__init__", note_own)
    after(external, "__init__", lambda _, stream, *__, **___: note_wrapper(stream))
    if hasattr(own, "from_external"):
        own.from_external = classmethod(followed_by(own.from_external.__func__, note_wrapper))
    for stream in _existing(cupy, own.__base__):
        if isinstance(stream, external) or getattr(stream, "_foreign_stream_ref", None) is not None:
            note_wrapper(stream)
        elif hasattr(stream, "ptr"):
            note_own(None, stream, non_blocking=True)
    after(cupy.ndarray, "__dlpack__", _note_export(streams.owner))
    if hasattr(cupy.ndarray, "toDlpack"):
        after(cupy.ndarray, "toDlpack", _note_export(streams.owner))
    _watch_interface(cupy.ndarray, streams.owner)


def _handle_of(stream: Any) -> int:
    """Numba has its handles as numbers, ctypes values or the bindings' objects."""
    handle = getattr(stream, "handle", stream)
    return int(getattr(handle, "value", handle) or 0)


def _watch_numba() -> None:
    from numba import config
    from numba.cuda.cudadrv import devicearray, driver

    if config.ENABLE_CUDASIM:
        return
    streams = borrows.Streams("numba")

    def note_stream(_: None, stream: Any, *__: Any, **___: Any) -> None:
        if stream.external:
            streams.wrap(id(stream), _handle_of(stream))
        else:
            streams.own(id(stream), _handle_of(stream), non_blocking=False)

    def note_argument(made: Any, array: object, stream: Any = 0, *_: Any, **__: Any) -> None:
        view, is_copy = made
        handle = _handle_of(stream)
        # Even Numba's own view is noted again, since the stream may be one of cuda.core's.
        if not is_copy and (handle or not isinstance(array, devicearray.DeviceNDArrayBase)):
            lend(int(view.ptr), borrows.ITS_OWNER, handle)

    streams.release_at_death(driver.Stream)
    after(driver.Stream, "__init__", note_stream)
    # numba-cuda reads a kernel's arguments with cuda.core, which does not ask a tensor to export.
    if hasattr(devicearray, "_to_strided_memory_view"):
        after(devicearray, "_to_strided_memory_view", note_argument)


def _watch_jax() -> None:
    from jax._src import array, config, dlpack, xla_bridge

    runtime = xla_bridge.xla_client._xla
    owner = _core.owner("jax")
    view_of, export = (
        runtime.cuda_array_interface_to_buffer,
        runtime.buffer_to_dlpack_managed_tensor,
    )

    def view_that_keeps_its_lender(*arguments: Any, **keywords: Any) -> Any:
        """jax.numpy.asarray keeps no reference to the lender, which only its own frame knows.

        JAX puts one buffer in many array objects, and only DLPack ties a reference to the buffer.
        """
        view = view_of(*arguments, **keywords)
        weakref.finalize(view, id, sys._getframe(1).f_locals.get("object")).atexit = False
        exporter = SimpleNamespace(
            __dlpack__=functools.partial(export, view), __dlpack_device__=view.__dlpack_device__
        )
        with config.enable_x64(True):  # or it is narrowed before the caller's dtype applies
            kept = dlpack.from_dlpack(exporter) if view.size else view
        # JAX only queues the references that a dying buffer holds.
        weakref.finalize(kept, runtime.collect_garbage).atexit = False
        return kept

    def note_ready_stream(handle: int, *_: Any) -> None:
        borrows.stream_made(handle, owner, False)  # it only ever gets events
        ready_streams.add(handle)

    def note_end() -> None:
        if "cuda" in xla_bridge._backends:
            borrows.streams_last(owner, False)
        while ready_streams:
            borrows.stream_ends(ready_streams.pop())

    ready_streams: set[int] = set()
    before(xla_bridge, "_clear_backends", note_end)
    after(runtime.Device, "get_stream_for_external_ready_events", note_ready_stream)
    after(runtime, "buffer_to_dlpack_managed_tensor", _note_export(owner))
    _watch_interface(array.ArrayImpl, owner)
    before(runtime, "dlpack_managed_tensor_to_buffer", _note_import(owner))
    runtime.cuda_array_interface_to_buffer = view_that_keeps_its_lender
    borrows.streams_last(owner, True)


def _note_import(owner: int) -> Callable[..., None]:
    def note(capsule: object = None, /, *_: Any, **__: Any) -> None:
        if address := address_in(capsule):
            borrows.lend_to(address, owner)

    return note


def _watch_tensorflow() -> None:
    from tensorflow.python import pywrap_tfe

    owner = _core.owner("tensorflow")
    after(pywrap_tfe, "TFE_ToDlpackCapsule", _note_export(owner))
    before(pywrap_tfe, "TFE_FromDlpackCapsule", _note_import(owner))
    borrows.streams_last(owner, True)


_WATCHERS = {
    "torch": _watch_torch,
    "cupy": _watch_cupy,
    "numba": _watch_numba,
    "jax": _watch_jax,
    "tensorflow": _watch_tensorflow,
}
borrows.unwatched += [MODULES[name] for name in _WATCHERS]


def watch(name: str) -> None:
    """Called once, when the framework `name` has been attached."""
    if name not in _WATCHERS or not _core.library.unipool_adapter_driver_present():
        return
    try:
        _WATCHERS[name]()
    except (AttributeError, ImportError, TypeError) as error:
        _core.warn(
            f"an array that {name} lends may be reused before the borrower has finished: {error}"
        )
    else:
        borrows.unwatched.remove(MODULES[name])
