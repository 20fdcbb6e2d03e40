# The CUDA back end. toolkit.py chooses the compiler and the architectures. No GPU is needed.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)

add_backend(cuda ${CUDA_SOURCES} ${PLANNER_SOURCES})
target_include_directories(cuda PRIVATE csrc/cuda)
target_compile_definitions(cuda PRIVATE LV_ARCHITECTURES="${LVAE_FAST_ARCHITECTURES}")
target_compile_options(cuda PRIVATE
  $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr -Xfatbin=-compress-all>
  $<$<COMPILE_LANGUAGE:CXX>:-O1>)
# These forms of float32's division and square root are within 2 ulp, and have no branch.
set_source_files_properties(
  csrc/cuda/reconstruction_loss.cu csrc/cuda/reparameterize_kl.cu csrc/cuda/step/float_kernel.cu
  PROPERTIES COMPILE_OPTIONS "-prec-div=false;-prec-sqrt=false")
