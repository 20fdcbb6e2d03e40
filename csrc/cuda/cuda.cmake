# Adds the CUDA back end if a toolkit is found. No GPU is needed.
find_program(NVCC nvcc HINTS $ENV{CUDA_HOME}/bin $ENV{CUDA_PATH}/bin PATHS /usr/local/cuda/bin)
if(NOT NVCC)
  if(NOT LVAE_FAST_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "LVAE_FAST_CUDA is on, but nvcc is not in CUDA_HOME, PATH or /usr/local/cuda")
  endif()
  message(STATUS "No CUDA toolkit found: building for the CPU only")
  return()
endif()

execute_process(COMMAND ${NVCC} --list-gpu-code OUTPUT_VARIABLE known COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[0-9]+" known "${known}")
list(SORT known COMPARE NATURAL)

string(REPLACE "." "" requested "$ENV{TORCH_CUDA_ARCH_LIST}")
string(REGEX MATCHALL "[0-9]+[af]?" architectures "${requested}")
if(NOT architectures)
  # Code for the first of a generation runs on the rest. The kernels need sm_70 or later.
  set(last 6)
  foreach(architecture ${known})
    math(EXPR generation "${architecture} / 10")
    if(generation GREATER last)
      list(APPEND architectures ${architecture})
      set(last ${generation})
    endif()
  endforeach()
endif()
list(SORT architectures COMPARE NATURAL)
list(TRANSFORM architectures PREPEND sm_ OUTPUT_VARIABLE names)
list(JOIN names "," names)
# The newest also gets PTX, for later GPUs.
list(POP_BACK architectures newest)
list(TRANSFORM architectures APPEND -real)
set(CMAKE_CUDA_ARCHITECTURES ${architectures} ${newest})

set(CMAKE_CUDA_COMPILER ${NVCC})
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)

add_backend(cuda ${CUDA_SOURCES} ${PLANNER_SOURCES})
target_include_directories(cuda PRIVATE csrc/cuda)
target_compile_definitions(cuda PRIVATE LV_ARCHITECTURES="${names}")
target_compile_options(cuda PRIVATE
  $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr -Xfatbin=-compress-all>
  $<$<COMPILE_LANGUAGE:CXX>:-O1>)
# These forms of float32's division and square root are within 2 ulp, and have no branch.
set_source_files_properties(
  csrc/cuda/reconstruction_loss.cu csrc/cuda/reparameterize_kl.cu csrc/cuda/step/float_kernel.cu
  PROPERTIES COMPILE_OPTIONS "-prec-div=false;-prec-sqrt=false")
