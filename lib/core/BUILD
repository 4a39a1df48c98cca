load("@rules_cc//cc:defs.bzl", "cc_library")
load(":layer.bzl", "layer")

# What the adapters need beyond the public headers.
cc_library(
    name = "adapter_api",
    hdrs = ["adapter.h"],
    visibility = ["//:__subpackages__"],
    deps = ["//:headers"],
)

# For the fake driver and the tests, which must not link the core.
cc_library(
    name = "cuda_declarations",
    hdrs = [
        "cuda/cuda_abi.h",
        "cuda/cuda_calls.h",
    ],
    visibility = ["//:__subpackages__"],
    deps = [":adapter_api"],
)

cc_library(
    name = "all_headers",
    hdrs = glob(["*/*.h"]),
    visibility = ["//lib:__pkg__"],
    deps = [":adapter_api"],
)

# A layer can include only the headers of those below it, and so none of a feature.
layer(
    name = "support",
    below = ":adapter_api",
)

layer(
    name = "cuda",
    below = ":support",
)

layer(
    name = "sources",
    below = ":cuda",
)

layer(
    name = "heap",
    below = ":sources",
)

layer(
    name = "order",
    below = ":heap",
)

layer(
    name = "policy",
    below = ":order",
)

layer(
    name = "api",
    below = ":policy",
    visibility = ["//lib:__subpackages__"],
)
