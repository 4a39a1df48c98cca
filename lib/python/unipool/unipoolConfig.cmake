if(NOT TARGET unipool::unipool)
  add_library(unipool::unipool SHARED IMPORTED)
  set_target_properties(unipool::unipool PROPERTIES
    IMPORTED_LOCATION "${CMAKE_CURRENT_LIST_DIR}/libunipool.so"
    IMPORTED_SONAME libunipool.so
    INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_LIST_DIR}/include")
endif()
