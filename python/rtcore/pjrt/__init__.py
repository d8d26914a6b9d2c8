"""Runs compiled StableHLO programs on a PJRT plugin, without the framework that exported them.

Begin with `Client()`. Importing this module loads no plugin.
"""

from rtcore.pjrt._array import Array
from rtcore.pjrt._client import Client
from rtcore.pjrt._device import Device
from rtcore.pjrt._errors import PjrtError
from rtcore.pjrt._executable import Executable
from rtcore.pjrt._plugin import Plugin

__all__ = ["Array", "Client", "Device", "Executable", "PjrtError", "Plugin"]
