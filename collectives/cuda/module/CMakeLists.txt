include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(STATUS "No nvcc: building without the CUDA module")
  return()
endif()

set(architectures_given ${CMAKE_CUDA_ARCHITECTURES} $ENV{CUDAARCHS})
enable_language(CUDA)
# Debian 12's CMake 3.25.1 fails on a toolkit without libnvToolsExt, such as CUDA 13, but only for
# projects that require 3.25. This variable sets no policy, and holds only in this folder.
set(CMAKE_MINIMUM_REQUIRED_VERSION 3.24)
find_package(CUDAToolkit 12 GLOBAL)
find_path(ROUNDEL_NCCL_INCLUDE_DIR nccl.h HINTS ENV NCCL_HOME ${CUDAToolkit_INCLUDE_DIRS}
          PATH_SUFFIXES include)
if(NOT CUDAToolkit_FOUND OR NOT ROUNDEL_NCCL_INCLUDE_DIR)
  message(STATUS "No CUDA 12 or later, or no nccl.h (set NCCL_HOME): building without the CUDA module")
  return()
endif()

# Code for a major version runs on its later minor ones. The last entry also brings PTX.
if(NOT architectures_given)
  if(CUDAToolkit_VERSION VERSION_LESS 13)
    set(architectures 60-real 70-real 80-real)
  else()
    set(architectures 75-real 80-real)
  endif()
  if(CUDAToolkit_VERSION VERSION_LESS 12.8)
    list(APPEND architectures 90)
  else()
    list(APPEND architectures 90-real 100-real 120)
  endif()
  set(CMAKE_CUDA_ARCHITECTURES ${architectures} CACHE STRING "GPUs to build for" FORCE)
endif()

roundel_module(cuda collectives kernels.cu memory_pool.cc module.cc nccl_library.cc)
# With the static runtime, the module needs only the driver, and loads even without that.
set_target_properties(roundel_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
# CMake before 3.25.2 cannot ask nvcc for C++20, so the flag is given by hand.
set_target_properties(roundel_cuda PROPERTIES CUDA_STANDARD_REQUIRED OFF)
target_include_directories(roundel_cuda SYSTEM PRIVATE ${ROUNDEL_NCCL_INCLUDE_DIR})
target_link_libraries(roundel_cuda PRIVATE CUDA::toolkit)
target_compile_options(roundel_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20;--expt-relaxed-constexpr;--threads=0;-Wno-deprecated-gpu-targets>")
