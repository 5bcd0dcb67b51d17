// Where a job's secret comes from.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "base/settings.h"

namespace roundel {

/// ROUNDEL_SECRET, or else what ROUNDEL_SECRET_FILE holds.
std::optional<std::string> given_secret(const Settings& settings);

/// A fresh secret that rank 0 leaves in the user's home, in a file that only the user can read,
/// for as long as this object lives.
class HomeSecret {
 public:
  explicit HomeSecret(const std::string& job);
  HomeSecret(const HomeSecret&) = delete;
  HomeSecret& operator=(const HomeSecret&) = delete;
  ~HomeSecret();

  /// Works on every host that shares the home.
  static std::string read(const std::string& job);

 private:
  std::filesystem::path path_;
};

}  // namespace roundel
