#include "runtime/exchange.h"

#include <algorithm>
#include <cstring>

#include "base/dtype.h"
#include "base/spin.h"
#include "collectives/messages.h"
#include "runtime/digest.h"

namespace roundel {
namespace {

/// Opens a member's message in a round. Its announcements follow, and the input of a small
/// allreduce may end the message.
struct RoundHeader {
  std::uint32_t announcement_bytes : 30;
  std::uint32_t has_payload : 1;
  /// The announcements do not fit, and follow in further steps.
  std::uint32_t is_oversized : 1;
};

/// What a run of hosts has to say.
struct HostsReport {
  static HostsReport decode(std::string_view bytes) {
    Reader reader(bytes);
    return {reader.get_text(), reader.get_text()};
  }
  std::string encode() const { return Writer().put_text(digest).put_text(total).bytes(); }

  std::string_view digest;
  /// Empty unless all their members have made one and the same announcement, with their inputs.
  std::string_view total;
};

/// How many bytes of known tensors all lists begin with.
std::size_t common_start(std::span<const std::string_view> lists) {
  std::string_view common = lists[0];
  for (const std::string_view other : lists) {
    if (other.starts_with(common)) continue;
    common = {common.begin(), std::ranges::mismatch(common, other).in1};
  }
  std::size_t length = 0;
  for (; length + Announcement::kShort <= common.size(); length += Announcement::kShort) {
    std::uint32_t id = 0;
    std::memcpy(&id, &common[length], sizeof id);
    if (id >= Announcement::kReminder) break;
  }
  return length;
}

}  // namespace

void Exchange::post(std::string_view announcements, const Operation* rider) {
  own_ = announcements;
  rider_ = rider;
  std::byte* outbox = local_.outbox();
  RoundHeader header{};
  std::int64_t size = sizeof header;
  header.is_oversized = size + std::ssize(own_) > local_.capacity() / 2 - 64 ? 1 : 0;
  if (header.is_oversized == 0) {
    header.announcement_bytes = own_.copy(reinterpret_cast<char*>(outbox + size), own_.size());
    size += std::ssize(own_);
    if (rider != nullptr) {
      header.has_payload = 1;
      size = round_up(size, rider->bytes < 64 ? 8 : 64);
      const auto* input = static_cast<const std::byte*>(rider->request.operands[0].input.data);
      std::copy_n(input, rider->bytes, outbox + size);
      size += rider->bytes;
    }
  }
  std::memcpy(outbox, &header, sizeof header);
  local_.publish(size);
}

bool Exchange::is_unanimous_within(int spins) {
  try {
    for (; !local_.arrived(); relax_cpu()) {
      if (spins-- == 0) return false;
    }
  } catch (const Error&) {
    return false;  // The engine will meet it again, and knows what to do.
  }
  const std::span<const std::byte> own = local_.message(local_.rank());
  const std::size_t length = sizeof(RoundHeader) + own_.size();
  for (int seat = 0; seat < local_.size(); ++seat) {
    if (seat == local_.rank()) continue;
    const std::span<const std::byte> other = local_.message(seat);
    if (other.size() != own.size() || std::memcmp(other.data(), own.data(), length) != 0)
      return false;
  }
  return true;
}

Task<> Exchange::complete() {
  co_await until([this] { return local_.arrived(); });
  has_all_inputs_ = true;
  bool any_is_oversized = false;
  for (int seat = 0; seat < local_.size(); ++seat) {
    const auto* message = reinterpret_cast<const char*>(local_.message(seat).data());
    RoundHeader header{};
    std::memcpy(&header, message, sizeof header);
    by_seat_[seat] = {message + sizeof header, header.announcement_bytes};
    has_all_inputs_ &= header.has_payload != 0;
    any_is_oversized |= header.is_oversized != 0;
  }
  oversized_.clear();
  if (any_is_oversized) {
    oversized_ = co_await allgather_messages(local_, std::string(own_));
    std::ranges::copy(oversized_, by_seat_.begin());
  }
  if (group_.spans_hosts()) {
    co_await consult_other_hosts();
  } else {
    state_for_one_host();
  }
}

// Ranks mostly submit the same tensors in the same order, and then one statement serves them all.
void Exchange::state_for_one_host() {
  const std::size_t common = common_start(by_seat_);
  statements_.assign(1, {0, local_.size(), by_seat_[0].substr(0, common)});
  for (int seat = 0; seat < local_.size(); ++seat) {
    if (by_seat_[seat].size() == common) continue;
    statements_.push_back({seat, 1, by_seat_[seat].substr(common)});
  }
}

Task<> Exchange::consult_other_hosts() {
  if (has_all_inputs_) {
    const Request& request = rider_->request;
    riding_.emplace(group_.hosts(), scalar_type(request.operands[0].input.dtype),
                    Reduction{request.op, request.prescale, request.postscale, group_.size()},
                    rider_->bytes);
  }
  const Merge merge = std::bind_front(&Exchange::merge_reports, this);
  std::string own = local_.rank() == 0 ? report_of_host() : "";
  report_ = co_await group_.leaders().merge_all(std::move(own), merge);
  const HostsReport report = HostsReport::decode(report_);
  statements_ = Digest::decode(report.digest);
  has_all_inputs_ = has_all_inputs_ && !report.total.empty();
  if (has_all_inputs_) result_ = riding_.value().result(std::string(report.total));
}

std::string Exchange::report_of_host() const {
  Digest digest;
  for (int seat = 0; seat < local_.size(); ++seat) {
    const Statement statement{group_.hosts().here()[seat], 1, by_seat_[seat]};
    digest.add({&statement, 1});
  }
  const bool has_total = has_all_inputs_ && digest.size() == 1;
  return HostsReport{digest.encode(), has_total ? riding_.value().of_host(local_) : ""}.encode();
}

std::string Exchange::merge_reports(std::string_view lower, std::string_view upper) const {
  const HostsReport first = HostsReport::decode(lower);
  const HostsReport second = HostsReport::decode(upper);
  Digest digest;
  digest.add(Digest::decode(first.digest));
  digest.add(Digest::decode(second.digest));
  const bool has_total = !first.total.empty() && !second.total.empty() && digest.size() == 1;
  const std::string total = has_total ? riding_.value().combine(first.total, second.total) : "";
  return HostsReport{digest.encode(), total}.encode();
}

}  // namespace roundel
