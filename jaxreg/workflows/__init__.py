"""Host code: checked inputs in, NumPy results and plain messages out."""
