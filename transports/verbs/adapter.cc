#include "transports/verbs/adapter.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>

#include "base/errors.h"

namespace roundel::verbs {

Adapter::Adapter(PortChoice choice, const VerbsOptions& options)
    : choice_(std::move(choice)),
      path_(options.path),
      expected_peers_(options.expected_peers),
      context_(open_device(port().device)),
      domain_(check(ibv_alloc_pd(context_.get()), "allocate a protection domain")) {
  check_system(fcntl(context_->async_fd, F_SETFL, O_NONBLOCK), "set up a device's events");
  register_memory();
  create_queues();
  // Test that a queue pair can be created now, while the job can still choose another transport.
  std::size_t inline_bytes = 0;
  create_queue_pair(1, inline_bytes);
}

void Adapter::Unmap::operator()(char* memory) const { munmap(memory, kRegisteredBytes); }

void Adapter::register_memory() {
  void* memory =
      mmap(nullptr, kRegisteredBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  memory_.reset(static_cast<char*>(memory));
  // On older kernels, copy-on-write after a fork would detach this process from the registered
  // pages.
  check_system(madvise(memory, kRegisteredBytes, MADV_DONTFORK), "keep buffers out of forks");

  const auto register_range = [&](std::size_t begin, std::size_t end, unsigned access) {
    return check(ibv_reg_mr(domain_.get(), memory_.get() + begin, end - begin, access),
                 "register memory");
  };
  // Data is read only after its completion, so relaxed ordering is safe.
  const unsigned local = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING;
  windows_.reset(register_range(0, kWindowBytes, local | IBV_ACCESS_REMOTE_WRITE));
  staging_.reset(register_range(kWindowBytes, kRegisteredBytes, local));
}

void Adapter::create_queues() {
  channel_.reset(check(ibv_create_comp_channel(context_.get()), "create a completion channel"));
  check_system(fcntl(channel_->fd, F_SETFL, O_NONBLOCK), "set up a completion channel");
  // Doubled to leave room for unsignalled sends, which generate a completion if they fail.
  constexpr int kEntries = 2 * (kReceives + kSendCompletions);
  completions_.reset(check(ibv_create_cq(context_.get(), kEntries, nullptr, channel_.get(), 0),
                           "create a completion queue"));
  ibv_srq_init_attr attributes{};
  attributes.attr.max_wr = kReceives;
  attributes.attr.max_sge = 1;
  receives_.reset(check(ibv_create_srq(domain_.get(), &attributes), "create a receive queue"));
  post_receives(kReceives);
}

// These receives have no buffers: each only takes one message's immediate data.
void Adapter::post_receives(int count) {
  std::array<ibv_recv_wr, kBatch> requests{};
  for (int i = 0; i < kBatch; ++i) {
    requests[i].wr_id = kReceiveId;
    requests[i].next = i + 1 < kBatch ? &requests[i + 1] : nullptr;
  }
  for (; count > 0; count -= kBatch) {
    ibv_recv_wr* first = &requests[kBatch - std::min(count, kBatch)];
    ibv_recv_wr* refused = nullptr;
    if (const int error = ibv_post_srq_recv(receives_.get(), first, &refused)) {
      fail_to("post a receive", error);
    }
  }
}

Owned<ibv_qp, ibv_destroy_qp> Adapter::create_queue_pair(int depth, std::size_t& inline_bytes) {
  // Devices do not report their inline limit, so try decreasing sizes until one is accepted.
  for (const std::uint32_t wanted : {kLargestInline, 32U, 0U}) {
    ibv_qp_init_attr attributes{};  // NOLINT(bugprone-invalid-enum-default-initialization)
    attributes.send_cq = attributes.recv_cq = completions_.get();
    attributes.srq = receives_.get();
    attributes.qp_type = IBV_QPT_RC;
    attributes.cap.max_send_wr = depth;
    attributes.cap.max_send_sge = 1;
    attributes.cap.max_inline_data = wanted;
    Owned<ibv_qp, ibv_destroy_qp> queue_pair(ibv_create_qp(domain_.get(), &attributes));
    inline_bytes = wanted;
    if (queue_pair) return queue_pair;
  }
  fail_to("create a queue pair", errno);
}

std::span<const char> Adapter::take_window() {
  const std::size_t size = kSlots * next_slot_bytes(peers_, window_bytes_taken_, expected_peers_);
  const std::span<const char> window(memory_.get() + window_bytes_taken_, size);
  ++peers_;
  window_bytes_taken_ += size;
  return window;
}

void Adapter::reserve(std::uint64_t staging) {
  ++reserved_;
  free_staging_ &= ~staging;
}

void Adapter::release(std::uint64_t staging) {
  --reserved_;
  free_staging_ |= staging;
}

std::span<const ibv_wc> Adapter::poll() {
  if (used_receives_ >= kBatch) post_receives(std::exchange(used_receives_, 0));
  const int count = ibv_poll_cq(completions_.get(), kBatch, batch_.data());
  if (count < 0) fail_to("poll the completion queue", EIO);
  const std::span<const ibv_wc> found(batch_.data(), count);
  used_receives_ += static_cast<int>(std::ranges::count(found, kReceiveId, &ibv_wc::wr_id));
  return found;
}

int Adapter::arm() {
  ibv_cq* queue = nullptr;
  void* unused = nullptr;
  while (ibv_get_cq_event(channel_.get(), &queue, &unused) == 0) ibv_ack_cq_events(queue, 1);
  if (const int error = ibv_req_notify_cq(completions_.get(), 0)) {
    fail_to("ask for completion events", error);
  }
  return channel_->fd;
}

// A port that goes down is not fatal here, since it may recover before the retries run out.
int Adapter::read_events() {
  for (ibv_async_event event{}; ibv_get_async_event(context_.get(), &event) ==
                                0;) {  // NOLINT(bugprone-invalid-enum-default-initialization)
    const ibv_event_type type = event.event_type;
    ibv_ack_async_event(&event);
    if (type == IBV_EVENT_DEVICE_FATAL || type == IBV_EVENT_CQ_ERR || type == IBV_EVENT_SRQ_ERR) {
      fail(ErrorCode::system, "the RDMA device {} has failed: {}", port().device,
           ibv_event_type_str(type));
    }
    if (type == IBV_EVENT_LID_CHANGE || type == IBV_EVENT_GID_CHANGE) refresh_address();
  }
  return context_->async_fd;
}

// Affects only the connections that are made later.
void Adapter::refresh_address() {
  const Port now = query_port(context_.get(), port().number);
  choice_.port.lid = now.lid;
  if (!choice_.gid) return;
  for (const Gid& gid : now.gids) {
    if (gid.bytes == choice_.gid->bytes && gid.is_roce_v2 == choice_.gid->is_roce_v2) {
      choice_.gid->index = gid.index;
    }
  }
}

void Adapter::fail_to(std::string_view action, int error) const {
  std::string fix;
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  if ((error == ENOMEM || error == EPERM) && limit.rlim_cur != RLIM_INFINITY) {
    fix = fmt::format(
        ". The limit on locked memory (memlock) is {} KiB, and verbs needs about {} KiB of it; "
        "raise it "
        "with `ulimit -l unlimited`, in /etc/security/limits.conf, or with Docker's `--ulimit "
        "memlock=-1`",
        limit.rlim_cur >> 10, (kRegisteredBytes >> 10) + 512 + 16 * peers_);
  }
  fail(ErrorCode::system, "cannot {} on {}: {}{}", action, port().name(),
       std::generic_category().message(error), fix);
}

}  // namespace roundel::verbs
