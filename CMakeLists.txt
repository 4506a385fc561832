cmake_minimum_required(VERSION 3.18...3.31)
project(tensorferry LANGUAGES CXX)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_native NOMINSIZE
  native/dlpack.cpp
  native/mapping.cpp
  native/module.cpp
  native/rows.cpp
  native/copy/bind.cpp
  native/copy/copy.cpp
  native/copy/cpus.cpp
  native/copy/file.cpp
  native/copy/form.cpp
  native/copy/gather.cpp
  native/copy/pool.cpp
  native/copy/process.cpp
  native/copy/reader.cpp
  native/copy/socket.cpp
  native/copy/table.cpp
  native/copy/tcp.cpp
  native/copy/walk.cpp
  native/handoff/bind.cpp
  native/handoff/copies.cpp
  native/handoff/dispatcher.cpp
  native/handoff/expectation.cpp
  native/handoff/route.cpp
  native/handoff/waits.cpp
  native/store/index_writer.cpp
  native/store/lookup.cpp
  native/store/change_server.cpp
  native/store/store.cpp
)
target_compile_features(_native PRIVATE cxx_std_17)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE Threads::Threads)
install(TARGETS _native LIBRARY DESTINATION tensorferry)

add_subdirectory(native/verbs)
