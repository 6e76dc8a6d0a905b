"""The user's data as checked numbers, and where they are kept."""
