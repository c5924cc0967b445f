include(FetchContent)
FetchContent_Declare(Catch2
  GIT_REPOSITORY https://github.com/catchorg/Catch2.git
  GIT_TAG v2.13.10
  GIT_SHALLOW ON
  FIND_PACKAGE_ARGS 2.13...<3)
FetchContent_MakeAvailable(Catch2)

add_executable(crossdock_tests
  main.cpp
  arithmetic_test.cpp
  cluster_test.cpp
  collectives_test.cpp
  lookout_test.cpp
  messages_test.cpp
  network_test.cpp
  routing_test.cpp
  topology_test.cpp
  transport_test.cpp
  waits_test.cpp
  wires_test.cpp)
target_link_libraries(crossdock_tests PRIVATE crossdock_core Catch2::Catch2)
# Most of each file's time would go into the headers that they share.
set_target_properties(crossdock_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(main.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
