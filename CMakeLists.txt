cmake_minimum_required(VERSION 3.21)
project(rtcore LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG -fno-plt")

option(RTCORE_DEBUG "Assert the invariants of streams and lifetimes" OFF)
add_compile_definitions(RTCORE_DEBUG=$<BOOL:${RTCORE_DEBUG}>)

set(RTCORE_SANITIZE "" CACHE STRING "Build with -fsanitize=<this>: address, undefined or thread")
if(RTCORE_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -g1 -fno-omit-frame-pointer")
  add_compile_options(-fsanitize=${RTCORE_SANITIZE})
  add_link_options(-fsanitize=${RTCORE_SANITIZE})
endif()

# cuda.h comes from the runtime wheel, or else from a system toolkit.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import sys; print(';'.join(p + '/nvidia/cu13/include' for p in sys.path if p))"
  OUTPUT_VARIABLE wheel_includes OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_path(cuda_include cuda.h NO_CACHE NO_DEFAULT_PATH REQUIRED
  PATHS ${wheel_includes} "$ENV{CUDA_HOME}/include" "$ENV{CUDA_PATH}/include" /usr/local/cuda/include)

# Extensions cimport each other as rtcore._native._name, so Cython must find their .pxd files in such a package.
set(pxd_root "${PROJECT_BINARY_DIR}/pxd")
file(GLOB_RECURSE pxd_files CONFIGURE_DEPENDS src/_*.pxd)
file(CONFIGURE OUTPUT "${pxd_root}/rtcore/__init__.pxd" CONTENT "")
file(CONFIGURE OUTPUT "${pxd_root}/rtcore/_native/__init__.pxd" CONTENT "")
foreach(pxd IN LISTS pxd_files)
  configure_file("${pxd}" "${pxd_root}/rtcore/_native/" COPYONLY)
endforeach()
configure_file(src/capi.pxd "${pxd_root}/rtcore/_native/_capi.pxd" COPYONLY)

function(add_extension name)
  python_add_library(${name} MODULE WITH_SOABI ${ARGN})
  target_include_directories(${name} PRIVATE src/include src)
  target_link_libraries(${name} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  install(TARGETS ${name} DESTINATION rtcore/_native)
endfunction()

# Cython makes almost no cyclic garbage, and looking for it would take a fifth of its time.
set(run_cython "import gc, runpy; gc.disable(); runpy.run_module('cython', run_name='__main__')")

function(add_cython_extension name source)
  cmake_path(ABSOLUTE_PATH source)
  cmake_path(GET source PARENT_PATH folder)
  set(generated "${PROJECT_BINARY_DIR}/${name}.cpp")
  add_custom_command(
    OUTPUT "${generated}"
    COMMAND "${Python_EXECUTABLE}" -c "${run_cython}" --cplus -3 --depfile --module-name rtcore._native.${name}
            -I "${pxd_root}"
            -X binding=True,auto_pickle=False,annotation_typing=False,cdivision=True
            "${source}" -o "${generated}"
    DEPENDS "${source}"
    DEPFILE "${generated}.dep"
    WORKING_DIRECTORY "${PROJECT_BINARY_DIR}"
    VERBATIM)
  add_extension(${name} "${generated}")
  target_include_directories(${name} PRIVATE "${folder}")
  target_compile_options(${name} PRIVATE -fno-strict-aliasing -fwrapv -include cython_hints.h -Wno-attributes)
endfunction()

add_cython_extension(_rt src/_rt.pyx)
foreach(layer base memory pjrt interop serving instrument)
  add_cython_extension(_${layer} src/${layer}/_${layer}.pyx)
endforeach()
add_cython_extension(_pjrt_trial src/pjrt/_pjrt_trial.pyx)
add_cython_extension(_capi src/capi.pyx)

# cuda-bindings 13.0 includes cudaProfiler.h, which the runtime wheel lacks and we use nothing from.
file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/fallback/cudaProfiler.h" CONTENT "")
add_cython_extension(_cuda src/backends/cuda/_cuda.pyx)
target_include_directories(_cuda SYSTEM PRIVATE "${cuda_include}" "${PROJECT_BINARY_DIR}/fallback")

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT RTCORE_SANITIZE)
  # Most of each hot path is in these two. They measured slower when vectorised.
  foreach(name _rt _interop)
    target_compile_options(${name} PRIVATE -fno-tree-vectorize)
  endforeach()
  # The others gain little from -O2 beyond the passes that lay code out, and would take half as long again.
  foreach(name _base _memory _serving _cuda _pjrt _pjrt_trial _instrument _capi)
    target_compile_options(${name} PRIVATE
      $<$<CONFIG:Release>:-O1> -freorder-blocks-algorithm=stc -freorder-blocks-and-partition -falign-functions
      -falign-jumps -falign-loops -foptimize-sibling-calls -fpeephole2 -fipa-ra)
  endforeach()
  # Cython's error paths make the hot helpers look too large to inline.
  foreach(name _base _memory _interop _rt _serving _cuda)
    target_compile_options(${name} PRIVATE --param=max-inline-insns-single=900 --param=inline-unit-growth=150)
  endforeach()
endif()

file(GLOB cpu_sources CONFIGURE_DEPENDS src/backends/cpu/*.cpp)
add_extension(_cpu ${cpu_sources})
target_compile_options(_cpu PRIVATE -Wall -Wextra)
# Compiled one by one, these small files would spend half of their time on the same standard headers.
set_target_properties(_cpu PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(src/backends/cpu/python_module.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# What other packages build against.
install(FILES src/capi.pxd DESTINATION rtcore)
install(DIRECTORY src/include/rtcore DESTINATION rtcore/include)
