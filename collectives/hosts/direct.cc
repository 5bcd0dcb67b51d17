#include "collectives/hosts/algorithms.h"
#include "collectives/hosts/partials.h"
#include "collectives/hosts/rail.h"

namespace roundel::across_hosts {
namespace {

/// The three stages between hosts. Host h owns share h of each of the rail's slices. Partials and
/// results have separate streams, so that neither waits behind the other.
class Direct {
 public:
  Direct(Group& group, const Plan& plan, HostArithmetic& arithmetic, Rail& rail)
      : group_(group), plan_(plan), arithmetic_(arithmetic), rail_(rail) {}

  /// Sends each owner this host's partial of its share.
  Task<> offer() {
    std::byte* staging = group_.borrow(plan_.bytes(rail_.slice_size()));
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
    Partials partials(group_, plan_, arithmetic_, std::move(senders), share_size_);
    std::byte* copy = group_.borrow(plan_.bytes(share_size_));
    const int here = group_.hosts().host();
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
    std::byte* staging = group_.borrow(plan_.bytes(rail_.slice_size()));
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
  Stream& stream(int host, Flow flow) { return group_.stream(rail_.peer_on(host), flow); }
  Stretch share(const Stretch& slice, int host) const { return slice.share(host, hosts_); }
  std::byte* place(std::byte* staging, int host) const {
    return staging + plan_.bytes(host * share_size_);
  }

  Group& group_;
  const Plan& plan_;
  HostArithmetic& arithmetic_;
  Rail& rail_;
  int hosts_ = group_.hosts().count();
  std::vector<int> others_ = group_.hosts().others();
  std::int64_t share_size_ = rail_.slice_size() / hosts_;
  Tally reduced_;
};

}  // namespace

Task<> allreduce_direct(Group& group, const Plan& plan) {
  HostArithmetic arithmetic(group.hosts(), plan);
  Rail rail(group, plan, arithmetic, Rail::count_for(group, plan), group.hosts().count());
  Direct direct(group, plan, arithmetic, rail);
  if (!rail.carries()) {
    co_await rail.serve_host();
  } else if (!arithmetic.contributes(group.hosts().host())) {
    co_await together(rail.serve_host(), direct.own(), direct.collect());
  } else {
    co_await together(rail.serve_host(), direct.offer(), direct.own(), direct.collect());
  }
}

}  // namespace roundel::across_hosts
