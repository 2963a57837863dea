set(COMMLENS_GOOGLETEST_DIR "" CACHE PATH "GoogleTest's sources; get-googletest finds them")
set(COMMLENS_TEST_BACKENDS gloo CACHE STRING "Any of gloo, mpi and nccl, as a list")

# torch 2.16 deprecates the only names that 2.11 has for some ops.
add_compile_options(-Wno-deprecated-declarations)

add_library(googletest STATIC
  "${COMMLENS_GOOGLETEST_DIR}/googletest/src/gtest-all.cc"
  "${COMMLENS_GOOGLETEST_DIR}/googletest/src/gtest_main.cc")
target_include_directories(googletest SYSTEM PUBLIC "${COMMLENS_GOOGLETEST_DIR}/googletest/include")
target_include_directories(googletest PRIVATE "${COMMLENS_GOOGLETEST_DIR}/googletest")
target_compile_options(googletest PRIVATE -O0 -w)

# clang-tidy would check a file once for each target that has it.
if(CMAKE_EXPORT_COMPILE_COMMANDS)
  set(core_sources)
else()
  list(APPEND core_sources "${PROJECT_SOURCE_DIR}/csrc/keeper/record_copy.cpp")
endif()

# What needs no torch can be built whole under each sanitizer.
function(add_core_test name sanitizers driver)
  add_executable(${name}
    writer_test.cpp timer_test.cpp plugin_test.cpp recent_steps_test.cpp sampler_pace_test.cpp
    ${core_sources})
  target_compile_options(${name} PRIVATE
    -O0 -g1 -fsanitize=${sanitizers} -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS
    $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan -Wno-subobject-linkage>) # the fence is for other processes
  target_link_options(${name} PRIVATE -fsanitize=${sanitizers})
  target_link_libraries(${name} PRIVATE ${driver} googletest Threads::Threads ${CMAKE_DL_LIBS})
  # Older sanitizer runtimes crash where the kernel randomises more address bits than they expect.
  add_test(NAME ${name} COMMAND setarch -R $<TARGET_FILE:${name}>)
  if(NOT CMAKE_EXPORT_COMPILE_COMMANDS)
    set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  endif()
endfunction()
add_core_test(core_asan_ubsan address,undefined emulated_driver)
add_core_test(core_tsan thread emulated_driver_tsan)
set_target_properties(core_tsan PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

add_executable(backend_test backend_test.cpp)
target_compile_options(backend_test PRIVATE -O0)
target_link_libraries(backend_test PRIVATE commlens_hook commlens_core googletest)
foreach(backend ${COMMLENS_TEST_BACKENDS})
  string(TOUPPER ${backend} upper)
  target_compile_definitions(backend_test PRIVATE USE_C10D_${upper})
  add_test(NAME backend_${backend}
    COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/two-ranks" ${backend} $<TARGET_FILE:backend_test>)
endforeach()

if(gloo IN_LIST COMMLENS_TEST_BACKENDS)
  # torch's wheels ship ProcessGroupGloo.hpp without the Gloo headers that it includes.
  foreach(header algorithm common/error context rendezvous/store transport/device)
    file(CONFIGURE OUTPUT gloo/${header}.h CONTENT "#include \"gloo_names.h\"\n")
  endforeach()
  target_include_directories(backend_test PRIVATE . "${CMAKE_CURRENT_BINARY_DIR}")
endif()

if(mpi IN_LIST COMMLENS_TEST_BACKENDS)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI REQUIRED COMPONENTS CXX)
  target_link_libraries(backend_test PRIVATE MPI::MPI_CXX)
endif()

if(nccl IN_LIST COMMLENS_TEST_BACKENDS)
  # The wheels have NCCL's headers and most of CUDA's. The rest are in the toolkit.
  file(GLOB wheel_includes "${COMMLENS_TORCH_DIR}/../nvidia/*/include")
  find_path(COMMLENS_CUDA_INCLUDE crt/host_config.h REQUIRED
    HINTS ${wheel_includes} "$ENV{CUDA_HOME}/include" /usr/local/cuda/include
      "${COMMLENS_TORCH_DIR}/../triton/backends/nvidia/include")
  target_include_directories(backend_test SYSTEM PRIVATE ${wheel_includes} ${COMMLENS_CUDA_INCLUDE})
  file(GLOB cuda_runtime "${COMMLENS_TORCH_DIR}/../nvidia/*/lib/libcudart.so.*")
  target_link_libraries(backend_test PRIVATE ${cuda_runtime}
    "${COMMLENS_TORCH_DIR}/lib/libtorch_cuda.so" "${COMMLENS_TORCH_DIR}/lib/libc10_cuda.so")
  target_link_options(backend_test PRIVATE LINKER:--allow-shlib-undefined)
endif()
