# Counters are all that libFuzzer needs, and they hardly slow the tests that share these libraries.
foreach(layer IN ITEMS base control transports collectives runtime)
  target_compile_options(roundel_${layer} PRIVATE -fsanitize-coverage=inline-8bit-counters,pc-table)
endforeach()

add_executable(fuzz_decoders decoders.cc ${verbs_logic})
target_link_libraries(fuzz_decoders PRIVATE roundel_runtime)
target_compile_options(fuzz_decoders PRIVATE -fsanitize=fuzzer)
target_link_options(fuzz_decoders PRIVATE -fsanitize=fuzzer)
set_target_properties(fuzz_decoders PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
