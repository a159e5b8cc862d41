"""What an iteration draws, and what becomes of its fit: as printed, or the frugal default."""
