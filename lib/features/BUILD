load("@rules_cc//cc:defs.bzl", "cc_library")
load("//lib/core:layer.bzl", "layer")

# A feature can include the core's headers, and no other feature's.
[
    layer(
        name = name,
        below = "//lib/core:api",
        visibility = ["//lib:__pkg__"],
    )
    for name in [
        "interop",
        "ipc",
        "neighbours",
        "pinned",
        "profiler",
        "regions",
    ]
]

cc_library(
    name = "all_headers",
    hdrs = glob(["*/*.h"]),
    visibility = ["//lib:__pkg__"],
)
