"""Frames and files to numeric columns."""
