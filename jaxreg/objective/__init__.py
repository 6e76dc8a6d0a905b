"""The cost J: its families and penalties, and when its minimum counts as found."""
