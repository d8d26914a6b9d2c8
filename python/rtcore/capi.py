"""The Cython interface for other packages. Use it with `cimport`; it has no Python names."""

from rtcore._native import _capi

# Where a module that was built against capi.pxd looks up the functions.
__pyx_capi__ = vars(_capi)["__pyx_capi__"]
