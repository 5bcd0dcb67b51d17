#include "collectives/hierarchical/algorithms.h"
#include "collectives/hierarchical/partials.h"
#include "collectives/hierarchical/rail.h"

namespace roundel::hierarchical {
namespace {

/// The three stages between hosts. Host h owns share h of each of the rail's slices. Partials and
/// results have separate streams, so that neither waits behind the other.
class Direct {
 public:
  Direct(Communicator& comm, const Plan& plan, HostArithmetic& arithmetic, Rail& rail)
      : comm_(comm), plan_(plan), arithmetic_(arithmetic), rail_(rail) {}

  /// Sends each owner this host's partial of its share.
  Task<> offer() {
    std::byte* staging = comm_.borrow(plan_.bytes(rail_.slice_size()));
    Traffic traffic;
    for (std::int64_t chunk = 0; chunk < rail_.chunks(); ++chunk) {
      co_await rail_.supplied.passes(chunk);
      for (const int host : others_) {
        traffic.send(stream(host, Flow::inputs), share(rail_.partial(chunk), host),
                     place(staging, host));
      }
      co_await traffic.complete();
    }
  }

  /// Reduces the own share, and sends everyone the result.
  Task<> own() {
    std::vector<int> senders(hosts_);
    for (int host = 0; host < hosts_; ++host) senders[host] = rail_.peer_on(host);
    Partials partials(comm_, plan_, arithmetic_, std::move(senders), share_size_);
    std::byte* copy = comm_.borrow(plan_.bytes(share_size_));
    const int here = comm_.hosts().host();
    Traffic traffic;
    for (std::int64_t chunk = 0; chunk < rail_.chunks(); ++chunk) {
      const Stretch result = share(rail_.result(chunk), here);
      co_await partials.fetch(result.count);
      co_await rail_.supplied.passes(chunk);
      partials.reduce(share(rail_.partial(chunk), here), result, share(rail_.place(chunk), here),
                      copy);
      reduced_.count();
      for (const int host : others_) {
        traffic.send(stream(host, Flow::results)).add(copy, plan_.bytes(result.count));
      }
      co_await traffic.complete();
    }
  }

  /// Takes in the other shares' results. In place that is safe, since an owner has read all of a
  /// partial before it sends what replaces it.
  Task<> collect() {
    std::byte* staging = comm_.borrow(plan_.bytes(rail_.slice_size()));
    Traffic traffic;
    for (std::int64_t chunk = 0; chunk < rail_.chunks(); ++chunk) {
      co_await rail_.supplied.passes(chunk);
      for (const int host : others_) {
        traffic.receive(stream(host, Flow::results), share(rail_.result(chunk), host),
                        place(staging, host));
      }
      co_await traffic.complete();
      co_await reduced_.passes(chunk);
      rail_.delivered.count();
    }
  }

 private:
  Stream& stream(int host, Flow flow) { return comm_.stream(rail_.peer_on(host), flow); }
  Stretch share(const Stretch& slice, int host) const { return slice.share(host, hosts_); }
  std::byte* place(std::byte* staging, int host) const {
    return staging + plan_.bytes(host * share_size_);
  }

  Communicator& comm_;
  const Plan& plan_;
  HostArithmetic& arithmetic_;
  Rail& rail_;
  int hosts_ = comm_.hosts().count();
  std::vector<int> others_ = comm_.hosts().others();
  std::int64_t share_size_ = rail_.slice_size() / hosts_;
  Tally reduced_;
};

}  // namespace

Task<> allreduce_direct(Communicator& comm, const Plan& plan) {
  HostArithmetic arithmetic(comm.hosts(), plan);
  Rail rail(comm, plan, arithmetic, Rail::count_for(comm, plan), comm.hosts().count());
  Direct direct(comm, plan, arithmetic, rail);
  if (!rail.carries()) {
    co_await rail.serve_host();
  } else if (!arithmetic.contributes(comm.hosts().host())) {
    co_await together(rail.serve_host(), direct.own(), direct.collect());
  } else {
    co_await together(rail.serve_host(), direct.offer(), direct.own(), direct.collect());
  }
}

}  // namespace roundel::hierarchical
