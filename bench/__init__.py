"""jaxreg against its peers, at equal accuracy. docs/benchmarks.md has the method."""
