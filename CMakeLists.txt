# The one description of the native code. python/commlens/capture/build.py runs it for setup.py
# and for the loader; `make test` runs it with COMMLENS_TESTS.
cmake_minimum_required(VERSION 3.22)
project(commlens LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# Given by hand, because torch's own CMake package demands a CUDA toolkit that we don't need.
set(COMMLENS_TORCH_DIR "" CACHE PATH "The directory of the torch package to build against")
set(COMMLENS_PYTHON_INCLUDE "" CACHE PATH "The directory that holds Python.h")
set(COMMLENS_CXX11_ABI 1 CACHE STRING "torch's _GLIBCXX_USE_CXX11_ABI")
option(COMMLENS_TESTS "Build the C++ tests, and treat warnings as errors" OFF)

# NDEBUG must match torch's: it changes the layout of RecordFunction.
add_compile_definitions(NDEBUG _GLIBCXX_USE_CXX11_ABI=${COMMLENS_CXX11_ABI})
add_compile_options(-O2 -fno-plt -Wall -Wextra -Wno-missing-field-initializers)
if(COMMLENS_TESTS)
  add_compile_options(-Werror)
endif()
include_directories(csrc)
find_package(Threads REQUIRED)

find_library(COMMLENS_C10 c10 HINTS "${COMMLENS_TORCH_DIR}/lib" REQUIRED)
find_library(COMMLENS_TORCH_CPU torch_cpu HINTS "${COMMLENS_TORCH_DIR}/lib" REQUIRED)
# A distribution's torch has its headers with the system's. pybind11's are beside them either way.
find_path(COMMLENS_TORCH_INCLUDE torch/library.h HINTS "${COMMLENS_TORCH_DIR}/include" REQUIRED)
add_library(torch_headers INTERFACE)
target_include_directories(torch_headers SYSTEM INTERFACE
  "${COMMLENS_TORCH_INCLUDE}" "${COMMLENS_TORCH_INCLUDE}/torch/csrc/api/include")

# What a torch may have or lack, private or not. Its header is searched for the declaration, since
# a trial compilation would add seconds to every user's first import.
function(probe_torch feature header declaration)
  if(EXISTS "${COMMLENS_TORCH_INCLUDE}/${header}")
    file(STRINGS "${COMMLENS_TORCH_INCLUDE}/${header}" found REGEX "^ +${declaration}")
  endif()
  if(found)
    target_compile_definitions(torch_headers INTERFACE COMMLENS_HAS_${feature})
  endif()
endfunction()
set(work_header torch/csrc/distributed/c10d/Work.hpp)
probe_torch(WORK_TIMEOUT ${work_header} "virtual std::chrono::milliseconds getTimeout[(][)] const")
probe_torch(FUTURE_RESULT ${work_header} "virtual bool hasFutureResult[(][)] const")

file(GLOB core_sources CONFIGURE_DEPENDS
  csrc/record/*.cpp csrc/process/*.cpp csrc/device/*.cpp csrc/nccl/*.cpp)
file(GLOB python_sources CONFIGURE_DEPENDS csrc/python/*.cpp)
file(GLOB hook_sources CONFIGURE_DEPENDS csrc/hook/*.cpp)

# All that needs no torch. Object libraries, since nothing of ours refers to the NCCL plugin.
add_library(commlens_core OBJECT ${core_sources})
target_link_libraries(commlens_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

add_library(commlens_hook OBJECT ${hook_sources})
target_link_libraries(commlens_hook PUBLIC torch_headers "${COMMLENS_TORCH_CPU}" "${COMMLENS_C10}")

add_library(commlens_python OBJECT ${python_sources})
target_include_directories(commlens_python SYSTEM PUBLIC "${COMMLENS_PYTHON_INCLUDE}")

# Nothing in the bindings is on an op's path. They are linked last, so that of an inline function
# that others have too, the optimised copy is the one that is kept.
add_library(_commlens MODULE csrc/bindings/module.cpp csrc/bindings/optimizers.cpp)
target_compile_options(_commlens PRIVATE -O0)
target_link_libraries(_commlens PRIVATE commlens_hook commlens_core commlens_python)
# The name that NCCL looks for when NCCL_PROFILER_PLUGIN is "commlens".
target_link_options(_commlens PRIVATE LINKER:-soname,libnccl-profiler-commlens.so LINKER:-z,nodelete)
# No run path: the module is only loaded after torch, and must use the libraries that torch did.
set_target_properties(_commlens PROPERTIES PREFIX "" SKIP_BUILD_RPATH ON)

file(GLOB keeper_sources CONFIGURE_DEPENDS csrc/keeper/*.cpp)
add_executable(commlens-keeper ${keeper_sources})
target_link_libraries(commlens-keeper PRIVATE Threads::Threads)
if(NOT CMAKE_EXPORT_COMPILE_COMMANDS)
  target_sources(commlens-keeper PRIVATE csrc/record/storage.cpp csrc/process/thread_times.cpp)
endif()

# Users wait for this build, and parsing headers is most of it. Linters need the files apart.
if(NOT CMAKE_EXPORT_COMPILE_COMMANDS)
  set_target_properties(commlens_core commlens_hook commlens_python commlens-keeper PROPERTIES
    UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  set_source_files_properties(csrc/python/frames.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endif()

# But torch's headers take clang-tidy far longer than the hook does. By this file's name its
# analyser knows to look into the sources that the file includes.
if(CMAKE_EXPORT_COMPILE_COMMANDS)
  list(TRANSFORM hook_sources REPLACE ".+" "#include \"\\0\"  // NOLINT(bugprone-suspicious-include)\n")
  file(WRITE "${CMAKE_BINARY_DIR}/UnifiedSource-hook.cpp" ${hook_sources})
  set_target_properties(commlens_hook PROPERTIES SOURCES "${CMAKE_BINARY_DIR}/UnifiedSource-hook.cpp")
endif()

if(COMMLENS_TESTS)
  enable_testing()
  add_subdirectory(tests/emulator)
  add_subdirectory(tests/cpp)
endif()
