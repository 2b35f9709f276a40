"""Waiting for native calls, by blocking or on an event loop.

Each operation is written once, as a coroutine that awaits `finished`. `block` runs it on the
calling thread with no event loop, which is quicker, and safe after a fork.
"""

from __future__ import annotations

import asyncio
import itertools
import sys
import threading
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from wirefs._native import Bell, Call

T = TypeVar("T")
A = TypeVar("A")

# How often a wait lets Python run its signal handlers.
TICK_SECONDS = 0.05
# How long clean-up may wait while Ctrl-C unwinds the program.
TICKS_WHILE_INTERRUPTED = 20
CALLS_IN_FLIGHT = 32


class _Thread(threading.local):
    is_blocking = False


_thread = _Thread()


def wait(call: Call[T]) -> T:
    try:
        ticks = 0
        while not call.wait(TICK_SECONDS):
            ticks += 1
            if ticks >= TICKS_WHILE_INTERRUPTED and isinstance(sys.exception(), KeyboardInterrupt):
                raise KeyboardInterrupt("the server is not answering")
    except BaseException:
        call.cancel()
        raise
    return call.result()


def block(operation: Coroutine[Any, Any, T]) -> T:
    before, _thread.is_blocking = _thread.is_blocking, True
    try:
        operation.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    finally:
        _thread.is_blocking = before
    raise RuntimeError("a blocking operation awaited something other than a native call")


class _Listener:
    """Wakes the tasks of one event loop. It refers to the loop only while a call is awaited."""

    def __init__(self) -> None:
        self.bell = Bell()
        self.tokens = itertools.count()
        self.waiting: dict[int, asyncio.Future[None]] = {}

    def answer(self) -> None:
        for token in self.bell.take():
            future = self.waiting.get(token)
            if future is not None and not future.done():
                future.set_result(None)


_listeners: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Listener]
_listeners = weakref.WeakKeyDictionary()


async def finished(call: Call[T]) -> T:
    if _thread.is_blocking:
        return wait(call)
    loop = asyncio.get_running_loop()
    listener = _listeners.get(loop)
    if listener is None:
        listener = _listeners[loop] = _Listener()
        loop.add_reader(listener.bell.fileno(), listener.answer)
    token = next(listener.tokens)
    future = listener.waiting[token] = loop.create_future()
    try:
        call.notify(listener.bell, token)
        await future
    except BaseException:
        call.cancel()
        raise
    finally:
        del listener.waiting[token]
    return call.result()


async def each_finished(
    start: Callable[[A], Call[T]], arguments: Iterable[A]
) -> AsyncIterator[tuple[A, T | OSError]]:
    """Keeps several calls running, and gives their results or errors in order."""
    running: deque[tuple[A, Call[T]]] = deque()
    pending = iter(arguments)
    try:
        while True:
            more = itertools.islice(pending, CALLS_IN_FLIGHT - len(running))
            running.extend((argument, start(argument)) for argument in more)
            if not running:
                return
            argument, call = running.popleft()
            result: T | OSError
            try:
                result = await finished(call)
            except OSError as error:
                result = error
            yield argument, result
    finally:
        for _, call in running:
            call.cancel()
