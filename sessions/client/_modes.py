"""Sharing one implementation between the blocking client and the asyncio client.

Every call is written as a coroutine over a `Transport`. The blocking transport never suspends, so
its coroutines finish in their first step and need no event loop.
"""

from collections.abc import Callable, Coroutine
from functools import wraps
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, cast, overload

P = ParamSpec("P")
T = TypeVar("T")


class Blocking:
    """Marks a class whose `operation` methods block and return their results."""


class Asynchronous:
    """Marks a class whose `operation` methods are coroutines."""


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never suspends, without an event loop."""
    try:
        work.send(None)
    except StopIteration as end:
        return cast(T, end.value)
    raise AssertionError("a blocking call was suspended")


class operation(Generic[P, T]):
    """Decorates an `async def` so that it is an ordinary method on a `Blocking` class."""

    def __init__(self, method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> None:
        @wraps(method)
        def blocking(owner: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
            return run_blocking(method(owner, *args, **kwargs))

        self._awaited = method
        self._blocking = blocking

    @overload
    def __get__(self, instance: Blocking, owner: type) -> Callable[P, T]: ...
    @overload
    def __get__(
        self, instance: Asynchronous, owner: type
    ) -> Callable[P, Coroutine[Any, Any, T]]: ...
    @overload
    def __get__(self, instance: None, owner: type) -> Callable[..., Any]: ...
    def __get__(self, instance: object, owner: type) -> Callable[..., Any]:
        method = self._blocking if issubclass(owner, Blocking) else self._awaited
        return method if instance is None else MethodType(method, instance)
