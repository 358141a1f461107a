#pragma once

#include <c10/util/Exception.h>

// A mistake of the caller's. The Python wrappers recognise the prefix and raise ParametersInvalid.
#define CHECK_ARGUMENT(condition, ...) TORCH_CHECK(condition, "invalid argument: ", __VA_ARGS__)
