#pragma once

#define ROUNDEL_API __attribute__((visibility("default")))
