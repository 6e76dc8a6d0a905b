"""`python -m bench`."""

import argparse
import pathlib


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m bench", description="Time jaxreg and its peers.")
    add, who = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    file = {"metavar": "FILE", "type": pathlib.Path}
    add("names", nargs="*", help="rows (ames/l1), tables (ames), or real, others or synthetic")
    add("--stress", action="store_true", help="run the synthetic paths on harder data")
    who("--alone", action="store_true", help="skip the peers")
    who("--peers-from", **file, help="take the peers' times from a record, and time jaxreg alone")
    who("--peers-only", action="store_true", help="time only glmnet, on the real tables")
    add("--record", **file, help="merge the results into this JSON file")
    add("--limit", type=float, default=90, help="seconds allowed for a peer's run")
    add("--chart", metavar="FILE", help="save the ratios as a picture")
    return parser


def main() -> None:
    parser = _parser()
    options = parser.parse_args()

    from bench import chart, report, results, suite

    usual = ["real", "others"] + ["synthetic"] * (not options.peers_only)
    try:
        rows = suite.select(options.names or (["stress"] if options.stress else usual))
        known = results.recorded_peers(options.peers_from) if options.peers_from else None
    except (ValueError, OSError) as error:
        parser.error(str(error))
    if options.peers_only and any(row in suite.WORKLOADS for row in rows):
        parser.error("--peers-only is for the real tables")
    print(report.machine())
    rates = report.host_rates()
    print(f"BLAS reaches {rates[0] / 1e9:.0f} GFLOP/s and {rates[1] / 1e9:.0f} GB/s.")
    known = {} if options.alone else known
    groups = suite.Suite(not options.peers_only, known, options.limit, options.record).run(rows)
    if options.chart:
        chart.save(groups, options.chart)


if __name__ == "__main__":
    main()
