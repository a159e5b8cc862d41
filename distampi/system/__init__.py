"""What this process has to work with: cores and memory, compiled loops, and time."""
