"""Not offered. `Vault` raises an error that gives the alternatives."""

from jaxreplay._src.flashbax.absent import refusing

__getattr__ = refusing(__name__)
