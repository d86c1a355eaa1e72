"""Running a trained detector, and saving and scoring what it finds."""
