"""The parts of `make compare`, which tests/compare_builds.py puts together."""
