#include "runtime/startup/preflight.h"

#include <functional>

#include "base/errors.h"
#include "base/process.h"
#include "base/wire.h"
#include "runtime/startup/settings.h"

namespace roundel {
namespace {

/// Reads the next field from every rank.
void expect_same(std::vector<Reader>& readers, std::string_view what) {
  const std::string_view first = readers[0].get_text();
  for (std::size_t rank = 1; rank < readers.size(); ++rank) {
    if (const std::string_view value = readers[rank].get_text(); value != first) {
      fail(ErrorCode::mismatch,
           "{} must be the same on all ranks, but is {} on rank 0 and {} on rank {}", what, first,
           value, rank);
    }
  }
}

/// Horovod lets its variables differ, as when only rank 0 is given a timeline.
void agree_on(std::vector<Reader>& readers, const std::string& name, Settings& settings) {
  bool is_named = false;
  for (Reader& reader : readers) is_named |= !reader.get_text().empty();
  if (is_named) {
    expect_same(readers, name);
    return;
  }
  const std::string first(readers[0].get_text());
  for (std::size_t rank = 1; rank < readers.size(); ++rank) readers[rank].get_text();
  if (first != settings.shared.at(name)) change_setting(settings, name, first, setting_choices());
}

void expect_no_problem(std::vector<Reader>& readers) {
  std::vector<std::string_view> problems;
  for (Reader& reader : readers) {
    if (const std::string_view problem = reader.get_text(); !problem.empty()) {
      problems.push_back(problem);
    }
  }
  if (problems.size() == 1) reject("{}", problems[0]);
  if (!problems.empty()) {
    reject("{} ({} of {} ranks failed)", problems[0], problems.size(), readers.size());
  }
}

/// A checksum of the rules' meaning, which does not depend on the file's formatting or path.
std::string digest_of(std::span<const TuningRule> rules) {
  if (rules.empty()) return "empty";
  const std::size_t hash = std::hash<std::string>()(format_rules(rules));
  return fmt::format("one of length {} with checksum {:08x}", rules.size(),
                     static_cast<std::uint32_t>(hash));
}

}  // namespace

Selector preflight(Bootstrap& bootstrap, Settings& settings, Log& log) {
  Selector selector;
  std::string problem;
  try {
    if (!settings.log_file.empty()) log.append_to(settings.log_file);
    if (settings.log_time == 0) log.hide_time();
    selector = Selector(settings);
  } catch (const Error& error) {
    problem = fmt::format("rank {} ({}): {}", bootstrap.rank(), this_hostname(), error.what());
  }

  // Every release starts its first message with its version. Nothing else is read unless it agrees.
  Writer writer;
  writer.put_text(ROUNDEL_VERSION).put_text(problem);
  for (const auto& [name, value] : settings.shared) {
    writer.put_text(settings.named.contains(name) ? "named" : "").put_text(value);
  }
  writer.put_text(digest_of(selector.tuned()));

  const std::vector<std::string> messages = bootstrap.allgather(writer.bytes());
  std::vector<Reader> readers(messages.begin(), messages.end());
  expect_same(readers, "Roundel's version");
  expect_no_problem(readers);
  for (const auto& [name, value] : settings.shared) agree_on(readers, name, settings);
  expect_same(readers, "the table in ROUNDEL_TUNING_FILE");
  return selector;
}

}  // namespace roundel
