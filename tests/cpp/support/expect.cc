#include "support/expect.h"

#include <fmt/core.h>

namespace roundel::test {

void expect(bool holds, const char* condition, const char* file, int line) {
  if (!holds) throw std::logic_error(fmt::format("{}:{}: expected {}", file, line, condition));
}

void expect_error(ErrorCode code, std::initializer_list<std::string_view> phrases,
                  const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    const std::string_view message = error.what();
    for (const std::string_view phrase : phrases) {
      if (message.find(phrase) != std::string_view::npos) continue;
      throw std::logic_error(fmt::format("expected \"{}\" in: {}", phrase, message));
    }
    if (error.code() == code) return;
    throw std::logic_error(fmt::format("error code {} instead of {}: {}",
                                       static_cast<int>(error.code()), static_cast<int>(code),
                                       message));
  }
  throw std::logic_error("expected an error");
}

}  // namespace roundel::test
