#include "control/bootstrap/rendezvous_messages.h"

#include "base/errors.h"
#include "base/wire.h"

namespace roundel {

std::string encode_status(const RendezvousStatus& status) {
  return static_cast<char>(status.kind) + status.text.substr(0, RendezvousStatus::kMaxBytes - 1);
}

std::optional<RendezvousStatus> decode_status(std::string_view bytes) {
  if (bytes.empty() || bytes.size() > RendezvousStatus::kMaxBytes) return std::nullopt;
  const auto kind = Reader(bytes).get<RendezvousStatus::Kind>();
  if (kind > RendezvousStatus::Kind::timed_out) return std::nullopt;
  return RendezvousStatus{kind, std::string(bytes.substr(1))};
}

std::vector<std::string> decode_messages(std::string_view bytes, int count) {
  Reader reader(bytes);
  std::vector<std::string> messages(count);
  for (std::string& message : messages) message = reader.get_text();
  if (!reader.done()) fail(ErrorCode::system, "rank 0 sent more messages than there are ranks");
  return messages;
}

}  // namespace roundel
