roundel_layer(collectives BELOW transports SOURCES
  adasum.cc dispatch.cc findings.cc group.cc inspection.cc kernels/kernels.cc messages.cc moves.cc
  reductions.cc sequence.cc selector.cc tuning.cc
  block_shares.cc hosts/quantized.cc kernels/quantize.cc kernels/streaming.cc
  hosts/allgather.cc hosts/alltoall.cc hosts/arithmetic.cc hosts/direct.cc hosts/doubling.cc
  hosts/halving.cc hosts/leaders.cc hosts/partials.cc hosts/rail.cc hosts/reducescatter.cc
  hosts/riding_total.cc hosts/tiered_forum.cc hosts/traffic.cc
  cuda/communicator.cc cuda/compatibility.cc cuda/device.cc cuda/flat.cc cuda/gpu.cc cuda/group.cc
  cuda/hierarchical.cc cuda/launch_order.cc cuda/nccl_startup.cc cuda/packer.cc cuda/roster.cc
  cuda/compressed.cc cuda/staged.cc cuda/tracker.cc cuda/window.cc)
target_link_libraries(roundel_collectives PRIVATE PkgConfig::hwy)
# A fused multiply-add rounds differently, and only some instruction sets have it.
set_source_files_properties(kernels/kernels.cc kernels/quantize.cc kernels/streaming.cc PROPERTIES
  COMPILE_OPTIONS -ffp-contract=off
  COMPILE_DEFINITIONS HWY_DISABLED_TARGETS=HWY_SSSE3
  SKIP_UNITY_BUILD_INCLUSION ON)

if(ROUNDEL_CUDA)
  add_subdirectory(cuda/module)
endif()
