"""The Cython interface for other packages. Use it with `cimport`; it has no Python names."""
