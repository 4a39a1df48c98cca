from collections.abc import Callable

def take_over(
    pointer_type: type, blocking: object, on_a_stream: object, copy: Callable[..., None], /
) -> None: ...
