// Marks the symbols that the shared library exports.
#pragma once

#define ROUNDEL_API __attribute__((visibility("default")))
