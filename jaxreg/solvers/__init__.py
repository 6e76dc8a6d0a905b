"""Pure, traceable minimizers of the objective."""
