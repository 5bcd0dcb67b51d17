#include "runtime/diagnostics/timeline_file.h"

#include <fcntl.h>

#include "base/errors.h"
#include "runtime/diagnostics/trace_events.h"

namespace roundel {
namespace {

constexpr std::string_view kSeparator = ",\n";
constexpr std::string_view kBracket = "\n]\n";
/// For the event that says that the file is full, and the bracket.
constexpr std::int64_t kRoomToClose = 128;

Descriptor create_timeline(const std::string& path) {
  if (path.empty() || path.find('\0') != std::string::npos) {
    reject("a timeline needs the path of a file, such as timeline.json");
  }
  // Opening a pipe that nobody reads would block.
  const int fd = open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NONBLOCK, 0666);
  if (fd < 0)
    reject("cannot create the timeline {}: {}", path, std::generic_category().message(errno));
  return Descriptor(fd);
}

}  // namespace

TimelineFile::TimelineFile(const std::string& path, std::int64_t most_bytes,
                           const Topology& topology)
    : path_(path), most_bytes_(most_bytes), file_(create_timeline(path)), origin_(Clock::now()) {
  write_before_bracket("[\n" + opening_event(topology));
}

void TimelineFile::append(std::string_view events) {
  if (is_full_ || events.empty()) return;
  std::string text = std::string(kSeparator).append(events);
  const std::int64_t room = most_bytes_ - kRoomToClose - size_;
  const bool fits = std::ssize(text) <= room;
  if (!fits) {
    text.resize(text.rfind('\n', std::max<std::int64_t>(room, kSeparator.size()) - 1) + 1);
    text += truncation_event(0, Clock::now() - origin_);
  }
  text.resize(text.size() - kSeparator.size());
  is_full_ = true;  // In case the write throws.
  write_before_bracket(std::move(text));
  is_full_ = !fits;
}

void TimelineFile::write_before_bracket(std::string text) {
  text += kBracket;
  for (std::string_view rest = text; !rest.empty();) {
    const ssize_t count = pwrite(file_.get(), rest.data(), rest.size(), size_);
    rest.remove_prefix(check_system(count, "write the timeline " + path_));
    size_ += count;
  }
  size_ -= std::ssize(kBracket);
}

}  // namespace roundel
