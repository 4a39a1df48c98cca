"""Wraps a framework's function, to be told of each call."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def followed_by(function: Any, note: Callable[..., None]) -> Any:
    @functools.wraps(function)
    def watched(*arguments: Any, **keywords: Any) -> Any:
        result = function(*arguments, **keywords)
        note(result, *arguments, **keywords)
        return result

    return watched


def after(owner: Any, name: str, note: Callable[..., None]) -> None:
    """`note` gets the result of each call that succeeds, and then its arguments."""
    setattr(owner, name, followed_by(getattr(owner, name), note))


def before(owner: Any, name: str, note: Callable[..., None]) -> None:
    function = getattr(owner, name)

    @functools.wraps(function)
    def watched(*arguments: Any, **keywords: Any) -> Any:
        note(*arguments, **keywords)
        return function(*arguments, **keywords)

    setattr(owner, name, watched)


def after_everywhere(function: Any, note: Callable[..., None]) -> None:
    """Replaces `function` under every name that a module has imported it by."""
    watched = followed_by(function, note)
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # does not load a lazy module
            if id(function) in map(id, list(names.values())):
                names.update({name: watched for name, old in names.items() if old is function})
