#include "collectives/findings.h"

#include "base/wire.h"

namespace roundel {

void Findings::note(std::uint32_t operand, Suspect suspect) {
  std::set<Suspect>& suspects = cases_[operand].suspects;
  suspects.insert(suspect);
  if (suspects.size() > kMostSuspects) suspects.erase(std::prev(suspects.end()));
}

std::string Findings::encode() const {
  Writer writer;
  for (const auto& [operand, found] : cases_) {
    writer.put(operand).put(found.spoils_result);
    writer.put(static_cast<std::uint8_t>(found.suspects.size()));
    for (const Suspect& suspect : found.suspects) writer.put(suspect.cause).put(suspect.member);
  }
  return writer.bytes();
}

void Findings::merge(std::string_view encoded) {
  for (Reader reader(encoded); !reader.done();) {
    const auto operand = reader.get<std::uint32_t>();
    if (reader.get<std::uint8_t>() != 0) note_result(operand);
    for (int left = reader.get<std::uint8_t>(); left > 0; --left) {
      note(operand, {reader.get<NonFinite::Cause>(), reader.get<int>()});
    }
  }
}

}  // namespace roundel
