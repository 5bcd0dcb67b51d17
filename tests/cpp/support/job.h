// Runs a job whose ranks are threads, on the real coordinator.
#pragma once

#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "roundel/roundel.h"
#include "transports/link.h"

/// An assertion for a rank's thread. `run_job` reports it.
#define EXPECT(...) \
  ::roundel::test::expect(static_cast<bool>(__VA_ARGS__), #__VA_ARGS__, __FILE__, __LINE__)

namespace roundel {
class GpuDriver;
}

namespace roundel::test {

using SettingValues = std::map<std::string, std::string>;

struct JobOptions {
  int ranks = 2;
  SettingValues settings{};
  /// The rest are asked once for each rank.
  std::function<SettingValues(int rank)> rank_settings{};
  /// If given, everything travels over these links instead of shared memory.
  std::function<std::unique_ptr<Link>(int rank)> link{};
  std::function<GpuDriver*(int rank)> gpu{};
};

/// Fails the test if a rank throws. A job that hangs ends the program after a time limit.
void run_job(const JobOptions& options, const std::function<void(Runtime&)>& body);

void expect(bool holds, const char* condition, const char* file, int line);
/// Expects `call` to throw an error with this code, whose message has all the `phrases`.
void expect_error(ErrorCode code, std::initializer_list<std::string_view> phrases,
                  const std::function<void()>& call);

}  // namespace roundel::test
