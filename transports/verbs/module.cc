#include "transports/verbs/module.h"

#include "base/errors.h"
#include "transports/verbs/devices.h"
#include "transports/verbs/verbs_fabric.h"

namespace roundel::verbs {
namespace {

class Module final : public VerbsModule {
 public:
  // Data loaders fork. ibv_fork_init has no effect if another library has already registered
  // memory, so the adapter also marks its own buffers with MADV_DONTFORK.
  Module() { ibv_fork_init(); }

  std::string describe() const override {
    std::string text;
    for (const Port& port : list_ports()) {
      text += fmt::format("{}{} ({})", text.empty() ? "" : ", ", port.name(), port.summary());
    }
    return text;
  }

  Opened open(const VerbsOptions& options, std::vector<std::string>& notes) const override {
    const PortChoice choice = choose_port(list_ports(), options, notes);
    return {open_fabric(choice, options), choice.port.name()};
  }
};

}  // namespace
}  // namespace roundel::verbs

extern "C" ROUNDEL_API roundel::VerbsModule* roundel_verbs_module() {
  static roundel::verbs::Module module;
  return &module;
}
