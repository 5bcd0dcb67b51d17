#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>

namespace spdlog {
class logger;
}

namespace roundel {

enum class LogLevel : std::uint8_t { trace, debug, info, warning, error, fatal, off };

/// Writes whole lines to standard error or a file, each marked with the rank.
class Log {
 public:
  Log(LogLevel level, int rank);

  /// Sends later lines to a file. In `pattern`, %h is the host, %p the process and %r the rank.
  void append_to(std::string_view pattern);
  /// Leaves the time out of later lines. Call it after `append_to`.
  void hide_time();

  bool shows(LogLevel level) const { return level >= level_; }

  template <class... Args>
  void operator()(LogLevel level, fmt::format_string<Args...> format, Args&&... args) const {
    if (shows(level)) write(level, fmt::format(format, std::forward<Args>(args)...));
  }

 private:
  void write(LogLevel level, std::string_view line) const;

  LogLevel level_;
  int rank_;
  std::shared_ptr<spdlog::logger> logger_;
};

}  // namespace roundel
