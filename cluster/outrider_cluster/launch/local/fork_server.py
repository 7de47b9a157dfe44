"""Starts Ray's workers as forks of the driver, which has imported what would take each of them over a second.

The raylet runs this file in front of each worker's command. It offers the command to a fork that is waiting, and runs
it itself if there is none. It imports only the standard library, so that it runs under `python -IS`.
"""

import json
import os
import runpy
import selectors
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

# An actor with this runtime environment gets the prepared worker, if that is still free. Nothing reads the variable.
PREPARED = {"env_vars": {"PREPARED_WORKER": "1"}}

_PLAIN_SOCKET, _PREPARED_SOCKET = "workers.sock", "prepared.sock"
_WORKER_SCRIPT = "default_worker.py"
_CONTEXT_FLAG, _LANGUAGE_FLAG = "--serialized-runtime-env-context=", "--language="  # for the script that precedes it


def command_prefix(folder: Path) -> list[str]:
    return [sys.executable, "-IS", __file__, str(folder)]


def start(folder: Path, prepare: Callable[[], object] | None = None) -> None:
    """Forks the server, and one worker that calls `prepare` while Ray starts. It returns only in the calling process.

    Call it before starting a thread or connecting to Ray. Whoever can enter `folder` can run code as this user.
    """
    if sys.platform != "linux":  # macOS's system libraries do not survive a fork
        return
    plain, prepared = (
        socket.create_server(str(folder / name), family=socket.AF_UNIX) for name in (_PLAIN_SOCKET, _PREPARED_SOCKET)
    )
    caller_ended, held_by_caller = os.pipe()
    with plain, prepared:
        if not os.fork():
            os.close(held_by_caller)
            _serve(plain, prepared, prepare, caller_ended)
    os.close(caller_ended)


def _serve(
    plain: socket.socket, prepared: socket.socket, prepare: Callable[[], object] | None, caller_ended: int
) -> NoReturn:
    with Path(os.devnull).open() as nothing:  # the driver's input is the launcher's pipe
        os.dup2(nothing.fileno(), sys.stdin.fileno())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no ended worker stays as a zombie
    if prepare and _fork_without(plain):
        with suppress(Exception):  # the actor does the same again, and reports what fails
            prepare()
        with prepared:
            connection = _accept(prepared, caller_ended)
        _become_worker(connection)
    prepared.close()
    while True:
        with _accept(plain, caller_ended) as connection:
            if _fork_without(plain):
                _become_worker(connection)


def _accept(listener: socket.socket, caller_ended: int) -> socket.socket:
    """Ends this process once the caller has ended, however it died."""
    with selectors.PollSelector() as selector:
        for source in (listener.fileno(), caller_ended):
            selector.register(source, selectors.EVENT_READ)
        if any(key.fd == caller_ended for key, _ in selector.select()):
            os._exit(0)
    return listener.accept()[0]


def _fork_without(listener: socket.socket) -> bool:
    """Returns True in the fork. It must not hold the listener, on which offers would wait if the server died."""
    if os.fork():
        return False
    listener.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    return True


def _become_worker(connection: socket.socket) -> NoReturn:
    with connection, connection.makefile() as request:
        sys.argv, environment = json.loads(request.readline())
        connection.sendall(b"y")
    os.environ.clear()
    os.environ.update(environment)
    os.setpgid(0, 0)  # as the raylet does, which ends a dead worker's children by their group
    runpy.run_path(sys.argv[0], run_name="__main__")
    sys.exit()


def _start_worker(folder: Path, command: list[str]) -> None:
    script = next(index for index, word in enumerate(command) if word.endswith(_WORKER_SCRIPT))
    arguments = [word for word in command[script:] if not word.startswith((_CONTEXT_FLAG, _LANGUAGE_FLAG))]
    if not any(_offer(folder / name, arguments) for name in _choose_sockets(command)):
        os.execv(command[0], command)


def _choose_sockets(command: list[str]) -> list[str]:
    """A fork cannot set up a runtime environment, so it takes none but PREPARED."""
    for word in command:
        if word.startswith(_CONTEXT_FLAG):
            is_prepared = json.loads(word.removeprefix(_CONTEXT_FLAG)).get("env_vars") == PREPARED["env_vars"]
            return [_PREPARED_SOCKET, _PLAIN_SOCKET] if is_prepared else []
    return [_PLAIN_SOCKET]


def _offer(address: Path, arguments: list[str]) -> bool:
    """Returns whether a fork took the command."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(address))
        connection.sendall(json.dumps([arguments, dict(os.environ)]).encode() + b"\n")
        return bool(connection.recv(1))
    return False


if __name__ == "__main__":
    _start_worker(Path(sys.argv[1]), sys.argv[2:])
