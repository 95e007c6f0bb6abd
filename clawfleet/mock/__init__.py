"""A simulated model provider for tests, demos and benchmarks. Its replies ignore the images, so scores mean nothing."""
