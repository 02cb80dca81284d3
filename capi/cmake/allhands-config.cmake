# find_package(allhands) gives the targets allhands::allhands, which is the shared library, and
# allhands::static. This file is installed in PREFIX/share/cmake/allhands.
include(CMakeFindDependencyMacro)
find_dependency(Threads)

function(_allhands_import target type file)
  if(TARGET ${target})
    return()
  endif()
  get_filename_component(prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  foreach(folder lib "lib/${CMAKE_LIBRARY_ARCHITECTURE}" lib64)
    if(EXISTS "${prefix}/${folder}/${file}")
      add_library(${target} ${type} IMPORTED)
      set_target_properties(${target} PROPERTIES
        IMPORTED_LOCATION "${prefix}/${folder}/${file}"
        INTERFACE_INCLUDE_DIRECTORIES "${prefix}/include"
        INTERFACE_LINK_LIBRARIES "${ARGN}")
      return()
    endif()
  endforeach()
endfunction()

_allhands_import(allhands::allhands SHARED "liballhands${CMAKE_SHARED_LIBRARY_SUFFIX}")
_allhands_import(allhands::static STATIC liballhands.a Threads::Threads ${CMAKE_DL_LIBS} m)

if(NOT TARGET allhands::allhands AND NOT TARGET allhands::static)
  set(allhands_FOUND FALSE)
  set(allhands_NOT_FOUND_MESSAGE "liballhands is not in lib or lib64 under its prefix")
endif()
