#include "base/log.h"

#include <fcntl.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/base_sink.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <mutex>

#include "base/errors.h"
#include "base/process.h"

namespace roundel {
namespace {

/// Appends each line with a single `write`, so that ranks can share one file. spdlog's own file
/// sink splits a line when its buffer fills.
class AppendingSink final : public spdlog::sinks::base_sink<std::mutex> {
 public:
  explicit AppendingSink(Descriptor file) : file_(std::move(file)) {}

 private:
  void sink_it_(const spdlog::details::log_msg& message) override {
    spdlog::memory_buf_t line;
    formatter_->format(message, line);
    // spdlog reports the exception on standard error, and the job continues.
    check_system(::write(file_.get(), line.data(), line.size()), "write to ROUNDEL_LOG_FILE");
  }
  void flush_() override {}

  Descriptor file_;
};

std::shared_ptr<spdlog::logger> make_logger(int rank, spdlog::sink_ptr sink) {
  auto logger =
      std::make_shared<spdlog::logger>(fmt::format("roundel rank {}", rank), std::move(sink));
  logger->set_level(spdlog::level::trace);
  logger->set_pattern("%H:%M:%S.%f %n %l: %v");
  return logger;
}

std::string expand_log_path(std::string_view pattern, int rank) {
  std::string path;
  for (std::size_t i = 0; i < pattern.size(); ++i) {
    if (pattern[i] != '%') {
      path += pattern[i];
      continue;
    }
    switch (++i < pattern.size() ? pattern[i] : '\0') {
      case 'h': path += this_hostname(); break;
      case 'p': path += std::to_string(getpid()); break;
      case 'r': path += std::to_string(rank); break;
      case '%': path += '%'; break;
      default: reject("ROUNDEL_LOG_FILE is '{}', but only h, p, r or % may follow a %", pattern);
    }
  }
  return path;
}

}  // namespace

Log::Log(LogLevel level, int rank)
    : level_(level),
      rank_(rank),
      logger_(make_logger(rank, std::make_shared<spdlog::sinks::stderr_sink_mt>())) {}

void Log::append_to(std::string_view pattern) {
  const std::string path = expand_log_path(pattern, rank_);
  const std::string action = fmt::format("open ROUNDEL_LOG_FILE '{}' for writing", path);
  Descriptor file(
      check_system(open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666), action));
  logger_ = make_logger(rank_, std::make_shared<AppendingSink>(std::move(file)));
}

void Log::hide_time() { logger_->set_pattern("%n %l: %v"); }

void Log::write(LogLevel level, std::string_view line) const {
  static_assert(static_cast<int>(LogLevel::fatal) == spdlog::level::critical);
  const std::string shown = printable(line);
  logger_->log(static_cast<spdlog::level::level_enum>(level),
               spdlog::string_view_t(shown.data(), shown.size()));
}

}  // namespace roundel
