"""What a sender and a receiver say to each other. Both are on one machine."""

import ctypes
import enum
import struct


class Export(ctypes.Structure):
    """The core's unipool_export."""

    _fields_ = (
        ("gpu", ctypes.c_ubyte * 16),
        ("for_driver", ctypes.c_ubyte * 64),
        ("segment", ctypes.c_uint64),
        ("device", ctypes.c_int64),
        ("view", ctypes.c_uint64),
        ("slot", ctypes.c_uint64),
        ("pages", ctypes.c_uint64),
        ("page_size", ctypes.c_uint64),
    )


SECRET_SIZE = 32


class Handle(ctypes.Structure):
    """Names some of the sender's memory. Whoever holds one may ask the sender for all of it."""

    NAME = b"unipool"
    MARK = NAME + b"3"  # the digit changes with the layout
    _fields_ = (
        ("mark", ctypes.c_char * len(MARK)),
        ("sender", ctypes.c_char * 48),  # the name of its socket
        ("secret", ctypes.c_ubyte * SECRET_SIZE),
        ("export", Export),
    )


def socket_address(sender: bytes) -> bytes:
    """An abstract one, which leaves no file behind however the sender ends."""
    return b"\0" + sender


class Request(enum.IntEnum):
    POOL = 0  # with a device's number; the answer carries the pool's descriptor
    BORROW = 1  # with an array's number, which the sender then keeps alive for this receiver
    RELEASE = 2  # with an array's number; there is no answer
    PAGES = 3  # the answer carries a socket, on which the two cores speak of mapped pages


# After the secret, a receiver sends messages of this form: a request, and a number.
MESSAGE = struct.Struct("=BQ")
DESCRIPTOR = struct.Struct("i")
YES, NO = b"y", b"n"
