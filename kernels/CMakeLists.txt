cmake_minimum_required(VERSION 3.20)
project(instep_kernels LANGUAGES CXX)

option(INSTEP_PYTHON "Build the Python extension" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
find_package(Threads REQUIRED)

# Equal bits on every CPU: the compiler may not fuse a multiply and an add on its own.
add_compile_options(-ffp-contract=off -fno-math-errno -Wall -Wextra)

set(SRC ${CMAKE_CURRENT_SOURCE_DIR}/instep_kernels/cpu/src)
include_directories(${SRC})
file(GLOB COMMON_SOURCES CONFIGURE_DEPENDS ${SRC}/*.cpp ${SRC}/ops/*.cpp)
file(GLOB KERNEL_SOURCES CONFIGURE_DEPENDS ${SRC}/kernels/*.cpp)

set(UNITS ${SRC}/matrix_units)

add_library(instep_cpu STATIC ${COMMON_SOURCES}
            ${UNITS}/unit.cpp ${UNITS}/self_check.cpp ${UNITS}/scalar_tiles.cpp)
target_include_directories(instep_cpu PUBLIC ${SRC})
target_link_libraries(instep_cpu PUBLIC Threads::Threads)

# Every kernel is compiled once for each instruction set, into a namespace of that name.
function(add_instruction_set name)
  string(TOUPPER ${name} upper)
  add_library(kernels_${name} OBJECT ${KERNEL_SOURCES})
  target_compile_definitions(kernels_${name} PRIVATE INSTEP_ISA=${name} INSTEP_ISA_${upper})
  target_compile_options(kernels_${name} PRIVATE ${ARGN})
  target_sources(instep_cpu PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

# A matrix unit is one more file in the instruction set that it extends.
add_instruction_set(portable)
target_sources(kernels_portable PRIVATE ${UNITS}/scalar_amx.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512vl -mavx512vnni)
  target_sources(kernels_avx512 PRIVATE ${UNITS}/amx.cpp ${UNITS}/scalar_amx.cpp)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon)
  add_instruction_set(neon_dot -march=armv8.2-a+dotprod)
  target_sources(kernels_neon_dot PRIVATE ${UNITS}/i8mm.cpp)
  set_source_files_properties(${UNITS}/i8mm.cpp PROPERTIES
                              COMPILE_OPTIONS -march=armv8.2-a+dotprod+i8mm)
endif()

if(INSTEP_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB BINDING_SOURCES CONFIGURE_DEPENDS ${SRC}/bindings/*.cpp)
  # With its symbols, so that a profiler can name the kernels.
  nanobind_add_module(_native NOSTRIP NB_SUPPRESS_WARNINGS ${BINDING_SOURCES})
  target_link_libraries(_native PRIVATE instep_cpu)
  install(TARGETS _native LIBRARY DESTINATION instep_kernels/cpu)
endif()
