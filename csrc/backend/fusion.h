#pragma once

#include "backend/request.h"

namespace crossdock {

// Performs a coalesced call. Neighbours that are short and alike become one operation.
void perform_together(std::span<const Request> requests, Engine& engine);

}  // namespace crossdock
