load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")

package(default_testonly = True)

cc_library(
    name = "model",
    srcs = [
        "block_kinds.cc",
        "model.cc",
        "model_audits.cc",
        "model_gates.cc",
        "model_graphs.cc",
        "model_regions.cc",
        "model_streams.cc",
    ],
    hdrs = [
        "block_kinds.h",
        "claims.h",
        "model.h",
    ],
    copts = ["-O2"],
    linkstatic = True,
    deps = ["//tests/core:support"],
)

cc_test(
    name = "model_test",
    srcs = ["model_test.cc"],
    deps = [
        ":model",
        "//:unipool",
        "//tests/core:main",
    ],
)

cc_test(
    name = "faults_test",
    srcs = ["faults_test.cc"],
    linkopts = ["-Wl,--wrap=malloc,--wrap=calloc,--wrap=aligned_alloc,--wrap=pthread_create"],
    linkstatic = True,
    deps = [
        "//lib:objects",
        "//tests/core:main",
        "//tests/core:support",
    ],
)

cc_test(
    name = "scale_test",
    srcs = ["scale_test.cc"],
    # It reads the C library's heap statistics, which a sanitizer's allocator bypasses.
    tags = ["no_sanitizer"],
    deps = [
        "//:unipool",
        "//tests/core:main",
        "//tests/core:support",
    ],
)

FUZZER_RUNS = {
    "fuzz_calls": 1000,
    "fuzz_options": 15000,
}

# Left to itself, libFuzzer would try only inputs of a few bytes in runs this short.
# It would also scan for leaks after each input, where one scan at exit finds the same.
[
    cc_test(
        name = name,
        srcs = [name + ".cc"],
        args = [
            "-seed=1",
            "-runs=%d" % runs,
            "-len_control=0",
            "-max_len=1024",
            "-detect_leaks=0",
        ],
        linkopts = ["-fsanitize=fuzzer"],
        tags = ["manual"],
        deps = [
            ":model",
            "//:unipool",
        ],
    )
    for name, runs in FUZZER_RUNS.items()
]
