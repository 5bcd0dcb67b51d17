cmake_minimum_required(VERSION 3.20)
project(CppTrainer LANGUAGES CXX)

find_package(Roundel REQUIRED)
find_package(Threads REQUIRED)

add_executable(cpp_trainer main.cc)
target_link_libraries(cpp_trainer PRIVATE Roundel::roundel Threads::Threads)
