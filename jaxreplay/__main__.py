"""`python -m jaxreplay` is the command `jaxreplay`."""

import sys

from jaxreplay._src.inspection.command import main

if __name__ == "__main__":
    sys.exit(main())
