// Finds the job's secret, and derives the keys that authenticate its connections.
#pragma once

#include <optional>
#include <string>

#include "base/settings/settings.h"
#include "control/bootstrap/bootstrap.h"
#include "control/connect/crypto.h"

namespace roundel {

/// ROUNDEL_SECRET, or else what ROUNDEL_SECRET_FILE holds.
std::optional<std::string> given_secret(const Settings& settings);

/// The key for a job without a secret whose hosts share a home directory. It is derived from the
/// random text in ~/.roundel-secret, which rank 0 creates if it does not exist.
Key key_from_home(const std::string& job, bool may_create);

/// The key for all connections after the rendezvous. Rank 0 generates it and encrypts it for each
/// rank, since MPI sends in clear text. The user's secret, if there is one, is mixed in.
Key agree_on_job_key(Bootstrap& bootstrap, const Settings& settings);

}  // namespace roundel
