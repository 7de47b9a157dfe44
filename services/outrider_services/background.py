"""Ways to run a task so that its error cannot go unseen."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from outrider_learning.last_error import RESTART_DELAY_S, LastError

_RECOVERED_AFTER_S = 10.0
_Result = TypeVar("_Result")


async def keep_running(run: Callable[[], Awaitable[None]], last_error: LastError) -> None:
    """Calls `run` again whenever it raises. The error stays reported until a new call has run for a while."""
    while True:
        recovery = asyncio.get_running_loop().call_later(_RECOVERED_AFTER_S, last_error.clear)
        try:
            return await run()
        except BaseException as error:
            if is_stopping(error):
                raise
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            last_error.report(error)
        finally:
            recovery.cancel()
        await asyncio.sleep(RESTART_DELAY_S)


async def until_first_ends(*coroutines: Coroutine[Any, Any, _Result]) -> _Result:
    """Cancels the others when one ends, and returns or raises as it did. In a tie, the earliest argument wins."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    return (await asyncio.gather(*(task for task in tasks if task in ended)))[0]


def is_stopping(error: BaseException) -> bool:
    """Returns whether this task or process was told to end. A CancelledError may also come from what it awaited."""
    if isinstance(error, asyncio.CancelledError):
        task = asyncio.current_task()
        return task is None or task.cancelling() > 0
    return isinstance(error, GeneratorExit | KeyboardInterrupt | SystemExit)
