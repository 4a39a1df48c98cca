load("@rules_cc//cc:defs.bzl", "cc_library")
load(":suites.bzl", "suites")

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

suites(
    also_mapped = [
        "contract_memory_test.cc",
        "contract_ordering_test.cc",
        "contract_waits_test.cc",
    ],
    single_threaded = [
        "adapters_test.cc",
        "options_test.cc",
        "pool_choice_test.cc",
        "segment_classes_test.cc",
    ],
    sources = glob(["*_test.cc"]),
)
