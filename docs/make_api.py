"""Builds api.md from the docstrings."""

import dataclasses
import inspect
import re
import textwrap
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jaxreplay
import jaxreplay.flashbax
import jaxreplay.orbax
from jaxreplay import Buffer, Mixture, ReplayMemory
from jaxreplay._src.actors.worker import Actor

SECTIONS = {
    "Constructors": ["item_buffer", "transition_buffer", "sequence_buffer", "mixture", "sharded"],
    "Samplers": ["Uniform", "Proportional", "RankBased", "Recent", "Blend", "Custom", "Sampler"],
    "Operations": ["Buffer", "Mixture", "add", "sample", "update_priorities"],
    "Python loops": ["ReplayMemory", "Actors"],
    "Records": ["Batch", "Index", "Step", "Transition"],
    "Helpers": ["hindsight", "frame_history", "FrameHistory", "pad"],
    "Data in and out": ["from_dataset", "episodes", "transfer", "save", "load", "plot"],
}
# A class that users never call shows the example of the function that makes it.
MAKERS = {"Mixture": jaxreplay.mixture, "FrameHistory": jaxreplay.frame_history}
KINDS = "Items", "Transitions", "Sequences", "In a mixture", "Sharded"
# The operations that some kind refuses. Any answer but "No" means that the kind is served.
SERVED = {
    ("peek", "pop"): ('With `evict="oldest"`', "No", "No", "No", "No"),
    ("index_at",): ('With `evict="oldest"`', "Yes", "Yes", "Yes", "For steps"),
    ("top",): ("Yes", "Yes", "Yes", "Yes", "No"),
    ("contents",): ("Yes", "Yes", "Yes", "No", "Yes"),
    ("around", "ahead", "steps_left"): ("No", "Yes", "No", "Yes", "Yes"),
    ("gamma", "n_step", "keep_final_obs"): ("No", "Yes", "No", "Yes", "Yes"),
    ("end_episodes",): ("No", "Yes", "With `episode_end`", "Yes", "Yes"),
    ("shift",): ("No", "No", "Yes", "Yes", "Yes"),
    ("episode_starts",): ("No", "No", "With `episode_end`", "Yes", "Yes"),
}
FLASHBAX = """## flashbax's interface

`jaxreplay.flashbax` has [flashbax's names and arguments](switch_from_flashbax.md).
These two need more words.

"""
PATH = Path(__file__).with_name("api.md")


def signature(thing: Any) -> str:
    if isinstance(thing, property) or thing is Actor:
        return ""
    if dataclasses.is_dataclass(thing) and any(f.name[0] == "_" for f in dataclasses.fields(thing)):
        return ""
    parameters = inspect.signature(thing).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare)) if bare else ""


def markdown(docstring: str) -> str:
    """Turns the indented sections of a Google-style docstring into lists and code blocks."""

    def section(match: re.Match[str]) -> str:
        title, body = match[1], textwrap.dedent(match[2]).strip()
        if title == "Example":
            return f"```pycon\n{body}\n```\n"
        if title != "Returns":
            body = re.sub(r"(?m)^([\w*]+):", r"- `\1`:", body).replace("\n    ", "\n  ")
        return f"{title}:\n\n{body}\n"

    return re.sub(r"(?m)^(\w+):\n((?:    .*\n?)+)", section, docstring).strip()


def members(cls: type) -> list[str]:
    """The public methods and properties that a class defines itself."""
    kinds = types.FunctionType, property, classmethod
    own = [name for name, value in vars(cls).items() if isinstance(value, kinds)]
    return [name for name in own if name[0] != "_" and name != "replace"]


def links(cls: type, names: Iterable[str]) -> str:
    return ", ".join(f"[`{name}`](#{cls.__name__.lower()}{name})" for name in names)


def kinds_served() -> str:
    rows = [("Operation", *KINDS), ("---",) * (1 + len(KINDS))]
    rows += [(links(Buffer, names), *answers) for names, answers in SERVED.items()]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    others = [name for name in members(Buffer) if not any(name in names for names in SERVED)]
    return (
        f"Every kind of buffer has {links(Buffer, others)}.\n\n"
        f"These serve only some kinds. The last two columns assume a kind that is served.\n\n"
        f"{table}\n"
    )


def what_a_memory_has() -> str:
    own = members(ReplayMemory)
    others = {cls: [name for name in members(cls) if name not in own] for cls in (Buffer, Mixture)}
    return (
        f"A memory's own members are {links(ReplayMemory, own)}.\n\n"
        f"As far as [its kind](#buffer) is served, it also has {links(Buffer, others[Buffer])}, "
        f"and for a mixture {links(Mixture, others[Mixture])}.\n\n"
    )


def entry(name: str, thing: Any, level: int) -> str:
    call = signature(thing)
    shown = f"```text\n{name}{call}\n```\n\n" if call else ""
    docstring = inspect.getdoc(thing) or ""
    if name in MAKERS:
        docstring += "\n\nExample:" + inspect.getdoc(MAKERS[name]).partition("Example:")[2]
    text = f"{'#' * level} {name}\n\n{shown}{markdown(docstring)}\n\n"
    if overview := {"Buffer": kinds_served, "ReplayMemory": what_a_memory_has}.get(name):
        text += overview()
    for member in members(thing) if inspect.isclass(thing) else ():
        text += entry(f"{name}.{member}", getattr(thing, member), level + 1)
    return text


def build() -> str:
    text = "# API reference\n\n`make api` builds this page from the docstrings. "
    text += "Its code imports\n`jaxreplay`, `jax`, `jax.numpy as jnp` and `numpy as np`. "
    text += "An example is what you train on, while\nthe argument `example` is a template of one "
    text += "item or step.\n\n"
    for title, names in SECTIONS.items():
        text += f"## {title}\n\n" + "".join(entry(n, getattr(jaxreplay, n), 3) for n in names)
        if title == "Python loops":
            text += entry("Actor", Actor, 4)
            text += entry("gymnasium.record", jaxreplay.gymnasium.record, 3)
            text += entry("gymnasium.make_buffer", jaxreplay.gymnasium.make_buffer, 3)
        if "save" in names:
            text += entry("orbax.Save", jaxreplay.orbax.Save, 3)
            text += entry("orbax.Restore", jaxreplay.orbax.Restore, 3)
    text += FLASHBAX + entry("flashbax.from_state", jaxreplay.flashbax.from_state, 3)
    text += entry("flashbax.vault.Vault", jaxreplay.flashbax.vault.Vault, 3)
    return text.rstrip() + "\n"


if __name__ == "__main__":
    PATH.write_text(build())
