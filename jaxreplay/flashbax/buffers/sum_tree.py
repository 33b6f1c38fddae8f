"""Not offered. Each name raises an error that gives the alternative."""

from jaxreplay._src.flashbax.absent import refusing

__getattr__ = refusing(__name__)
