#include "roundel/reducer.h"

#include "arguments.h"

struct roundel_reducer {
  roundel::Reducer reducer;
};

namespace roundel {
namespace {

ReducerOptions to_options(const roundel_reducer_options* sized) {
  if (sized == nullptr) return {};
  const roundel_reducer_options options =
      read_sized(*sized, ROUNDEL_REDUCER_OPTIONS_INIT, "start from ROUNDEL_REDUCER_OPTIONS_INIT");
  return {.name = options.name != nullptr ? options.name : ReducerOptions().name,
          .op = to_enum<ReduceOp>(options.op),
          .predivide = options.predivide,
          .compression = to_enum<Compression>(options.compression),
          .loss_scale = options.loss_scale,
          .on_non_finite = to_enum<OnNonFinite>(options.on_non_finite),
          .passes_per_step = options.passes_per_step,
          .communicates = options.communicates != 0,
          .waits_in_finish = options.waits_in_finish != 0,
          .is_sharded = options.is_sharded != 0};
}

template <class Call>
roundel_status with_reducer(roundel_reducer* reducer, Call call) {
  return guarded([&] { call(given(reducer, "reducer").reducer); });
}

}  // namespace
}  // namespace roundel

using roundel::given;
using roundel::Reducer;
using roundel::with_reducer;

roundel_status roundel_reducer_create(roundel_runtime* runtime, int process_set,
                                      roundel_reducer** reducer) {
  return roundel::guarded([&] {
    roundel_reducer*& result = given(reducer, "reducer");
    result = new roundel_reducer{Reducer(*roundel::resolve(runtime), process_set)};
  });
}

void roundel_reducer_destroy(roundel_reducer* reducer) { delete reducer; }

roundel_status roundel_reducer_add_optimizer(roundel_reducer* reducer,
                                             const roundel_parameter* parameters, size_t count,
                                             const roundel_reducer_options* options, void* stream,
                                             int* optimizer) {
  return with_reducer(reducer, [&](Reducer& own) {
    int& result = given(optimizer, "optimizer");
    std::vector<roundel::Parameter> converted;
    for (const auto& [name, weights, gradient] :
         roundel::array_of(parameters, count, "parameters")) {
      converted.push_back({&given(name, "a parameter's name"), roundel::to_tensor(weights),
                           roundel::to_tensor(gradient)});
    }
    result = own.add_optimizer(std::move(converted), roundel::to_options(options), stream);
  });
}

roundel_status roundel_reducer_set_options(roundel_reducer* reducer, int optimizer,
                                           const roundel_reducer_options* options) {
  return with_reducer(
      reducer, [&](Reducer& own) { own.set_options(optimizer, roundel::to_options(options)); });
}

roundel_status roundel_reducer_set_batch_weight(roundel_reducer* reducer, int optimizer,
                                                double items) {
  return with_reducer(reducer, [&](Reducer& own) { own.set_batch_weight(optimizer, items); });
}

roundel_status roundel_reducer_mark_ready(roundel_reducer* reducer, int optimizer, int index) {
  return with_reducer(reducer, [&](Reducer& own) { own.mark_ready(optimizer, index); });
}

roundel_status roundel_reducer_finish(roundel_reducer* reducer) {
  return with_reducer(reducer, [](Reducer& own) { own.finish(); });
}

roundel_status roundel_reducer_abandon(roundel_reducer* reducer) {
  return with_reducer(reducer, [](Reducer& own) { own.abandon(); });
}

roundel_status roundel_reducer_synchronize(roundel_reducer* reducer, int optimizer) {
  return with_reducer(reducer, [&](Reducer& own) { own.synchronize({&optimizer, 1}); });
}

roundel_status roundel_reducer_begin_step(roundel_reducer* reducer, int optimizer) {
  return with_reducer(reducer, [&](Reducer& own) { own.begin_step(optimizer); });
}

roundel_status roundel_reducer_end_step(roundel_reducer* reducer, int optimizer, int is_taken) {
  return with_reducer(reducer, [&](Reducer& own) { own.end_step(optimizer, is_taken != 0); });
}

roundel_status roundel_reducer_has_gradient(roundel_reducer* reducer, int optimizer, int index,
                                            int* has_gradient) {
  return with_reducer(reducer, [&](Reducer& own) {
    given(has_gradient, "has_gradient") = own.has_gradient(optimizer, index) ? 1 : 0;
  });
}

roundel_status roundel_reducer_batch_weight(roundel_reducer* reducer, int optimizer,
                                            double* weight) {
  return with_reducer(reducer,
                      [&](Reducer& own) { given(weight, "weight") = own.batch_weight(optimizer); });
}

roundel_status roundel_reducer_non_finite(roundel_reducer* reducer, int optimizer,
                                          roundel_verdict* verdict) {
  return with_reducer(reducer, [&](Reducer& own) {
    given(verdict, "verdict") = roundel::to_verdict(own.non_finite(optimizer));
  });
}
