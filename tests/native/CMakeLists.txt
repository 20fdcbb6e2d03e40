# The kernels under the sanitizers. Python's tests load these modules; see tests/native/run.
set(SANITIZE_address -fsanitize=address,undefined -fno-sanitize-recover=all)
set(SANITIZE_thread -fsanitize=thread)
add_compile_options(-O1 -g1 -Wall -Wextra -Werror -Wno-missing-braces -Wno-maybe-uninitialized -Wno-uninitialized)

target_compile_options(bindings PRIVATE -O0)  # which compiles faster

function(sanitize target kind)
  target_compile_options(${target} PRIVATE ${SANITIZE_${kind}})
  target_link_options(${target} PRIVATE ${SANITIZE_${kind}})
endfunction()

set(LVAE_FAST_ISA portable CACHE STRING "The best instruction set that this machine runs")
string(TOUPPER ${LVAE_FAST_ISA} best)
add_cpu_backend(cpu_address ${${best}_FLAGS})
sanitize(cpu_address address)

foreach(isa portable avx2 avx512)
  string(TOUPPER ${isa} upper)
  add_executable(primitives_${isa} primitives.cpp)
  target_include_directories(primitives_${isa} PRIVATE ${PROJECT_SOURCE_DIR}/csrc/cpu)
  target_compile_options(primitives_${isa} PRIVATE -O2 ${${upper}_FLAGS})
  sanitize(primitives_${isa} address)
  if(isa STREQUAL LVAE_FAST_ISA)
    break()
  endif()
endforeach()

add_executable(thread_tuner thread_tuner.cpp)
sanitize(thread_tuner address)

set_source_files_properties(${CUDA_SOURCES} PROPERTIES LANGUAGE CXX)
foreach(kind address thread)
  add_library(shim_${kind} OBJECT shim/runtime.cpp)
  target_compile_definitions(shim_${kind} PRIVATE SHIM_${kind} PUBLIC LV_ARCHITECTURES="shim")
  target_include_directories(shim_${kind} PUBLIC shim ${PROJECT_SOURCE_DIR}/csrc/cuda)
  add_backend(cuda_${kind} ${CUDA_SOURCES} ${PLANNER_SOURCES})
  add_executable(planted_${kind} planted.cpp)
  foreach(target cuda_${kind} planted_${kind})
    target_link_libraries(${target} PRIVATE shim_${kind})
    target_compile_options(${target} PRIVATE -fno-strict-aliasing)
    sanitize(${target} ${kind})
  endforeach()
endforeach()
