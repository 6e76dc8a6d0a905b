"""Choose rows by name, race them, and print and record each as it ends."""

import pathlib
from collections.abc import Callable
from dataclasses import dataclass

from bench import report, table_race, tables
from bench.race import race
from bench.results import Peers, Result, record
from bench.workloads import STANDARD, STRESSED

WORKLOADS = {work.name: work for work in STANDARD + STRESSED}
_TABLES = {name: [f"{name}/l1", f"{name}/l2"] for name in tables.MAIN | tables.OTHERS}
_GROUPS = {
    "real": [row for name in tables.MAIN for row in _TABLES[name]],
    "others": [row for name in tables.OTHERS for row in _TABLES[name]],
    "synthetic": [work.name for work in STANDARD],
    "stress": [work.name for work in STRESSED],
}


def select(names: list[str]) -> list[str]:
    """The rows that names of groups, tables and rows stand for."""
    known = _GROUPS | _TABLES | {row: [row] for rows in _GROUPS.values() for row in rows}
    if unknown := set(names) - set(known):
        raise ValueError(f"unknown names {sorted(unknown)}; there are {', '.join(known)}")
    return list(dict.fromkeys(row for name in names for row in known[name]))


@dataclass(frozen=True)
class Suite:
    jaxreg: bool  # whether to time it on the real tables
    known: dict[str, Peers] | None  # the peers' times by row; None times them now
    limit: float
    record: pathlib.Path | None

    def _table(self, row: str) -> tuple[Result, list[str]]:
        name, penalty = row.split("/")
        try:
            X, y, family = tables.load(name)
        except FileNotFoundError:
            result = Result(None, {})
            return result, report.table_row(row, "absent", result)
        ours = table_race.time_jaxreg(X, y, family, penalty) if self.jaxreg else None
        if self.known is None:
            result = Result(ours, table_race.time_peers(X, y, family, penalty, self.limit))
        else:
            result = Result(ours, self.known.get(row, {}))
        return result, report.table_row(row, f"{X.shape[0]:,} x {X.shape[1]:,}, {family}", result)

    def _workload(self, row: str) -> tuple[Result, list[str]]:
        result = race(WORKLOADS[row], self.known is None, self.limit)
        if self.known is not None:
            result = Result(result.jaxreg, self.known.get(row, {}))
        return result, report.workload_row(WORKLOADS[row], result)

    def _group(
        self,
        title: str,
        head: tuple[str, ...],
        rows: list[str],
        measure: Callable[[str], tuple[Result, list[str]]],
    ) -> dict[str, Result]:
        results = {}
        if rows:
            print(f"\n{title}:\n\n{report.markdown([head])}", flush=True)
        for row in rows:
            results[row], cells = measure(row)
            print(report.line(cells), flush=True)
            if self.record:
                record(self.record, row, results[row])
        return results

    def run(self, rows: list[str]) -> dict[str, dict[str, Result]]:
        """The results, by the title of their group."""
        main, others, synthetic = (
            [row for row in rows if row in group]
            for group in (_GROUPS["real"], _GROUPS["others"], WORKLOADS)
        )
        groups = {}
        title = "Real tables"
        groups[title] = self._group(title, report.TABLE_HEAD, main, self._table)
        if main and self.jaxreg:
            print(f"\n{report.means(groups[title], _GROUPS['real'])}", flush=True)
        title = "Other real tables"
        groups[title] = self._group(title, report.TABLE_HEAD, others, self._table)
        title = "Synthetic workloads"
        groups[title] = self._group(title, report.WORKLOAD_HEAD, synthetic, self._workload)
        if slower := report.other_peers(groups[title]):
            print("\nOther peers:\n", *slower, sep="\n")
        return groups
