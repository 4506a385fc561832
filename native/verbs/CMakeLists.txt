# Built only where libibverbs 35 or later has its headers. It links the system's library, since a
# bundled one cannot load the system's drivers.
include(CheckCXXSymbolExists)
set(CMAKE_REQUIRED_LIBRARIES ibverbs)
check_cxx_symbol_exists(ibv_is_fork_initialized infiniband/verbs.h HAVE_VERBS)
if(HAVE_VERBS)
  nanobind_add_module(_verbs NOMINSIZE device.cpp module.cpp rail.cpp requests.cpp ../copy/walk.cpp)
  target_compile_features(_verbs PRIVATE cxx_std_17)
  target_compile_options(_verbs PRIVATE -Wall -Wextra)
  target_link_libraries(_verbs PRIVATE ibverbs)
  install(TARGETS _verbs LIBRARY DESTINATION tensorferry)
endif()
