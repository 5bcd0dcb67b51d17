#include "runtime/diagnostics/operation_record.h"

#include <fmt/core.h>

#include <array>

#include "base/dtype.h"
#include "runtime/negotiation/signature.h"

namespace roundel {

std::string OperationRecord::action() const {
  if (control == Control::none) return std::string(name_of(collective));
  Signature signature;
  signature.control = control;
  return signature.label();
}

std::string label_of(const ControllerId& set) {
  if (set.tag == ChannelKey::kPairUp) return fmt::format("{}>{}", set.first, set.last);
  if (set.tag == ChannelKey::kPairDown) return fmt::format("{}>{}", set.last, set.first);
  // Sets with no member in common may share a tag.
  return set.first == 0 ? std::to_string(set.tag) : fmt::format("{}@{}", set.tag, set.first);
}

std::string_view name_of(ErrorCode code) {
  static constexpr std::array<std::string_view, 12> kNames{"",
                                                           "invalid_argument",
                                                           "mismatch",
                                                           "peer_lost",
                                                           "not_running",
                                                           "unsupported",
                                                           "out_of_memory",
                                                           "device",
                                                           "system",
                                                           "stalled",
                                                           "non_finite",
                                                           "dismissed"};
  return name_in(kNames, code);
}

}  // namespace roundel
