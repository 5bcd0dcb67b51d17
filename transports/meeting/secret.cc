#include "transports/meeting/secret.h"

#include <fcntl.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>

#include "base/errors.h"
#include "base/process.h"
#include "base/spelling.h"

namespace roundel {
namespace {

constexpr std::string_view kGiveASecret =
    "give all ranks the same ROUNDEL_SECRET or ROUNDEL_SECRET_FILE";

/// Without the space around it, like a variable's value, and without a byte order mark.
std::string read_secret(const std::string& path, std::string_view advice) {
  std::ifstream file(path, std::ios::binary);
  std::string bytes(2 * kLongestSecret, '\0');
  bytes.resize(file.read(bytes.data(), std::ssize(bytes)).gcount());
  if (!file.is_open() || file.bad()) {
    reject("cannot read the secret in {}: {}; {}", path, std::generic_category().message(errno),
           advice);
  }
  bytes = trimmed(without_byte_order_mark(bytes));
  if (bytes.empty() || bytes.size() > kLongestSecret || !file.eof()) {
    reject("the secret in {} must have 1 to {} bytes; {}", path, kLongestSecret, advice);
  }
  return bytes;
}

std::filesystem::path home_secret_path(std::string job) {
  const char* home = std::getenv("HOME");
  if (home == nullptr) reject("there is no HOME to pass the job's secret in; {}", kGiveASecret);
  std::ranges::replace(job, '/', '_');
  return std::filesystem::path(home) / (".roundel-secret-" + job);
}

}  // namespace

bool starts_with_secret(std::string_view bytes, std::string_view secret) {
  if (bytes.size() < secret.size()) return false;
  int difference = 0;
  for (std::size_t i = 0; i < secret.size(); ++i) difference |= bytes[i] ^ secret[i];
  return difference == 0;
}

std::optional<std::string> given_secret(const Settings& settings) {
  if (!settings.secret.empty()) return settings.secret;
  if (settings.secret_file.empty()) return std::nullopt;
  return read_secret(settings.secret_file, "check ROUNDEL_SECRET_FILE");
}

HomeSecret::HomeSecret(const std::string& job) : path_(home_secret_path(job)) {
  unlink(path_.c_str());  // A killed rank 0 may have left one.
  const Descriptor file(open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  const std::string secret = random_token();
  if (!file || write(file.get(), secret.data(), secret.size()) != std::ssize(secret)) {
    fail(ErrorCode::system, "cannot write the job's secret to {}: {}; {}", path_.string(),
         std::generic_category().message(errno), kGiveASecret);
  }
}

HomeSecret::~HomeSecret() { unlink(path_.c_str()); }

std::string HomeSecret::read(const std::string& job) {
  return read_secret(home_secret_path(job),
                     fmt::format("if the hosts do not share a home, {}", kGiveASecret));
}

}  // namespace roundel
