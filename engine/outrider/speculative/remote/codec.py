"""Turns the messages into MessagePack and back. Each starts with the protocol's version, whatever else changes."""

from typing import Any

import numpy as np

from outrider.speculative.drafters.host_trees import HostTrees
from outrider.speculative.remote import messages
from outrider.speculative.remote.messages import PROTOCOL_VERSION, Message

_RECORDS: tuple[Any, ...] = (
    messages.Handshake,
    messages.Swapped,
    messages.NewRequest,
    messages.Plan,
    messages.Work,
    messages.DraftCall,
    messages.Drafted,
    messages.PreDrafted,
    HostTrees,
)
_CODES = {record: code for code, record in enumerate(_RECORDS)}
_INTS, _FLOATS = len(_RECORDS), len(_RECORDS) + 1  # arrays cross with 32 bits a number


class ProtocolError(ConnectionError):
    """The other side speaks another version of the protocol."""


def encode(message: Message) -> bytes:
    return bytes([PROTOCOL_VERSION]) + _pack(message)


def decode(data: object) -> Any:
    version = data[0] if isinstance(data, bytes) and data else 1
    if version != PROTOCOL_VERSION or not isinstance(data, bytes):
        raise ProtocolError(f"it speaks version {version} of the draft protocol, and this replica {PROTOCOL_VERSION}")
    return _unpack(data[1:])


def _pack(value: object) -> bytes:
    import msgpack

    def extend(value: Any) -> object:
        if isinstance(value, np.ndarray):
            code, kind = (_FLOATS, "<f4") if value.dtype.kind == "f" else (_INTS, "<i4")
            return msgpack.ExtType(code, _pack([list(value.shape), value.astype(kind).tobytes()]))
        if type(value) in _CODES:
            return msgpack.ExtType(_CODES[type(value)], _pack(list(value)))
        return value.item() if isinstance(value, np.generic) else list(value)

    packed: bytes = msgpack.packb(value, default=extend, strict_types=True)
    return packed


def _unpack(data: bytes) -> Any:
    import msgpack

    return msgpack.unpackb(data, ext_hook=_restore, use_list=False, strict_map_key=False)


def _restore(code: int, data: bytes) -> object:
    fields = _unpack(data)
    if code < len(_RECORDS):
        return _RECORDS[code](*fields)
    shape, values = fields
    return (
        np.frombuffer(values, "<f4" if code == _FLOATS else "<i4")
        .astype(float if code == _FLOATS else np.int64)
        .reshape(shape)
    )
