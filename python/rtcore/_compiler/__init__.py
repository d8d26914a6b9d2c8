"""The runtime compiler. Nothing here needs a GPU or starts a driver."""

from rtcore import _shortage

# hashlib, for one, imports without its hashes if their libraries cannot be loaded.
_shortage.require("The compiler cannot be imported", nbytes=16 << 20, descriptors=2)
