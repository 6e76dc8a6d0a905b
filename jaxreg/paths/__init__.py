"""The host-driven solver behind the fit calls: screen, fit on a working set, check all columns."""
