"""The harness behind `convgrad bench` and the scripts in benchmarks/. It is internal."""
