# Version 1.11 (rdma-core 32) brought ibv_query_gid_ex.
pkg_check_modules(ibverbs libibverbs>=1.11)
if(ibverbs_FOUND)
  roundel_module(verbs transports
    adapter.cc connection.cc devices.cc inbox.cc libibverbs.cc memory_plan.cc module.cc outbox.cc
    ports.cc protocol.cc queue_pair.cc receiver.cc sender.cc verbs_fabric.cc)
  target_include_directories(roundel_verbs SYSTEM PRIVATE ${ibverbs_INCLUDE_DIRS})
  set_target_properties(roundel_verbs PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  if(NOT ROUNDEL_SANITIZE)
    # So that a call which libibverbs.cc does not forward fails the build.
    target_link_options(roundel_verbs PRIVATE LINKER:--no-undefined)
  endif()
endif()
