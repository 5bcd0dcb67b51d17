// Assertions for a rank's thread or process. They throw, and whoever runs the rank reports that.
#pragma once

#include <functional>
#include <initializer_list>
#include <string_view>

#include "roundel/error.h"

#define EXPECT(...) \
  ::roundel::test::expect(static_cast<bool>(__VA_ARGS__), #__VA_ARGS__, __FILE__, __LINE__)

namespace roundel::test {

void expect(bool holds, const char* condition, const char* file, int line);
/// Expects `call` to throw an error with this code, whose message has all the `phrases`.
void expect_error(ErrorCode code, std::initializer_list<std::string_view> phrases,
                  const std::function<void()>& call);

}  // namespace roundel::test
