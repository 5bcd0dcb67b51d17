cmake_minimum_required(VERSION 3.20)
project(CProgram LANGUAGES C)

find_package(Roundel REQUIRED)

add_executable(c_program main.c)
set_target_properties(c_program PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_compile_options(c_program PRIVATE -Wall -Wextra -Wpedantic -Werror)
target_link_libraries(c_program PRIVATE Roundel::roundel)
