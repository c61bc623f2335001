cmake_minimum_required(VERSION 3.20)
project(instep_native_tests LANGUAGES CXX)

set(INSTEP_PYTHON OFF CACHE BOOL "")
add_subdirectory(../../kernels kernels)

add_executable(generate generate.cpp)
target_compile_features(generate PRIVATE cxx_std_20)
target_compile_options(generate PRIVATE -ffp-contract=off)
target_link_libraries(generate PRIVATE instep_cpu)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  add_executable(trapped_amx trapped_amx.cpp)
  target_compile_features(trapped_amx PRIVATE cxx_std_20)
  target_link_libraries(trapped_amx PRIVATE instep_cpu)
endif()
