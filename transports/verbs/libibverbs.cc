// Forwards the module's calls to libibverbs, which is opened at run time. It must be the machine's
// own, to match the drivers, and a manylinux wheel may not link to a library that it lacks.

#include <dlfcn.h>
#include <infiniband/verbs.h>

#include "base/errors.h"

namespace roundel::verbs {
namespace {

void* open_libibverbs() {
  void* library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    fail(ErrorCode::unsupported, "cannot load libibverbs; install rdma-core ({})", dlerror());
  }
  // The newest of the functions below, so no later look-up can fail.
  if (dlsym(library, "_ibv_query_gid_ex") == nullptr) {
    fail(ErrorCode::unsupported, "libibverbs is too old; install rdma-core 32 or later");
  }
  return library;
}

void* libibverbs() {
  static void* const library = open_libibverbs();
  return library;
}

}  // namespace
}  // namespace roundel::verbs

// The name is in parentheses because verbs.h also defines some of these as macros.
// NOLINTBEGIN(bugprone-macro-parentheses,readability-inconsistent-declaration-parameter-name)
#define ROUNDEL_FORWARD(Result, name, parameters, arguments)                             \
  extern "C" Result(name) parameters {                                                   \
    static const auto function =                                                         \
        reinterpret_cast<decltype(&(name))>(dlsym(roundel::verbs::libibverbs(), #name)); \
    return function arguments;                                                           \
  }

// clang-format off
ROUNDEL_FORWARD(int, ibv_fork_init, (), ())
ROUNDEL_FORWARD(ibv_device**, ibv_get_device_list, (int* count), (count))
ROUNDEL_FORWARD(void, ibv_free_device_list, (ibv_device** list), (list))
ROUNDEL_FORWARD(ibv_context*, ibv_open_device, (ibv_device* device), (device))
ROUNDEL_FORWARD(int, ibv_close_device, (ibv_context* context), (context))
ROUNDEL_FORWARD(int, ibv_query_device, (ibv_context* context, ibv_device_attr* attr), (context, attr))
ROUNDEL_FORWARD(int, ibv_query_port, (ibv_context* context, uint8_t port, _compat_ibv_port_attr* attr),
                (context, port, attr))
ROUNDEL_FORWARD(int, _ibv_query_gid_ex,
                (ibv_context* context, uint32_t port, uint32_t index, ibv_gid_entry* entry, uint32_t flags, size_t size),
                (context, port, index, entry, flags, size))
ROUNDEL_FORWARD(int, ibv_get_async_event, (ibv_context* context, ibv_async_event* event), (context, event))
ROUNDEL_FORWARD(void, ibv_ack_async_event, (ibv_async_event* event), (event))
ROUNDEL_FORWARD(const char*, ibv_event_type_str, (ibv_event_type type), (type))
ROUNDEL_FORWARD(const char*, ibv_wc_status_str, (ibv_wc_status status), (status))

ROUNDEL_FORWARD(ibv_pd*, ibv_alloc_pd, (ibv_context* context), (context))
ROUNDEL_FORWARD(int, ibv_dealloc_pd, (ibv_pd* pd), (pd))
ROUNDEL_FORWARD(ibv_mr*, ibv_reg_mr, (ibv_pd* pd, void* start, size_t size, int access), (pd, start, size, access))
ROUNDEL_FORWARD(ibv_mr*, ibv_reg_mr_iova2, (ibv_pd* pd, void* start, size_t size, uint64_t iova, unsigned access),
                (pd, start, size, iova, access))
ROUNDEL_FORWARD(int, ibv_dereg_mr, (ibv_mr* mr), (mr))

ROUNDEL_FORWARD(ibv_comp_channel*, ibv_create_comp_channel, (ibv_context* context), (context))
ROUNDEL_FORWARD(int, ibv_destroy_comp_channel, (ibv_comp_channel* channel), (channel))
ROUNDEL_FORWARD(ibv_cq*, ibv_create_cq, (ibv_context* context, int size, void* user, ibv_comp_channel* channel, int vector),
                (context, size, user, channel, vector))
ROUNDEL_FORWARD(int, ibv_destroy_cq, (ibv_cq* cq), (cq))
ROUNDEL_FORWARD(int, ibv_get_cq_event, (ibv_comp_channel* channel, ibv_cq** cq, void** user), (channel, cq, user))
ROUNDEL_FORWARD(void, ibv_ack_cq_events, (ibv_cq* cq, unsigned count), (cq, count))

ROUNDEL_FORWARD(ibv_srq*, ibv_create_srq, (ibv_pd* pd, ibv_srq_init_attr* attr), (pd, attr))
ROUNDEL_FORWARD(int, ibv_destroy_srq, (ibv_srq* srq), (srq))
ROUNDEL_FORWARD(ibv_qp*, ibv_create_qp, (ibv_pd* pd, ibv_qp_init_attr* attr), (pd, attr))
ROUNDEL_FORWARD(int, ibv_modify_qp, (ibv_qp* qp, ibv_qp_attr* attr, int mask), (qp, attr, mask))
ROUNDEL_FORWARD(int, ibv_destroy_qp, (ibv_qp* qp), (qp))
// clang-format on
// NOLINTEND(bugprone-macro-parentheses,readability-inconsistent-declaration-parameter-name)
