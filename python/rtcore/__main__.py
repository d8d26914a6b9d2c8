"""`python -m rtcore` is the `rtcore` command."""

import sys

from rtcore._cli import main

if __name__ == "__main__":
    sys.exit(main())
