#include "transports/verbs/module.h"

#include "base/errors.h"
#include "transports/verbs/devices.h"
#include "transports/verbs/verbs_fabric.h"

namespace roundel::verbs {
namespace {

class Module final : public VerbsModule {
 public:
  // Data loaders fork. This comes too late if another library has already registered memory, which
  // is why the adapter also shields its buffers itself.
  Module() { ibv_fork_init(); }

  std::string describe() const override {
    std::string text;
    for (const Port& port : survey_ports()) {
      text += fmt::format("{}{} ({})", text.empty() ? "" : ", ", port.name(), port.summary());
    }
    return text;
  }

  Opened open(const VerbsOptions& options, std::vector<std::string>& verdicts) const override {
    const Choice choice = choose_port(survey_ports(), options, verdicts);
    return {open_fabric(choice, options), choice.port.name()};
  }
};

}  // namespace
}  // namespace roundel::verbs

extern "C" ROUNDEL_API roundel::VerbsModule* roundel_verbs_module() {
  static roundel::verbs::Module module;
  return &module;
}
