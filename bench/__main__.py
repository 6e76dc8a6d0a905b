"""`python -m bench`."""

import argparse
import os
import sys

# These slow OpenBLAS, and so the peers. They must go before NumPy is imported.
for _name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(_name, None)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def main() -> None:
    import jax

    from bench import accelerator, report
    from bench.race import race
    from bench.workloads import STANDARD, STRESSED

    parser = argparse.ArgumentParser("python -m bench", description="Time jaxreg and its peers.")
    parser.add_argument("names", nargs="*", help="workloads to run; the default is all")
    parser.add_argument("--stress", action="store_true", help="run the paths on harder data")
    parser.add_argument("--alone", action="store_true", help="skip the peers")
    parser.add_argument("--accelerator", action="store_true", help="run the GPU table anywhere")
    parser.add_argument("--limit", type=float, default=90, help="seconds allowed for a peer's run")
    parser.add_argument("--chart", metavar="FILE", help="save the ratios as a picture")
    options = parser.parse_args()
    known = {work.name: work for work in STANDARD + STRESSED}
    if unknown := set(options.names) - set(known):
        parser.error(f"unknown workloads {sorted(unknown)}; there are {', '.join(known)}")
    print(f"Device: {jax.devices()[0].device_kind}; {os.cpu_count()} cores; {report.versions()}.")
    on_gpu = jax.default_backend() != "cpu" and not (options.names or options.stress)
    if options.accelerator or on_gpu:
        return print(accelerator.table())
    rates, results = report.host_rates(), {}
    print(f"BLAS reaches {rates[0] / 1e9:.0f} GFLOP/s and {rates[1] / 1e9:.0f} GB/s.\n")
    usual = STRESSED if options.stress else STANDARD
    for work in [known[name] for name in options.names] or usual:
        print(f"{work.name} ...", file=sys.stderr)
        results[work] = race(work, not options.alone, options.limit)
    print(report.table(results, rates))
    if options.chart:
        report.chart(results, options.chart)


if __name__ == "__main__":
    main()
