#include "base/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

namespace roundel {

Log::Log(LogLevel level, int rank)
    : level_(level),
      logger_(std::make_shared<spdlog::logger>(fmt::format("roundel rank {}", rank),
                                               std::make_shared<spdlog::sinks::stderr_sink_mt>())) {
  logger_->set_level(spdlog::level::trace);
  logger_->set_pattern("%H:%M:%S.%f %n %l: %v");
}

void Log::write(LogLevel level, std::string_view line) const {
  static_assert(static_cast<int>(LogLevel::fatal) == spdlog::level::critical);
  logger_->log(static_cast<spdlog::level::level_enum>(level),
               spdlog::string_view_t(line.data(), line.size()));
}

}  // namespace roundel
