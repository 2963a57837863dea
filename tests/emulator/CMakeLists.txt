# The GPU, its driver and NCCL's communicators need no header of CUDA's or torch's.
function(add_emulated_driver name)
  add_library(${name} SHARED
    timeline.cpp mailbox.cpp device.cpp cuda_driver.cpp proxy.cpp communicator.cpp)
  set_target_properties(${name} PROPERTIES
    OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/${name}")
  target_link_libraries(${name} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  target_compile_options(${name} PRIVATE ${ARGN})
  if(NOT CMAKE_EXPORT_COMPILE_COMMANDS)
    set_target_properties(${name} PROPERTIES UNITY_BUILD ON)
  endif()
endfunction()
add_emulated_driver(emulated_driver -O1)
# TSan must see how the driver's threads synchronise. clang-tidy would check each file twice.
if(CMAKE_EXPORT_COMPILE_COMMANDS)
  add_library(emulated_driver_tsan ALIAS emulated_driver)
else()
  add_emulated_driver(emulated_driver_tsan -O0 -fsanitize=thread $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
endif()

file(GLOB wheel_includes "${COMMLENS_TORCH_DIR}/../nvidia/*/include")
add_library(emulator SHARED cuda_runtime.cpp nccl_api.cpp controls.cpp)
target_include_directories(emulator SYSTEM PRIVATE ${wheel_includes})
target_link_libraries(emulator PRIVATE emulated_driver ${CMAKE_DL_LIBS})
target_compile_options(emulator PRIVATE -O1)

add_library(kernels MODULE kernels.cpp)
target_compile_options(kernels PRIVATE -O0)
target_link_libraries(kernels PRIVATE
  emulated_driver torch_headers "${COMMLENS_TORCH_CPU}" "${COMMLENS_C10}")
add_dependencies(emulator kernels)
