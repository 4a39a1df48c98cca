load("@rules_cc//cc:defs.bzl", "cc_test")
load("//tests/core:suites.bzl", "suites")

suites(
    single_threaded = ["ipc_test.cc"],
    sources = glob(
        ["*_test.cc"],
        exclude = ["pinned_ram_test.cc"],
    ),
)

# It calls a function that libunipool.so does not export.
cc_test(
    name = "pinned_ram_test",
    size = "small",
    srcs = ["pinned_ram_test.cc"],
    linkstatic = True,
    tags = ["no_tsan"],
    deps = [
        "//lib:all_headers",
        "//lib:objects",
        "//tests/core:main",
    ],
)
