// Lists and opens RDMA devices, with RAII owners for libibverbs objects.
#pragma once

#include <infiniband/verbs.h>

#include <memory>
#include <string>
#include <vector>

#include "transports/verbs/ports.h"

namespace roundel::verbs {

template <auto Destroy>
struct DestroyWith {
  void operator()(auto* object) const { Destroy(object); }
};

template <class Object, auto Destroy>
using Owned = std::unique_ptr<Object, DestroyWith<Destroy>>;

using Context = Owned<ibv_context, ibv_close_device>;

/// Every port of this machine's RDMA devices. Throws `unsupported` if there are none.
std::vector<Port> list_ports();

Context open_device(const std::string& name);

Port query_port(ibv_context* context, int number);

}  // namespace roundel::verbs
