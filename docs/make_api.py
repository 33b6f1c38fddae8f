"""Builds api.md from the docstrings."""

import dataclasses
import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import jaxreplay
import jaxreplay.flashbax
import jaxreplay.orbax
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


def entry(name: str, thing: Any, level: int) -> str:
    call = signature(thing)
    shown = f"```text\n{name}{call}\n```\n\n" if call else ""
    docstring = inspect.getdoc(thing) or ""
    if name in MAKERS:
        docstring += "\n\nExample:" + inspect.getdoc(MAKERS[name]).partition("Example:")[2]
    text = f"{'#' * level} {name}\n\n{shown}{markdown(docstring)}\n\n"
    for member, value in vars(thing).items() if inspect.isclass(thing) else ():
        public = member[0] != "_" and member != "replace"
        if public and (inspect.isfunction(value) or isinstance(value, property)):
            text += entry(f"{name}.{member}", value, level + 1)
    return text


def build() -> str:
    text = "# API reference\n\n`make api` builds this page from the docstrings. "
    text += "The examples import\n`jaxreplay`, `jax`, `jax.numpy as jnp` and `numpy as np`.\n\n"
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
