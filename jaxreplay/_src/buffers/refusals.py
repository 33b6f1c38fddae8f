"""Which operations each kind of buffer has, and what to tell a caller of the others."""

from jaxreplay._src.config import Config

_STEPS = "transitions", "sequences"
_NEEDS: dict[str, tuple[tuple[str, ...], str]] = {
    "peek": (("items",), "peek and pop need an item_buffer."),
    "end_episodes": (_STEPS, "end_episodes needs a transition_buffer or a sequence_buffer."),
    "envs": (_STEPS, "envs is for a transition_buffer or a sequence_buffer. Leave it out."),
    "shift": (("sequences",), "shift needs a sequence_buffer. For transitions, use ahead."),
    "episode_starts": (("sequences",), "episode_starts needs a sequence_buffer."),
    **{
        name: (("transitions",), f"{name} is for a transition_buffer, and this holds another kind.")
        for name in ("gamma", "n_step", "keep_final_obs", "steps_left", "ahead", "around")
    },
}


def require(config: Config, operation: str) -> None:
    """Refuse an operation that a pool of this config lacks."""
    if operation in _NEEDS and config.storage not in _NEEDS[operation][0]:
        raise TypeError(_NEEDS[operation][1])
    if operation == "peek" and config.evict != "oldest":
        raise TypeError(
            f"peek and pop need evict='oldest'; under {config.evict!r} the items form no queue. "
            f"To read them all, use contents()."
        )
    if operation == "index_at" and config.evict != "oldest":
        raise TypeError(
            f"index_at needs evict='oldest'; under {config.evict!r} an item's age does not tell "
            f"where it lies. Use index_of with age, or top."
        )
    if operation in ("end_episodes", "episode_starts") and not config.tracks_episodes:
        raise ValueError(
            "this sequence_buffer does not track episodes. Build it with episode_end=..."
        )
