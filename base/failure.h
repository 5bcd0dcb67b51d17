// A `Failure` travels as data. It becomes text only here, for an error's message.
#pragma once

#include <string_view>

#include "base/wire.h"
#include "roundel/error.h"

namespace roundel {

/// As dumps and the launcher's messages spell it.
std::string_view name_of(Failure::Kind kind);

/// What an operation gets that the failure has ended.
Error error_of(Failure failure);

void write_failure(Writer& writer, const Failure& failure);
Failure read_failure(Reader& reader);

}  // namespace roundel
