"""Faults to inject and a job to inject them into, shared by `hvdsafe drill`, the tests and the benchmarks."""
