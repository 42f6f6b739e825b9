cmake_minimum_required(VERSION 3.21)
project(infer_matmul LANGUAGES CXX)

find_package(spmd REQUIRED)
add_executable(infer_matmul main.cc)
target_link_libraries(infer_matmul PRIVATE spmd::core)
