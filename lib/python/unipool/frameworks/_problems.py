"""Why a framework is outside the pool, and the one warning that says so."""

from .. import _core


class NotShared(Exception):
    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}. To share it, {remedy}.")
        self.cause = cause
        self.remedy = remedy


def started_too_early(name: str) -> NotShared:
    return NotShared(
        f"{name} started using the GPU before unipool.install()",
        "call unipool.install() first, or start the program with `unipool run`",
    )


problems: dict[str, NotShared] = {}


class Reporting:
    """A framework that cannot be attached must go on working, with one warning."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        if not isinstance(error, NotShared):
            remedy = "run `unipool doctor`, and use versions listed in unipool's docs/support.md"
            error = NotShared(str(error) or repr(error), remedy)
        if self.name not in problems:
            problems[self.name] = error
            _core.warn(f"{self.name} is not in the shared pool: {error}")
        return True
