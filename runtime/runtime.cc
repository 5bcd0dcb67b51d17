// Implements `Runtime` and `Handle`, which start a `Coordinator` and forward to it.
#include "roundel/runtime.h"

#include <algorithm>
#include <array>

#include "base/errors.h"
#include "base/process.h"
#include "control/agent/membership.h"
#include "control/bootstrap/variables.h"
#include "runtime/coordinator.h"
#include "runtime/process/exit_status.h"
#include "runtime/process/preemption.h"
#include "runtime/process/rank_claim.h"
#include "runtime/startup/elastic.h"
#include "runtime/startup/launch.h"
#include "runtime/startup/settings.h"
#include "runtime/watchdog/thread_scanner.h"

namespace roundel {
namespace {

/// The first runtime of a job uses the launcher's job id as its name. Later ones get a dash and a
/// suffix, since their sockets and dumps need distinct names.
std::string name_for_runtime(const Config& config, const Settings& settings) {
  constexpr std::size_t kLongestId = 32;
  if (settings.job.size() > kLongestId ||
      settings.job.find_first_not_of("0123456789abcdefghijklmnopqrstuvwxyz") != std::string::npos) {
    reject("ROUNDEL_JOB is '{}', but it must be up to {} digits and small letters", settings.job,
           kLongestId);
  }
  static std::atomic<bool> is_taken = false;
  const bool is_whole_job = config.mpi_comm == nullptr && config.mpi_ranks.empty() &&
                            (settings.generation == 0 || !config.settings.contains("ROUNDEL_RANK"));
  const bool is_first = is_whole_job && !is_taken.exchange(true);
  return is_first || settings.job.empty() ? settings.job : settings.job + "-";
}

std::shared_ptr<Coordinator> start_coordinator(const Config& config, Settings settings,
                                               const Deadline& deadline) {
  settings.job = name_for_runtime(config, settings);
  const auto thread_scanner = std::make_shared<ThreadScanner>();
  const auto describe_caller = [thread_scanner, given = config.describe_caller] {
    return given ? given() : (*thread_scanner)();
  };
  const std::unique_ptr<Bootstrap> bootstrap = detect_launch(config, settings, deadline);
  // A forked child must not destroy the coordinator: its threads do not exist there, and its shared
  // memory is still in use by the parent.
  std::shared_ptr<Coordinator> coordinator(
      new Coordinator(*bootstrap, std::move(settings), deadline, nullptr, describe_caller,
                      config.describe_stacks),
      [](Coordinator* ending) {
        if (ending->is_in_own_process()) delete ending;
      });
  thread_scanner->exclude_new_threads();
  return coordinator;
}

std::shared_ptr<Coordinator> join_job(const Config& config, const Settings& settings) {
  // An elastic worker may also start a separate job on its own threads, with its own rendezvous.
  if (settings.worker >= 0 && settings.rendezvous.empty()) {
    return join_next_generation(config, settings, start_coordinator);
  }
  return start_coordinator(config, settings,
                           {after(settings.start_timeout), config.check_interrupt});
}

std::shared_ptr<Coordinator> start(const Config& config) {
  // The program has configured this job itself, so the launcher is not involved.
  if (config.settings.contains("ROUNDEL_RANK")) {
    return join_job(config, read_settings(config.settings));
  }
  try {
    const Settings settings = read_settings(config.settings);
    refuse_child_of_rank(settings);
    std::shared_ptr<Coordinator> coordinator = join_job(config, settings);
    if (coordinator->topology().size() > 1 || coordinator->uses_mpi() || settings.worker >= 0) {
      claim_rank(settings);
    }
    return coordinator;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::not_running && error.code() != ErrorCode::dismissed) {
      AgentClient::report_init_failure(env_text("ROUNDEL_LAUNCHER"), error);
    }
    throw;
  }
}

const Topology& topology_of(const std::shared_ptr<Coordinator>& coordinator) {
  return coordinator->topology();
}

void check_readable(const Operation& operation, std::size_t index) {
  operation.throw_if_cancelled();
  if (operation.stage == Stage::pending) reject("the operation is not complete; wait for it first");
  if (index >= operation.request.operands.size()) {
    reject("there is no operand {} among {}", index, operation.request.operands.size());
  }
}

}  // namespace

std::vector<Config> thread_configs(int ranks) {
  if (ranks < 1) reject("a job needs at least one rank, not {}", ranks);
  const std::string name = random_token();
  const std::string secret = random_token();
  std::vector<Config> configs(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    configs[rank].settings = {{"ROUNDEL_RANK", std::to_string(rank)},
                              {"ROUNDEL_SIZE", std::to_string(ranks)},
                              {"ROUNDEL_RENDEZVOUS", name},
                              {"ROUNDEL_SECRET", secret}};
  }
  return configs;
}

Handle::Handle(std::shared_ptr<Coordinator> coordinator, std::shared_ptr<Operation> operation)
    : coordinator_(std::move(coordinator)), operation_(std::move(operation)) {}

void Handle::wait() const { wait(operation_->request.stream); }
void Handle::wait(void* stream) const { coordinator_->wait(*operation_, stream); }
bool Handle::ready() const { return !operation_->is_pending(); }
bool Handle::poll() const {
  const bool has_ended = coordinator_->poll(*operation_);
  coordinator_->gpu_waits().throw_if_results_lost();
  return has_ended;
}
bool Handle::cancel() const { return coordinator_->cancel(*operation_); }

const Tensor* Handle::output(std::size_t index) const {
  check_readable(*operation_, index);
  const std::optional<Tensor>& output = operation_->request.operands[index].output;
  return output ? &*output : nullptr;
}

std::shared_ptr<void> Handle::output_memory(std::size_t index) const {
  check_readable(*operation_, index);
  return index < operation_->memory.size() ? operation_->memory[index] : nullptr;
}

std::span<const std::int64_t> Handle::received_splits(std::size_t index) const {
  check_readable(*operation_, index);
  const std::span<const std::int64_t> all = operation_->received_splits;
  const std::size_t members = all.size() / operation_->request.operands.size();
  return all.subspan(index * members, members);
}

const NonFinite* Handle::non_finite() const {
  return operation_->is_cancelled ? nullptr : operation_->non_finite.get();
}

Runtime::Runtime(const Config& config) : coordinator_(start(config)) {
  // For a program that exits with the runtime still running.
  fail_exit_if([running = std::weak_ptr(coordinator_)] {
    const std::shared_ptr<Coordinator> coordinator = running.lock();
    return coordinator && coordinator->gpu_waits().unreported_loss() != nullptr;
  });
}
Runtime::Runtime(std::shared_ptr<Coordinator> coordinator)
    : coordinator_(std::move(coordinator)), is_simulated_(true) {}
Runtime::~Runtime() { leave(std::uncaught_exceptions() > 0 ? "because of a C++ exception" : ""); }

int Runtime::rank() const { return topology_of(coordinator_).rank; }
int Runtime::size() const { return topology_of(coordinator_).size(); }
int Runtime::local_rank() const {
  // Programs pick their GPU by it, and an elastic worker keeps its GPU when others come and go.
  if (generation() >= 0) return static_cast<int>(coordinator_->settings().slot);
  return topology_of(coordinator_).self().local_rank;
}
int Runtime::local_size() const {
  return static_cast<int>(topology_of(coordinator_).sharing(&Peer::host).size());
}
int Runtime::cross_rank() const {
  return index_of(topology_of(coordinator_).sharing(&Peer::local_rank), rank());
}
int Runtime::cross_size() const {
  return static_cast<int>(topology_of(coordinator_).sharing(&Peer::local_rank).size());
}
bool Runtime::is_homogeneous() const {
  const Topology& topology = topology_of(coordinator_);
  const auto hosts = topology.by_host(topology.everyone());
  return std::all_of(hosts.begin(), hosts.end(),
                     [&](const auto& host) { return host.size() == hosts[0].size(); });
}
bool Runtime::uses_mpi() const { return coordinator_->uses_mpi(); }

Handle Runtime::submit(Request request) {
  return {coordinator_, coordinator_->submit(std::move(request), false)};
}

Handle Runtime::run(Request request) {
  Handle handle(coordinator_, coordinator_->submit(std::move(request), true));
  handle.wait();
  return handle;
}

Handle Runtime::begin_run(Request request) {
  return {coordinator_, coordinator_->submit(std::move(request), true)};
}

Handle Runtime::submit_dense(const DenseRequest& request) {
  return {coordinator_, coordinator_->submit_dense(request)};
}

void Runtime::run_dense(const DenseRequest& request) { coordinator_->run_dense(request); }

bool Runtime::wait_for_gpu(void* stream) { return coordinator_->wait_for_gpu(stream); }

void Runtime::before_gpu_abort(std::function<void(const Error&)> hook) {
  coordinator_->gpu().set_abort_hook(std::move(hook));
}

bool Runtime::has_message(int peer, const std::string& name) {
  return coordinator_->has_message(peer, name);
}

bool Runtime::has_left(int peer) { return coordinator_->has_left(peer); }

int Runtime::join(int device) { return coordinator_->join(device); }
int Runtime::add_process_set(std::vector<int> ranks) {
  return coordinator_->add_process_set(std::move(ranks));
}
void Runtime::remove_process_set(int id) { coordinator_->remove_process_set(id); }
std::int64_t Runtime::new_process_set_number() { return coordinator_->new_process_set_number(); }
int Runtime::open_process_set(std::int64_t number, std::vector<int> ranks) {
  return coordinator_->sets().open(number, std::move(ranks));
}
void Runtime::close_process_set(int id) {
  if (coordinator_->is_in_own_process()) coordinator_->close_process_set(id);
}

bool Runtime::should_stop() {
  // On the heap, since the operation outlives a wait that is interrupted.
  const auto is_asked = std::make_shared<std::int32_t>(has_been_asked_to_stop() ? 1 : 0);
  run({.operands = {in_place({.data = is_asked.get(), .dtype = DType::int32})},
       .name = "roundel.should_stop",
       .op = ReduceOp::max,
       .keep_alive = is_asked});
  return *is_asked == 1;
}

int Runtime::generation() const { return coordinator_->settings().generation; }

HostChange Runtime::check_hosts(HostChange known) {
  // `HostChange` is a mask of two bits. The maximum of each bit over the ranks gives their union.
  const int own = static_cast<int>(known) | static_cast<int>(coordinator_->health().check_job());
  const auto bits = std::make_shared<std::array<std::int32_t, 2>>(std::array{own & 1, own & 2});
  run({.operands = {in_place({.data = bits->data(), .dtype = DType::int32, .shape = {2}})},
       .name = "roundel.check_hosts",
       .op = ReduceOp::max,
       .keep_alive = bits});
  return static_cast<HostChange>((*bits)[0] | (*bits)[1]);
}

void Runtime::confirm_state(std::int64_t commits) {
  if (commits < 0) reject("the number of commits is {}, but cannot be negative", commits);
  if (generation() >= 0) Membership::of_this_process().confirm_state(commits);
}

std::map<std::string, std::string> Runtime::seat_variables() const {
  if (generation() < 0) return {};
  return Membership::of_this_process().other_variables();
}

void Runtime::start_timeline(const std::string& path, bool mark_cycles) {
  coordinator_->diagnostics().start_timeline(path, mark_cycles);
}

void Runtime::stop_timeline() { coordinator_->diagnostics().stop_timeline(); }

Stats Runtime::stats() const { return coordinator_->diagnostics().stats(); }

const std::string& Runtime::job_id() const { return coordinator_->topology().name; }

void Runtime::count_step(const void* optimizer) {
  if (coordinator_->is_in_own_process()) coordinator_->diagnostics().count_step(optimizer);
}

std::string Runtime::dump_recorder(const std::string& folder) const {
  return coordinator_->diagnostics().dump(folder);
}

void Runtime::abort(const std::string& reason) {
  abort(Error(ErrorCode::not_running, reason.empty() ? "it gave no reason" : reason));
}

void Runtime::abort(const Error& cause) {
  if (coordinator_->is_in_own_process()) coordinator_->abort(cause);
}

void Runtime::shutdown() { shutdown(""); }

void Runtime::shutdown(const std::string& circumstance) {
  if (const std::optional<Error> error = leave(circumstance)) throw Error(*error);
}

std::optional<Error> Runtime::leave(const std::string& circumstance) {
  if (!coordinator_->is_in_own_process()) return std::nullopt;
  std::optional<Error> error = coordinator_->check_unread_statuses();
  coordinator_->shut_down(circumstance);
  const Error* const loss = coordinator_->gpu_waits().unreported_loss();
  if (loss != nullptr && !error) error = deep_copy(*loss);
  coordinator_->gpu_waits().note_reported();
  if (error && !is_simulated_) fail_exit_if([] { return true; });
  return error;
}

}  // namespace roundel
