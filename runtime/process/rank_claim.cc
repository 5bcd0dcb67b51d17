#include "runtime/process/rank_claim.h"

#include <unistd.h>

#include <fstream>
#include <map>
#include <mutex>
#include <sstream>

#include "base/errors.h"
#include "base/net/local_socket.h"
#include "control/bootstrap/variables.h"

namespace roundel {
namespace {

/// A claim is a local socket with this name. Unlike an environment variable, it cannot be hidden
/// from a child. A job that the rank launches itself has different variables, and so a different
/// name.
std::string claim_name(const Settings& settings, int pid) {
  std::string identity = fmt::format("{} {}", settings.launcher, settings.worker);
  // An elastic worker's rank changes, and its variables with it.
  if (settings.worker < 0) {
    for (const char* variable :
         {"ROUNDEL_RENDEZVOUS", "ROUNDEL_RANK", "PMIX_NAMESPACE", "OMPI_COMM_WORLD_RANK",
          "PMI_RANK", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID", "MASTER_ADDR", "MASTER_PORT",
          "RANK"}) {
      identity += " " + env_text(variable);
    }
  }
  return fmt::format("rank.{}.{:x}", pid, std::hash<std::string>()(identity));
}

/// 0 if it is not known.
int parent_of(int pid) {
  std::string line;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", pid)), line);
  char state = 0;
  int parent = 0;
  std::istringstream(line.substr(line.rfind(')') + 1)) >> state >> parent;
  return parent;
}

}  // namespace

void claim_rank(const Settings& settings) {
  static std::mutex mutex;
  static auto& claims = *new std::map<std::string, Socket>;
  const std::string name = claim_name(settings, getpid());
  const std::scoped_lock lock(mutex);
  if (claims.contains(name)) return;
  try {
    claims[name] = listen_locally(name);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    // Containers that share a network may have equal process ids. The job can run without a claim.
  }
}

void refuse_child_of_rank(const Settings& settings) {
  for (int pid = getppid(); pid > 0; pid = parent_of(pid)) {
    if (!connect_locally(claim_name(settings, pid))) continue;
    fail(ErrorCode::not_running,
         "this process was started by a rank (pid {}), and only the rank itself can call init. A "
         "spawned DataLoader worker runs the script's top level again, so put the call under `if "
         "__name__ == \"__main__\":`",
         pid);
  }
}

}  // namespace roundel
