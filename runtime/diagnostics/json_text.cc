#include "runtime/diagnostics/json_text.h"

#include <nlohmann/json.hpp>

namespace roundel {

std::string json_text(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace roundel
