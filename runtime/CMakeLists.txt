roundel_layer(runtime BELOW collectives SOURCES
  coordinator.cc engine.cc executor.cc info.cc ledger.cc outputs.cc planner.cc process_sets.cc
  operation_pool.cc preflight.cc report.cc start_log.cc
  registry.cc runtime.cc scheduler.cc signature.cc signature_cache.cc team.cc validation.cc)
