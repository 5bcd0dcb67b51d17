#include "runtime/journal/entry.h"

#include <fmt/core.h>

#include <array>

#include "base/dtype.h"
#include "runtime/signature.h"

namespace roundel {

std::string Entry::action() const {
  if (control == Control::none) return std::string(name_of(collective));
  Signature signature;
  signature.control = control;
  return signature.label();
}

std::string label_of(const SetName& set) {
  return set.sender < 0 ? std::to_string(set.tag) : fmt::format("{}>{}", set.sender, set.receiver);
}

std::string_view name_of(ErrorCode code) {
  static constexpr std::array<std::string_view, 11> kNames{"",
                                                           "invalid_argument",
                                                           "mismatch",
                                                           "peer_lost",
                                                           "not_running",
                                                           "unsupported",
                                                           "out_of_memory",
                                                           "device",
                                                           "system",
                                                           "stalled",
                                                           "non_finite"};
  return name_in(kNames, code);
}

}  // namespace roundel
