#include "runtime/diagnostics/dump.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "base/dtype.h"
#include "base/errors.h"
#include "base/failure.h"
#include "runtime/diagnostics/json_text.h"
#include "runtime/ops/validation.h"

namespace roundel {
namespace {

constexpr int kDumpVersion = 1;
/// The failure must fit in an entry of the `StatusStore`.
constexpr std::size_t kLongestFailure = 16 << 10;

/// Turns readings of the steady clock into microseconds since 1970.
class WallClock {
 public:
  std::int64_t operator()(Clock::time_point time) const {
    return std::chrono::floor<std::chrono::microseconds>(date_.time_since_epoch() + (time - now_))
        .count();
  }
  std::int64_t now() const { return (*this)(now_); }

 private:
  Clock::time_point now_ = Clock::now();
  std::chrono::system_clock::time_point date_ = std::chrono::system_clock::now();
};

std::string_view state_of(const OperationRecord& entry) {
  if (entry.ended) return entry.error ? "failed" : "done";
  return entry.order.sequence < 0 ? "pending" : "running";
}

std::string entry_json(const OperationRecord& entry, const WallClock& wall_clock) {
  const bool is_control = entry.control != Control::none;
  std::string json = fmt::format(R"({{"set":"{}","op":"{}","name":{},"state":"{}","submitted":{})",
                                 label_of(entry.order.set), entry.action(),
                                 json_text(is_control ? "" : entry.name), state_of(entry),
                                 wall_clock(entry.order.submitted));
  if (!entry.label.empty()) json += R"(,"label":)" + json_text(entry.label);
  if (entry.order.sequence >= 0) json += fmt::format(R"(,"seq":{})", entry.order.sequence);
  if (entry.ended) json += fmt::format(R"(,"ended":{})", wall_clock(*entry.ended));
  if (entry.tensors > 0) {
    json += fmt::format(R"(,"dtype":"{}","shape":[{}],"tensors":{},"bytes":{},"device":"{}")",
                        name_of(entry.dtype), fmt::join(entry.shape, ","), entry.tensors,
                        entry.bytes, entry.on_gpu ? "cuda" : "cpu");
  }
  if (reduces(entry.collective)) json += fmt::format(R"(,"reduce":"{}")", name_of(entry.op));
  if (has_root(entry.collective)) json += fmt::format(R"(,"root":{})", entry.root);
  if (entry.error) {
    json += fmt::format(R"(,"error":"{}","message":{})", name_of(*entry.error),
                        json_text(entry.message));
  }
  return json + "}";
}

std::string set_json(const SetRecord& set) {
  std::string json = fmt::format(R"({{"set":"{}","ranks":[{}],"matched":{})", label_of(set.name),
                                 fmt::join(set.members, ","), set.matched);
  const int id = ChannelKey::set_id_of(set.name.tag);
  return set.name.tag < ChannelKey::kFirstFreeTag ? json + "}"
                                                  : fmt::format(R"({},"id":{}}})", json, id);
}

/// The JSON field "cause", if a known rank caused the error.
std::string cause_json(const Error& error) {
  const auto& cause = error.failure();
  if (!cause || cause->rank < 0) return "";
  return fmt::format(R"(,"cause":{{"kind":"{}","rank":{},"host":{},"pid":{}}})",
                     name_of(cause->kind), cause->rank, json_text(cause->host), cause->pid);
}

std::string private_folder_of(const Topology& job) {
  const char* const chosen = std::getenv("TMPDIR");
  const std::filesystem::path temporary = chosen != nullptr && *chosen != 0 ? chosen : "/tmp";
  // All runtimes of a launch share one folder, from which the launcher collects.
  return temporary / ("roundel-" + job.name.substr(0, job.name.find('-')));
}

}  // namespace

std::string rank_identity_json(const Topology& topology, int rank) {
  const Peer& peer = topology.peers[rank];
  return fmt::format(R"("rank":{},"host":{},"pid":{})", rank, json_text(peer.hostname), peer.pid);
}

std::string snapshot_json(const Snapshot& snapshot) {
  const WallClock wall_clock;
  std::vector<std::string> sets;
  for (const SetRecord& set : snapshot.sets) sets.push_back(set_json(set));
  std::vector<std::string> entries;
  for (const OperationRecord& entry : snapshot.operations)
    entries.push_back(entry_json(entry, wall_clock));
  return fmt::format("\"time\":{},\n\"sets\":[{}],\n\"operations\":[\n{}]", wall_clock.now(),
                     fmt::join(sets, ","), fmt::join(entries, ",\n"));
}

Dumper::Dumper(const Recorder& recorder, const Topology& topology, const std::string& folder)
    : recorder_(recorder),
      topology_(topology),
      private_folder_(folder.empty() ? private_folder_of(topology) : ""),
      // The program may change its working directory.
      folder_(std::filesystem::absolute(folder.empty() ? private_folder_ : folder)) {}

bool Dumper::note_failure(const Error& error, bool is_own) {
  const std::scoped_lock lock(mutex_);
  const bool is_first = !failure_json_;
  if (!is_first && (has_own_failure_ || !is_own)) return false;
  has_own_failure_ = is_own;
  failure_json_ =
      fmt::format(R"({{"code":"{}","message":{},"heard":{},"time":{}{}}})", name_of(error.code()),
                  json_text(std::string_view(error.what()).substr(0, kLongestFailure)), !is_own,
                  WallClock().now(), cause_json(error));
  return is_first;
}

std::string Dumper::failure_json() const {
  const std::scoped_lock lock(mutex_);
  return failure_json_.value_or("null");
}

void Dumper::make_folder(const std::string& folder) const {
  if (private_folder_.empty() || folder != folder_) {
    std::error_code problem;
    std::filesystem::create_directories(folder, problem);
    if (problem)
      fail(ErrorCode::system, "cannot make the folder {}: {}", folder, problem.message());
    return;
  }
  if (mkdir(folder.c_str(), S_IRWXU) == 0) return;
  if (errno != EEXIST) check_system(-1, "make the folder " + folder);
  // Anyone can make a folder or a link of that name in the temporary directory.
  struct stat found{};
  if (lstat(folder.c_str(), &found) != 0 || !S_ISDIR(found.st_mode) || found.st_uid != geteuid()) {
    fail(ErrorCode::system, "{} is not this user's folder; set ROUNDEL_DUMP_DIR", folder);
  }
}

std::string Dumper::dump(const std::string& folder) const {
  if (folder.find('\0') != std::string::npos) reject("a folder's name cannot hold a null byte");
  const std::string& place = folder.empty() ? folder_ : folder;
  const std::string& job = topology_.name;
  const std::string path =
      std::filesystem::path(place) / fmt::format("{}.rank-{}.json", job, topology_.rank);
  const std::string partial_path = path + ".part";

  const std::scoped_lock lock(mutex_);
  const Snapshot snapshot = recorder_.snapshot(Recorder::kKept, Recorder::kKept);
  const Stats& stats = snapshot.stats;
  const std::int64_t dropped =
      stats.operations + stats.failures + stats.in_flight - std::ssize(snapshot.operations);
  make_folder(place);
  std::ofstream file(partial_path);
  file
      << fmt::format(
             R"({{"format":"roundel-dump","version":{},"job":"{}","size":{},{},"dropped":{},"failure":{},{}}})",
             kDumpVersion, job, topology_.size(), rank_identity_json(topology_, topology_.rank),
             dropped, failure_json_.value_or("null"), snapshot_json(snapshot))
      << '\n';
  file.close();
  check_system(file ? std::rename(partial_path.c_str(), path.c_str()) : -1, "write " + path);
  return path;
}

}  // namespace roundel
