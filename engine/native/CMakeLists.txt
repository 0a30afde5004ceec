cmake_minimum_required(VERSION 3.18)
project(foredraft_native LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

option(EMULATE_AVX512 "For tests: build the AVX-512 kernels to run, slowly, on AVX2" OFF)

include(CheckCXXCompilerFlag)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

# A compiler that fused multiplies and adds as it liked would round each tile shape differently.
add_compile_options(-ffp-contract=off -Wall)

nanobind_add_module(_native NOMINSIZE
  alignment.cpp attention.cpp bindings.cpp dispatch.cpp expert_cache.cpp expert_file.cpp experts.cpp
  gated_delta.cpp grouped_multiplier.cpp kv_cache.cpp lora.cpp matrix.cpp mixture.cpp multiplier.cpp packed_matrix.cpp
  program.cpp routing.cpp sampler.cpp step.cpp thread_pool.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)

# The same kernel source is compiled once for each instruction set.
function(add_kernel_path name)
  add_library(kernels_${name} OBJECT kernels/kernels.cpp)
  target_compile_definitions(kernels_${name} PRIVATE KERNEL_PATH=${name})
  target_compile_options(kernels_${name} PRIVATE ${ARGN})
  target_link_libraries(_native PRIVATE kernels_${name})
endfunction()

add_kernel_path(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx512 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # GCC 12 warns about its own AVX-512 headers.
    list(APPEND avx512 -Wno-maybe-uninitialized -Wno-uninitialized)
  endif()
  add_kernel_path(avx2 -mavx2 -mfma)
  set(vnni -mavx512vnni)
  set(bf16 -mavx512bf16)
  set(amx -mamx-tile -mamx-bf16 -mamx-int8)
  check_cxx_compiler_flag(-mamx-tile COMPILER_HAS_AMX)
  if(EMULATE_AVX512)
    set(avx512 -O1 -fwrapv -Wno-psabi -mavx2 -mfma -D__AVX512F__ -I${CMAKE_SOURCE_DIR}/../../tests/engine/avx512)
    set(vnni -D__AVX512VNNI__)
    set(bf16 -D__AVX512BF16__)
    set(amx -D__AMX_TILE__)
    target_compile_definitions(_native PRIVATE EMULATE_AVX512)
  endif()
  add_kernel_path(avx512 ${avx512})
  add_kernel_path(avx512vnni ${avx512} ${vnni})
  add_kernel_path(avx512bf16 ${avx512} ${vnni} ${bf16})
  if(COMPILER_HAS_AMX AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
    add_kernel_path(amx ${avx512} ${vnni} ${bf16} ${amx})
    target_compile_definitions(_native PRIVATE WITH_AMX)
  endif()
endif()

pybind11_add_module(_batch NO_EXTRAS batch/bindings.cpp)

install(TARGETS _batch LIBRARY DESTINATION foredraft_engine)
install(TARGETS _native LIBRARY DESTINATION foredraft_engine/backends/cpu)
