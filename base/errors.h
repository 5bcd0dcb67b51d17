// Helpers that build and throw `Error` with a formatted message.
#pragma once

#include <fmt/core.h>

#include <cerrno>
#include <string_view>
#include <system_error>
#include <utility>

#include "base/printable.h"
#include "roundel/error.h"

namespace roundel {

template <class... Args>
Error make_error(ErrorCode code, fmt::format_string<Args...> format, Args&&... args) {
  return {code, printable(fmt::format(format, std::forward<Args>(args)...))};
}

template <class... Args>
[[noreturn]] void fail(ErrorCode code, fmt::format_string<Args...> format, Args&&... args) {
  throw make_error(code, format, std::forward<Args>(args)...);
}

template <class... Args>
[[noreturn]] void reject(fmt::format_string<Args...> format, Args&&... args) {
  throw make_error(ErrorCode::invalid_argument, format, std::forward<Args>(args)...);
}

/// Returns a system call's result, or throws with errno's text if the result is negative.
template <class Result>
Result check_system(Result result, std::string_view action) {
  if (result < 0) {
    fail(ErrorCode::system, "cannot {}: {}", action, std::generic_category().message(errno));
  }
  return result;
}

/// For passing an error to another thread. A plain copy shares its message through a reference
/// count that ThreadSanitizer cannot see.
inline Error deep_copy(const Error& error) { return {error.code(), error.what(), error.failure()}; }

/// The exception being handled, as an Error.
inline Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {ErrorCode::out_of_memory, "out of host memory"};
  } catch (const std::exception& error) {
    return {ErrorCode::system, error.what()};
  } catch (...) {
    return {ErrorCode::system, "an exception of unknown type was thrown"};
  }
}

}  // namespace roundel
