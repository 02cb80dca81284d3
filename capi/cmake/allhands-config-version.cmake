# The version is read from the header. Before 1.0, each minor version has a library of its own name.
file(STRINGS "${CMAKE_CURRENT_LIST_DIR}/../../../include/allhands.h" numbers
  REGEX "^#define ALLHANDS_(MAJOR|MINOR|PATCH) ")
string(REGEX MATCHALL "[0-9]+" numbers "${numbers}")
string(REPLACE ";" "." PACKAGE_VERSION "${numbers}")
list(GET numbers 0 major)
list(GET numbers 1 minor)

if(PACKAGE_FIND_VERSION VERSION_LESS_EQUAL PACKAGE_VERSION AND PACKAGE_FIND_VERSION_MAJOR EQUAL major
    AND (major GREATER 0 OR PACKAGE_FIND_VERSION_MINOR EQUAL minor))
  set(PACKAGE_VERSION_COMPATIBLE TRUE)
endif()
if(PACKAGE_FIND_VERSION VERSION_EQUAL PACKAGE_VERSION)
  set(PACKAGE_VERSION_EXACT TRUE)
endif()
