cmake_minimum_required(VERSION 3.21)
project(spmd LANGUAGES CXX)

option(SPMD_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)

if(NOT MSVC)
  # Users build from source, so the build stays at -O2 with no link-time optimisation.
  set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
  # GCC 12 sees faults in std::string and std::variant that are not there (bugs 105329, 80635).
  add_compile_options("$<$<CXX_COMPILER_ID:GNU>:-Wno-restrict;-Wno-maybe-uninitialized>")
  set_source_files_properties(csrc/solver/min_plus.cc csrc/solver/elimination.cc PROPERTIES COMPILE_OPTIONS -O3)
  add_compile_options(-Wall -Wextra -Wno-missing-field-initializers $<$<BOOL:${SPMD_WERROR}>:-Werror>)
endif()

# The core knows nothing of Python.
file(GLOB core_sources CONFIGURE_DEPENDS
     csrc/base/*.cc csrc/layout/*.cc csrc/rule/*.cc csrc/ops/*.cc csrc/graph/*.cc
     csrc/solver/*.cc csrc/planner/*.cc)
add_library(spmd_core STATIC ${core_sources})
target_include_directories(spmd_core PUBLIC csrc)
find_package(Threads REQUIRED)
target_link_libraries(spmd_core PUBLIC Threads::Threads)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cc)
pybind11_add_module(_core ${binding_sources})
target_link_libraries(_core PRIVATE spmd_core)
install(TARGETS _core LIBRARY DESTINATION spmd)
