"""Many refits of one model: the bootstrap, stability selection and permutation tests."""
