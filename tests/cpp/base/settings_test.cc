#include "base/settings/settings.h"

#include <cstdlib>

#include "runtime/startup/settings.h"
#include "support/catch.h"
#include "support/layouts.h"

namespace roundel::test {
namespace {

Settings with_setting(const std::string& name, const std::string& value) {
  return read_settings({{name, value}});
}

TEST_CASE("Settings ignore case, spaces and line ends") {
  for (const char* text : {"two_shot", "TWO_Shot", "  two_shot\t", "two_shot\r\n"}) {
    const Settings settings = with_setting("ROUNDEL_ALLREDUCE", text);
    CHECK(settings.allreduce == "two_shot");
    CHECK(settings.shared.at("ROUNDEL_ALLREDUCE") == "two_shot");
  }
  CHECK(with_setting("ROUNDEL_ALLREDUCE", " \r").allreduce == "auto");
  CHECK(with_setting("ROUNDEL_HOST_ID", " Node A\r\n").host_id == "Node A");
}

TEST_CASE("Settings accept units, and have one canonical form") {
  for (const char* text : {"524288", "524288B", "512k", "512 KiB", "512KB\r", "0.5M"}) {
    const Settings settings = with_setting("ROUNDEL_FUSION_BYTES", text);
    CHECK(settings.fusion_bytes == 524288);
    CHECK(settings.shared.at("ROUNDEL_FUSION_BYTES") == "524288");
  }
  CHECK(with_setting("ROUNDEL_FUSION_BYTES", "0").fusion_bytes == 0);
  CHECK(with_setting("ROUNDEL_FUSION_BYTES", "1G").fusion_bytes == 1 << 30);
  CHECK(with_setting("ROUNDEL_START_TIMEOUT", "2.5 s").start_timeout.count() == 2.5);
}

TEST_CASE("A bad setting is an error that names the variable and what it accepts") {
  const auto refuses = [](const char* name, const char* accepts,
                          std::initializer_list<const char*> values) {
    for (const char* value : values) {
      expect_error(ErrorCode::invalid_argument, {name, value, accepts},
                   [&] { with_setting(name, value); });
    }
  };
  refuses("ROUNDEL_FUSION_BYTES", "0 to 1G",
          {"-1", "1025M", "0.5", "M", "4x", "1 2", "nan", "inf", "1e999", "0x10"});
  refuses("ROUNDEL_CACHE_CAPACITY", "from 1 to", {"0", "1.5", "1k", "99999999999999999999"});
  refuses("ROUNDEL_START_TIMEOUT", "seconds from 0.1", {"0", "5ms", "1e7"});
  refuses("ROUNDEL_TRANSPORT", "auto, shm, mpi", {"sh", "1"});
  expect_error(ErrorCode::invalid_argument, {"no setting called ROUNDEL_FUSON_BYTES"},
               [] { with_setting("ROUNDEL_FUSON_BYTES", "1"); });
  expect_error(ErrorCode::invalid_argument, {"ROUNDEL_SECRET is '(hidden)'"},
               [] { with_setting("ROUNDEL_SECRET", std::string(4097, 's')); });
}

TEST_CASE("A setting comes from the program, then the environment, then its default") {
  setenv("ROUNDEL_BATCH_DELAY_US", "7", 1);
  CHECK(read_settings().batch_delay_us == 7);
  CHECK(with_setting("ROUNDEL_BATCH_DELAY_US", "8").batch_delay_us == 8);
  unsetenv("ROUNDEL_BATCH_DELAY_US");
  CHECK(read_settings().batch_delay_us == 1000);
}

TEST_CASE("Ranks must agree on a job's settings, though not on their spelling") {
  const auto start = [](const char* second, const std::function<void(const Config&)>& body) {
    std::vector<Config> configs = thread_configs(2);
    configs[0].settings["ROUNDEL_FUSION_BYTES"] = "1K";
    configs[1].settings["ROUNDEL_FUSION_BYTES"] = second;
    on_threads(2, [&](int rank) { body(configs[rank]); });
  };
  start("1024", [](const Config& config) { EXPECT(Runtime(config).size() == 2); });
  start("2K", [](const Config& config) {
    expect_error(ErrorCode::mismatch, {"ROUNDEL_FUSION_BYTES", "1024 on rank 0", "2048 on rank 1"},
                 [&] { const Runtime runtime(config); });
  });
}

}  // namespace
}  // namespace roundel::test
