#pragma once

#include <hwy/targets.h>

#include <functional>

#include "collectives/kernels/kernels.h"
#include "support/catch.h"

namespace roundel::test {

/// Runs `body` with the kernels of each instruction set that this machine has.
inline void on_every_target(const std::function<void()>& body) {
  struct Restore {
    ~Restore() { hwy::SetSupportedTargetsForTest(0); }
  };
  const Restore restore;
  int ran = 0;
  for (std::int64_t left = hwy::SupportedTargets(); left != 0; left &= left - 1) {
    const std::int64_t target = left & -left;
    hwy::SetSupportedTargetsForTest(target);
    INFO(kernel_target());  // A target that was not compiled gives the portable one.
    ran += kernel_target() == hwy::TargetName(target) ? 1 : 0;
    body();
  }
  REQUIRE(ran > 0);
}

}  // namespace roundel::test
