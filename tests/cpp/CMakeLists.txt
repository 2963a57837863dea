set(COMMLENS_GOOGLETEST_DIR "" CACHE PATH "GoogleTest's sources; get-googletest finds them")
add_library(googletest STATIC
  "${COMMLENS_GOOGLETEST_DIR}/googletest/src/gtest-all.cc"
  "${COMMLENS_GOOGLETEST_DIR}/googletest/src/gtest_main.cc")
target_include_directories(googletest SYSTEM PUBLIC "${COMMLENS_GOOGLETEST_DIR}/googletest/include")
target_include_directories(googletest PRIVATE "${COMMLENS_GOOGLETEST_DIR}/googletest")
target_compile_options(googletest PRIVATE -O0 -w)

# The writer needs no torch, so it can be built whole under each sanitizer.
function(add_writer_test name sanitizers)
  add_executable(${name} writer_test.cpp ${record_sources})
  target_compile_options(${name} PRIVATE
    -O1 -g -fsanitize=${sanitizers} -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS
    $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>) # its one fence is for readers in other processes
  target_link_options(${name} PRIVATE -fsanitize=${sanitizers})
  target_link_libraries(${name} PRIVATE googletest Threads::Threads)
  # Older sanitizer runtimes crash where the kernel randomises more address bits than they expect.
  add_test(NAME ${name} COMMAND setarch -R $<TARGET_FILE:${name}>)
  if(NOT CMAKE_EXPORT_COMPILE_COMMANDS)
    set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  endif()
endfunction()
add_writer_test(writer_asan_ubsan address,undefined)
add_writer_test(writer_tsan thread)

# torch's wheels ship ProcessGroupGloo.hpp without the Gloo headers that it includes.
foreach(header algorithm common/error context rendezvous/store transport/device)
  file(CONFIGURE OUTPUT gloo/${header}.h CONTENT "#include \"gloo_names.h\"\n")
endforeach()

add_executable(hook_test hook_test.cpp)
target_compile_definitions(hook_test PRIVATE USE_C10D_GLOO)
target_compile_options(hook_test PRIVATE -O0)
target_include_directories(hook_test PRIVATE . "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(hook_test PRIVATE commlens_hook googletest)
add_test(NAME hook_test COMMAND hook_test)

add_custom_target(cpp_tests DEPENDS hook_test writer_asan_ubsan writer_tsan)
