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
        "//lib:internal_headers",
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

[
    cc_test(
        name = source.removesuffix(".cc"),
        size = "small",
        srcs = [source],
        deps = [
            ":main",
            ":support",
            "//:unipool",
        ],
    )
    for source in glob(["*_test.cc"])
]
