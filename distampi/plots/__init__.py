"""Pictures of a policy and its value, and the style that all figures share."""
