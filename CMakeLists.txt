# setup.py runs this, and gives it the headers and the CUDA settings.
cmake_minimum_required(VERSION 3.25)
project(lvae_fast LANGUAGES CXX)

set(compiler "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
set(oldest_GNU 9)
set(oldest_Clang 14)
set(oldest ${oldest_${CMAKE_CXX_COMPILER_ID}})
if(NOT oldest OR CMAKE_CXX_COMPILER_VERSION VERSION_LESS oldest)
  message(FATAL_ERROR "lvae_fast needs GCC ${oldest_GNU} or later, or Clang ${oldest_Clang} or "
                      "later, but the compiler is ${compiler}. Set CXX to choose another.")
endif()

option(LVAE_FAST_NATIVE_TESTS "Build tests/native in place of the product" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
include_directories(csrc)

# pip puts these headers in a new folder for each build. Copies let the next build reuse this one.
file(GLOB_RECURSE headers RELATIVE ${PYBIND11_HEADERS} ${PYBIND11_HEADERS}/pybind11/*.h)
foreach(header ${headers})
  configure_file(${PYBIND11_HEADERS}/${header} include/${header} COPYONLY)
endforeach()
configure_file(${DLPACK_HEADER} include/dlpack.h COPYONLY)

add_library(bindings OBJECT csrc/bindings/module.cpp csrc/bindings/checks.cpp)
target_link_libraries(bindings PRIVATE Python::Module)
target_include_directories(bindings SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/include)
target_compile_options(bindings PRIVATE -O2)

file(GLOB CPU_SOURCES CONFIGURE_DEPENDS csrc/cpu/*.cpp)
file(GLOB CUDA_SOURCES CONFIGURE_DEPENDS csrc/cuda/*.cu csrc/cuda/step/*.cu)
file(GLOB PLANNER_SOURCES CONFIGURE_DEPENDS csrc/cuda/step/*.cpp)
set(AVX2_FLAGS -mavx2 -mfma -mf16c -mprfchw)
set(AVX512_FLAGS ${AVX2_FLAGS} -mavx512f -mavx512vl -mavx512bw -mavx512dq -mprefer-vector-width=512)

# Each back end is a module of its own, lvae_fast/_native/<name>/kernels, so the linker can never
# hand one instruction set's copy of an inline function to another.
function(add_backend name)
  Python_add_library(${name} MODULE WITH_SOABI ${ARGN})
  target_link_libraries(${name} PRIVATE bindings)
  set_target_properties(${name} PROPERTIES OUTPUT_NAME kernels LIBRARY_OUTPUT_DIRECTORY ${name})
  install(TARGETS ${name} LIBRARY DESTINATION ${name})
endfunction()

function(add_cpu_backend name)
  add_backend(${name} ${CPU_SOURCES})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/csrc/cpu)
  target_link_libraries(${name} PRIVATE gomp pthread)  # see csrc/cpu/team.h
  # Neither flag changes a result: they let loops with selects and square roots vectorise.
  target_compile_options(${name} PRIVATE -fno-math-errno -fno-trapping-math -ffp-contract=fast ${ARGN})
  # No vector crosses a module's boundary, so their calling convention does not matter.
  target_compile_options(${name} PRIVATE -Wno-psabi)
endfunction()

if(LVAE_FAST_NATIVE_TESTS)
  add_subdirectory(tests/native)
  return()
endif()

add_cpu_backend(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_backend(avx2 ${AVX2_FLAGS})
  add_cpu_backend(avx512 ${AVX512_FLAGS})
endif()

if(LVAE_FAST_ARCHITECTURES)
  include(csrc/cuda/cuda.cmake)
endif()
