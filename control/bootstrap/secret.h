// Where a job's secret comes from.
#pragma once

#include <optional>
#include <string>

#include "base/settings/settings.h"
#include "control/bootstrap/bootstrap.h"
#include "control/connect/crypto.h"

namespace roundel {

/// ROUNDEL_SECRET, or else what ROUNDEL_SECRET_FILE holds.
std::optional<std::string> given_secret(const Settings& settings);

/// For a job that was given no secret, on hosts that share a home. Its key is derived from the
/// random text in ~/.roundel-secret, which rank 0 creates if the user has none yet.
Key key_from_home(const std::string& job, bool may_create);

/// The key of all connections after the rendezvous. Rank 0 picks it at random and encrypts it for
/// each rank, since MPI sends in clear. A secret that the user has given goes into it as well.
Key agree_on_job_key(Bootstrap& bootstrap, const Settings& settings);

}  // namespace roundel
