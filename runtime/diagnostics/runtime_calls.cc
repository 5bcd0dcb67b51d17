// The methods of `Runtime` that the journal serves.
#include "roundel/runtime.h"
#include "runtime/coordinator.h"

namespace roundel {

void Runtime::start_timeline(const std::string& path, bool mark_cycles) {
  coordinator_->diagnostics().start_timeline(path, mark_cycles);
}

void Runtime::stop_timeline() { coordinator_->diagnostics().stop_timeline(); }

Stats Runtime::stats() const { return coordinator_->diagnostics().stats(); }

std::string Runtime::dump_recorder(const std::string& folder) const {
  return coordinator_->diagnostics().dump(folder);
}

}  // namespace roundel
