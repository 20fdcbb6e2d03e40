"""Questions about sizes that a trace may have made symbolic."""

from typing import Any

from torch.compiler import is_compiling


def is_known(condition: Any) -> bool:
    """Whether a condition on sizes holds. It does not if a traced size depends on the data."""
    if not is_compiling() and type(condition) is bool:
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # which is slow to import

    return guard_or_false(condition)


def holds_at_every_size(condition: Any) -> bool:
    """Whether a condition on traced sizes holds whatever they are. Asking adds no guard, so it
    causes no recompilation and contradicts no range that was given to `mark_dynamic`."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)
