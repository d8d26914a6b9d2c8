"""Where other packages find rtcore's C header."""

import os


def get_include() -> str:
    """The folder to put on a C compiler's include path, so that it finds `rtcore/backend.h`."""
    return os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "include")
