load("//tests/core:suites.bzl", "suites")

suites(sources = glob(["*_test.cc"]))
