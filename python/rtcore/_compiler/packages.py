"""The headers of installed Python packages, for nvcc, and which package has one that is missing."""

import glob
import importlib.util
import os
import re
import sysconfig

_INCLUDES_TORCH = re.compile(r"""^\s*#\s*include\s*["<](?:torch|ATen|c10)/""", re.M)
_TORCH_STANDARD = re.compile(rb"-std=c\+\+\d\d")
# As torch.utils.cpp_extension compiles.
TORCH_HALF_MACROS = tuple(
    f"__CUDA_NO_{what}__"
    for what in ("HALF_OPERATORS", "HALF_CONVERSIONS", "HALF2_OPERATORS", "BFLOAT16_CONVERSIONS")
)
_TORCH_OPTIONS = tuple(f"-D{macro}" for macro in ("TORCH_API_INCLUDE_EXTENSION_H", *TORCH_HALF_MACROS))
# A header's name, or its beginning, and what to install. The first that fits counts.
_PROVIDERS = {
    "cudnn_frontend": "nvidia-cudnn-frontend",
    "cusparseLt": "nvidia-cusparselt-cu13",
    **{
        name: f"nvidia-{name}"
        for name in ("cublas", "curand", "cufft", "cufile", "cusolver", "cusparse", "npp", "nvjpeg")
    },
    **{name: f"nvidia-{name}-cu13" for name in ("cudnn", "nccl", "nvshmem")},
    "cupti": "nvidia-cuda-cupti",
    "cuda_profiler_api.h": "nvidia-cuda-profiler-api",
    "nvml.h": "nvidia-nvml-dev",
    "nvtx3/": "nvidia-nvtx",
    **dict.fromkeys(("cutlass/", "cute/"), "nvidia-cutlass"),
    **dict.fromkeys(("torch/", "ATen/", "c10/"), "torch"),
    "pybind11/": "pybind11",
    "cupy/": "cupy-cuda13x",
}
# A package, and its folders of headers. PyTorch's come first, since they hold the pybind11 that it needs.
_FOLDERS = (
    ("torch", "include"),
    ("torch", "include/torch/csrc/api/include"),
    ("nvidia", "*/include"),
    ("cutlass_library", "source/include"),
    ("cutlass_library", "source/tools/util/include"),
    ("pybind11", "include"),
    ("cupy", "_core/include"),
)


def include_dirs() -> list[str]:
    """Found without importing any package."""
    folders = [folder for package, pattern in _FOLDERS for folder in _inside(package, pattern)]
    return [*folders, sysconfig.get_path("include")]


def provider(header: str) -> str | None:
    return next((package for start, package in _PROVIDERS.items() if header.startswith(start)), None)


def default_options(sources: list[str]) -> list[str]:
    """What the packages that the sources include expect to be compiled with."""
    if not any(map(_INCLUDES_TORCH.search, sources)):
        return []
    options = list(_TORCH_OPTIONS)
    if not _inside("torch", "include/c10/cuda/impl/cuda_cmake_macros.h"):  # a build without CUDA
        options.append("-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE")
    for path in _inside("torch", "utils/cpp_extension.py"):
        with open(path, "rb") as file:
            options += ["-" + standard.decode() for standard in _TORCH_STANDARD.findall(file.read())[:1]]
    return options


def _inside(package: str, pattern: str) -> list[str]:
    spec = importlib.util.find_spec(package)
    roots = (spec and spec.submodule_search_locations) or ()
    return [os.path.join(root, name) for root in roots for name in sorted(glob.glob(pattern, root_dir=root))]
