"""Asks the user's processes on a device for statistics or idle memory. It creates no context."""

import ctypes
import enum
from ctypes import byref, c_char, c_int, c_uint64, c_void_p
from dataclasses import dataclass

from .. import _core

NOBODY, EVERYBODY = -1, 0
_STAYED_BUSY = 3


class State(enum.IntEnum):
    """How far a process has got with a request. It and the structures mirror the core's."""

    SILENT = 0
    COUNTED = 1
    TRIMMING = 2
    TRIMMED = 3
    GONE = 4


class _Owner(ctypes.Structure):
    _fields_ = (("name", c_char * 32), ("live", c_uint64))


class Report(ctypes.Structure):
    _fields_ = (
        *(
            (name, c_uint64)
            for name in ("protocol", "progress", "held", "idle", "reserve", "limit", "refuses")
        ),
        ("asleep", c_uint64),
        ("program", c_char * 32),
        ("owners", _Owner * 17),
    )

    def frameworks(self) -> dict[str, int]:
        return {owner.name.decode(): owner.live for owner in self.owners if owner.live}

    def stayed_busy(self) -> bool:
        return bool(self.progress == _STAYED_BUSY)


class Neighbour(ctypes.Structure):
    _fields_ = (("pid", c_int), ("state", c_int), ("released", c_uint64), ("report", Report))


@dataclass(frozen=True)
class Device:
    index: int
    name: str
    uuid: str
    total: int

    def ask(self, trim_pid: int = NOBODY) -> list[Neighbour]:
        """Has process `trim_pid` release its idle memory, and then lists all by process ID."""
        found = []

        def visit(neighbour: "ctypes._Pointer[Neighbour]") -> None:
            found.append(Neighbour.from_buffer_copy(neighbour.contents))

        visitor = ctypes.CFUNCTYPE(None, ctypes.POINTER(Neighbour))(visit)
        _core.check(_core.library.unipool_adapter_call_neighbours(self.index, trim_pid, visitor))
        present = (each for each in found if each.state != State.GONE)
        return sorted(present, key=lambda each: each.pid)

    def free(self) -> int | None:
        """From NVML, since CUDA would need a context for it. None if NVML is missing or refuses."""
        try:
            nvml = ctypes.CDLL("libnvidia-ml.so.1")
        except OSError:
            return None
        handle, total_free_used = c_void_p(), (c_uint64 * 3)()
        failed = (
            nvml.nvmlInit_v2()
            or nvml.nvmlDeviceGetHandleByUUID(self.uuid.encode(), byref(handle))
            or nvml.nvmlDeviceGetMemoryInfo(handle, total_free_used)
        )
        return None if failed else int(total_free_used[1])


def devices() -> list[Device]:
    found = []
    for device in range(_core.describe_driver()[1]):
        name, total, _ = _core.describe_device(device)
        uuid = ctypes.create_string_buffer(48)
        _core.check(_core.library.unipool_adapter_device_uuid(uuid, device))
        found.append(Device(device, name, uuid.value.decode(), total))
    return found
