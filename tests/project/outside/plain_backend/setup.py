import os

from setuptools import Extension, setup

import rtcore

extension = Extension(
    "plain_backend",
    ["backend.c", "module.c"],
    include_dirs=[os.environ.get("PLAIN_BACKEND_INCLUDE") or rtcore.get_include()],
    extra_compile_args=["-std=c11", "-Wall", "-Werror"],
)
setup(ext_modules=[extension], py_modules=[])
