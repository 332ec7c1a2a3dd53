cmake_minimum_required(VERSION 3.18)
project(qspec LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

add_library(core STATIC
  csrc/arithmetic.cpp
  csrc/cache.cpp csrc/contenders.cpp csrc/dispatch.cpp csrc/model.cpp csrc/pool.cpp csrc/sampler.cpp csrc/states.cpp
  csrc/entries.cpp csrc/trial.cpp csrc/weights.cpp csrc/weights_blocks.cpp csrc/weights_row.cpp
  csrc/ops/attention.cpp csrc/ops/experts.cpp csrc/ops/linear.cpp csrc/ops/output_head.cpp csrc/ops/rows.cpp
  csrc/ops/short_conv.cpp
  csrc/indexer.cpp csrc/ops/indexed.cpp csrc/ops/streams.cpp
  csrc/isa/portable/kernels.cpp)
target_include_directories(core PUBLIC csrc)
target_link_libraries(core PUBLIC Threads::Threads)
# Left free to fuse multiplies and adds, the compiler would round a row differently in each tile.
target_compile_options(core PRIVATE -ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi)

option(QSPEC_POSIX_ONLY "Build on Linux as for any other system" OFF)
target_sources(core PRIVATE csrc/platform.cpp)
if(QSPEC_POSIX_ONLY)
  set_source_files_properties(csrc/platform.cpp PROPERTIES COMPILE_DEFINITIONS QSPEC_POSIX_ONLY)
endif()

option(QSPEC_VNNI_AS_AVX512 "Encode the AVX-VNNI kernels for a processor with AVX-512, to test them" OFF)
if(QSPEC_VNNI_AS_AVX512)
  set_source_files_properties(csrc/dispatch.cpp csrc/isa/avxvnni/kernels.cpp
    PROPERTIES COMPILE_DEFINITIONS QSPEC_VNNI_AS_AVX512)
endif()

option(QSPEC_EMULATE_AMX "Run AMX's instructions as plain C++, to test its kernels" OFF)
if(QSPEC_EMULATE_AMX)
  set_property(SOURCE csrc/dispatch.cpp csrc/isa/amx/kernels.cpp APPEND PROPERTY COMPILE_DEFINITIONS
    QSPEC_EMULATED_AMX="${PROJECT_SOURCE_DIR}/tests/helpers/kernels/amx.h")
endif()

# Only these files may use more than the base instruction set; dispatch.cpp picks one at run time.
function(add_instruction_set name)
  target_sources(core PRIVATE csrc/isa/${name}/kernels.cpp)
  set_source_files_properties(csrc/isa/${name}/kernels.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()
option(QSPEC_EVERY_WIDTH "Build only the portable kernels, at 4, 8 and 16 lanes, to test them" OFF)
if(QSPEC_EVERY_WIDTH)
  target_sources(core PRIVATE tests/helpers/kernels/portable8.cpp tests/helpers/kernels/portable16.cpp)
  set_property(SOURCE csrc/dispatch.cpp APPEND PROPERTY COMPILE_DEFINITIONS QSPEC_EVERY_WIDTH)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c -mprfchw)
  add_instruction_set(avxvnni -mavx2 -mfma -mf16c -mprfchw)
  add_instruction_set(avx512bw -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c -mprfchw)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni -mfma -mf16c -mprfchw)
  add_instruction_set(amx -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni -mfma -mf16c -mprfchw)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon -march=armv8.2-a+dotprod)
endif()

if(SKBUILD)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native csrc/bindings.cpp)
  target_link_libraries(_native PRIVATE core)
  install(TARGETS _native LIBRARY DESTINATION qspec_llm/backends)
else()
  # The kernels without Python, for the tests under emulation and sanitizers.
  add_executable(driver tests/helpers/kernels/driver.cpp)
  target_link_libraries(driver PRIVATE core)
endif()
