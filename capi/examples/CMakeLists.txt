cmake_minimum_required(VERSION 3.16)
project(allhands_examples C CXX)

find_package(allhands 0.1 REQUIRED)

add_executable(primes primes.cpp)
target_link_libraries(primes PRIVATE allhands::allhands)

add_executable(pi pi.c)
target_link_libraries(pi PRIVATE allhands::static)
