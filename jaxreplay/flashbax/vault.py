"""Experience on disk, in flashbax's format."""

from jaxreplay._src.flashbax.vault import Vault

__all__ = ["Vault"]
