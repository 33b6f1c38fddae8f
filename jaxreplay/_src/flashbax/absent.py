"""What flashbax has and this layer does not, and what to use instead."""

from collections.abc import Callable
from typing import NoReturn

_INSTEAD = {
    "sum_tree": (
        "Read priorities with state.buffer.priorities(state.buffer.index_of(indices)), and write "
        "them with set_priorities."
    ),
    "validate_": "The make_ constructors check their own arguments.",
    "create_": "Call the make_ constructor, which takes the same arguments.",
    **dict.fromkeys(
        ("init", "add", "sample", "can_", "set_priorities", "prioritised_"),
        "Call a make_ constructor, and use the functions of the bundle that it returns.",
    ),
}


def refusing(module: str) -> Callable[[str], NoReturn]:
    """A `__getattr__` for `module`, which explains flashbax's names that are missing there."""

    def refuse(name: str) -> NoReturn:
        topic = "sum_tree" if module.endswith("sum_tree") and name[0] != "_" else name
        for prefix, instead in _INSTEAD.items():
            if topic.startswith(prefix):
                # `from ... import` would replace the message of an AttributeError.
                raise ImportError(f"{module} has no {name}. {instead}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return refuse
