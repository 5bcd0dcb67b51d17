cmake_minimum_required(VERSION 3.20)
project(CProgram LANGUAGES C)

find_package(Roundel REQUIRED)

set(CMAKE_C_STANDARD 99)
set(CMAKE_C_EXTENSIONS OFF)
add_compile_options(-Wall -Wextra -Wpedantic -Werror)
link_libraries(Roundel::roundel)

add_executable(c_program main.c)
add_executable(elastic elastic.c)
