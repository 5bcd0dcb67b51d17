// Serialization and messages for `Failure`. Ranks pass a failure around as data, and it is rendered
// as text only here.
#pragma once

#include <string_view>

#include "base/wire.h"
#include "roundel/error.h"

namespace roundel {

/// The spelling used in dumps and in messages to the launcher.
std::string_view name_of(Failure::Kind kind);

/// The error for an operation that `failure` has ended.
Error error_of(Failure failure);

void write_failure(Writer& writer, const Failure& failure);
Failure read_failure(Reader& reader);

}  // namespace roundel
