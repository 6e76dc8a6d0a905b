"""What the fit calls return, and the model file."""
