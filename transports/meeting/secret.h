// Where a job's secret comes from, and how every listener checks it.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "base/settings.h"

namespace roundel {

inline constexpr std::size_t kLongestSecret = 4096;
/// How many callers a listener keeps that have yet to show the secret. Beyond that the oldest is
/// dropped, so that strangers cannot use up the descriptors.
inline constexpr std::size_t kMostStrangers = 128;

/// In constant time.
bool starts_with_secret(std::string_view bytes, std::string_view secret);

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
