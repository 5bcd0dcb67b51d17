#include "collectives/tuning.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <optional>
#include <sstream>

#include "base/errors.h"
#include "base/settings/settings.h"
#include "base/settings/spelling.h"

namespace roundel {
namespace {

constexpr std::string_view kTuningMagic = "roundel-tuning";
constexpr int kTuningVersion = 1;
constexpr std::size_t kLargestTuningFile = 64 << 10;
/// Limited, because every collective searches the rules.
constexpr std::size_t kMaxRules = 256;
constexpr std::string_view kRuleColumns = "{:<16} {:<7} {:<7} {:<7} {}\n";

/// A line's words in lower case, up to any comment.
std::vector<std::string> tuning_words(const std::string& line) {
  std::istringstream stream(lowered(line.substr(0, line.find('#'))));
  return {std::istream_iterator<std::string>(stream), {}};
}

/// Takes a line off the front of `text`. It may end in LF, CRLF or CR.
std::string take_tuning_line(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
  text.remove_prefix(line.size());
  if (text.starts_with('\r')) text.remove_prefix(1);
  if (text.starts_with('\n')) text.remove_prefix(1);
  return std::string(line);
}

[[noreturn]] void reject_word(std::string_view field, std::string_view word,
                              std::string_view accepted) {
  constexpr std::size_t kLongestShown = 40;
  std::string shown;
  for (const unsigned char c : word.substr(0, kLongestShown)) {
    shown += c >= ' ' && c <= '~' ? fmt::format("{:c}", c) : fmt::format("\\x{:02x}", c);
  }
  reject("{} is '{}', but it must be {}", field, shown, accepted);
}

Tunable parse_tunable(std::string_view word) {
  const auto* found = std::ranges::find(kTunableNames, word);
  if (found == kTunableNames.end()) {
    reject_word("the collective", word, fmt::format("one of {}", fmt::join(kTunableNames, ", ")));
  }
  return static_cast<Tunable>(found - kTunableNames.begin());
}

const Algorithm* parse_algorithm(Tunable tunable, std::string_view word) {
  const Algorithm* found = find_algorithm(tunable, word);
  if (found == nullptr) {
    reject_word("the algorithm", word,
                fmt::format("one of {}", fmt::join(algorithm_names(tunable), ", ")));
  }
  return found;
}

std::optional<int> positive_number(std::string_view word) {
  int number = 0;
  const char* const end = std::to_address(word.end());
  const bool is_whole = std::from_chars(std::to_address(word.begin()), end, number).ptr == end;
  return is_whole && number > 0 ? std::optional(number) : std::nullopt;
}

CountRange parse_range(std::string_view word, std::string_view field) {
  if (word == "any") return {};
  const std::size_t dash = word.find('-');
  const std::optional<int> low = positive_number(word.substr(0, dash));
  const std::optional<int> high = positive_number(word.substr(dash + 1));
  if (!low || !high || *high < *low) reject_word(field, word, "a count, a range like 3-8, or any");
  return {*low, *high};
}

std::int64_t parse_max_bytes(const std::string& word) {
  const std::optional<std::int64_t> bytes = word == "any" ? kNoLimit : parse_bytes(word);
  if (!bytes) reject_word("the size", word, "bytes, such as 4096, 64K or 8M, or any");
  return *bytes;
}

TuningRule parse_rule(const std::vector<std::string>& words) {
  if (words.size() != 5) {
    reject("a rule has 5 words (collective, ranks, hosts, size, algorithm), but this has {}",
           words.size());
  }
  const Tunable tunable = parse_tunable(words[0]);
  const TuningRule rule{parse_range(words[1], "the number of ranks"),
                        parse_range(words[2], "the number of hosts"), parse_max_bytes(words[3]),
                        parse_algorithm(tunable, words[4])};
  if (tunable == Tunable::allreduce ? rule.hosts.low > 1 : rule.hosts.high == 1) {
    reject("the rule can never fit: allreduce is for one host, and the others are for several");
  }
  return rule;
}

void check_tuning_header(const std::vector<std::string>& words) {
  const bool is_header = words.size() >= 2 && words[0] == kTuningMagic;
  const int version = is_header ? positive_number(words[1]).value_or(0) : 0;
  if (version > kTuningVersion) {
    reject(
        "the format has version {}, but Roundel {} reads only version {}; upgrade Roundel, or "
        "run `roundel tune` again",
        version, ROUNDEL_VERSION, kTuningVersion);
  }
  if (version == 0 || words.size() > 2) {
    reject(
        "a tuning file is UTF-8 text that starts with the line '{} {}'; `roundel tune` writes one",
        kTuningMagic, kTuningVersion);
  }
}

std::string range_text(CountRange range) {
  if (range == CountRange{}) return "any";
  return range.low == range.high ? fmt::to_string(range.low)
                                 : fmt::format("{}-{}", range.low, range.high);
}

std::string max_bytes_text(std::int64_t bytes) {
  return bytes == kNoLimit ? "any" : format_bytes(bytes);
}

}  // namespace

std::vector<TuningRule> parse_tuning(std::string_view text, std::string_view source) {
  text = without_byte_order_mark(text);
  std::vector<TuningRule> rules;
  bool has_header = false;
  int number = 0;
  try {
    while (!text.empty()) {
      ++number;
      const std::vector<std::string> words = tuning_words(take_tuning_line(text));
      if (words.empty()) continue;
      if (!std::exchange(has_header, true)) {
        check_tuning_header(words);
      } else if (rules.size() == kMaxRules) {
        reject("the limit is {} rules", kMaxRules);
      } else {
        rules.push_back(parse_rule(words));
      }
    }
    if (!has_header) check_tuning_header({});
  } catch (const Error& error) {
    reject("{}, line {}: {}", source, std::max(number, 1), error.what());
  }
  return rules;
}

std::vector<TuningRule> read_tuning_file(const std::string& path) {
  const std::string source = fmt::format("ROUNDEL_TUNING_FILE '{}'", path);
  std::error_code problem;
  const std::uintmax_t size = std::filesystem::file_size(path, problem);
  if (problem) reject("cannot read {}: {}; every host needs a copy", source, problem.message());
  if (size > kLargestTuningFile) {
    reject("{} has {} bytes, but the limit is {}", source, size, kLargestTuningFile);
  }
  std::string text(size, '\0');
  if (!std::ifstream(path).read(text.data(), std::ssize(text))) {
    reject("cannot read {}: {}", source, std::generic_category().message(errno));
  }
  return parse_tuning(text, source);
}

std::string tuning_header() {
  return fmt::format("{} {}\n", kTuningMagic, kTuningVersion) +
         fmt::format(kRuleColumns, "# collective", "ranks", "hosts", "up to", "algorithm");
}

std::string format_rules(std::span<const TuningRule> rules) {
  std::string text;
  for (const TuningRule& rule : rules) {
    const auto collective = static_cast<std::size_t>(rule.algorithm->tunable);
    text +=
        fmt::format(kRuleColumns, kTunableNames[collective], range_text(rule.ranks),
                    range_text(rule.hosts), max_bytes_text(rule.max_bytes), rule.algorithm->name);
  }
  return text;
}

}  // namespace roundel
