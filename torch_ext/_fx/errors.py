class NotCapturable(RuntimeError):
    """A module cannot run as one graph. The message says why, to the user."""


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0][:200] if lines else type(error).__name__


class TooMuchArithmetic(NotCapturable):
    """A capture at fixed sizes would work, but the module's parts can stay dynamic."""


class Mistraced(NotCapturable):
    """Dynamo's graph behaves otherwise than the Python that it came from, even if PyTorch runs it."""


class FallbackError(RuntimeError):
    """Under `fallback="error"`, a layer would have run in PyTorch."""

    def __init__(self, layer: str, cause: str) -> None:
        super().__init__(layer, cause)

    def __str__(self) -> str:
        layer, cause = self.args
        return (
            f'torch_ext: {repr(layer) if layer else "the model"} would run in PyTorch, but fallback is "error": {cause}'
        )


def check_fallback(action: str, fallback: object) -> None:
    if fallback not in ("warn", "error"):
        raise ValueError(f"{action}: fallback must be 'warn' or 'error', got {fallback!r}")
