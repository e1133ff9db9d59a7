"""`explore()`: one screen from a flipped bit to what the agent does."""
