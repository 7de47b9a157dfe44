"""Importing this module makes a Ray worker append a line for each control message to the file $CONTROL_LOG.

A line has the kind, the number of messages, and their payload in bytes.
"""

import os
import pickle
from typing import Any

from ray.actor import ActorHandle

from outrider_cluster.deployments.discovery import ServeDiscovery
from outrider_services.rpc import socket

_log = os.open(os.environ["CONTROL_LOG"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
_ask, _call, _pack, _accept = ServeDiscovery.ask, ActorHandle._actor_method_call, socket.pack, socket.Listener._accept


def note(kind: str, messages: int, size: int) -> None:
    os.write(_log, f"{kind} {messages} {size}\n".encode())


async def ask(discovery: ServeDiscovery, role: Any, question: Any, timeout: float, *arguments: object) -> list[Any]:
    answers = await _ask(discovery, role, question, timeout, *arguments)
    for answer in answers:
        note("calls", 2, len(pickle.dumps((question, arguments))) + len(pickle.dumps(answer)))
    return answers


def call(handle: ActorHandle, method: str, *arguments: Any, **options: Any) -> Any:
    if not method.startswith("handle_request"):  # `ask` counts those
        note("serve", 2, 0)
    return _call(handle, method, *arguments, **options)


def pack(message: object) -> bytes:
    note("heartbeats", 1, len(packed := _pack(message)))  # an idle server sends nothing else
    return packed


async def accept(listener: socket.Listener, *streams: Any) -> None:
    note("probes", 2, 2 * len(listener.address.caller_proof))  # nor does it open any other connection
    await _accept(listener, *streams)


ServeDiscovery.ask, ActorHandle._actor_method_call, socket.pack, socket.Listener._accept = ask, call, pack, accept
