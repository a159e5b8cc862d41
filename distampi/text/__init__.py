"""Words and tables for people: the names of states and actions, and the line of progress."""
