"""What a policy does and earns: its paths, its value, and how it compares with others."""
