"""What every layer shares: spaces, batches of samples, the base of all settings, and errors."""
