"""The rigs that tests and benchmarks stand on: oracles, fault injection, tiny configs and a simulated accelerator."""
