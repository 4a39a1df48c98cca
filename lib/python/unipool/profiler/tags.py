"""unipool.tag: a name for what is allocated inside a block of code."""

import contextvars
import functools
import inspect
from collections.abc import AsyncIterator, Callable, Generator
from typing import Any, TypeVar, cast

from .. import _core, _frames
from . import sites

_Function = TypeVar("_Function", bound=Callable[..., Any])

_Open = tuple[tuple["tag", _frames.Label], ...]  # the innermost last

# _frames takes the first Label among a context's values, so only _current may hold one directly.
_current = contextvars.ContextVar[_frames.Label | None]("unipool.tag", default=None)
_open = contextvars.ContextVar[_Open]("unipool.open_tags", default=())


@functools.cache
def _start() -> None:
    context = contextvars.Context()
    if not context.run(_frames.find_context, context):
        raise _core.Error("tags need CPython's context variables, which were not found")
    sites.start_marking()


def _switch(tags: _Open) -> None:
    _open.set(tags)
    _current.set(tags[-1][1] if tags else None)
    _frames.note_tag()


class tag:
    """Names what any framework allocates inside a `with` block, or a decorated function.

    Tags nest, as in "request/kv cache". They follow asyncio's tasks as context variables do, and
    each thread has its own.
    """

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f'a tag needs a name, as in tag("kv cache"), not {name!r}')
        if not name or "\0" in name:
            raise ValueError(f"a tag's name cannot be empty or contain a NUL character: {name!r}")
        self.name = name
        self._encoded = name.encode(errors="replace")

    def _label(self, outer: _frames.Label | None) -> _frames.Label:
        return _frames.label(self._encoded, outer)

    def __enter__(self) -> None:
        _start()
        _switch((*_open.get(), (self, self._label(_current.get()))))

    def __exit__(self, *_: object) -> None:
        # A generator may be closed inside other tags, or from another thread or task.
        tags = _open.get()
        if own := [index for index, (opener, _) in enumerate(tags) if opener is self]:
            _switch(tags[: own[-1]] + tags[own[-1] + 1 :])

    def _resume(self, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """The tag is off while the generator's caller runs, and so are any that it has opened."""
        with self:
            inside = _open.get()
        step: Callable[[Any], Any] = generator.send
        given: Any = None
        while True:
            outside = _open.get()
            _switch(inside)
            try:
                # Through a list, so that this frame does not keep an array alive.
                made = [step(given)]
            except StopIteration as stop:
                return stop.value
            finally:
                given = None  # or an exception would keep the generator's arrays alive in a cycle
                inside = _open.get()
                _switch(outside)
            try:
                step, given = generator.send, (yield made.pop())
            except BaseException as error:
                step, given = generator.throw, error

    def __call__(self, function: _Function) -> _Function:
        if isinstance(function, type | staticmethod | classmethod) or not callable(function):
            raise TypeError(f"a tag goes directly on a function or a method, not on {function!r}")

        def plain(*arguments: Any, **keywords: Any) -> Any:
            with self:
                return function(*arguments, **keywords)

        async def coroutine(*arguments: Any, **keywords: Any) -> Any:
            with self:
                return await function(*arguments, **keywords)

        def generator(*arguments: Any, **keywords: Any) -> Generator[Any, Any, Any]:
            return (yield from self._resume(function(*arguments, **keywords)))

        async def asynchronous_generator(*arguments: Any, **keywords: Any) -> AsyncIterator[Any]:
            inner = function(*arguments, **keywords)
            step, given = inner.asend, None
            with self:
                inside = _open.get()
            while True:
                outside = _open.get()
                _switch(inside)
                try:
                    made = [await step(given)]
                except StopAsyncIteration:
                    return
                finally:
                    given = None
                    inside = _open.get()
                    _switch(outside)
                try:
                    step, given = inner.asend, (yield made.pop())
                except BaseException as error:
                    step, given = inner.athrow, error

        wrapper: Callable[..., Any] = plain
        if inspect.iscoroutinefunction(function):
            wrapper = coroutine
        elif inspect.isgeneratorfunction(function):
            wrapper = generator
        elif inspect.isasyncgenfunction(function):
            wrapper = asynchronous_generator
        return cast(_Function, functools.wraps(function)(wrapper))
