#include "control/bootstrap/secret.h"

#include <fcntl.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>

#include <sys/stat.h>
#include <filesystem>
#include "base/errors.h"
#include "base/process.h"
#include "base/settings/spelling.h"
#include "base/wire.h"
#include "control/bootstrap/rendezvous_messages.h"

namespace roundel {
namespace {

constexpr std::size_t kMaxSecretBytes = 4096;
constexpr std::string_view kSecretAdvice =
    "give all ranks the same ROUNDEL_SECRET or ROUNDEL_SECRET_FILE";

/// Strips a byte order mark, and surrounding whitespace as for an environment variable.
std::string read_secret(const std::string& path, std::string_view advice) {
  std::ifstream file(path, std::ios::binary);
  std::string bytes(2 * kMaxSecretBytes, '\0');
  bytes.resize(file.read(bytes.data(), std::ssize(bytes)).gcount());
  if (!file.is_open() || file.bad()) {
    reject("cannot read the secret in {}: {}; {}", path, std::generic_category().message(errno),
           advice);
  }
  bytes = trimmed(without_byte_order_mark(bytes));
  if (bytes.empty() || bytes.size() > kMaxSecretBytes || !file.eof()) {
    reject("the secret in {} must have 1 to {} bytes; {}", path, kMaxSecretBytes, advice);
  }
  return bytes;
}

/// Creates the file atomically. If several jobs start together, the first one's file is kept.
void create_secret_file(const std::string& path) {
  std::string temporary = path + ".XXXXXX";
  const Descriptor file(mkostemp(temporary.data(), O_CLOEXEC));  // With mode 0600.
  const std::string secret = random_token() + random_token();
  const bool is_created =
      file && write(file.get(), secret.data(), secret.size()) == std::ssize(secret) &&
      fsync(file.get()) == 0 && (link(temporary.c_str(), path.c_str()) == 0 || errno == EEXIST);
  const int error = errno;
  if (file) unlink(temporary.c_str());
  if (is_created) return;
  fail(ErrorCode::system, "cannot write the job's secret to {}: {}; {}", path,
       std::generic_category().message(error), kSecretAdvice);
}

}  // namespace

std::optional<std::string> given_secret(const Settings& settings) {
  if (!settings.secret.empty()) return settings.secret;
  if (settings.secret_file.empty()) return std::nullopt;
  return read_secret(settings.secret_file, "check ROUNDEL_SECRET_FILE");
}

Key key_from_home(const std::string& job, bool may_create) {
  const char* home = std::getenv("HOME");
  if (home == nullptr) reject("there is no HOME to pass the job's secret in; {}", kSecretAdvice);
  const std::string path = std::filesystem::path(home) / ".roundel-secret";
  if (may_create && access(path.c_str(), F_OK) != 0) create_secret_file(path);
  if (struct stat file{}; stat(path.c_str(), &file) == 0 && (file.st_mode & (S_IRWXG | S_IRWXO))) {
    reject("others have access to {}; delete it, and the next job makes a new one", path);
  }
  const std::string advice = fmt::format("if the hosts do not share a home, {}", kSecretAdvice);
  return Key(read_secret(path, advice)).derive(job);
}

Key agree_on_job_key(Bootstrap& bootstrap, const Settings& settings) {
  if (bootstrap.size() == 1) return Key(random_bytes(Key::kSignatureBytes));
  const KeyPair own;
  const std::vector<std::string> public_keys = bootstrap.allgather(own.public_key());
  Writer copies;
  if (bootstrap.rank() == 0) {
    const std::string seed = random_bytes(Key::kSignatureBytes);
    for (const std::string& reader : public_keys) copies.put_text(KeyPair::seal(seed, reader));
  }
  const std::vector<std::string> sealed =
      decode_messages(bootstrap.allgather(copies.bytes())[0], bootstrap.size());
  const std::optional<std::string> seed = own.open(sealed[bootstrap.rank()]);
  if (!seed) fail(ErrorCode::system, "the job's key was damaged on its way from rank 0");

  Key key = Key(*seed).derive("secret " + given_secret(settings).value_or(""));
  const std::vector<std::string> checks = bootstrap.allgather(key.sign("check"));
  for (std::size_t rank = 1; rank < checks.size(); ++rank) {
    if (checks[rank] != checks[0]) {
      reject("ranks 0 and {} differ in ROUNDEL_SECRET or ROUNDEL_SECRET_FILE; {}", rank,
             kSecretAdvice);
    }
  }
  return key;
}

}  // namespace roundel
