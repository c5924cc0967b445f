# setup.py drives this for the extension. The C++ tests need neither PyTorch nor CUDA.
cmake_minimum_required(VERSION 4.4)
file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(crossdock VERSION ${version} LANGUAGES CXX)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR "Crossdock needs GCC 16 or newer, and ${CMAKE_CXX_COMPILER} is "
                      "${CMAKE_CXX_COMPILER_VERSION}: set CXX to a newer one.")
endif()

set(CROSSDOCK_TORCH_DIR "" CACHE PATH "The torch package to build the extension against")
set(CROSSDOCK_ARCHITECTURES "" CACHE STRING "GPU architectures, in CMake's form; none: no CUDA")
set(CROSSDOCK_SANITIZER "" CACHE STRING "For example thread, or address,undefined")
option(CROSSDOCK_TESTS "Build the C++ tests" OFF)

set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-Wno-psabi>")
if(CROSSDOCK_SANITIZER)
  add_compile_options(-g1 -fsanitize=${CROSSDOCK_SANITIZER} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${CROSSDOCK_SANITIZER})
endif()

find_package(Threads REQUIRED)
add_library(crossdock_core STATIC
  csrc/core/alarm.cpp
  csrc/core/atlas.cpp
  csrc/core/interrupt.cpp
  csrc/core/journal.cpp
  csrc/core/printing.cpp
  csrc/core/roster.cpp
  csrc/core/settings.cpp
  csrc/core/signature.cpp
  csrc/core/status.cpp
  csrc/transport/address.cpp
  csrc/transport/beacon.cpp
  csrc/transport/frames.cpp
  csrc/transport/inquiry.cpp
  csrc/transport/lookout.cpp
  csrc/transport/mesh.cpp
  csrc/transport/monitor.cpp
  csrc/transport/nccl_choice.cpp
  csrc/transport/network.cpp
  csrc/transport/nic_choice.cpp
  csrc/transport/pairing.cpp
  csrc/transport/port.cpp
  csrc/transport/posix.cpp
  csrc/transport/proxy.cpp
  csrc/transport/socket.cpp
  csrc/transport/store.cpp
  csrc/transport/survey.cpp
  csrc/transport/switchboard.cpp
  csrc/transport/tcp_wire.cpp
  csrc/transport/windows.cpp
  csrc/algorithms/job.cpp
  csrc/kernels/topology.cpp
  csrc/cpu/courier.cpp
  csrc/cpu/crew.cpp
  csrc/cpu/engine.cpp
  csrc/cpu/mailbox.cpp
  csrc/cpu/minder.cpp
  csrc/cpu/movers.cpp
  csrc/cpu/worker.cpp)
target_include_directories(crossdock_core PUBLIC csrc)
target_compile_definitions(crossdock_core PRIVATE CROSSDOCK_VERSION="${PROJECT_VERSION}")
target_link_libraries(crossdock_core PUBLIC Threads::Threads)
# Only the header is needed: the library is loaded at run time.
include(CheckCXXSourceCompiles)
if(NOT CROSSDOCK_WITH_VERBS)
  unset(CROSSDOCK_WITH_VERBS CACHE)
endif()
check_cxx_source_compiles("#include <infiniband/verbs.h>\nint main() { return IBV_FORK_DISABLED; }" CROSSDOCK_WITH_VERBS)
if(CROSSDOCK_WITH_VERBS)
  target_sources(crossdock_core PRIVATE
    csrc/transport/verbs_library.cpp
    csrc/transport/verbs_nic.cpp
    csrc/transport/verbs_wire.cpp)
  target_link_libraries(crossdock_core PRIVATE ${CMAKE_DL_LIBS})
  target_compile_definitions(crossdock_core INTERFACE CROSSDOCK_WITH_VERBS)
else()
  message(WARNING "Building without RDMA: there is no infiniband/verbs.h of rdma-core 35 or newer")
  target_sources(crossdock_core PRIVATE csrc/transport/verbs_absent.cpp)
endif()
# Lets the compiler turn the branches of float16 conversion into vector selects, and keeps GCC from merging
# the passes over two inputs into a scalar loop.
set_source_files_properties(csrc/cpu/movers.cpp PROPERTIES
  COMPILE_OPTIONS "-fno-trapping-math;$<$<CXX_COMPILER_ID:GNU>:-fno-loop-unroll-and-jam>")

if(CROSSDOCK_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES ${CROSSDOCK_ARCHITECTURES})
  set(CMAKE_CUDA_STANDARD 23)
  set(CMAKE_CUDA_STANDARD_REQUIRED ON)
  set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  enable_language(CUDA)
  add_library(crossdock_cuda STATIC
    csrc/transport/cuda_windows.cpp
    csrc/kernels/census.cu
    csrc/kernels/command_rate.cu
    csrc/kernels/courier.cpp
    csrc/kernels/engine.cpp
    csrc/kernels/launch.cu
    csrc/kernels/link.cpp
    csrc/kernels/packing.cu
    csrc/kernels/delivery_launch.cu)
  string(REGEX REPLACE "([0-9]+)([0-9])[a-z]?-(real|virtual)" "\\1.\\2" built "${CROSSDOCK_ARCHITECTURES}")
  list(REMOVE_DUPLICATES built)
  list(JOIN built " " built)
  target_compile_definitions(crossdock_cuda PUBLIC CROSSDOCK_WITH_CUDA PRIVATE CROSSDOCK_ARCHITECTURES="${built}")
  target_compile_options(crossdock_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--threads=0>")
  target_include_directories(crossdock_cuda SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_link_libraries(crossdock_cuda PUBLIC crossdock_core)
endif()

if(CROSSDOCK_TORCH_DIR)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  Python_add_library(_native MODULE WITH_SOABI
    csrc/backend/backend.cpp
    csrc/backend/collectives.cpp
    csrc/backend/cpu_queue.cpp
    csrc/backend/dispatching.cpp
    csrc/backend/freight.cpp
    csrc/backend/fusion.cpp
    csrc/backend/ids.cpp
    csrc/backend/messages.cpp
    csrc/backend/module.cpp
    csrc/backend/queue.cpp
    csrc/backend/request.cpp
    csrc/backend/routing.cpp
    csrc/backend/sparse.cpp
    csrc/backend/tensors.cpp
    csrc/backend/torch_store.cpp)
  # Most of each file's time would go into PyTorch's headers.
  set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 10)
  # Not find_package(Torch), which asks for every CUDA library that PyTorch was built with.
  # `import torch` has loaded these before the extension is.
  target_include_directories(_native SYSTEM PRIVATE ${CROSSDOCK_TORCH_DIR}/include)
  target_link_directories(_native PRIVATE ${CROSSDOCK_TORCH_DIR}/lib)
  target_link_libraries(_native PRIVATE crossdock_core c10 torch_cpu torch_python)
  target_link_options(_native PRIVATE -Wl,--exclude-libs,ALL)
  set_target_properties(_native PROPERTIES SKIP_BUILD_RPATH ON)
  if(CROSSDOCK_ARCHITECTURES)
    target_sources(_native PRIVATE
      csrc/backend/cuda_mail.cpp
      csrc/backend/cuda_queue.cpp
      csrc/backend/cuda_work.cpp
      csrc/backend/nccl.cpp)
    target_link_libraries(_native PRIVATE crossdock_cuda c10_cuda)
  endif()
  install(TARGETS _native DESTINATION .)
endif()

if(CROSSDOCK_TESTS)
  add_subdirectory(tests/cpp)
endif()
