load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")

package(
    default_testonly = True,
    default_visibility = ["//tests:__subpackages__"],
)

cc_library(
    name = "support",
    srcs = ["wrappers.c"],
    hdrs = [
        "support.h",
        "wrappers.h",
    ],
    linkstatic = True,
    deps = [
        "//lib:all_headers",
        "//tests/fake_driver",
        "@googletest//:gtest",
    ],
)

cc_library(
    name = "main",
    srcs = ["main.cc"],
    linkstatic = True,
    deps = ["@googletest//:gtest"],
)

# These start no threads, so ThreadSanitizer has little to find in them.
SINGLE_THREADED = [
    "adapters_test.cc",
    "options_test.cc",
    "pool_choice_test.cc",
    "tiers_test.cc",
]

[
    cc_test(
        name = source.removesuffix(".cc"),
        size = "small",
        srcs = [source],
        tags = ["no_tsan"] if source in SINGLE_THREADED else [],
        deps = [
            ":main",
            ":support",
            "//:unipool",
        ],
    )
    for source in glob(["*_test.cc"])
]

cc_test(
    name = "ram_limits",
    size = "small",
    srcs = ["ram_limits.cc"],
    linkstatic = True,
    tags = ["no_tsan"],
    deps = [
        ":main",
        "//lib:objects",
        "//lib:all_headers",
    ],
)
