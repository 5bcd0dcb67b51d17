#include "control/bootstrap/notice.h"

#include "base/errors.h"
#include "base/wire.h"

namespace roundel {

std::string encode_notice(const Notice& notice) {
  return static_cast<char>(notice.kind) + notice.text.substr(0, Notice::kLongest - 1);
}

std::optional<Notice> decode_notice(std::string_view bytes) {
  if (bytes.empty() || bytes.size() > Notice::kLongest) return std::nullopt;
  const auto kind = Reader(bytes).get<Notice::Kind>();
  if (kind > Notice::Kind::gave_up) return std::nullopt;
  return Notice{kind, std::string(bytes.substr(1))};
}

std::vector<std::string> decode_messages(std::string_view bytes, int count) {
  Reader reader(bytes);
  std::vector<std::string> messages(count);
  for (std::string& message : messages) message = reader.get_text();
  if (!reader.done()) fail(ErrorCode::system, "rank 0 sent more messages than there are ranks");
  return messages;
}

}  // namespace roundel
